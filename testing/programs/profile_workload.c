// Work for the profiler to watch. `cargo xtask test --only profile` names one scene and reads what
// comes out; with no name it runs the first, unwatched.
// devices: host
// library: plugin
#include "support/test.h"

#include <pthread.h>
#include <signal.h>
#include <time.h>

enum { N = 256, THREADS = 3, ROUNDS = 4 };

static void add(int *data) {
#line 7 "a \"quoted\" \\ and\ttabbed é.c"
#pragma omp target map(tofrom : data[0 : N])
  data[0]++;
#line 18 "profile_workload.c"
}

static void *add_often(void *unused) {
  int data[N] = {0};
  EACH(round, ROUNDS) add(data);
  CHECK(data[0] == ROUNDS);
  return unused;
}

static void threads(void) {
  pthread_t threads[THREADS];
  EACH(t, THREADS) CHECK(!pthread_create(&threads[t], NULL, add_often, NULL));
  EACH(t, THREADS) CHECK(!pthread_join(threads[t], NULL));
  static int data[N];
#pragma omp target enter data map(to : data)
#pragma omp target nowait map(always, from : data)
  data[0] = 7;
#pragma omp taskwait
  CHECK(data[0] == 7);
}

static void add_times(int times) {
  int data[N] = {0};
  EACH(i, times) add(data);
}

static void reap(pid_t child) {
  int status;
  CHECK(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}

// Three processes, each known by its number of regions, and one that runs none.
static void family(void) {
  pid_t child = fork();
  if (!child) add_times(2), exit(0);
  reap(child);
  CHECK(!chdir("/"));
  add_times(1);
  const char *scenes[] = {"three", "idle"};
  EACH(i, COUNT(scenes)) {
    if (!(child = vfork())) execl("/proc/self/exe", "child", scenes[i], NULL), _exit(1);
    reap(child);
  }
}

static void three(void) { add_times(3); }
static void idle(void) {}

// The library's names have gone by the time of the report.
static void closed(void) {
  EACH(round, 2) {
    void *library = dlopen("libplugin.so", RTLD_NOW);
    CHECK(library && ((int (*)(int, int *))dlsym(library, "deposit"))(1, NULL) == 101 && !dlclose(library));
  }
}

static void killed(void) {
  add_times(1000);
  _exit(0);
}

// The signal comes at an arbitrary point of a construct, or of the profiler's own work.
static void until_signal(int number) {
  struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = number};
  struct itimerspec soon = {.it_value.tv_nsec = 3000000};
  timer_t timer;
  add_times(3);
  CHECK(!timer_create(CLOCK_MONOTONIC, &event, &timer) && !timer_settime(timer, 0, &soon, NULL));
  for (;;) add_times(1);
}

static void leave(int number) { exit(0); }
static void terminated(void) { signal(SIGTERM, SIG_DFL), until_signal(SIGTERM); }
static void interrupted(void) { signal(SIGINT, SIG_DFL), until_signal(SIGINT); }
static void exits_in_handler(void) { signal(SIGTERM, leave), until_signal(SIGTERM); }

static void (*earlier_handler)(int);
static void pass_on(int number) {
  if (earlier_handler != SIG_DFL) earlier_handler(number);
}

static void survives(void) {
  signal(SIGINT, SIG_IGN);
  add_times(1);
  earlier_handler = signal(SIGTERM, pass_on);
  raise(SIGINT), raise(SIGTERM);
  add_times(2);
}

static long peak_kib(void) {
  struct rusage usage;
  CHECK(!getrusage(RUSAGE_SELF, &usage));
  return usage.ru_maxrss;
}

// Each construct maps a range that none has before.
static void lengthy(void) {
  enum { HALF = 100000, ALLOWED_KIB = 2048 };
  int *data = malloc((2 * HALF + N) * sizeof *data);
  EACH(i, 2 * HALF + N) data[i] = i;
  EACH(i, HALF) add(data + i);
  long halfway = peak_kib();
  EACH(i, HALF) add(data + HALF + i);
  CHECK(peak_kib() - halfway < ALLOWED_KIB);
}

int main(int argc, char **argv) {
  if (argc < 2) return threads(), pass();
#define SCENE(name) \
  if (!strcmp(argv[1], #name)) return name(), 0
  SCENE(threads);
  SCENE(family);
  SCENE(three);
  SCENE(idle);
  SCENE(closed);
  SCENE(killed);
  SCENE(terminated);
  SCENE(interrupted);
  SCENE(exits_in_handler);
  SCENE(survives);
  SCENE(lengthy);
  return 2;
}
