// Opens each module that its arguments name, and runs it. It is built without OpenMP.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
  for (int i = 1; i < argc; i++) {
    void *module = dlopen(argv[i], RTLD_NOW | (getenv("TEST_GLOBAL") ? RTLD_GLOBAL : RTLD_LOCAL));
    if (!module) return puts(dlerror()), 1;
    ((void (*)(void))dlsym(module, "run"))();
  }
}
