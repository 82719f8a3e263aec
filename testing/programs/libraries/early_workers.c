// A library that forks workers for a child of early_start.c.
// flags: -fno-openmp -Qunused-arguments
#include "early.h"

void before_offloading(void (*offload)(void)) { run_workers(fork, offload); }
