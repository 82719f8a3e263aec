// A generic-mode kernel: one thread runs the serial parts and wakes workers for the parallel ones.
#include <omp.h>
#include <stdio.h>

enum { TEAMS = 5, ROUNDS = 3, N = 200 };

int main(void) {
  int cells[TEAMS][N] = {0}, threads = 0, on_host = 1;
#pragma omp target teams num_teams(TEAMS) map(tofrom : cells, threads, on_host)
  for (int round = 1; round <= ROUNDS; round++) {
    // These two lines keep the compiler from making an SPMD kernel of this.
    __asm__ volatile("");
    int team = omp_get_team_num() + omp_get_thread_num();
    if (team == 0) on_host = omp_is_initial_device();
#pragma omp parallel for
    for (int i = 0; i < N; i++) {
      cells[team][i] += round * (team + i);
      if (team == 0 && i == 0) threads = omp_get_num_threads();
    }
  }
  if (on_host || threads < 2) return printf("on host: %d, threads: %d\n", on_host, threads), 1;
  for (int team = 0; team < TEAMS; team++)
    for (int i = 0; i < N; i++)
      if (cells[team][i] != 6 * (team + i)) return printf("cell %d, %d is %d\n", team, i, cells[team][i]), 1;
  puts("ok");
}
