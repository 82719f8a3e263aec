// A library with a region, for the children of early_start.c.
#include "early.h"

#include <omp.h>

// This library has registered by now, but an executable with images of its own has not.
__attribute__((constructor)) static void on_load(void) {
  if (getenv("TEST_REGISTERS_LATER")) check_lazy();
}

int library_region(int value) {
#pragma omp target map(tofrom : value)
  value += !omp_is_initial_device();
  return value;
}
