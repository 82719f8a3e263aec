// Translating host addresses, and what OpenMP 5.2 asks for when there is nothing to translate.
// flags: -fopenmp-version=51 -gline-tables-only
#include "support/test.h"

static void device_addresses_of_mapped_data(void) {
  int v[8] = {0}, *p = v + 2, *base = v, scalar = 0, device = omp_get_default_device();
  int *by_pointer, *by_address, *of_scalar;
#pragma omp target data map(tofrom : v, scalar)
  {
#pragma omp target data use_device_ptr(p) use_device_addr(v, scalar)
    by_pointer = p, by_address = &v[5], of_scalar = &scalar;
    CHECK(by_pointer == omp_get_mapped_ptr(v + 2, device) && by_address == by_pointer + 3 && by_pointer != p);
#pragma omp target is_device_ptr(by_address, of_scalar)
    *by_address = 5, *of_scalar = 6;
  }
  CHECK(v[5] == 5 && scalar == 6 && !present(v));
#pragma omp target data map(tofrom : base[4:2]) use_device_ptr(base)
#pragma omp target is_device_ptr(base)
  base[4] = 4;
  CHECK(v[4] == 4);
}

// 5.8.6: a pointer matches from the base address of a section up to its end. The address just past
// the end belongs to whatever comes next, so it keeps its value.
static void extended_address_range(void) {
  int v[16] = {0}, *base = v, *between = v + 2, *next = v + 8;
  uintptr_t seen;
#pragma omp target data map(tofrom : base[4:4])
#pragma omp target map(from : seen)
  base[4] = 1, between[5] = 2, seen = (uintptr_t)next;
  CHECK(v[4] == 1 && v[7] == 2 && seen == (uintptr_t)next);
}

// 5.8.6, 5.4.8 and 5.4.10: it keeps its value. Some LLVM releases make it null.
static void unmatched_pointer_keeps_its_value(void) {
  int v[4], *p = v, *null = NULL, *raw = omp_target_alloc(sizeof *raw, omp_get_default_device());
  uintptr_t seen[3];
#pragma omp target map(from : seen)
  seen[0] = (uintptr_t)p, seen[1] = (uintptr_t)null, seen[2] = (uintptr_t)raw;
  CHECK(seen[0] == (uintptr_t)v && seen[1] == 0 && seen[2] == (uintptr_t)raw);
#pragma omp target data use_device_ptr(raw, null)
  seen[0] = (uintptr_t)raw, seen[1] = (uintptr_t)null;
  CHECK(seen[0] == (uintptr_t)raw && seen[1] == 0);
#pragma omp target data use_device_addr(v)
  seen[0] = (uintptr_t)&v[1];
  CHECK(seen[0] == (uintptr_t)&v[1] && !present(v));
  omp_target_free(raw, omp_get_default_device());
}

static void absent_data_is_ignored(void) {
  int v[2] = {1, 2}, other[1] = {3}, *p = v, none = 0;
#pragma omp target enter data map(to : other, p[0:none])
  other[0] = 0;
#pragma omp target update to(v)
#pragma omp target update from(v, other)
  CHECK(other[0] == 3 && !present(v) && !omp_get_mapped_ptr(v, omp_get_default_device()));
#pragma omp target exit data map(delete : v)
#pragma omp target exit data map(always, from : v) map(release : other)
  CHECK(v[0] == 1 && v[1] == 2 && !present(other));
}

// Each prints the source line that the message must name.
#define NEXT_LINE_FAILS() (printf("lookups.c:%d", __LINE__ + 1), fflush(stdout))
static int culprit[8];

static void absent_in_region(void) {
  NEXT_LINE_FAILS();
#pragma omp target map(present, tofrom : culprit)
  culprit[0]++;
}

static void absent_on_exit(void) {
  NEXT_LINE_FAILS();
#pragma omp target exit data map(present, from : culprit)
}

static void partly_present_in_update(void) {
#pragma omp target enter data map(to : culprit[0:4])
  NEXT_LINE_FAILS();
#pragma omp target update from(present : culprit[2:4])
}

static void extends_a_mapping(void) {
#pragma omp target enter data map(to : culprit[2:4])
  NEXT_LINE_FAILS();
#pragma omp target enter data map(to : culprit[0:8])
}

// These are errors in the program, so no policy lets it go on.
static void check_stops(struct child child) {
  CHECK_CHILD(child, stopped(child));
  if (on_offramp()) CHECK_CHILD(child, said(child, "culprit") && said(child, child.out));
}

int main(int argc, char **argv) {
  serve_child(argc, argv);
  device_addresses_of_mapped_data();
  absent_data_is_ignored();
  unmatched_pointer_keeps_its_value();
  check_stops(RUN(absent_in_region, "OMP_TARGET_OFFLOAD=default"));
  check_stops(RUN(absent_on_exit));
  check_stops(RUN(partly_present_in_update));
  check_stops(RUN(extends_a_mapping));
  extended_address_range();
  return pass();
}
