// SPMD and bare kernels, the launch geometry and its limits, and kernel arguments.
// env: KMP_TEAMS_THREAD_LIMIT=256
#include "support/abi.h"
#if __clang_major__ >= 19
#include <ompx.h>
#endif

static void spmd_covers_every_iteration(int n) {
  char *hits = calloc(n + 1, 1);
#pragma omp target teams distribute parallel for map(tofrom : hits[0:n + 1])
  EACH(i, n) hits[i]++;
  EACH(i, n + 1) CHECK(hits[i] == (i < n));
  free(hits);
}

// The host versions of the ompx routines do not describe a grid.
static void bare(void) {
#if __clang_major__ >= 19
  int ids[5 * 48] = {0};
#pragma omp target teams ompx_bare num_teams(5) thread_limit(48) map(tofrom : ids)
  ids[ompx_block_id(0) * ompx_block_dim(0) + ompx_thread_id(0)] += ompx_grid_dim(0) * 100 + ompx_block_dim(0);
  EACH(i, COUNT(ids)) CHECK(ids[i] == 548);
#endif
}

#pragma omp begin declare target
static int sum_through_shared_memory(int count) {
  int *shared = llvm_omp_target_dynamic_shared_alloc(), sum = 0;
#pragma omp parallel for
  EACH(i, count) shared[i] = i;
  EACH(i, count) sum += shared[i];
  return sum;
}
#pragma omp end declare target

static void dynamic_shared_memory_by_clause(int count) {
  int sum;
#pragma omp target ompx_dyn_cgroup_mem(count * sizeof(int)) map(from : sum)
  sum = sum_through_shared_memory(count);
  CHECK(sum == count * (count - 1) / 2);
}

static void dynamic_shared_memory_by_setting(void) {
  int sum;
#pragma omp target map(from : sum)
  sum = sum_through_shared_memory(256);
  CHECK(sum == 256 * 255 / 2);
}

static void limits_from_the_environment(void) {
  int teams = 0, threads = 0, n = 20000;
#pragma omp target teams distribute parallel for map(tofrom : teams, threads)
  EACH(i, n) if (i == 0) teams = omp_get_num_teams(), threads = omp_get_num_threads();
  CHECK(teams >= 1 && teams <= 3 && threads >= 1 && threads <= 64);
  // A clause outranks the variables. On the host device libomp may form fewer teams anyway.
  if (device_kind() == HOST_DEVICE) return;
#pragma omp target teams distribute parallel for num_teams(9) thread_limit(256) map(tofrom : teams, threads)
  EACH(i, n) if (i == 0) teams = omp_get_num_teams(), threads = omp_get_num_threads();
  CHECK(teams == 9 && threads == 256);
}

static void limits_beyond_the_device(void) {
  int threads = 0, limit = 5000;
#pragma omp target teams distribute parallel for num_teams(1) thread_limit(limit) map(tofrom : threads)
  EACH(i, 10) if (i == 0) threads = omp_get_num_threads();
  CHECK(threads >= 1 && threads <= 1024);
}

// Nothing is copied back, so only a real wait makes the last store visible at once.
static void returns_when_finished(void) {
  volatile int *progress = pinned_ints(2);
  int steps = simulated() ? 2000 : 20000;
  for (int round = 1; round <= 5; round++) {
#pragma omp target is_device_ptr(progress)
    {
      EACH(i, steps) progress[0] = i;
      progress[1] = round;
    }
    CHECK(progress[1] == round);
  }
}

#pragma omp begin declare target
int launches;
#pragma omp end declare target

static void no_arguments(void) {
  EACH(i, 3) {
#pragma omp target
    launches++;
  }
  CHECK(on_device(&launches) == 3);
}

#define TEN(X, tens) X(tens##0) X(tens##1) X(tens##2) X(tens##3) X(tens##4) X(tens##5) X(tens##6) X(tens##7) X(tens##8) X(tens##9)
#define SIXTY(X) TEN(X, 1) TEN(X, 2) TEN(X, 3) TEN(X, 4) TEN(X, 5) TEN(X, 6)

static void many_arguments(void) {
  signed char small = -3;
  float single = 0.5f;
  double wide = 0.25, mixed = 0;
#define DECLARE(n) int scalar##n = n, array##n[1] = {1000 * n};
#define ADD(n) array##n[0] += scalar##n;
#define VERIFY(n) CHECK(array##n[0] == 1001 * n);
  SIXTY(DECLARE)
#pragma omp target map(from : mixed)
  {
    SIXTY(ADD)
    mixed = small + single + wide;
  }
  SIXTY(VERIFY)
  CHECK(mixed == -2.25);
}

int main(int argc, char **argv) {
  serve_child(argc, argv);
  int sizes[] = {0, 1, 33, 1000, simulated() ? 20011 : 5000011};
  EACH(i, COUNT(sizes)) spmd_covers_every_iteration(sizes[i]);
  returns_when_finished();
  no_arguments();
  many_arguments();
  CHECK_SUCCEEDS(limits_from_the_environment, "OMP_NUM_TEAMS=3", "OMP_TEAMS_THREAD_LIMIT=64");
  CHECK(!llvm_omp_target_dynamic_shared_alloc());
  if (device_kind() != HOST_DEVICE) {
    bare();
    limits_beyond_the_device();
    dynamic_shared_memory_by_clause(1), dynamic_shared_memory_by_clause(6000);
    CHECK_SUCCEEDS(dynamic_shared_memory_by_setting, "LIBOMPTARGET_SHARED_MEMORY_SIZE=1024");
  }
  return pass();
}
