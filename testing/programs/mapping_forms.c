// Items that are empty, wider than their mapping, or reached through a structure's pointers act on
// the right mapping. Where no action is right, the program stops and names the variable.
// devices: host cuda
// flags: -fopenmp-version=51 -gline-tables-only
#include "support/test.h"

static void empty_sections_count(void) {
  int v[8] = {1}, *p = v, *inside = v + 3;
#pragma omp target enter data map(to : p[0:8])
#pragma omp target exit data map(release : p[:0])
  CHECK(!present(v));

#pragma omp target enter data map(to : p[0:8])
#pragma omp target enter data map(present, alloc : inside[:0])
#pragma omp target exit data map(release : p[0:8])
  CHECK(present(v));
#pragma omp target enter data map(to : p[0:8])
#pragma omp target exit data map(delete : inside[:0])
  CHECK(!present(v));

  // The pointer lies before the mapping, and matches it through the section's base.
#pragma omp target enter data map(to : p[4:4])
#pragma omp target exit data map(release : p[:0])
  CHECK(!present(v + 4));
}

typedef struct { int n, *values; } Row;
#pragma omp declare mapper(Row r) map(r, r.values[ : r.n])

static void empty_sections_count_in_a_mapper(void) {
  int v[2] = {1, 2};
  Row row = {0, v};
#pragma omp target enter data map(to : v)
#pragma omp target enter data map(to : row)
#pragma omp target exit data map(release : v)
  CHECK(present(v));
#pragma omp target exit data map(release : row)
  CHECK(!present(v) && !present(&row));
}

int *global;

static void a_pointer_enters_with_its_array(void) {
  int v[4] = {1, 2, 3, 4}, seen = 0;
  global = v;
#pragma omp target enter data map(to : global, global[0:4])
  CHECK(present(&global));
  v[1] = -1;
#pragma omp target map(to : global) map(from : seen)
  seen = global[1];
#pragma omp target exit data map(release : global, global[0:4])
  CHECK(seen == 2 && !present(&global) && !present(v));
}

static void wider_items_reach_each_mapping(void) {
  int v[10] = {0};
#pragma omp target enter data map(to : v[1:2])
#pragma omp target enter data map(to : v[6:2])
  EACH(i, 10) v[i] = i;
#pragma omp target update to(v)
  CHECK(on_device(v + 1) == 1 && on_device(v + 7) == 7);
  EACH(i, 10) v[i] = -1;
#pragma omp target update from(v)
  CHECK(v[0] == -1 && v[2] == 2 && v[3] == -1 && v[6] == 6 && v[8] == -1);
#pragma omp target enter data map(to : v[6:2])
#pragma omp target exit data map(release : v)
  CHECK(!present(v + 1) && present(v + 6));
#pragma omp target enter data map(to : v[6:2])
#pragma omp target exit data map(delete : v)
  CHECK(!present(v + 6));

  struct { int first, second, unused[8]; } s = {1, 2};
#pragma omp target enter data map(to : s.first, s.second)
#pragma omp target exit data map(release : s)
  CHECK(!present(&s.first));
}

struct state { int *a, *b, steps; };

static void arrays_leave_apart(void) {
  int a[2] = {0}, b[2] = {0};
  struct state s = {a, b, 0};
#pragma omp target enter data map(to : s)
#pragma omp target enter data map(to : s.a[:2], s.b[:2])
#pragma omp target
  s.steps = 5;
#pragma omp target exit data map(release : s.a[:2])
#pragma omp target exit data map(release : s.b[:2])
#pragma omp target exit data map(from : s)
  CHECK(s.steps == 5 && s.a == a && !present(&s) && !present(a) && !present(b));
}

static void arrays_enter_apart(void) {
  int a[2] = {2, 3}, b[2] = {5, 7}, product = 0;
  struct state s = {a, b, 0};
#pragma omp target enter data map(to : s.a[:2])
#pragma omp target enter data map(to : s.b[:2])
  a[1] = b[1] = 0;
#pragma omp target map(to : s.a[:2], s.b[:2]) map(from : product)
  product = s.a[1] * s.b[1];
#pragma omp target exit data map(release : s.a[:2], s.b[:2])
  CHECK(product == 21 && !present(&s.a) && !present(&s.b) && !present(a) && !present(b));
}

static const int small_table[4] = {1, 2, 3, 4}, large_table[100000] = {[99999] = 9};

static int last_of(const int *table, int n, int change) {
  int *writable = (int *)table, last;
#pragma omp target map(writable[:n]) map(from : last)
  last = writable[n - 1] += change;
  return last;
}

static void constants_may_be_mapped_both_ways(void) {
  CHECK(last_of(small_table, COUNT(small_table), 0) == 4);
  CHECK(last_of(large_table, COUNT(large_table), 0) == 9);
}

static void changes_a_constant(void) { last_of(small_table, COUNT(small_table), 1); }

static void maps_a_null_section(void) {
  int *volatile unset = NULL, *forgotten = unset;
#pragma omp target enter data map(to : forgotten[0:4])
}

static void needs_two_mappings_at_once(void) {
  static int levels[4][64];
#pragma omp target enter data map(to : levels[2:1][:])
#pragma omp target enter data map(to : levels[1:1][:])
#pragma omp target
  levels[1][0] = levels[2][0];
}

static void aliases_enter_apart_and_leave_together(void) {
  EACH(round, 2) {
    int v[2] = {0}, *first = v, *second = v;
#pragma omp target enter data map(to : first[:2])
#pragma omp target enter data map(to : second[:2])
#pragma omp target exit data map(from : first[:2], second[:2])
    CHECK(present(v));
#pragma omp target exit data map(release : v)
  }
}

#define CHECK_STOPS(function, variable)                           \
  do {                                                            \
    struct child child = RUN(function);                           \
    CHECK_CHILD(child, stopped(child) && said(child, variable)); \
  } while (0)

int main(int argc, char **argv) {
  serve_child(argc, argv);
  empty_sections_count();
  empty_sections_count_in_a_mapper();
  a_pointer_enters_with_its_array();
  wider_items_reach_each_mapping();
  arrays_leave_apart();
  arrays_enter_apart();
  constants_may_be_mapped_both_ways();
  CHECK_STOPS(changes_a_constant, "writable");
  CHECK_STOPS(maps_a_null_section, "forgotten");
  CHECK_STOPS(needs_two_mappings_at_once, "levels");
  struct child told = RUN(aliases_enter_apart_and_leave_together);
  const char *warning = strstr(told.err, "offramp: warning: ");
  CHECK_CHILD(told, !told.status && warning && !strstr(warning + 1, "offramp: ") && said(told, "aliases"));
  return pass();
}
