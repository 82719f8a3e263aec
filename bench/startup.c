// Microseconds from just before this process was started until its first region
// has finished: loading the runtime, starting the driver and loading the image.
// The parent gives its clock reading, in nanoseconds since 1970, in STARTED_AT.
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

int main(void) {
  int on_host = 1;
#pragma omp target map(from : on_host)
  on_host = omp_is_initial_device();
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  const char *started = getenv("STARTED_AT");
  if (on_host || !started) {
    fprintf(stderr, on_host ? "no device took the region\n" : "STARTED_AT is not set\n");
    return 1;
  }
  printf("startup %.3f\n", (now.tv_sec * 1000000000LL + now.tv_nsec - atoll(started)) / 1e3);
}
