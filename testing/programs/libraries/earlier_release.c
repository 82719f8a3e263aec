// A library from an earlier release of clang than the program that uses it.
// built-by: 19

int release_of_library(void) { return __clang_major__; }

// Adds `amount` to each element, and returns their sum.
long add_and_sum(int *v, int n, int amount) {
  long sum = 0;
#pragma omp target teams distribute parallel for map(tofrom : v[0:n]) reduction(+ : sum)
  for (int i = 0; i < n; i++) sum += v[i] += amount;
  return sum;
}

// Clang 23 would pass these very numbers for another section.
void fetch_two_rows(char (*grid)[7]) {
#pragma omp target update from(grid[2:2][1:3:2])
}
