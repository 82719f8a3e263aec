// Copying a whole struct, by update or by an always map, never overwrites an attached
// pointer: the device keeps its device address and the host keeps its host address.
#include "support/test.h"

struct Field { int step; double *data; int last; };
int main(void) {
  double a[4] = {1, 1, 1, 1}, got = 0;
  struct Field f = {0, a, 0};
#pragma omp target enter data map(to : f)
#pragma omp target enter data map(to : f.data[0:4])
  a[2] = -1;
  f.step = 5;
#pragma omp target update to(f)
#pragma omp target map(from : got)
  { got = f.data[2]; f.last = f.step; }
  CHECK(got == 1 && f.last == 0);
#pragma omp target update from(f)
  CHECK(f.data == a && f.last == 5);
  f.step = 6;
#pragma omp target map(always, tofrom : f) map(from : got)
  { got = f.data[2]; f.last = f.step; }
  CHECK(got == 1);
  CHECK(f.data == a);
  CHECK(f.last == 6);
  return pass();
}
