// What a program like Python opens, having linked no runtime itself. The `command` check runs it.
// flags: -shared -fPIC
#include <dlfcn.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>

static int runs_on_a_device(void) {
  int on_host = 1;
#pragma omp target map(from : on_host)
  on_host = omp_is_initial_device();
  return !on_host;
}

static void at_exit(void) { printf("at exit: %d\n", runs_on_a_device()); }

// Exit handlers run last to first, so a driver outlasts this one only if it has started by now.
__attribute__((constructor)) static void start(void) {
  printf("driver started: %d\n", dlopen("libhsa-runtime64.so.1", RTLD_LAZY | RTLD_NOLOAD) != NULL);
  atexit(at_exit);
}

void run(void) { printf("on one of %d devices: %d\n", omp_get_num_devices(), runs_on_a_device()); }
