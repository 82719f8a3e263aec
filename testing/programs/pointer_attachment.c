// Pointers are attached when OpenMP says so, and no copy in either direction disturbs one
// (OpenMP 5.2, 5.8.3 and 13.9). LLVM's runtime overwrites them on some `always` maps.
#include "support/test.h"

struct Pair { int before; int *a; int middle; int *b; int after; };

static int device_sum(struct Pair *pair) {
  int sum;
#pragma omp target map(from : sum)
  sum = pair->a[1] + pair->b[1];
  return sum;
}

static void copies_leave_attached_pointers_alone(void) {
  int a[2] = {0, 10}, b[2] = {0, 20};
  struct Pair pairs[3] = {{0}, {1, a, 2, b, 3}, {0}}, *pair = &pairs[1];
  char *bytes = (char *)pair;
#pragma omp target enter data map(to : pairs)
#pragma omp target enter data map(to : pairs[1].a[0:2])
#pragma omp target enter data map(to : pairs[1].b[0:2])
  a[1] = b[1] = -1;
#define INTACT (pair->a == a && pair->b == b && device_sum(pair) == 30)
  pair->middle = 4;
#pragma omp target update to(pairs)
  CHECK(INTACT && on_device(&pair->middle) == 4);
#pragma omp target update to(pairs[1].a)
  CHECK(INTACT);
#pragma omp target update from(pairs[1].b)
  CHECK(INTACT);
  pair->middle = 0;
#pragma omp target update from(pairs[1:2])
  CHECK(INTACT && pair->middle == 4);
  pair->after = 5;
#pragma omp target enter data map(always, to : pairs[0:2])
  CHECK(INTACT && on_device(&pair->after) == 5);
  pair->after = 0;
#pragma omp target exit data map(always, from : pairs)
  CHECK(INTACT && pair->after == 5);
  // From the middle of one pointer to the middle of the other.
#pragma omp target update to(bytes[11:16])
  CHECK(INTACT);
#pragma omp target update from(bytes[11:16])
  CHECK(INTACT);
  // `delete`, because before clang 22 mapping a member's pointee also counts for the structure.
#pragma omp target exit data map(delete : pairs)
  CHECK(pair->a == a && pair->b == b && !present(pairs));
#pragma omp target exit data map(from : a, b)
  CHECK(a[1] == 10 && b[1] == 20 && !present(a) && !present(b));
}

// LLVM's runtime remembers only the first attachment, and writes that pointer back to the host.
static void reattaches_to_new_storage(void) {
  static int buffers[3][2] = {{0, 1}, {0, 2}, {0, 3}};
  struct Pair pair = {0};
#pragma omp target enter data map(to : pair)
  EACH(i, 3) {
    pair.a = pair.b = buffers[i];
#pragma omp target enter data map(to : pair.a[0:2])
    int seen;
#pragma omp target map(from : seen)
    seen = pair.a[1]++;
    // The host pointer that is put back must be the latest.
#pragma omp target update from(pair)
    CHECK(seen == i + 1 && pair.a == buffers[i] && buffers[i][1] == i + 1);
#pragma omp target exit data map(from : pair.a[0:2])
    CHECK(buffers[i][1] == i + 2 && present(&pair));
  }
#pragma omp target exit data map(release : pair)
  CHECK(!present(&pair));
}

static void reattaches_when_only_the_device_address_changed(void) {
  int a[2] = {0}, others[4][2] = {{0}};
  struct Pair pair = {.a = a};
#pragma omp target data map(to : pair)
  EACH(i, 4) {
#pragma omp target map(tofrom : pair.a[0:2])
    pair.a[1]++;
    // Takes the device block that `a` has just given up.
#pragma omp target enter data map(to : others[i:1])
  }
  CHECK(a[1] == 4);
  EACH(i, 4) {
#pragma omp target exit data map(from : others[i:1])
    CHECK(others[i][1] == 0);
  }
}

static void attachment_ends_with_the_mapping(void) {
  int a[2] = {0};
  struct Pair pair = {.a = a};
#pragma omp target map(tofrom : pair, pair.a[0:2])
  pair.a[0] = 1;
  CHECK(pair.a == a && a[0] == 1);
#pragma omp target map(tofrom : pair)
  pair.a = NULL;
  CHECK(pair.a == NULL);
}

static void attaches_to_present_storage_and_to_sections(void) {
  int a[8] = {0}, b[8] = {0};
  struct Pair pair = {.a = a + 2, .b = b};
#pragma omp target data map(tofrom : a)
#pragma omp target map(to : pair, pair.a[0:0]) map(tofrom : pair.b[5:2])
  pair.a[1] = 1, pair.b[6] = 2;
  CHECK(a[3] == 1 && b[6] == 2 && !present(a) && !present(b + 5));
}

static void table_of_pointers(void) {
  enum { ROWS = 40 };
  int cells[ROWS][2] = {{0}}, **rows = malloc(ROWS * sizeof *rows);
  EACH(r, ROWS) rows[r] = cells[ROWS - 1 - r];
#pragma omp target enter data map(to : rows[0:ROWS])
  EACH(r, ROWS) {
#pragma omp target enter data map(to : rows[r][0:2])
  }
#pragma omp target update to(rows[0:ROWS])
#pragma omp target
  EACH(r, ROWS) rows[r][1] = r + 1;
  CHECK(cells[0][1] == 0);
  EACH(r, ROWS) {
#pragma omp target exit data map(from : rows[r][0:2])
  }
#pragma omp target exit data map(from : rows[0:ROWS])
  EACH(r, ROWS) CHECK(rows[r] == cells[ROWS - 1 - r] && rows[r][1] == r + 1 && !present(rows[r]));
  CHECK(!present(rows));
  free(rows);
}

#pragma omp begin declare target
int *global;
static void bump_global(void) { global[1]++; }
#pragma omp end declare target

static void global_pointer(void) {
  int a[2] = {0, 1};
  global = a;
#pragma omp target data map(tofrom : global[0:2])
  {
#pragma omp target update to(global)
#pragma omp target
    bump_global();
#pragma omp target update from(global)
    CHECK(global == a && a[1] == 1);
  }
  CHECK(a[1] == 2);
}

int main(void) {
  reattaches_to_new_storage();
  reattaches_when_only_the_device_address_changed();
  attachment_ends_with_the_mapping();
  attaches_to_present_storage_and_to_sections();
  table_of_pointers();
  global_pointer();
  copies_leave_attached_pointers_alone();
  return pass();
}
