// OMP_TARGET_OFFLOAD=disabled leaves only the host, OMP_DEFAULT_DEVICE picks the device, and a
// failed `present` check ends the program with a message that gives the host address (that last
// part is a usability demand, not the specification's).
// flags: -fopenmp-version=51
#include "support/test.h"

static void only_the_host(void) { CHECK(omp_get_num_devices() == 0 && device_kind() == FELL_BACK); }

static void maps_to_the_last_device(void) {
  int v[4] = {0}, last = omp_get_num_devices() - 1;
#pragma omp target enter data map(to : v)
  CHECK(omp_target_is_present(v, last) && (last == 0 || !omp_target_is_present(v, 0)));
}

static void updates_absent_data(void) {
  int v[4] = {0};
  printf("%lx", (unsigned long)v), fflush(stdout);
#pragma omp target update to(present : v)
}

int main(int argc, char **argv) {
  serve_child(argc, argv);
  char last[64];
  snprintf(last, sizeof last, "OMP_DEFAULT_DEVICE=%d", omp_get_num_devices() - 1);
  CHECK_SUCCEEDS(only_the_host, "OMP_TARGET_OFFLOAD=disabled");
  CHECK_SUCCEEDS(maps_to_the_last_device, last);
  struct child absent = RUN(updates_absent_data, "OMP_TARGET_OFFLOAD=mandatory");
  CHECK_CHILD(absent, stopped(absent) && *absent.out && said(absent, absent.out));
  return pass();
}
