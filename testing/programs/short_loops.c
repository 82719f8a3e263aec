// A short loop gets a thread for each iteration, although the compiler builds a team's size into the
// kernel. A kernel that allocates keeps small teams, since more threads at once could exhaust the heap.
// compilers: 19+
// devices: cuda amdgpu
#include "support/test.h"

enum { N = 200 };
static int team[N], thread[N];

static int most_iterations_of_a_thread(void) {
  int most = 0;
  EACH(i, N) {
    int same = 0;
    EACH(j, N) same += team[j] == team[i] && thread[j] == thread[i];
    if (same > most) most = same;
  }
  return most;
}

static void plain_loop(void) {
#pragma omp target teams distribute parallel for map(from : team, thread)
  for (int i = 0; i < N; i++) team[i] = omp_get_team_num(), thread[i] = omp_get_thread_num();
  CHECK(most_iterations_of_a_thread() == 1);
}

static void allocating_loop(void) {
  static void *blocks[N];
#pragma omp target teams distribute parallel for map(from : thread, blocks)
  for (int i = 0; i < N; i++) thread[i] = omp_get_thread_num(), blocks[i] = malloc(4);
  EACH(i, N) CHECK(blocks[i] && thread[i] < 64);
}

int main(void) {
  if (!on_offramp()) skip("LLVM's runtime makes the teams of every short loop small");
  plain_loop();
  if (device_kind() == CUDA) allocating_loop();
  return pass();
}
