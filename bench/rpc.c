// The cost of a host call from a kernel, beside a bare ping-pong through mapped host memory.
// Meaningful on a GPU: on a CPU device a host call is a plain function call.
// Arguments name the rows to run. Times are in microseconds.
#include <offramp/rpc.h>
#include <omp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void *llvm_omp_target_alloc_host(size_t size, int device);
void llvm_omp_target_free_host(void *pointer, int device);

// PONG is far enough from PING to be on another cache line.
enum { PING = 0, PONG = 32, TRIPS = 20000, REPEATS = 5, THREADS = 256, TEAMS = 4096, EACH = 4 };

static uint64_t increment(void *argument) { return *(uint64_t *)argument + 1; }

static void fail(const char *why) {
  fprintf(stderr, "rpc: %s\n", why);
  exit(1);
}

static void *answer_pings(void *mailboxes) {
  volatile uint64_t *box = mailboxes;
  for (uint64_t trip = 1; trip <= TRIPS; trip++) {
    while (box[PING] != trip) {}
    box[PONG] = trip;
  }
  return NULL;
}

// Each of these returns the seconds for one trip or call.

static double ping_pong(void) {
  int device = omp_get_default_device();
  uint64_t *mailboxes = llvm_omp_target_alloc_host(2 * PONG * sizeof *mailboxes, device);
  if (!mailboxes) fail("no mapped host memory");
  mailboxes[PING] = mailboxes[PONG] = 0;
  pthread_t host;
  if (pthread_create(&host, NULL, answer_pings, mailboxes)) fail("no thread");

  double start = omp_get_wtime();
#pragma omp target is_device_ptr(mailboxes)
  {
    volatile uint64_t *box = mailboxes;
    for (uint64_t trip = 1; trip <= TRIPS; trip++) {
      box[PING] = trip;
      while (box[PONG] != trip) {}
    }
  }
  double seconds = omp_get_wtime() - start;
  pthread_join(host, NULL);
  llvm_omp_target_free_host(mailboxes, device);
  return seconds / TRIPS;
}

// Each call's argument is the last one's result.
#define CHAINED_CALLS(name, words)                                                                 \
  static double name(void) {                                                                       \
    offramp_host_function function = OFFRAMP_HOST_FUNCTION(increment);                             \
    uint64_t count = 0;                                                                            \
    double start = omp_get_wtime();                                                                \
    _Pragma("omp target map(from : count)") {                                                      \
      uint64_t value = 0;                                                                          \
      for (int trip = 0; trip < TRIPS; trip++)                                                     \
        value = offramp_host_call(function, (uint64_t[words]){value}, words * sizeof value);       \
      count = omp_is_initial_device() ? 0 : value;                                                 \
    }                                                                                              \
    double seconds = omp_get_wtime() - start;                                                      \
    if (count != TRIPS) fail("a reply was wrong, or the region ran on the host");                  \
    return seconds / TRIPS;                                                                        \
  }

CHAINED_CALLS(small_call, 1)
CHAINED_CALLS(streamed_call, 6)

static double full_occupancy(void) {
  offramp_host_function function = OFFRAMP_HOST_FUNCTION(increment);
  int wrong = 0;
  double start = omp_get_wtime();
#pragma omp target teams distribute parallel for num_teams(TEAMS) thread_limit(THREADS)            \
    map(tofrom : wrong)
  for (int i = 0; i < TEAMS * THREADS; i++) {
    uint64_t value = i;
    for (int call = 0; call < EACH; call++)
      value = offramp_host_call(function, (uint64_t[]){value}, sizeof value);
    if (value != (uint64_t)i + EACH) {
#pragma omp atomic write
      wrong = 1;
    }
  }
  double seconds = omp_get_wtime() - start;
  if (wrong) fail("a reply was wrong");
  return seconds / ((double)TEAMS * THREADS * EACH);
}

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double (*measure)(void)) {
  double seconds[REPEATS];
  measure();
  for (int i = 0; i < REPEATS; i++) seconds[i] = measure();
  qsort(seconds, REPEATS, sizeof *seconds, ascending);
  return seconds[REPEATS / 2];
}

static int wanted(char **argv, const char *row) {
  for (char **name = argv + 1; *name; name++)
    if (!strcmp(*name, row)) return 1;
  return !argv[1];
}

int main(int argc, char **argv) {
  setvbuf(stdout, NULL, _IOLBF, 0);
  if (wanted(argv, "ping_pong")) printf("ping_pong %.3f\n", median(ping_pong) * 1e6);
  if (wanted(argv, "host_call")) printf("host_call %.3f\n", median(small_call) * 1e6);
  if (wanted(argv, "host_call_48")) printf("host_call_48 %.3f\n", median(streamed_call) * 1e6);
  if (wanted(argv, "call_rate")) printf("call_rate %.3f\n", 1e-6 / median(full_occupancy));
}
