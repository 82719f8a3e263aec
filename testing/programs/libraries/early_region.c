// A library with a region, for the children of early_start.c.
#include <omp.h>

int library_region(int value) {
#pragma omp target map(tofrom : value)
  value += !omp_is_initial_device();
  return value;
}
