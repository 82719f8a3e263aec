// What the benchmarks share. Each prints "row value" lines, and exits non-zero on a wrong result.
// Arguments select rows, and SCALE=n divides the work.
//
// Nothing here may start a process, change the environment or load code. offramp starts the GPU
// late for a program that imports such a function, which would change what the benchmarks measure.
#include <omp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { KIB = 1024, MIB = 1024 * 1024 };

static int scale = 1, selected_count;
static char **selected;

#define CHECK(ok) \
  do { if (!(ok)) { fprintf(stderr, "wrong result, line %d\n", __LINE__); exit(1); } } while (0)

static inline void read_settings(int argc, char **argv) {
  selected = argv + 1, selected_count = argc - 1;
  if (getenv("SCALE")) scale = atoi(getenv("SCALE"));
  if (scale < 1) fputs("SCALE must be a positive integer\n", stderr), exit(2);
}

static inline int scaled(int n) { return n / scale ? n / scale : 1; }

static inline int is_selected(const char *row) {
  int wanted = selected_count == 0;
  for (int i = 0; i < selected_count; i++) wanted |= !strcmp(selected[i], row);
  return wanted;
}

static inline void print_row(const char *row, double value) {
  printf("%-18s %12.3f\n", row, value);
  fflush(stdout);
}

// Runs one region, and stops the program if no device took it.
static inline void start_device(void) {
  int on_host = 1;
#pragma omp target map(from : on_host)
  on_host = omp_is_initial_device();
  CHECK(!on_host);
}

static inline double microseconds(clockid_t clock) {
  struct timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static inline int by_value(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static inline double median(double *values, int count) {
  qsort(values, count, sizeof *values, by_value);
  return values[count / 2];
}

// Advances `state`, and returns a pseudo-random number below `limit`.
static inline int random_below(uint64_t *state, int limit) {
  *state = *state * 6364136223846793005u + 1442695040888963407u;
  return (*state >> 32) * limit >> 32;
}
