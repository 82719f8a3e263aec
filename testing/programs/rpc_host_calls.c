// A kernel at full occupancy makes a million host calls from divergent lanes, and a second mixes
// argument sizes. Every reply is right, and the host runs each call once.
// compilers: 19+
#include <offramp/rpc.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { THREADS = 256, LONG_WORDS = 12 };

static uint64_t calls_served;

// Uses all 64 bits of its argument and its result.
static inline uint64_t mix(uint64_t x) { return (x ^ x >> 29) * 0x9e3779b97f4a7c15u + 1; }

static uint64_t fold(const uint64_t *words, int count) {
  __atomic_fetch_add(&calls_served, 1, __ATOMIC_RELAXED);
  uint64_t sum = 0;
  for (int i = 0; i < count; i++) sum = mix(sum + words[i]);
  return sum;
}

static uint64_t flip_bits(void *number) {
  __atomic_fetch_add(&calls_served, 1, __ATOMIC_RELAXED);
  return ~(uint64_t)*(int *)number;
}

static uint64_t fold_one(void *words) { return fold(words, 1); }
static uint64_t fold_three(void *words) { return ~fold(words, 3); }
static uint64_t fold_long(void *words) { return fold(words, LONG_WORDS); }

int main(void) {
  const char *device = getenv("TEST_DEVICE");
  int small = getenv("TEST_SIMULATED") != NULL, cpu = device && !strcmp(device, "host");
  int calls = small ? 1024 : cpu ? 16384 : 1 << 20, teams = cpu ? 2 : calls / THREADS;
  offramp_host_function flip = OFFRAMP_HOST_FUNCTION(flip_bits);
  offramp_host_function one = OFFRAMP_HOST_FUNCTION(fold_one);
  offramp_host_function three = OFFRAMP_HOST_FUNCTION(fold_three);
  offramp_host_function longer = OFFRAMP_HOST_FUNCTION(fold_long);
  char *right = calloc(calls, 1);

  // Simple enough to fit the 32 registers that full occupancy allows on NVIDIA GPUs.
#pragma omp target teams distribute parallel for num_teams(teams) thread_limit(THREADS)            \
    map(tofrom : right[0 : calls])
  for (int i = 0; i < calls; i++) {
    // The lanes of a wave make their calls in different turns.
#pragma nounroll
    for (int turn = 0; turn < 4; turn++) {
      if ((i * 2654435761u) >> 30 != (unsigned)turn) continue;
      right[i] = offramp_host_call(flip, (int[]){i + turn}, sizeof i) == ~(uint64_t)(i + turn);
    }
  }

#pragma omp target teams distribute parallel for num_teams(teams) thread_limit(THREADS)            \
    map(tofrom : right[0 : calls])
  for (int i = 0; i < calls; i++) {
    uint64_t words[LONG_WORDS], folded[LONG_WORDS], sum = 0;
    for (int at = 0; at < LONG_WORDS; at++) {
      words[at] = mix((uint64_t)i * LONG_WORDS + at);
      folded[at] = sum = mix(sum + words[at]);
    }
    int ok;
    switch (mix(i) >> 61) {
    case 0:
      ok = offramp_host_call(longer, words, sizeof words) == folded[LONG_WORDS - 1];
      break;
    case 1:
    case 2:
      ok = offramp_host_call(three, words, 24) == ~folded[2];
      break;
    case 3: // One call, different functions and sizes.
      ok = offramp_host_call(i % 2 ? one : three, words, i % 2 ? 8 : 24) ==
           (i % 2 ? folded[0] : ~folded[2]);
      break;
    default:
      ok = offramp_host_call(one, words, 8) == folded[0];
    }
    right[i] &= ok && !omp_is_initial_device();
  }

  int wrong = 0;
  for (int i = 0; i < calls; i++) wrong += !right[i];
  if (wrong || calls_served != 2 * (uint64_t)calls) {
    fprintf(stderr, "of %d pairs of calls, %d were wrong or not on the device; %llu calls ran\n",
            calls, wrong, (unsigned long long)calls_served);
    return 1;
  }
  puts("ok");
}
