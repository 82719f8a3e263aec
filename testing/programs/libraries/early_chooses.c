// A child of early_start.c that chooses its GPUs in `main`.
#include "early.h"

#include <omp.h>

int main(int argc, char **argv) {
  if (!strcmp(argv[1], "forced")) {
    read_clock();
    check_ready();
    return 0;
  }
  check_lazy();
  if (!strcmp(argv[1], "none")) {
    setenv(visibility_variable(), "-1", 1);
    CHECK(omp_get_num_devices() == 0);
    return 0;
  }
  if (driver_log()) setenv(visibility_variable(), "1", 1);
  // With a tool, it is libomp that first counts the devices, while it starts.
  CHECK(omp_get_max_threads() > 0 && omp_get_num_devices() == 1);
  read_clock();
  if (!strcmp(argv[1], "early")) check_ready();
  else CHECK(not_logged("gpu"));
  int on_host = 1;
#pragma omp target map(from : on_host)
  on_host = omp_is_initial_device();
  CHECK(!on_host);
}
