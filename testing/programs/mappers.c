// Mappers, nested and under every construct. Whatever one maps must be unmapped again, which
// LLVM's runtime fails to do for the structure itself. The data is static so that such a
// leftover cannot affect the next check.
#include "support/test.h"

typedef struct { int n; int *v; } Vector;
#pragma omp declare mapper(Vector x) map(x, x.v[0:x.n])
#pragma omp declare mapper(input : Vector x) map(to : x, x.v[0:x.n])

typedef struct { int count; Vector *rows; Vector extra; } Table;
#pragma omp declare mapper(Table t) map(t.count, t.rows, t.rows[0:t.count], t.extra)

static void update_goes_through_the_mapper(void) {
  static int v[2] = {1, 2};
  static Vector x = {2, v};
#pragma omp target enter data map(to : x)
  v[1] = 20;
#pragma omp target update to(x)
#pragma omp target
  x.v[0] = x.v[1] + 1;
  CHECK(v[0] == 1 && present(v));
#pragma omp target update from(x)
  CHECK(v[0] == 21 && x.v == v);
#pragma omp target exit data map(release : x)
  CHECK(!present(v) && !present(&x));
}

static void counts_always_and_delete(void) {
  static int v[2][2] = {{1}, {2}};
  static Vector x[2] = {{2, v[0]}, {2, v[1]}};
#pragma omp target enter data map(to : x[0:2])
#pragma omp target enter data map(to : x[0:2])
#pragma omp target enter data map(to : x[0:2])
  v[1][0] = 5;
#pragma omp target exit data map(from : x[0:2])
  CHECK(v[1][0] == 5 && on_device(v[1]) == 2 && present(x));
  // Modifiers apply to each of the mapper's items (OpenMP 5.2, 5.8.3), though clang passes
  // them only with the array as a whole.
#pragma omp target map(always, tofrom : x[0:2])
  x[1].v[0]++;
  CHECK(v[1][0] == 6 && x[1].v == v[1]);
#pragma omp target exit data map(delete : x[0:2])
  CHECK(!present(x) && !present(v[0]) && !present(v[1]));
}

static void map_types_decay(void) {
  static int v[1] = {1};
  static Vector x = {1, v};
  int seen;
#pragma omp target map(mapper(input), tofrom : x) map(from : seen)
  seen = x.v[0]++, x.n = 0;
  CHECK(seen == 1 && v[0] == 1 && x.n == 1 && !present(v) && !present(&x));
}

static void empty_and_shared_payloads(void) {
  static int v[2];
  static Vector x[4] = {{2, v}, {0, NULL}, {2, v}, {1, v + 1}};
#pragma omp target map(tofrom : x[0:4])
  x[0].v[0] = 1, x[2].v[0] += 2, x[3].v[0] = x[1].v ? -1 : 4;
  CHECK(v[0] == 3 && v[1] == 4 && x[1].v == NULL && x[3].v == v + 1 && !present(v) && !present(x));
}

static void nested(void) {
  enum { TABLES = 2, ROWS = 3 };
  static int cells[TABLES][ROWS + 1][2];
  static Vector rows[TABLES][ROWS];
  static Table tables[TABLES];
  EACH(t, TABLES) {
    EACH(r, ROWS) rows[t][r] = (Vector){2, cells[t][r]};
    tables[t] = (Table){ROWS, rows[t], {2, cells[t][ROWS]}};
  }
  for (int round = 1; round <= 2; round++) {
    EACH(t, TABLES) EACH(r, ROWS + 1) cells[t][r][0] = round * (t + r);
#pragma omp target map(tofrom : tables[0:TABLES])
    EACH(t, TABLES) {
      EACH(r, tables[t].count) tables[t].rows[r].v[1] = tables[t].rows[r].v[0] + 1;
      tables[t].extra.v[1] = tables[t].extra.v[0] + 1;
    }
    EACH(t, TABLES) {
      CHECK(tables[t].rows == rows[t] && rows[t][1].v == cells[t][1] && tables[t].extra.v == cells[t][ROWS]);
      EACH(r, ROWS + 1) CHECK(cells[t][r][1] == round * (t + r) + 1 && !present(cells[t][r]));
      CHECK(!present(rows[t]) && !present(&tables[t]));
    }
  }
}

static void section_of_an_array(void) {
  static int v[4];
  static Vector x[4] = {{1, v}, {1, v + 1}, {1, v + 2}, {1, v + 3}};
#pragma omp target data map(tofrom : x[1:2])
  {
    CHECK(!present(v) && present(v + 1) && present(v + 2) && !present(v + 3));
#pragma omp target map(alloc : x[2:1])
    x[2].v[0] = 7;
    CHECK(v[2] == 0);
  }
  CHECK(v[2] == 7 && !present(v + 1) && !present(v + 2) && !present(x + 1));
}

// Thousands of small items in one construct, of every size up to 61 bytes.
typedef struct { int size; unsigned char *bytes; } Blob;
#pragma omp declare mapper(Blob b) map(b, b.bytes[0:b.size])

static void thousands_of_small_items(void) {
  enum { SLOT = 63, GAP = 0xEE };
  int n = simulated() ? 1100 : 4000;
  Blob *blobs = malloc(n * sizeof *blobs);
  unsigned char *pool = memset(malloc(n * SLOT), GAP, n * SLOT);
  EACH(i, n) {
    blobs[i] = (Blob){1 + i % 61, pool + i * SLOT};
    EACH(k, blobs[i].size) blobs[i].bytes[k] = i + k;
  }
#pragma omp target teams distribute parallel for map(tofrom : blobs[0:n])
  EACH(i, n) blobs[i].bytes[blobs[i].size - 1]++;
  EACH(i, n) {
    int size = 1 + i % 61;
    EACH(k, SLOT) CHECK(pool[i * SLOT + k] == (k < size ? (unsigned char)(i + k + (k == size - 1)) : GAP));
    CHECK(blobs[i].bytes == pool + i * SLOT && !present(blobs[i].bytes));
  }
}

int main(void) {
  update_goes_through_the_mapper();
  map_types_decay();
  empty_and_shared_payloads();
  section_of_an_array();
  nested();
  thousands_of_small_items();
  counts_always_and_delete();
  return pass();
}
