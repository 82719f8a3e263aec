// Microseconds that a program's first region takes by the program's own timer. A pause of 0.4 s
// comes before it, and stands for reading input. A runtime that starts its device only on demand
// has that start inside the timer.
#include "bench.h"

enum { PAUSE_NANOSECONDS = 400 * 1000 * 1000, N = 256 };

int main(int argc, char **argv) {
  read_settings(argc, argv);
  int squares[N] = {0};
  nanosleep(&(struct timespec){.tv_nsec = scaled(PAUSE_NANOSECONDS)}, NULL);

  double start = microseconds(CLOCK_MONOTONIC);
#pragma omp target teams distribute parallel for map(from : squares)
  for (int i = 0; i < N; i++) squares[i] = omp_is_initial_device() ? -1 : i * i;
  double took = microseconds(CLOCK_MONOTONIC) - start;

  for (int i = 0; i < N; i++) CHECK(squares[i] == i * i);
  print_row("first_region", took);
}
