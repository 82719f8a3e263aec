// Several libraries share one mapping table, and each comes and goes with its own image. LLVM's
// runtime never unloads an image, so it fails every check from the first dlclose on.
// library: linked
// library: plugin
// flags: -llinked
#include "support/abi.h"

#include <dirent.h>
#include <pthread.h>

int double_all(int *v, int n);

struct plugin { void *handle; int (*deposit)(int amount, int *farewell); };

static struct plugin load(void) {
  void *handle = dlopen("libplugin.so", RTLD_NOW);
  if (!handle) fail(__FILE__, __LINE__, dlerror());
  return (struct plugin){handle, dlsym(handle, "deposit")};
}

static void unload(struct plugin plugin) {
  CHECK(!dlclose(plugin.handle) && !dlopen("libplugin.so", RTLD_NOW | RTLD_NOLOAD));
}

static void libraries_come_and_go_around_mapped_data(void) {
  int v[2] = {1, 2}, *farewell = pinned_ints(1);
#pragma omp target data map(tofrom : v)
  {
    CHECK(double_all(v, 2) == 1);
    struct plugin plugin = load();
    char *ballast = dlsym(plugin.handle, "ballast");
    CHECK(plugin.deposit(5, farewell) == 105 && present(ballast) && !*farewell);
    unload(plugin);
    CHECK(*farewell == 105 && !present(ballast));
    unload(load());
#pragma omp target
    v[1]++;
    CHECK(double_all(v, 2) == 2 && v[1] == 2);
  }
  CHECK(v[0] == 4 && v[1] == 10);
}

static void rounds_of_loading(int rounds) {
  EACH(round, rounds) {
    struct plugin plugin = load();
    CHECK(plugin.deposit(round, NULL) == 100 + round);
    unload(plugin);
  }
}

static long resident_bytes(void) {
  long pages = 0;
  FILE *statm = fopen("/proc/self/statm", "r");
  CHECK(statm && fscanf(statm, "%*d %ld", &pages) == 1 && !fclose(statm));
  return pages * getpagesize();
}

static int open_files(void) {
  DIR *folder = opendir("/proc/self/fd");
  int count = 0;
  while (readdir(folder)) count++;
  closedir(folder);
  return count;
}

static void reloading_does_not_grow(int rounds) {
  rounds_of_loading(rounds / 10);
  long bytes = resident_bytes();
  int files = open_files();
  rounds_of_loading(rounds);
  CHECK(resident_bytes() - bytes < 2 * MIB && open_files() == files);
}

static _Atomic int finished;

static void *keep_launching(void *unused) {
  for (int calls = double_all(NULL, 0); !finished;) CHECK(double_all(NULL, 0) == ++calls);
  return unused;
}

static void reloading_beside_launches(int rounds) {
  pthread_t thread;
  CHECK(!pthread_create(&thread, NULL, keep_launching, NULL));
  rounds_of_loading(rounds);
  finished = 1;
  pthread_join(thread, NULL);
}

int main(void) {
  libraries_come_and_go_around_mapped_data();
  reloading_does_not_grow(simulated() ? 50 : 1000);
  reloading_beside_launches(simulated() ? 5 : 50);
  return pass();
}
