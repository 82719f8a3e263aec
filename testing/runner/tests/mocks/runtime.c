// The least that passes for a libomptarget. DECLINE=1 makes it hand every region back, and
// PLUGIN names a plugin to load.
#include <dlfcn.h>
#include <stdlib.h>

#ifdef OFFRAMP
const char *offramp_version(void) { return "mock"; }
#endif

__attribute__((constructor)) static void load_plugin(void) {
  if (getenv("PLUGIN")) dlopen(getenv("PLUGIN"), RTLD_NOW);
}

int omp_get_num_devices(void) { return getenv("DEVICES") ? atoi(getenv("DEVICES")) : 4; }
int omp_get_default_device(void) { return 0; }
int __tgt_target_kernel(void) { return getenv("DECLINE") ? -1 : 0; }
