// A child of early_start.c that is built without OpenMP, and so has offramp only through a library.
// The C library then comes first, and offramp cannot intercept its functions.
// flags: -fno-openmp -Qunused-arguments -learly_region
#include "early_exits.h"

int library_region(int value);

int main(int argc, char **argv) {
  if (!strcmp(argv[1], "exit")) exit_during_start(argv[2], argv[3]);
  await_log("kernel on another");
  CHECK(library_region(1) == 2);
}
