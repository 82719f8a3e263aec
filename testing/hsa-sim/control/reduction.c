// A reduction across more teams than the GPU holds at once: shuffles, LDS, barriers and atomics.
#include <omp.h>
#include <stdio.h>

enum { N = 20011 };

int main(void) {
  double sum = 0;
  int largest = 0, on_host = 0;
#pragma omp target teams distribute parallel for num_teams(40) reduction(+ : sum, on_host) reduction(max : largest)
  for (int i = 0; i < N; i++) {
    sum += i;
    if (i * 7 % N > largest) largest = i * 7 % N;
    on_host += omp_is_initial_device();
  }
  if (on_host) return puts("the region ran on the host"), 1;
  if (sum != N * (N - 1.0) / 2 || largest != N - 1) return printf("sum %g, largest %d\n", sum, largest), 1;
  puts("ok");
}
