// Whatever a mapper maps on entry is unmapped on exit; a leftover entry would serve
// stale data to the next object at that address.
#include "support/test.h"

struct Buf { int n; int *p; };
#pragma omp declare mapper(whole : struct Buf b) map(b, b.p[0:b.n])
int main(void) {
  int dev = omp_get_default_device(), store[8] = {0};
  struct Buf b = {8, store};
#pragma omp target map(mapper(whole), to : b)
  b.p[0] = 9;
  CHECK(store[0] == 0);
  CHECK(!omp_target_is_present(store, dev));
  int n = b.n = 4;
#pragma omp target map(mapper(whole), to : b) map(from : n)
  n = b.n;
  CHECK(n == 4); // not the 8 from the first region
  CHECK(!omp_target_is_present(&b, dev));
#pragma omp target map(mapper(whole), tofrom : b)
  b.p[1] = 4;
  CHECK(store[1] == 4 && b.p == store);
  CHECK(!omp_target_is_present(store, dev) && !omp_target_is_present(&b, dev));
  return pass();
}
