// No launch has so many threads that the device's 32-bit loop arithmetic overflows, and a clause
// outranks the variables that set a default shape.
// devices: cuda amdgpu
// compilers: 19+
// env: OFFRAMP_SIM_SHAPE=h100
#include "support/test.h"

#include <limits.h>

#define PRAGMA(...) _Pragma(#__VA_ARGS__)

// More of these teams fit an H100 than the 3,200 that LLVM's runtime would launch.
static void small_teams_are_no_more_than_under_llvm(void) {
  int teams = 0;
#pragma omp target teams thread_limit(32) map(tofrom : teams)
#pragma omp parallel
  if (omp_get_team_num() + omp_get_thread_num() == 0) teams = omp_get_num_teams();
  CHECK(teams > 1 && (teams <= 3200 || device_kind() != CUDA));
}

#define CHECK_EACH_RUNS_ONCE(type, trips, ...)                                     \
  do {                                                                             \
    type count = trips;                                                            \
    long wrong = 0;                                                                \
    char *runs = omp_target_alloc(count, omp_get_default_device());                \
    PRAGMA(omp target teams distribute parallel for is_device_ptr(runs))           \
    for (long i = 0; i < count; i++) runs[i] = 0;                                  \
    PRAGMA(omp target teams distribute parallel for is_device_ptr(runs) __VA_ARGS__) \
    for (type i = 0; i < count; i++) runs[i]++;                                    \
    PRAGMA(omp target teams distribute parallel for is_device_ptr(runs) reduction(+ : wrong)) \
    for (long i = 0; i < count; i++) wrong += runs[i] != 1;                        \
    omp_target_free(runs, omp_get_default_device());                               \
    CHECK(wrong == 0);                                                             \
  } while (0)

// A simulated GPU would take hours over these.
static void long_loops(int chunk) {
  CHECK_EACH_RUNS_ONCE(int, 1 << 25, dist_schedule(static, chunk));
  CHECK_EACH_RUNS_ONCE(int, INT_MAX - 100000);
  CHECK_EACH_RUNS_ONCE(unsigned, UINT_MAX - 100000);
}

static void clauses_outrank_variables(void) {
  int teams[2], threads[2];
#pragma omp target teams num_teams(8) thread_limit(128) map(from : teams[0:1], threads[0:1])
#pragma omp parallel
  if (omp_get_team_num() + omp_get_thread_num() == 0) teams[0] = omp_get_num_teams(), threads[0] = omp_get_num_threads();
#pragma omp target teams map(from : teams[1:1], threads[1:1])
#pragma omp parallel
  if (omp_get_team_num() + omp_get_thread_num() == 0) teams[1] = omp_get_num_teams(), threads[1] = omp_get_num_threads();
  CHECK(teams[0] == 8 && threads[0] == 128 && teams[1] == 2 && threads[1] == 64);
}

int main(int argc, char **argv) {
  serve_child(argc, argv);
  small_teams_are_no_more_than_under_llvm();
  if (!simulated()) long_loops(100000);
  CHECK_SUCCEEDS(clauses_outrank_variables, "OMP_NUM_TEAMS=2", "OMP_TEAMS_THREAD_LIMIT=64");
  return pass();
}
