// The fb_nullify and fb_preserve modifiers choose what use_device_ptr gives for data that is not mapped.
// compilers: 23
// flags: -fopenmp-version=61
#include "support/test.h"

static int *or_null(int *pointer) {
  int *seen = pointer;
#pragma omp target data use_device_ptr(fb_nullify : pointer)
  seen = pointer;
  return seen;
}

static int *or_itself(int *pointer) {
  int *seen = NULL;
#pragma omp target data use_device_ptr(fb_preserve : pointer)
  seen = pointer;
  return seen;
}

// The pointer is in the same item as its section, whose start is then what the runtime looks up.
static void with_a_section(int *pointer) {
  int *host = pointer;
#pragma omp target data map(to : pointer[2:2]) use_device_ptr(fb_nullify : pointer)
  CHECK(pointer + 2 == omp_get_mapped_ptr(host + 2, omp_get_default_device()));
#pragma omp target data map(to : pointer[2:0]) use_device_ptr(fb_nullify : pointer)
  CHECK(pointer != host);
}

int main(void) {
  int data[4] = {0};
  CHECK(or_null(data) == NULL && or_itself(data) == data);
#pragma omp target data map(to : data)
  {
    int *copy = omp_get_mapped_ptr(data + 1, omp_get_default_device());
    CHECK(copy && copy != data + 1);
    CHECK(or_null(data + 1) == copy && or_itself(data + 1) == copy);
  }
  CHECK(or_null(data + 1) == NULL && or_null(NULL) == NULL);
  with_a_section(data);
  return pass();
}
