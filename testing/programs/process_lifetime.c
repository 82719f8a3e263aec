// Starting late and ending at any moment: no crash, no hang, and the status that the program chose.
// library: plugin
#include "support/test.h"

#include <pthread.h>

enum { CHOSEN_STATUS = 42 };

static void offload(void) {
  int v[300] = {1};
#pragma omp target map(tofrom : v)
  v[299] = v[0] + 1;
  CHECK(v[299] == 2);
}

static void starts_no_driver(void) {
  CHECK(!dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD) && !dlopen("libhsa-runtime64.so.1", RTLD_LAZY | RTLD_NOLOAD));
  exit(CHOSEN_STATUS);
}

static void forks_before_first_use(void) {
  EACH(i, 2) if (!fork()) offload(), require_device(), exit(0);
  offload(), require_device();
  int status;
  EACH(i, 2) CHECK(wait(&status) > 0 && status == 0);
  exit(CHOSEN_STATUS);
}

static void leaves_everything_behind(void) {
  static int v[1000];
  int (*deposit)(int, int *) = dlsym(dlopen("libplugin.so", RTLD_NOW), "deposit");
#pragma omp target enter data map(to : v)
  CHECK(omp_target_alloc(MIB, omp_get_default_device()) && deposit(1, NULL) == 101);
  exit(CHOSEN_STATUS);
}

// The handler is older than anything that first use registers, so it runs after all of that.
static void offloads_in_an_exit_handler(void) {
  atexit(require_device);
  offload();
  exit(CHOSEN_STATUS);
}

static void first_use_is_in_an_exit_handler(void) {
  omp_get_max_threads();
  atexit(require_device);
  exit(CHOSEN_STATUS);
}

static void start(void *(*function)(void *), pthread_t *thread) { CHECK(!pthread_create(thread, NULL, function, NULL)); }

static void offload_as_the_thread_ends(void *unused) { offload(); }

// What a C++ thread_local's destructor uses. A pthread key's would run after libomp's own, which libomp does not survive.
int __cxa_thread_atexit_impl(void (*)(void *), void *, void *);
extern void *__dso_handle;

static void *offload_once(void *unused) {
  CHECK(!__cxa_thread_atexit_impl(offload_as_the_thread_ends, NULL, &__dso_handle));
  offload();
  return unused;
}

static void outlives_the_threads_that_offloaded(void) {
  pthread_t thread;
  EACH(i, 20) start(offload_once, &thread), pthread_join(thread, NULL);
  offload();
  exit(CHOSEN_STATUS);
}

static _Atomic int launches;

static void *offload_for_ever(void *unused) {
  for (;; launches++) offload();
}

static void *exit_soon(void *unused) {
  while (launches < 20) usleep(100);
  exit(CHOSEN_STATUS);
}

// LLVM's runtime often crashes in these three, as it tears down under the running threads.
static void exits_while_others_offload(void) {
  pthread_t thread;
  EACH(i, 3) start(offload_for_ever, &thread);
  exit_soon(NULL);
}

static void another_thread_exits(void) {
  pthread_t thread;
  start(exit_soon, &thread);
  offload_for_ever(NULL);
}

static void exits_with_deferred_work(void) {
  static int v[16];
  offload();
  EACH(i, COUNT(v)) {
#pragma omp target nowait map(tofrom : v[i:1])
    v[i]++;
  }
  exit(CHOSEN_STATUS);
}

static int starts_a_task_last;

// This runs after the driver's exit handler, as a task may that libomp is slow to start.
__attribute__((destructor)) static void start_a_task(void) {
  if (!starts_a_task_last) return;
#pragma omp target nowait
  {}
#pragma omp taskwait
}

static void a_task_begins_too_late(void) {
  offload();
  starts_a_task_last = 1;
  exit(CHOSEN_STATUS);
}

static void check_ends_quietly(struct child child) {
  CHECK_CHILD(child, WIFEXITED(child.status) && WEXITSTATUS(child.status) == CHOSEN_STATUS && !*child.err);
}

int main(int argc, char **argv) {
  serve_child(argc, argv);
  if (on_offramp()) check_ends_quietly(RUN(starts_no_driver));
  check_ends_quietly(RUN(forks_before_first_use));
  check_ends_quietly(RUN(leaves_everything_behind));
  check_ends_quietly(RUN(offloads_in_an_exit_handler));
  check_ends_quietly(RUN(first_use_is_in_an_exit_handler));
  check_ends_quietly(RUN(outlives_the_threads_that_offloaded));
  EACH(round, 2) {
    check_ends_quietly(RUN(exits_while_others_offload));
    check_ends_quietly(RUN(another_thread_exits));
    struct child child = RUN(exits_with_deferred_work);
    CHECK_CHILD(child, WIFEXITED(child.status) && WEXITSTATUS(child.status) == CHOSEN_STATUS);
    CHECK_CHILD(child, !*child.err || said(child, "is left out"));
  }
  if (on_offramp() && setting_is("TEST_DEVICE", "cuda")) {
    // The stand-in has an exit handler only if it has a log.
    struct child child = RUN(a_task_begins_too_late, "OFFRAMP_SIM_LOG=/dev/null");
    CHECK_CHILD(child, WIFEXITED(child.status) && WEXITSTATUS(child.status) == CHOSEN_STATUS && said(child, "is left out"));
  }
  return pass();
}
