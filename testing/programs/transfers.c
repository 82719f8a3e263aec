// Transfers of awkward sizes and alignments, from pageable, pinned and locked memory, move
// every byte and no other.
#include "support/abi.h"

enum { GUARD = 64, UNTOUCHED = 0xFF };
static int device, host;

// The period is prime, so a chunk that lands in the wrong place shows.
enum { PERIOD = 65521 };
static unsigned char noise[2 * PERIOD];

static void fill(unsigned char *bytes, size_t size, int seed) {
  for (size_t at = 0; at < size; at += PERIOD) memcpy(bytes + at, noise + seed, size - at < PERIOD ? size - at : PERIOD);
}

static int holds(const unsigned char *bytes, size_t size, int seed) {
  for (size_t at = 0; at < size; at += PERIOD)
    if (memcmp(bytes + at, noise + seed, size - at < PERIOD ? size - at : PERIOD)) return 0;
  return 1;
}

static void round_trip(unsigned char *buffer, size_t size, int misalignment) {
  static int seed;
  unsigned char *data = buffer + GUARD + misalignment;
  memset(data - GUARD, UNTOUCHED, GUARD), memset(data + size, UNTOUCHED, GUARD);
  fill(data, size, ++seed);
  // The kernel samples the data, and the host's copy is spoilt as soon as the construct returns.
  unsigned char ends[3];
#pragma omp target enter data map(to : data[0:size])
  memset(data, 0, size);
#pragma omp target map(from : ends)
  ends[0] = data[0], ends[1] = data[size / 2], ends[2] = data[size - 1];
#pragma omp target exit data map(from : data[0:size])
  CHECK(holds(data, size, seed) && ends[0] == data[0] && ends[1] == data[size / 2] && ends[2] == data[size - 1]);

  // Misaligned on the device too, and differently.
  void *remote = omp_target_alloc(size + 5, device);
  fill(data, size, ++seed);
  CHECK(!omp_target_memcpy(remote, data, size, 5, 0, device, host));
  memset(data, 0, size);
  CHECK(!omp_target_memcpy(data, remote, size, 0, 5, host, device) && holds(data, size, seed));
  omp_target_free(remote, device);
  EACH(i, GUARD) CHECK(data[-1 - i] == UNTOUCHED && data[size + i] == UNTOUCHED);
}

static void every_size(unsigned char *buffer, size_t largest) {
  for (size_t size = 1; size <= 9; size++) round_trip(buffer, size, size);
  for (size_t size = 16; size < largest / 4; size *= size < MIB ? 2 : 4)
    round_trip(buffer, size - 1, 3), round_trip(buffer, size, 0), round_trip(buffer, size + 1, 15);
  round_trip(buffer, largest, 1);
}

// The allocator hands the same addresses out again, with new pages behind them.
static void freed_memory_is_forgotten(size_t size) {
  EACH(round, 3) {
    unsigned char *buffer = malloc(size + 3 * GUARD);
    round_trip(buffer, size, 0);
    free(buffer);
  }
}

static void threads_share_the_staging_buffers(size_t size) {
#pragma omp parallel for num_threads(4)
  EACH(t, 4) {
    unsigned char *data = malloc(size);
    fill(data, size, t);
#pragma omp target data map(tofrom : data[0:size])
    memset(data, 0, size);
    CHECK(holds(data, size, t));
    free(data);
  }
}

int main(void) {
  device = omp_get_default_device(), host = omp_get_initial_device();
  EACH(i, COUNT(noise)) noise[i] = 1 + rand() % 250;
  size_t largest = (simulated() ? 9 : 70) * MIB + 13, room = largest + 3 * GUARD;

  unsigned char *pageable = malloc(room), *pinned = llvm_omp_target_alloc_host(room, device);
  CHECK(pageable && pinned);
  every_size(pageable, largest);
  every_size(pinned, largest);
  llvm_omp_target_free_host(pinned, device);

  CHECK(llvm_omp_target_lock_mem(pageable, room, device));
  every_size(pageable, largest);
  llvm_omp_target_unlock_mem(pageable, device);
  round_trip(pageable, MIB, 7);
  free(pageable);

  freed_memory_is_forgotten(largest / 2);
  threads_share_the_staging_buffers(largest / 4);
  return pass();
}
