// One list item in a `to` and a `from` clause of one construct acts as `tofrom`,
// in either order: its count moves once per construct, so it is 1 for both clauses.
#include "support/test.h"

enum { N = 64 };
int main(void) {
  int *v = malloc(N * sizeof *v);
  for (int i = 0; i < N; i++) v[i] = i;
#pragma omp target map(to : v[0:N])
  v[0] = -1;
  CHECK(v[0] == 0); // the device has its own copy
#pragma omp target map(to : v[0:N]) map(from : v[0:N])
  for (int i = 0; i < N; i++) v[i] += 100;
  for (int i = 0; i < N; i++) CHECK(v[i] == i + 100);
  for (int i = 0; i < N; i++) v[i] = 7 * i; // unlike anything a reused buffer holds
#pragma omp target map(from : v[0:N]) map(to : v[0:N])
  for (int i = 0; i < N; i++) v[i] += 1;
  for (int i = 0; i < N; i++) CHECK(v[i] == 7 * i + 1);
  CHECK(!omp_target_is_present(v, omp_get_default_device()));
  return pass();
}
