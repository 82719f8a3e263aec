// Opens the module that its argument names, and runs it. It is built without OpenMP.
#include <dlfcn.h>
#include <stdio.h>

int main(int argc, char **argv) {
  void *module = dlopen(argv[1], RTLD_NOW);
  if (!module) return puts(dlerror()), 1;
  ((void (*)(void))dlsym(module, "run"))();
}
