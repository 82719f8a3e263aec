// `requires unified_shared_memory` works where the device has it, and is refused by name elsewhere.
#pragma omp requires unified_shared_memory

#include "support/test.h"

#pragma omp begin declare target
int global = 1;
#pragma omp end declare target

static void shares_host_memory(void) {
  struct Node { int value; struct Node *next; } *tail = calloc(1, sizeof *tail), head = {2, tail};
  int mapped[1] = {0}, near[1] = {7}, on_host = 1;
  uintptr_t address, near_address;
  global = 40;
#pragma omp target map(to : mapped) map(close, tofrom : near) map(from : on_host, address, near_address)
  {
    head.next->value = global++ + head.value;
    mapped[0] = near[0]++;
    on_host = omp_is_initial_device(), address = (uintptr_t)mapped, near_address = (uintptr_t)near;
  }
  CHECK(!on_host && tail->value == 42 && global == 41);
  CHECK(address == (uintptr_t)mapped && mapped[0] == 7);
  CHECK(near_address != (uintptr_t)near && near[0] == 8);
}

int main(int argc, char **argv) {
  serve_child(argc, argv);
  struct child child = RUN(shares_host_memory, "OMP_TARGET_OFFLOAD=mandatory");
  int refused = stopped(child) && said(child, "unified_shared_memory");
  CHECK_CHILD(child, child.status == 0 || (refused && !setting_is("TEST_DEVICE", "host")));
  puts(refused ? "refused, since the device has no unified shared memory\nok" : "ok");
}
