// A library that hides every GPU from a child of early_start.c.
// flags: -fno-openmp -Qunused-arguments
#include "early.h"

void before_offloading(void (*offload)(void)) {
  static char setting[64];
  snprintf(setting, sizeof setting, "%s=-1", visibility_variable());
  putenv(setting);
}
