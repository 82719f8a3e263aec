// A kernel written in Rust prints and makes host calls from divergent lanes.
// compilers: 19
// devices: cuda amdgpu
// rust-kernel: rpc/device-example
#include "support/abi.h"

int __tgt_target_teams(int64_t device, void *region, int count, void **bases, void **begins, int64_t *sizes,
                       int64_t *types, int teams, int threads);

#if !defined(__NVPTX__) && !defined(__AMDGCN__)
__asm__(".pushsection .rodata\n"
        "kernel_start: .incbin \"" RUST_KERNEL "\"\n"
        "kernel_end:\n"
        ".popsection");
#endif
extern char kernel_start[], kernel_end[];

enum { THREADS = 128 };

static uint64_t increment(void *number) { return *(uint64_t *)number + 1; }

static void runs(void) {
  static char region;
  struct entry entry = {.address = &region, .name = "rpc_example"};
  struct image image = {kernel_start, kernel_end, &entry, &entry + 1};
  struct binary binary = {1, &image, &entry, &entry + 1};
  __tgt_register_lib(&binary);

  // The threads that ran, and the right replies.
  int counters[2] = {0, 0}, teams = simulated() ? 4 : 4096;
  void *arguments[] = {increment, counters};
  int64_t sizes[] = {sizeof(void *), sizeof counters};
  int64_t types[] = {MAP_PARAMETER | MAP_LITERAL, MAP_PARAMETER | MAP_TO | MAP_FROM};
  CHECK(!__tgt_target_teams(DEFAULT_DEVICE, &region, 2, arguments, arguments, sizes, types, teams, THREADS));
  CHECK(counters[0] == teams * THREADS && counters[1] == counters[0]);
  __tgt_unregister_lib(&binary);
}

int main(int argc, char **argv) {
  serve_child(argc, argv);
  struct child child = RUN(runs);
  CHECK_CHILD(child, child.status == 0 && !strcmp(child.out, "hello from Rust\n"));
  return pass();
}
