// An exit runs to its end and keeps its status, whatever other threads and signal handlers do. The
// runtime's own threads take none of the program's signals.
// compilers: 19
// devices: host cuda
// library: slow_destructor
// flags: -lslow_destructor
#include "support/test.h"

#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/mman.h>
#include <time.h>

enum { CHOSEN_STATUS = 42 };

extern void (*last_work)(void);
static _Atomic int rounds, stop, stopped_working;
static pthread_t worker;
static sem_t done;

static void offload(void) {
  int v[64] = {1}, on_host = 1;
#pragma omp target map(tofrom : v, on_host)
  v[63] = v[0] + 1, on_host = omp_is_initial_device();
  CHECK(v[63] == 2 && !on_host);
}

static void *asks(void *unused) {
  for (;; rounds++) CHECK(omp_get_num_devices() > 0), usleep(1000);
}

// Once told to stop, it still has `left` regions to run.
static void *works(void *left) {
  while (!stop) offload(), rounds++;
  EACH(i, (intptr_t)left) offload();
  stopped_working = 1, sem_post(&done);
  return NULL;
}

static void start(void *(*function)(void *), intptr_t argument) {
  int before = rounds;
  CHECK(!pthread_create(&worker, NULL, function, (void *)argument));
  while (rounds < before + 3) usleep(100);
}

static void sleeps(void) { usleep(1200000); }
static void joins(void) { usleep(20000), stop = 1, pthread_join(worker, NULL); }
static void awaits(void) { usleep(20000), stop = 1, sem_wait(&done), pthread_join(worker, NULL); }
static void polls(void) {
  for (usleep(20000), stop = 1; !stopped_working;) usleep(1000);
  pthread_join(worker, NULL);
}

// The runtime learns from /proc what the exit waits for. Without that, each queued region is held a while.
static int queued(void) {
  prctl(PR_SET_DUMPABLE, 1), alarm(20);
  return access("/proc/thread-self/syscall", R_OK) ? 1 : 50;
}

static void slow_destructor(void) { last_work = sleeps, start(asks, 0), start(works, 0), exit(CHOSEN_STATUS); }
static void joining_destructor(void) { last_work = joins, start(works, queued()), exit(CHOSEN_STATUS); }
static void waiting_destructor(void) { last_work = awaits, start(works, queued()), exit(CHOSEN_STATUS); }
static void polling_destructor(void) { last_work = polls, start(works, 0), exit(CHOSEN_STATUS); }

// --- A thread that is inside a routine when the exit comes ---

static char *slow_page;
static _Atomic int in_copy, copy_began;

// The copy's read of the page faults, which keeps its thread inside the routine for a while.
static void delay_copy(int number) {
  in_copy = 1, copy_began = 1, usleep(20000);
  mprotect(slow_page, 4096, PROT_READ), in_copy = 0;
}

static void *copies(void *unused) {
  int device = omp_get_default_device();
  omp_target_memcpy(omp_target_alloc(4096, device), slow_page, 4096, 0, 0, device, omp_get_initial_device());
  for (;;) pause();
}

static void copy_has_left(void) { CHECK(!in_copy); }

static void exits_during_a_copy(void) {
  offload();
  slow_page = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  signal(SIGSEGV, delay_copy), last_work = copy_has_left;
  CHECK(!pthread_create(&worker, NULL, copies, NULL));
  while (!copy_began) {}
  exit(CHOSEN_STATUS);
}

// --- `exit` in a signal handler, at any point of a construct ---

static void nothing(void) {}
static void exit_now(int number) { exit(CHOSEN_STATUS); }

static void interrupted(void) {
  struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGINT};
  struct itimerspec soon = {.it_value.tv_nsec = 2000000};
  timer_t timer;
  offload();
  last_work = nothing, signal(SIGINT, exit_now), alarm(20);
  CHECK(!timer_create(CLOCK_MONOTONIC, &event, &timer) && !timer_settime(timer, 0, &soon, NULL));
  for (;;) offload();
}

// --- A signal that the program blocks after the runtime and the driver have started their threads ---

static void collects_its_own_signal(void) {
  int n = MIB, *a = calloc(n, sizeof *a), got = 0;
  // On a host device, the task sends the region to a thread of the runtime's.
#pragma omp task if (0)
#pragma omp target map(tofrom : a[0:n])
  a[n - 1] = omp_get_num_threads();
  sigset_t set;
  sigemptyset(&set), sigaddset(&set, SIGTERM), pthread_sigmask(SIG_BLOCK, &set, NULL);
  kill(getpid(), SIGTERM), usleep(50000);
  CHECK(!sigwait(&set, &got) && got == SIGTERM && a[n - 1] == 1);
}

static struct child finished(struct child child) {
  CHECK_CHILD(child, WIFEXITED(child.status) && WEXITSTATUS(child.status) == CHOSEN_STATUS);
  CHECK_CHILD(child, !strcmp(child.out, "finished\n") && !said(child, "error"));
  return child;
}

int main(int argc, char **argv) {
  sem_init(&done, 0, 0);
  serve_child(argc, argv);
  if (!on_offramp()) skip("LLVM's runtime tears down under running threads");
  CHECK_SUCCEEDS(collects_its_own_signal);
  finished(RUN(slow_destructor));
  finished(RUN(joining_destructor));
  finished(RUN(waiting_destructor));
  finished(RUN(polling_destructor));
  finished(RUN(exits_during_a_copy));
  // A GPU's driver may allocate within any call, and then no exit handler can be sure to.
  EACH(round, device_kind() == HOST_DEVICE ? 20 : 0) {
    finished(RUN(interrupted));
    CHECK(said(finished(RUN(interrupted, "OFFRAMP_PROFILE=on")), "offramp: profile of"));
  }
  return pass();
}
