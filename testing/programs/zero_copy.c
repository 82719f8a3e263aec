// Where an APU uses the host's memory in place without being asked to, mapped data is still present,
// and a global pointer still reaches its array.
// devices: amdgpu
// compilers: 19+
// flags: -fopenmp-version=51
#include "support/test.h"

#pragma omp begin declare target
int *global;
__attribute__((noinline)) static int through_global(void) { return global ? global[3] : -1; }
#pragma omp end declare target

static void maps_in_place(void) {
  int v[8] = {[3] = 42}, seen = 0;
  global = v;
#pragma omp target enter data map(to : global[0:8])
  int *copy = omp_get_mapped_ptr(v, omp_get_default_device());
  CHECK(present(v) && copy && (copy == v || !simulated()));
#pragma omp target map(from : seen) is_device_ptr(copy)
  seen = omp_is_initial_device() ? -1 : through_global() + copy[3];
#pragma omp target exit data map(release : global[0:8])
  CHECK(seen == 84 && !present(v));
}

int main(int argc, char **argv) {
  serve_child(argc, argv);
  require_device();
  char arch[64];
  snprintf(arch, sizeof arch, "OFFRAMP_SIM_ARCH=%s:xnack+", getenv("OFFRAMP_SIM_ARCH") ?: "gfx90a");
  CHECK_SUCCEEDS(maps_in_place, "OFFRAMP_SIM_APU=1", arch);
  return pass();
}
