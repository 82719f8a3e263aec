// A library with no offload code, whose destructor does what exit_with_threads.c asks of it.
// flags: --offload-host-only
#include <stdio.h>

void (*last_work)(void);

__attribute__((destructor)) static void finish(void) {
  if (last_work) last_work(), puts("finished");
}
