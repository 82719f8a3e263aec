// How an OpenMP offload runtime's cost grows with the number of mappings. Prints "row value" and
// exits non-zero on a wrong result. Arguments select rows; SCALE=n divides the work.
//
//   lookup_N           microseconds to map and release one present item, among N live mappings
//   deep_copy_N        microseconds per element to copy N structures in and out through a mapper
//   bytes_per_mapping  resident host memory per live mapping, the host device's copy included
#include "bench.h"
#include <unistd.h>

enum { BATCHES = 5 };

static void report(const char *name, double (*row)(int), int n) {
  if (is_selected(name)) print_row(name, row(n));
}

static void map_each(long *items, int n) {
  for (int i = 0; i < n; i++) {
#pragma omp target enter data map(alloc : items[i:1])
  }
}

static void release_each(long *items, int n) {
  for (int i = 0; i < n; i++) {
    CHECK(omp_target_is_present(items + i, omp_get_default_device()));
#pragma omp target exit data map(release : items[i:1])
    CHECK(!omp_target_is_present(items + i, omp_get_default_device()));
  }
}

static double resident_bytes(void) {
  long pages;
  FILE *statm = fopen("/proc/self/statm", "r");
  CHECK(statm && fscanf(statm, "%*d %ld", &pages) == 1);
  fclose(statm);
  return (double)pages * sysconf(_SC_PAGESIZE);
}

// The items are never touched, so they add nothing themselves.
static double bytes_per_mapping(int n) {
  long *items = malloc(n * sizeof *items);
  double before = resident_bytes();
  map_each(items, n);
  double grown = resident_bytes() - before;
  release_each(items, n);
  free(items);
  return grown / n;
}

// Items are picked at random, so that remembering the last one gains nothing.
static double lookup(int n) {
  int reps = scaled(100000);
  long *items = malloc(n * sizeof *items);
  uint64_t random = 1;
  double us[BATCHES];
  map_each(items, n);
  for (int b = 0; b < BATCHES; b++) {
    double start = omp_get_wtime();
    for (int r = 0; r < reps; r++) {
      int i = random_below(&random, n);
#pragma omp target enter data map(to : items[i:1])
#pragma omp target exit data map(release : items[i:1])
    }
    us[b] = (omp_get_wtime() - start) * 1e6 / reps;
  }
  release_each(items, n);
  free(items);
  return median(us, BATCHES);
}

typedef struct { int n; double *values; } Row;
#pragma omp declare mapper(Row r) map(r, r.values[:r.n])

// Stops repeating after a few seconds: one pass can take a slow runtime minutes.
static double deep_copy(int n) {
  enum { VALUES = 4, PATIENCE_SECONDS = 3 };
  Row *rows = malloc(n * sizeof *rows);
  for (int i = 0; i < n; i++) rows[i] = (Row){VALUES, calloc(VALUES, sizeof(double))};
  double us[BATCHES], begun = omp_get_wtime();
  int passes = 0;
  do {
    double start = omp_get_wtime();
#pragma omp target teams distribute parallel for map(tofrom : rows[:n])
    for (int i = 0; i < n; i++) rows[i].values[i % VALUES]++;
    us[passes++] = (omp_get_wtime() - start) * 1e6 / n;
  } while (passes < BATCHES && omp_get_wtime() - begun < PATIENCE_SECONDS);
  // Nothing is freed: LLVM's runtime leaves mappings behind, which would spoil the next row.
  for (int i = 0; i < n; i++) CHECK(rows[i].values[i % VALUES] == passes);
  return median(us, passes);
}

int main(int argc, char **argv) {
  read_settings(argc, argv);
  start_device();

  // First, while the heap holds no freed memory that would hide the growth.
  report("bytes_per_mapping", bytes_per_mapping, scaled(1000000));
  report("lookup_10", lookup, 10);
  report("lookup_10k", lookup, scaled(10000));
  report("lookup_1m", lookup, scaled(1000000));
  report("deep_copy_1k", deep_copy, scaled(1000));
  report("deep_copy_10k", deep_copy, scaled(10000));
  report("deep_copy_100k", deep_copy, scaled(100000));
  report("deep_copy_1m", deep_copy, scaled(1000000));
}
