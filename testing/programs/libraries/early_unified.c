// A child of early_start.c that requires unified shared memory.
#include "early.h"

#pragma omp requires unified_shared_memory

int global = 1;
#pragma omp declare target link(global)

int main(int argc, char **argv) {
  read_clock();
  if (!strcmp(argv[1], "unused")) return 0;
  if (!strcmp(argv[1], "ready")) check_ready();
  int *unmapped = calloc(1, sizeof *unmapped);
  global = 7;
#pragma omp target
  *unmapped = global;
  CHECK(*unmapped == 7);
}
