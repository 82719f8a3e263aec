// The least that passes for a libomptarget. DECLINE=1 makes it hand every region back.
#include <stdlib.h>

#ifdef OFFRAMP
const char *offramp_version(void) { return "mock"; }
#endif

int omp_get_num_devices(void) { return getenv("DEVICES") ? atoi(getenv("DEVICES")) : 4; }
int omp_get_default_device(void) { return 0; }
int __tgt_target_kernel(void) { return getenv("DECLINE") ? -1 : 0; }
