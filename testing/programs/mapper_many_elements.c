// Deep copy of a long array of structs (more mapper components than fit 16 bits)
// must be right and unmap every payload. bench/scale.c measures its cost.
#include "support/test.h"

enum { LEN = 2 };
struct Cell { int id; int *w; };
#pragma omp declare mapper(struct Cell c) map(c, c.w[0:LEN])
int main(void) {
  int dev = omp_get_default_device(), n = simulated() ? 300 : 25000;
  struct Cell *cells = malloc(n * sizeof *cells);
  int *pool = calloc(n * (LEN + 1), sizeof *pool);
  for (int i = 0; i < n; i++) {
    cells[i] = (struct Cell){i, pool + i * (LEN + 1)};
    cells[i].w[0] = 3 * i;
  }
#pragma omp target enter data map(to : cells[0:n])
#pragma omp target
  for (int i = 0; i < n; i++) cells[i].w[1] = cells[i].w[0] + cells[i].id++;
  for (int i = 0; i < n; i++) CHECK(cells[i].id == i && cells[i].w[1] == 0);
#pragma omp target exit data map(from : cells[0:n])
  for (int i = 0; i < n; i++) {
    CHECK(cells[i].w == pool + i * (LEN + 1));
    CHECK(cells[i].id == i + 1 && cells[i].w[1] == 4 * i);
    CHECK(!omp_target_is_present(cells[i].w, dev));
  }
  return pass();
}
