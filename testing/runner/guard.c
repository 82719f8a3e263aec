// Preloaded into every program that the runner starts. It appends what it sees
// to the file that TEST_GUARD_LOG names, and leaves the verdict to the runner:
//
//   offramp PATH    a libomptarget that exports offramp_version is loaded
//   llvm PATH       any other libomptarget is loaded
//   plugin PATH     a plugin that exports offramp_plugin_version is loaded
//   other PATH      any other plugin is loaded
//   launch PID      the first region of this process ran on a device
//   fallback DEVICE a region that had to run on a device was left to the host
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

typedef int Launch(void *location, int64_t device, int teams, int threads, void *region, void *args);

static Launch *runtime_launch;
static atomic_bool launched;
static pthread_once_t searched = PTHREAD_ONCE_INIT;

static void log_line(const char *what, const char *detail) {
  const char *path = getenv("TEST_GUARD_LOG");
  int file = path ? open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600) : -1;
  if (file < 0) return;
  dprintf(file, "%s %s\n", what, detail);
  close(file);
}

static void log_number(const char *what, long long number) {
  char text[24];
  snprintf(text, sizeof text, "%lld", number);
  log_line(what, text);
}

enum { MAX_RUNTIMES = 16 };
typedef struct { int count; const char *paths[MAX_RUNTIMES]; } Runtimes;

static int collect(struct dl_phdr_info *object, size_t size, void *data) {
  Runtimes *found = data;
  if (strstr(object->dlpi_name, "/libomptarget.")) found->paths[found->count++] = object->dlpi_name;
  return found->count == MAX_RUNTIMES;
}

static void search(void) {
  Runtimes found = {0};
  dl_iterate_phdr(collect, &found);
  for (int i = 0; i < found.count; i++) {
    void *runtime = dlopen(found.paths[i], RTLD_LAZY | RTLD_NOLOAD);
    if (strstr(found.paths[i], "/libomptarget.rtl.")) {
      log_line(runtime && dlsym(runtime, "offramp_plugin_version") ? "plugin" : "other", found.paths[i]);
      continue;
    }
    log_line(runtime && dlsym(runtime, "offramp_version") ? "offramp" : "llvm", found.paths[i]);
    if (runtime && !runtime_launch) runtime_launch = (Launch *)dlsym(runtime, "__tgt_target_kernel");
  }
  dlerror();
}

// The search runs at start-up, for programs that launch nothing, and again at the first launch, for
// those that load their runtime late.
__attribute__((constructor)) static void at_start(void) { search(); }

static int ask(const char *name) {
  int (*function)(void) = (int (*)(void))dlsym(RTLD_DEFAULT, name);
  return function ? function() : 0;
}

// A program may name the initial device, or relax OMP_TARGET_OFFLOAD, on purpose.
static int may_run_on_host(int64_t device) {
  const char *policy = getenv("OMP_TARGET_OFFLOAD");
  if (!policy || strcasecmp(policy, "mandatory")) return 1;
  int devices = ask("omp_get_num_devices");
  if (device == -1) device = ask("omp_get_default_device");
  return devices > 0 && (device == devices || device == -1);
}

// Wraps the runtime's launch. A result other than zero makes the caller run the region's host
// version. The symbol has a non-default version, so the compiler's calls bind to it but dlsym does
// not find it.
__asm__(".symver watched_launch, __tgt_target_kernel@VERS1.0");
int watched_launch(void *location, int64_t device, int teams, int threads, void *region, void *args) {
  pthread_once(&searched, search);
  int declined = runtime_launch ? runtime_launch(location, device, teams, threads, region, args) : -1;
  if (declined && !may_run_on_host(device)) log_number("fallback", device);
  if (!declined && !launched && !atomic_exchange(&launched, 1)) log_number("launch", getpid());
  return declined;
}
