// [lo:count:step] names lo, lo+step, ...; a strided update moves just those elements.
// Two dimensions, because clang 19 drops the stride of a 1-D section before the runtime sees it.
#include "support/test.h"

enum { R = 3, N = 24 };
#define EACH_CELL for (int r = 0; r < R; r++) for (int i = 0; i < N; i++)
int main(void) {
  int v[R][N], seen[R][N];
  EACH_CELL v[r][i] = -1;
#pragma omp target data map(to : v)
  {
#pragma omp target
    EACH_CELL v[r][i] = 100 * r + i;
    CHECK(v[0][0] == -1);
#pragma omp target update from(v[0:R][1:4:3])
    EACH_CELL CHECK(v[r][i] == (i % 3 == 1 && i <= 10 ? 100 * r + i : -1));
    EACH_CELL v[r][i] = -5;
#pragma omp target update to(v[1:2][2:3:5])
#pragma omp target map(from : seen)
    EACH_CELL seen[r][i] = v[r][i];
    EACH_CELL CHECK(seen[r][i] == (r >= 1 && i % 5 == 2 && i <= 12 ? -5 : 100 * r + i));
  }
  return pass();
}
