// A chain of 20,000 `nowait depend` regions. Each rewrites 24 MiB of resident data, which is sized
// to take about 15 microseconds on an H100.
//
//   long_chain      microseconds per region
//   long_chain_cpu  microseconds of CPU time per region, over all threads
#include "bench.h"

enum { REGIONS = 20000, WARM_UP = 100, WORDS = 3 * MIB };

// The result depends on the order of the steps.
static void run_chain(uint64_t *words, int n, int from, int to) {
  for (int step = from; step < to; step++) {
#pragma omp target teams distribute parallel for nowait depend(inout : words[0])
    for (int i = 0; i < n; i++) words[i] = 3 * words[i] + step;
  }
#pragma omp taskwait
}

int main(int argc, char **argv) {
  read_settings(argc, argv);
  start_device();
  int n = scaled(WORDS), warm_up = scaled(WARM_UP), regions = scaled(REGIONS);
  uint64_t *words = malloc(n * sizeof *words);
  for (int i = 0; i < n; i++) words[i] = i;
#pragma omp target enter data map(to : words[:n])
  run_chain(words, n, 0, warm_up);

  double start = microseconds(CLOCK_MONOTONIC), cpu_start = microseconds(CLOCK_PROCESS_CPUTIME_ID);
  run_chain(words, n, warm_up, warm_up + regions);
  double took = microseconds(CLOCK_MONOTONIC) - start;
  double cpu = microseconds(CLOCK_PROCESS_CPUTIME_ID) - cpu_start;

#pragma omp target exit data map(from : words[:n])
  uint64_t factor = 1, sum = 0;
  for (int step = 0; step < warm_up + regions; step++) factor *= 3, sum = 3 * sum + step;
  for (int i = 0; i < n; i++) CHECK(words[i] == factor * i + sum);
  free(words);
  if (is_selected("long_chain")) print_row("long_chain", took / regions);
  if (is_selected("long_chain_cpu")) print_row("long_chain_cpu", cpu / regions);
}
