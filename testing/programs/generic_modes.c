// Kernels with a serial part: generic and generic-SPMD mode. They are apart from kernel_modes.c
// because clang 16 takes minutes to link both sets for NVIDIA in one program.
// env: KMP_TEAMS_THREAD_LIMIT=256
#include "support/test.h"

// The serial part is simple enough for the optimiser to run it on all threads.
static void generic_spmd(void) {
  int sums[5][40] = {{0}};
#pragma omp target teams distribute map(tofrom : sums)
  EACH(row, 5) {
    sums[row][0] += 100;
#pragma omp parallel for
    EACH(i, 40) sums[row][i] += row + i;
  }
  EACH(row, 5) EACH(i, 40) CHECK(sums[row][i] == row + i + (i ? 0 : 100));
}

// Inline assembly and a question about the thread keep the serial part on one thread.
static void generic(void) {
  enum { TEAMS = 3 };
  int serial[TEAMS] = {0}, workers[TEAMS] = {0}, width[TEAMS] = {0};
#pragma omp target teams num_teams(TEAMS) thread_limit(64) map(tofrom : serial, workers, width)
  {
    int team = omp_get_team_num();
    __asm__ volatile("" ::: "memory");
    serial[team] += 1 + omp_get_thread_num();
    EACH(round, 2) {
#pragma omp parallel
      {
#pragma omp atomic
        workers[team]++;
        if (omp_get_thread_num() == 0) width[team] = omp_get_num_threads();
      }
    }
  }
  EACH(t, TEAMS) CHECK(serial[t] == 1 && width[t] >= 1 && width[t] <= 64 && workers[t] == 2 * width[t]);
}

int main(void) {
  generic_spmd();
  generic();
  return pass();
}
