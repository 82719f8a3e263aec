// The calls that rustc's offloading makes: a data region around a launch with KernelArgs version 3 and
// an exact shape in three dimensions. The kernel has no device runtime, and a hidden first parameter.
// compilers: 19
// devices: cuda amdgpu
#include "support/hand_made.h"

#ifdef KERNEL_CONVENTION
#pragma omp begin declare target
#define PLACE(axis) (TEAM(axis) * THREADS(axis) + THREAD(axis))
#define SIZE(axis) (TEAMS(axis) * THREADS(axis))
KERNEL(scale, (void *environment, int *values, int64_t factor), {
  values[(PLACE(z) * SIZE(y) + PLACE(y)) * SIZE(x) + PLACE(x)] *= factor;
})
#pragma omp end declare target
#else
LIST_KERNEL(scale);

typedef void data_call(struct location *, int64_t, int, void **, void **, int64_t *, int64_t *, void **, void **);
data_call __tgt_target_data_begin_mapper, __tgt_target_data_end_mapper;
void __tgt_init_all_rtls(void);

static void offload(uint64_t flags) {
  enum { N = (3 * 2 * 2) * (5 * 4 * 3), IMPLICIT = 0x200 };
  static struct location unknown = {{0, 2, 0, 22}, ";unknown;unknown;0;0;;"};
  int values[N + 1];
  EACH(i, N + 1) values[i] = i;
  void *items[] = {values, (void *)7};
  int64_t sizes[] = {sizeof values, 8}, before[] = {MAP_TO, MAP_LITERAL | IMPLICIT}, after[] = {MAP_FROM, MAP_LITERAL | IMPLICIT};
  int64_t during[] = {MAP_PARAMETER, MAP_PARAMETER | MAP_LITERAL | IMPLICIT};
  struct kernel_args arguments = {3, 2, items, items, sizes, during, .flags = flags, .teams = {3, 2, 2}, .threads = {5, 4, 3}};
  __tgt_target_data_begin_mapper(&unknown, DEFAULT_DEVICE, 2, items, items, sizes, before, NULL, NULL);
  CHECK(!__tgt_target_kernel(&unknown, DEFAULT_DEVICE, 12, 60, &scale_region, &arguments));
  __tgt_target_data_end_mapper(&unknown, DEFAULT_DEVICE, 2, items, items, sizes, after, NULL, NULL);
  EACH(i, N + 1) CHECK(values[i] == (i < N ? 7 * i : i));
  CHECK(!present(values));
}

int main(void) {
  enum { STRICT = 1 << 6, STRICT_THREADS = 1 << 7 };
  if (!on_offramp()) skip("needs the flags of LLVM 23");
  __tgt_init_all_rtls();
  offload(STRICT), offload(STRICT | STRICT_THREADS);
  return pass();
}
#endif
