// While an OMPT tool is attached, a transfer ends after its data, a construct ends on the thread that
// began it, and a deletion is reported before its address is used again.
// compilers: 19+
// devices: host cuda
// flags: -rdynamic
#include "support/test.h"

#include <omp-tools.h>
#include <pthread.h>

static int expected, checked, allocations;
static __thread int open_constructs;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *live[256];

static void **slot_of(void *address) {
  EACH(i, COUNT(live)) if (live[i] == address) return live + i;
  return NULL;
}

static void on_data(ompt_scope_endpoint_t end, ompt_data_t *task, ompt_data_t *target, ompt_id_t *id, ompt_target_data_op_t op,
                    void *from, int from_device, void *to, int to_device, size_t bytes, const void *pc) {
  if (!(end & ompt_scope_end)) return;
  op %= 16; // The asynchronous forms count the same.
  if (op == ompt_target_data_transfer_from_device && expected) checked++, CHECK(((int *)to)[bytes / sizeof(int) - 1] == expected);
  pthread_mutex_lock(&lock);
  if (op == ompt_target_data_alloc) CHECK(!slot_of(to)), *slot_of(NULL) = to, allocations++;
  if (op == ompt_target_data_delete) CHECK(slot_of(from)), *slot_of(from) = NULL;
  pthread_mutex_unlock(&lock);
}

static void on_target(ompt_target_t kind, ompt_scope_endpoint_t end, int device, ompt_data_t *task, ompt_data_t *target_task,
                      ompt_data_t *target, const void *pc) {
  open_constructs += end == ompt_scope_begin ? 1 : -1;
  CHECK(open_constructs >= 0);
}

static int initialize(ompt_function_lookup_t lookup, int host, ompt_data_t *data) {
  ompt_set_callback_t set = (ompt_set_callback_t)lookup("ompt_set_callback");
  set(ompt_callback_target_data_op_emi, (ompt_callback_t)on_data);
  set(ompt_callback_target_emi, (ompt_callback_t)on_target);
  return 1;
}

static void finalize(ompt_data_t *data) {}

ompt_start_tool_result_t *ompt_start_tool(unsigned version, const char *runtime) {
  static ompt_start_tool_result_t tool = {initialize, finalize};
  return &tool;
}

int main(void) {
  enum { LONGEST = 1 << 19, REGIONS = 200 };
  int *v = calloc(LONGEST, sizeof *v), sizes = 0;
  for (int n = 16; n <= LONGEST; n *= 8) {
    expected = ++sizes;
#pragma omp target map(from : v[:n])
    v[n - 1] = sizes;
  }
  CHECK(checked == sizes);
  expected = 0;
  EACH(i, REGIONS) {
#pragma omp target nowait map(from : v[i:1])
    v[i] = i;
  }
#pragma omp taskwait
  EACH(i, REGIONS) CHECK(v[i] == i);
  CHECK(allocations == sizes + REGIONS);
  return pass();
}
