// What the whole-program examples share.
#pragma once
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>

static inline void require(int holds, const char *otherwise) {
  if (holds) return;
  fprintf(stderr, "error: %s\n", otherwise);
  exit(1);
}

// SCALE=n divides the work by about n.
static inline int scale(void) {
  int n = getenv("SCALE") ? atoi(getenv("SCALE")) : 1;
  require(n > 0, "SCALE must be a positive integer");
  return n;
}

// Also keeps the driver's start-up out of the timing.
static inline void require_device(void) {
  int on_host = 1;
#pragma omp target map(from : on_host)
  on_host = omp_is_initial_device();
  require(!on_host, "no offload device is available");
}

static inline void report(const char *name, double seconds) { printf("%s %.0f\n", name, seconds * 1e6); }
