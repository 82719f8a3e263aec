// As early_workers.c, but no import says that it forks.
// flags: -fno-openmp -Qunused-arguments
#include "early.h"

#include <dlfcn.h>

void before_offloading(void (*offload)(void)) {
  run_workers((pid_t(*)(void))dlsym(dlopen("libc.so.6", RTLD_LAZY), "fork"), offload);
}
