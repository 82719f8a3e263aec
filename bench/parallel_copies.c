// Microseconds per copy while 32 threads each upload and download sections of their own array.
// The sizes run from 1 KiB to 16 MiB, and each doubling of the size is equally likely.
#include "bench.h"

enum { THREADS = 32, ROUND_TRIPS = 60, DOUBLINGS = 14, SMALLEST = KIB / sizeof(int) };

static int pattern(int thread, int i) { return i * THREADS + thread; }

// The ends of each section carry a new mark to the device and back, which shows that both copies
// took place. The rest of the array is checked later, outside the timer.
static void copy_sections(int thread, int *words, int n, int round_trips) {
  uint64_t random = thread + 1;
  for (int mark = -1; mark >= -round_trips; mark--) {
    int least = SMALLEST << random_below(&random, DOUBLINGS);
    int count = scaled(least + random_below(&random, least));
    int first = random_below(&random, n - count + 1), last = first + count - 1;
    words[first] = words[last] = mark;
#pragma omp target update to(words[first:count])
    words[first] = words[last] = 0;
#pragma omp target update from(words[first:count])
    CHECK(words[first] == mark && words[last] == mark);
    words[first] = pattern(thread, first), words[last] = pattern(thread, last);
  }
}

int main(int argc, char **argv) {
  read_settings(argc, argv);
  start_device();
  int n = scaled(SMALLEST << DOUBLINGS), round_trips = scaled(ROUND_TRIPS);
  double start, took;
#pragma omp parallel num_threads(THREADS)
  {
    CHECK(omp_get_num_threads() == THREADS);
    int thread = omp_get_thread_num(), *words = malloc(n * sizeof *words);
    for (int i = 0; i < n; i++) words[i] = pattern(thread, i);
#pragma omp target enter data map(alloc : words[:n])
#pragma omp barrier
#pragma omp single
    start = microseconds(CLOCK_MONOTONIC);
    copy_sections(thread, words, n, round_trips);
#pragma omp barrier
#pragma omp single
    took = microseconds(CLOCK_MONOTONIC) - start;
#pragma omp target exit data map(delete : words[:n])
    for (int i = 0; i < n; i++) CHECK(words[i] == pattern(thread, i));
    free(words);
  }
  print_row("parallel_copies", took / (2 * THREADS * round_trips));
}
