// An SPMD kernel over many teams, with arrays mapped in and out.
#include <omp.h>
#include <stdio.h>

enum { N = 10007 };
static float x[N], y[N];

int main(void) {
  for (int i = 0; i < N; i++) x[i] = i, y[i] = 2 * i;
  int on_host = 1;
#pragma omp target teams distribute parallel for map(to : x) map(tofrom : y, on_host)
  for (int i = 0; i < N; i++) {
    y[i] += 3 * x[i];
    if (i == 0) on_host = omp_is_initial_device();
  }
  if (on_host) return puts("the region ran on the host"), 1;
  for (int i = 0; i < N; i++)
    if (y[i] != 5 * i) return printf("y[%d] is %g\n", i, y[i]), 1;
  puts("ok");
}
