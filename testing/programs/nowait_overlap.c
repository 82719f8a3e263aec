// `nowait` regions really run beside the host and beside each other, and `depend` orders them.
// Overlap is shown by meetings in pinned memory, which never end without it.
#include "support/abi.h"

// Marks seat `me`, then waits until all are marked.
static void meet_on_the_device(volatile int *seats, int me, int count) {
#pragma omp target nowait is_device_ptr(seats)
  {
    seats[me] = 1;
    EACH(i, count) while (!seats[i]) {}
  }
}

static void meeting_of(int regions) {
  volatile int *seats = pinned_ints(regions + 1);
  EACH(me, regions) meet_on_the_device(seats, me, regions + 1);
  EACH(i, regions) while (!seats[i]) usleep(100);
  seats[regions] = 1;
#pragma omp taskwait
}

static void three_regions_meet(void) { meeting_of(3); }

// While one kernel runs, another is launched for the first time, and its data is updated.
static void nothing_waits_for_a_running_kernel(void) {
  volatile int *seats = pinned_ints(2);
  int shared[1] = {1};
#pragma omp target nowait is_device_ptr(seats) map(to : shared)
  for (seats[0] = shared[0]; !seats[1];) {}
  while (!seats[0]) usleep(100);
#pragma omp target update to(shared)
#pragma omp target is_device_ptr(seats)
  seats[1] = 1;
#pragma omp taskwait
}

// Far more regions are ready than the device can run. Their streams are counted at the end.
static void many_regions_are_held_up(void) {
  enum { REGIONS = 300 };
  volatile int *gate = pinned_ints(1);
  EACH(i, REGIONS) {
#pragma omp target nowait is_device_ptr(gate)
    while (!*gate) {}
  }
  usleep(300000);
  *gate = 1;
#pragma omp taskwait
}

static void diamond_of_dependences(void) {
  int a = 0, b = 0, c = 0, d = 0;
#pragma omp parallel num_threads(2)
#pragma omp single
  {
#pragma omp task depend(out : a) shared(a)
    usleep(10000), a = 1;
#pragma omp target nowait depend(in : a) depend(out : b) map(to : a) map(from : b)
    b = a + 10;
#pragma omp target nowait depend(in : a) depend(out : c) map(to : a) map(from : c)
    c = a + 100;
#pragma omp target depend(in : b, c) map(to : b, c) map(from : d)
    d = b + c;
    CHECK(d == 112);
  }
}

// A dependent task starts only when the copy back has landed.
static void successor_sees_the_whole_copy(int n) {
  int *v = calloc(n, sizeof *v);
#pragma omp taskgroup
  for (int round = 1; round <= 3; round++) {
#pragma omp target nowait depend(inout : v[0]) map(tofrom : v[0:n])
    v[0]++, v[n - 1]++;
#pragma omp task depend(inout : v[0])
    CHECK(v[0] == round && v[n - 1] == round && !present(v));
  }
  free(v);
}

// A scalar, because clang hands the runtime the original of a firstprivate array, not the task's copy.
static void firstprivate_is_taken_at_the_construct(void) {
  enum { JOBS = 100 };
  int results[JOBS] = {0}, *out = results;
  EACH(job, JOBS) {
    int input = 3 * job;
#pragma omp target nowait firstprivate(input) map(from : out[job:1])
    out[job] = input + job;
  }
#pragma omp taskwait
  EACH(job, JOBS) CHECK(results[job] == 4 * job);
}

// The regions race to map, fill and unmap one table.
static void deferred_regions_share_data(void) {
  enum { JOBS = 64, N = 5000 };
  static int table[N];
  int results[JOBS] = {0}, *out = results;
  EACH(i, N) table[i] = i;
#pragma omp parallel for num_threads(4)
  EACH(job, JOBS) {
#pragma omp target nowait map(to : table) map(from : out[job:1])
    out[job] = table[N - 1 - job];
  }
  EACH(job, JOBS) CHECK(results[job] == N - 1 - job);
  CHECK(!present(table));
}

int main(int argc, char **argv) {
  serve_child(argc, argv);
  diamond_of_dependences();
  successor_sees_the_whole_copy(simulated() ? MIB / 4 : 4 * MIB);
  firstprivate_is_taken_at_the_construct();
  deferred_regions_share_data();
  CHECK_SUCCEEDS(three_regions_meet);
  if (on_offramp()) CHECK_SUCCEEDS(nothing_waits_for_a_running_kernel);
  if (on_offramp() && simulated() && device_kind() == CUDA) {
    struct child counted = RUN(many_regions_are_held_up, "OFFRAMP_SIM_COUNTS=/dev/stdout");
    const char *streams = strstr(counted.out, "live_streams ");
    CHECK_CHILD(counted, !counted.status && streams && atoi(strchr(streams, ' ')) < 120);
  }
  // With fewer helper threads than regions, only libomp's asynchronous handle lets them meet.
  if (device_kind() != HOST_DEVICE) CHECK_SUCCEEDS(three_regions_meet, "LIBOMP_NUM_HIDDEN_HELPER_THREADS=2");
  return pass();
}
