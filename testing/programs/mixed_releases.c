// Libraries from releases whose launches and strided sections differ work on the same data.
// compilers: 23
// library: earlier_release
// flags: -learlier_release
#include "support/test.h"

int release_of_library(void);
long add_and_sum(int *v, int n, int amount);
void fetch_two_rows(char (*grid)[7]);

static void launches_take_turns(void) {
  enum { N = 1000 };
  int v[N] = {0};
#pragma omp target data map(tofrom : v)
  EACH(round, 3) {
    CHECK(add_and_sum(v, N, 2) == N * (3 * round + 2));
    long sum = 0;
#pragma omp target teams distribute parallel for reduction(+ : sum)
    EACH(i, N) sum += ++v[i];
    CHECK(sum == N * (3 * round + 3));
  }
  EACH(i, N) CHECK(v[i] == 9);
}

static void each_section_has_its_own_form(void) {
  char grid[9][7];
  memset(grid, 1, sizeof grid);
#pragma omp target data map(to : grid)
  {
    memset(grid, 0, sizeof grid);
    fetch_two_rows(grid);
#pragma omp target update from(grid[6:2][1:3:2])
  }
  EACH(row, 9) EACH(column, 7) CHECK(grid[row][column] == (row / 2 % 2 && column % 2));
}

int main(void) {
  CHECK(release_of_library() < 23);
  launches_take_turns();
  each_section_has_its_own_form();
  return pass();
}
