// y = a * x + y on the default device. Nothing here is specific to offramp:
//
//   clang -O2 -fopenmp --offload-arch=sm_90 saxpy.c -o saxpy
//   offramp run ./saxpy
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>

int main(void) {
  int n = getenv("SCALE") ? (1 << 22) / atoi(getenv("SCALE")) : 1 << 22;
  float a = 2, *x = malloc(n * sizeof *x), *y = malloc(n * sizeof *y);
  for (int i = 0; i < n; i++) x[i] = i % 1000, y[i] = 1;

  int on_host = 1;
#pragma omp target map(from : on_host)
  on_host = omp_is_initial_device();
  if (on_host) {
    fprintf(stderr, "no device took the region\n");
    return 1;
  }

  double start = omp_get_wtime();
#pragma omp target teams distribute parallel for map(to : x[:n]) map(tofrom : y[:n])
  for (int i = 0; i < n; i++) y[i] += a * x[i];
  double took = omp_get_wtime() - start;

  for (int i = 0; i < n; i++) {
    if (y[i] != a * x[i] + 1) {
      fprintf(stderr, "y[%d] is %g, not %g\n", i, y[i], a * x[i] + 1);
      return 1;
    }
  }
  printf("saxpy of %d elements on device %d of %d: right, in %.2f ms with the copies\n", n,
         omp_get_default_device(), omp_get_num_devices(), took * 1e3);
  free(x), free(y);
}
