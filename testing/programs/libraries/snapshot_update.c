// A child of snapshot_sections.c. It stands for a program from LLVM's main branch between 22 and 23,
// whose kernels are still those of 22 but whose strided sections have lower bounds in bytes.
// flags: -Wl,--no-as-needed -lsnapshot_name
#include "../support/abi.h"

void __tgt_target_data_update_mapper(struct location *, int64_t, int, void **, void **, int64_t *, int64_t *, void **, void **);

// Updates grid[1:2][2:3:2] on the host, where each element has `size` bytes, and checks the result.
static void update(int size) {
  enum { ROWS = 24, COLUMNS = 8 };
  int row = COLUMNS * size;
  char *grid = memset(malloc(ROWS * row), 1, ROWS * row);
#pragma omp target enter data map(to : grid[0 : ROWS * row])
  memset(grid, 0, ROWS * row);
  uint64_t triples[][3] = {{row, 2, row}, {2 * size, 3, 2 * size}, {0, size, 1}, {0, -1, 0}};
  static struct location here = {{0}, ";unknown;unknown;0;0;;"};
  void *base = grid, *begin = triples;
  int64_t count = 3, type = MAP_FROM | 1ll << 44;
  __tgt_target_data_update_mapper(&here, DEFAULT_DEVICE, 1, &base, &begin, &count, &type, NULL, NULL);
  EACH(r, ROWS) EACH(c, COLUMNS) CHECK(grid[r * row + c * size] == ((r == 1 || r == 2) && c && c % 2 == 0));
}

int main(int argc, char **argv) {
  require_device();
  update(atoi(argv[1]));
}
