// Each map type and modifier, and the reference counts behind them.
// flags: -fopenmp-version=51
#include "support/test.h"

static void only_the_outermost_map_copies(void) {
  int v[2] = {1, 1};
#pragma omp target data map(tofrom : v)
  {
    v[0] = 2;
#pragma omp target map(tofrom : v)
    v[1] = v[0] + 10;
    CHECK(v[1] == 1 && on_device(v + 1) == 11);
  }
  CHECK(v[0] == 1 && v[1] == 11 && !present(v));
}

static void always_copies_just_its_section(void) {
  int v[4] = {0};
#pragma omp target data map(to : v)
  {
    EACH(i, 4) v[i] = 5;
#pragma omp target map(always, to : v[1:2])
    v[1]++, v[2]++;
    CHECK(on_device(v) == 0 && on_device(v + 1) == 6 && on_device(v + 3) == 0 && v[1] == 5);
#pragma omp target exit data map(always, from : v[2:1])
    CHECK(v[1] == 5 && v[2] == 6 && v[3] == 5 && !present(v));
  }
}

static void release_counts_down_and_delete_removes(void) {
  int v[2] = {1, 1};
  EACH(i, 3) {
#pragma omp target enter data map(close, to : v)
    v[0]++;
  }
#pragma omp target exit data map(release : v)
#pragma omp target exit data map(from : v)
  CHECK(v[0] == 4 && on_device(v) == 1);
#pragma omp target enter data map(present, alloc : v)
#pragma omp target exit data map(delete : v[1:1])
  CHECK(v[0] == 4 && !present(v));
}

static void hold_outlasts_delete(void) {
  int v[1] = {1};
#pragma omp target data map(ompx_hold, tofrom : v)
  {
#pragma omp target exit data map(delete : v)
#pragma omp target exit data map(from : v)
#pragma omp target map(present, alloc : v)
    v[0] = 2;
    CHECK(v[0] == 1);
  }
  CHECK(v[0] == 2 && !present(v));
#pragma omp target data map(ompx_hold, tofrom : v)
  {
#pragma omp target enter data map(alloc : v)
  }
  CHECK(present(v));
#pragma omp target exit data map(release : v)
  CHECK(!present(v));
}

// OpenMP 5.2, 5.8.3: a count moves once per construct. LLVM counts each clause, and so skips copies.
static void clause_order_does_not_matter(void) {
  int v[4], *p = v, *alias = v;
  EACH(i, 4) v[i] = 100 + i;
#pragma omp target map(alloc : p[0:4]) map(tofrom : alias[0:4])
  p[0] += alias[1];
  CHECK(v[0] == 201 && !present(v));
#pragma omp target map(from : p[0:4]) map(alloc : alias[0:4]) map(to : p[0:4])
  p[1] += alias[0];
  CHECK(v[1] == 302 && !present(v));
#pragma omp target map(to : p[0:4]) map(from : alias[2:1])
  p[3] = alias[2] = p[1];
  CHECK(v[2] == 302 && v[3] == 103 && !present(v));

#pragma omp target enter data map(alloc : p[0:4]) map(to : alias[0:4])
  CHECK(on_device(v + 3) == 103);
#pragma omp target exit data map(release : v)
  CHECK(!present(v));

#pragma omp target enter data map(to : v)
#pragma omp target enter data map(to : v)
  v[0] = 0;
#pragma omp target exit data map(release : p[0:4]) map(from : alias[0:4])
  CHECK(present(v) && v[0] == 0);
#pragma omp target exit data map(release : p[0:4]) map(from : alias[0:4])
  CHECK(!present(v) && v[0] == 201);

#pragma omp target enter data map(to : v)
#pragma omp target enter data map(to : v)
  v[0] = 0;
#pragma omp target exit data map(from : p[0:4]) map(delete : alias[0:4])
  CHECK(!present(v) && v[0] == 201);
}

static void private_items_are_never_mapped(void) {
  struct { char c; double d; } pair = {3, 0.5};
  char odd[3] = {1, 2, 3};
  int big[3000], scratch[4] = {0}, sum = 0;
  float scalar = 1.5f;
  EACH(i, COUNT(big)) big[i] = i;
#pragma omp target data map(to : odd)
  {
    odd[2] = 30;
#pragma omp target firstprivate(odd, pair, big, scalar) private(scratch) map(from : sum)
    {
      scratch[3] = odd[2] + pair.c + big[COUNT(big) - 1];
      sum = scratch[3] + (int)(pair.d + scalar);
      odd[0] = pair.c = big[1] = scalar = 0;
    }
  }
  CHECK(sum == 30 + 3 + 2999 + 2 && odd[0] == 1 && pair.c == 3 && big[1] == 1 && !scratch[3] && !present(big));
}

static void implicit_maps(void) {
  int v[8] = {0}, scalar = 1;
#pragma omp target
  v[0] = ++scalar;
  CHECK(v[0] == 2 && scalar == 1);
#pragma omp target defaultmap(tofrom : scalar) defaultmap(to : aggregate)
  v[0] = ++scalar + 1;
  CHECK(v[0] == 2 && scalar == 2);
  // When part of an implicitly mapped array is present, only that part is mapped.
#pragma omp target data map(tofrom : v[2:3])
#pragma omp target
  v[3] = 7;
  CHECK(v[3] == 7 && !present(v + 3));
}

static void neighbours_stay_apart(void) {
  int v[8] = {0}, *low = v, *high = v + 4;
#pragma omp target data map(to : low[0:4]) map(tofrom : high[0:4])
#pragma omp target
  low[3] = high[0] = 1;
  CHECK(v[3] == 0 && v[4] == 1);
}

int main(void) {
  only_the_outermost_map_copies();
  always_copies_just_its_section();
  release_counts_down_and_delete_removes();
  hold_outlasts_delete();
  private_items_are_never_mapped();
  implicit_maps();
  neighbours_stay_apart();
  clause_order_does_not_matter();
  return pass();
}
