// Load, run, unload, repeat (a JIT-compiling Python front end). Each load is a fresh
// module, usually at the old address, so its device global starts from its initializer.
#include "support/test.h"

#include <fcntl.h>
#include <link.h>
#include <sys/mman.h>
#pragma omp begin declare target
int total = 100;
#pragma omp end declare target
static int add(int n) { // returns the device total of the module it lives in
  int r = 0;
#pragma omp target map(from : r)
  r = total += n;
  CHECK(total == 100); // the host copy never moves
#pragma omp target update from(total)
  CHECK(total == r);
  total = 100;
  return r;
}
// The library is a copy of this executable with its PIE flag cleared (glibc will not
// dlopen a PIE), so that the case stays one file and one build command.
static char *library_copy(void) {
  int in = open("/proc/self/exe", O_RDONLY), out = memfd_create("plugin", 0);
  size_t size = lseek(in, 0, SEEK_END);
  char *image = malloc(size), *path;
  CHECK(in >= 0 && out >= 0 && pread(in, image, size, 0) == (ssize_t)size);
  Elf64_Ehdr *eh = (void *)image;
  Elf64_Phdr *ph = (void *)(image + eh->e_phoff);
  for (int i = 0; i < eh->e_phnum; i++)
    if (ph[i].p_type == PT_DYNAMIC)
      for (Elf64_Dyn *d = (void *)(image + ph[i].p_offset); d->d_tag; d++)
        if (d->d_tag == DT_FLAGS_1) d->d_un.d_val &= ~DF_1_PIE;
  CHECK(write(out, image, size) == (ssize_t)size && asprintf(&path, "/proc/self/fd/%d", out) > 0);
  close(in);
  free(image);
  return path;
}
typedef int Entry(int);
static Entry *entry_in(void *lib) { // same offset as our own add()
  struct link_map *theirs, *ours;
  CHECK(lib && !dlinfo(lib, RTLD_DI_LINKMAP, &theirs) && !dlinfo(dlopen(NULL, RTLD_NOW), RTLD_DI_LINKMAP, &ours));
  return (Entry *)((char *)add - ours->l_addr + theirs->l_addr);
}
int main(void) {
  char *path = library_copy();
  for (int round = 1; round <= 8; round++) {
    void *lib = dlopen(path, RTLD_NOW);
    CHECK(entry_in(lib)(round) == 100 + round);
    CHECK(entry_in(lib)(round) == 100 + 2 * round);
    CHECK(!dlclose(lib));
    CHECK(!dlopen(path, RTLD_NOW | RTLD_NOLOAD)); // really gone
  }
  CHECK(add(1) == 101);
  return pass();
}
