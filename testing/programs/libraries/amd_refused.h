// A library with one kernel that offramp must refuse. Define its MODE, and any other variables of the
// image in EXTRA.
#include "../support/hand_made.h"

#ifdef KERNEL_CONVENTION
#pragma omp begin declare target
KERNEL(refused, (void *environment))
IN_IMAGE const uint16_t refused_wg_size = 256;
IN_IMAGE const uint8_t refused_exec_mode = MODE;
EXTRA
#pragma omp end declare target
#else
LIST_KERNEL(refused);
#endif

void launch_refused(void) {
#ifndef KERNEL_CONVENTION
  launch_with_values(&refused_region, (struct kernel_args){3}, 0, NULL);
#endif
#pragma omp target
  ;
}
