// The RPC server exists only while an image with a client is loaded, serves its constructors and
// destructors, and sleeps between kernels.
// compilers: 19+
// devices: cuda amdgpu
// library: talker
#include "support/test.h"

#include <glob.h>

enum { CALLERS = 4 };

// What /proc says of the server's thread, or an empty string if there is none.
static const char *server_status(void) {
  static char status[4096];
  glob_t threads;
  CHECK(!glob("/proc/self/task/*/status", 0, NULL, &threads));
  int found = 0;
  for (size_t i = 0; i < threads.gl_pathc && !found; i++) {
    FILE *file = fopen(threads.gl_pathv[i], "r");
    if (!file) continue;
    status[fread(status, 1, sizeof status - 1, file)] = 0;
    fclose(file);
    found = strstr(status, "\tofframp-rpc\n") != NULL;
  }
  globfree(&threads);
  return found ? status : "";
}

static int server_is_gone(void) { return !*server_status(); }

// A thread that only naps would add to its count of context switches.
static int server_sleeps(void) {
  const char *status = server_status();
  if (!strstr(status, "(sleeping)")) return 0;
  long switches = atol(strchr(strstr(status, "voluntary_ctxt"), '\t'));
  usleep(20000);
  return switches == atol(strchr(strstr(server_status(), "voluntary_ctxt"), '\t'));
}

static int eventually(int (*holds)(void)) {
  for (int tries = 0; tries < 2000; tries++, usleep(10000))
    if (holds()) return 1;
  return 0;
}

static uint64_t negate(void *number) { return -*(int *)number; }

static void loads_twice(void) {
  require_device();
  CHECK(server_is_gone());
  EACH(round, 2) {
    void *library = dlopen("libtalker.so", RTLD_NOW);
    CHECK(library);
    uint64_t (*ask)(uint64_t, int) = dlsym(library, "ask");
    EACH(i, 3) CHECK(ask((uintptr_t)negate, i) == (uint64_t)-i);
    CHECK(eventually(server_sleeps));
    CHECK(!dlclose(library));
    puts("closed");
    CHECK(eventually(server_is_gone));
  }
}

static void calls_at_once(void) {
  uint64_t (*ask)(uint64_t, int) = dlsym(dlopen("libtalker.so", RTLD_NOW), "ask");
#pragma omp parallel for num_threads(CALLERS)
  EACH(i, 8 * CALLERS) CHECK(ask((uintptr_t)negate, i) == (uint64_t)-i);
  CHECK(eventually(server_sleeps));
}

static void dies(void) {
  require_device();
  ((void (*)(void))dlsym(dlopen("libtalker.so", RTLD_NOW), "die"))();
}

#define ROUND "constructed\nconstructed\ndestroyed\ndestroyed\nclosed\n"

int main(int argc, char **argv) {
  serve_child(argc, argv);
  struct child child = RUN(loads_twice);
  CHECK_CHILD(child, child.status == 0 && !strcmp(child.out, ROUND ROUND));
  CHECK_SUCCEEDS(calls_at_once);
  child = RUN(dies);
  CHECK_CHILD(child, stopped(child) && strstr(child.out, "last words\n"));
  return pass();
}
