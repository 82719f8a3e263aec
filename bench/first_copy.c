// Microseconds for a program's first upload of ordinary memory, straight after the device has
// started. Only one copy in a process is the first, so name one row for each run.
#include "bench.h"

static void report(const char *row, int bytes) {
  if (!is_selected(row)) return;
  int n = scaled(bytes / sizeof(int));
  int *words = malloc(n * sizeof *words);
  for (int i = 0; i < n; i++) words[i] = i + 1;
  start_device();
#pragma omp target enter data map(alloc : words[:n])

  double start = microseconds(CLOCK_MONOTONIC);
#pragma omp target update to(words[:n])
  double took = microseconds(CLOCK_MONOTONIC) - start;

  memset(words, 0, n * sizeof *words);
#pragma omp target exit data map(from : words[:n])
  for (int i = 0; i < n; i++) CHECK(words[i] == i + 1);
  free(words);
  print_row(row, took);
}

int main(int argc, char **argv) {
  read_settings(argc, argv);
  report("first_copy_2m", 2 * MIB);
  report("first_copy_16m", 16 * MIB);
  report("first_copy_128m", 128 * MIB);
  report("first_copy_1g", 1024 * MIB);
}
