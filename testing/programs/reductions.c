// Team reductions. Each launch needs a buffer of its own size and counters that start at zero,
// also when many host threads launch at once.
// env: KMP_TEAMS_THREAD_LIMIT=256
#include "support/test.h"

static void one_sum(int n) {
  long sum = 7;
#pragma omp target teams distribute parallel for reduction(+ : sum)
  EACH(i, n) sum += i;
  CHECK(sum == 7 + (long)n * (n - 1) / 2);
}

static void several_types(int n) {
  double halves = 0;
  float largest = -1;
  short smallest = 999;
  unsigned char bits = 0;
#pragma omp target teams distribute parallel for reduction(+ : halves) reduction(max : largest) \
    reduction(min : smallest) reduction(| : bits)
  EACH(i, n) {
    halves += 0.5, bits |= 1 << i % 7;
    if (i > largest) largest = i;
    if (i % 100 - 50 < smallest) smallest = i % 100 - 50;
  }
  CHECK(halves == n / 2.0 && largest == n - 1 && smallest == -50 && bits == 0x7F);
}

typedef struct { long count[5]; } Histogram;
#pragma omp begin declare target
static void merge(Histogram *into, const Histogram *from) { EACH(k, 5) into->count[k] += from->count[k]; }
#pragma omp end declare target
#pragma omp declare reduction(merge : Histogram : merge(&omp_out, &omp_in)) initializer(omp_priv = (Histogram){{0}})

static void user_defined(int n) {
  Histogram histogram = {{0}};
#pragma omp target teams distribute parallel for reduction(merge : histogram)
  EACH(i, 5 * n) histogram.count[i % 5]++;
  EACH(k, 5) CHECK(histogram.count[k] == n);
}

// Past 1,024 teams, the device runtime uses the slots of its buffer more than once.
static void given_teams(int teams) {
  int count = 0;
#pragma omp target teams distribute parallel for num_teams(teams) thread_limit(64) reduction(+ : count)
  EACH(i, teams * 64) count++;
  CHECK(count == teams * 64);
}

// The geometry is deterministic. libomp combines the host device's teams in any order.
static void rounding_repeats(int n) {
  float sums[3];
  EACH(round, 3) {
    float sum = 0;
#pragma omp target teams distribute parallel for reduction(+ : sum)
    EACH(i, n) sum += (i % 1000) * 0.001f;
    sums[round] = sum;
  }
  CHECK(sums[0] > 0 && sums[1] == sums[0] && sums[2] == sums[0]);
}

// On LLVM's host device libomp aborts here, because the regions do not start as new initial threads.
static void from_many_threads(int n, int rounds) {
#pragma omp parallel for num_threads(8)
  EACH(t, 8) EACH(round, rounds) one_sum(n + t), several_types(n + round), user_defined(n / 5 + t);
}

static void deferred(int n) {
  long sums[6] = {0};
  EACH(k, 6) {
    long *sum = sums + k;
#pragma omp target teams distribute parallel for nowait map(tofrom : sum[0:1]) reduction(+ : sum[0:1])
    EACH(i, n) sum[0] += k;
  }
#pragma omp taskwait
  EACH(k, 6) CHECK(sums[k] == (long)k * n);
}

int main(void) {
#ifndef __OPTIMIZE__
  if (__clang_major__ >= 22 && device_kind() == AMDGPU) skip("unoptimised, it exhausts the device runtime's heap of 1 MiB");
#endif
  int gpu = device_kind() != HOST_DEVICE, large = simulated() ? 5003 : 1000003;
  // First, since before release 19 libomp breaks if its helper threads start while it has idle ones.
  deferred(simulated() ? 300 : 5000);
  one_sum(0), one_sum(1), one_sum(large);
  several_types(large);
  user_defined(large / 5);
  given_teams(1), given_teams(3);
  if (gpu && !simulated()) given_teams(1024), given_teams(2500);
  if (gpu) rounding_repeats(large);
  from_many_threads(simulated() ? 300 : 5000, simulated() ? 1 : 10);
  return pass();
}
