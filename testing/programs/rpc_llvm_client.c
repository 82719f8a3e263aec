// An image with the RPC clients of LLVM's libc, which hold only 4,096 ports: its launches are cut
// to fit, or refused.
// compilers: 19 20 21 22
// devices: cuda amdgpu
enum { PORTS = 4096 };
#include "support/llvm_client.h"

enum { THREADS = 128, EXIT = 0x63000001, MALLOC = 0x6300000a, FREE = 0x6300000b };
enum { AMD_EMISSARY = 0x6f000001, AMD_MALLOC = 0x6f000004, AMD_FREE };

// With this, the ports serve 16 waves, which is less than any device holds.
#define FEW_WAVES "OFFRAMP_RPC_PORTS_PER_WAVE=256"

#pragma omp begin declare target device_type(nohost)
struct llvm_client {
  uint32_t ports;
  uint32_t *inbox, *outbox;
  uint64_t *headers, *packets;
  uint32_t lock_bits[PORTS / 32];
};
EXPORTED struct llvm_client __llvm_rpc_client, client_of_19;
EXPORTED struct llvm_client *__llvm_libc_rpc_client = &client_of_19;
#pragma omp end declare target

#pragma omp begin declare target
static int borrow(int release) { return BORROW(release == 19 ? __llvm_libc_rpc_client : &__llvm_rpc_client); }
#pragma omp end declare target

// Returns the lanes in a wave.
static int use_client(int release) {
  int lanes = 0;
#pragma omp target map(from : lanes)
  lanes = borrow(release);
  CHECK(lanes);
  return lanes;
}

static uint64_t twice(void *number) { return 2 * *(int *)number; }

// Too long for an express call, which LLVM's clients lack.
#define IS_DOUBLED(function, i) (offramp_host_call(function, (int[8]){i}, sizeof(int[8])) == 2u * (i))

// Returns the waves that the loop was given.
static int open_loop(int release, int count) {
  offramp_host_function function = OFFRAMP_HOST_FUNCTION(twice);
  int lanes = use_client(release), threads = 0;
  char *right = calloc(count, 1);
#pragma omp target teams distribute parallel for thread_limit(THREADS) map(right[0 : count], threads)
  EACH(i, count) {
    right[i] = IS_DOUBLED(function, i);
    if (i == 0) threads = omp_get_num_teams() * omp_get_num_threads();
  }
  EACH(i, count) CHECK(right[i]);
  return threads / lanes;
}

static void fixed_teams(int waves) {
  offramp_host_function function = OFFRAMP_HOST_FUNCTION(twice);
  int teams = waves * use_client(22) / THREADS, right = 0;
#pragma omp target teams distribute parallel for num_teams(teams) thread_limit(THREADS) map(right)
  EACH(i, teams * THREADS) {
    if (IS_DOUBLED(function, i) && omp_get_num_teams() == teams) {
#pragma omp atomic
      right++;
    }
  }
  CHECK(right == teams * THREADS);
}

static void is_cut_to_fit(void) { CHECK(open_loop(22, 2048) == 16); }
static void is_cut_to_fit_on_19(void) { CHECK(open_loop(19, 2048) == 16); }
static void fills_the_device(void) { CHECK(open_loop(22, 1 << 19) <= PORTS); }
static void just_fits(void) { fixed_teams(16); }
static void too_large(void) { fixed_teams(20); }

static void allocates(void) {
  use_client(22);
  int right = 0;
#pragma omp target map(from : right)
  {
    uint64_t first = call(MALLOC, 700 * KIB, 1), refused = call(MALLOC, 700 * KIB, 1);
    ((volatile char *)first)[700 * KIB - 1] = 1;
    call(FREE, first, 1);
    right = !refused && call(AMD_MALLOC, MIB, 1) == first;
    call(AMD_FREE, first, 1);
    right &= call(MALLOC, MIB, 1) == first;
  }
  CHECK(right);
}

// With no size set, the heap grows for a kernel, and the memory goes back to the driver afterwards.
static void outgrows_the_heap(void) {
  use_client(22);
  enum { LARGE = 600 * MIB };
  int right = 0;
#pragma omp target map(from : right)
  {
    uint64_t block = call(MALLOC, LARGE, 1);
    if (block) ((volatile char *)block)[LARGE - 1] = 1, call(FREE, block, 1);
    right = block != 0;
  }
  void *as_much = omp_target_alloc(LARGE, omp_get_default_device());
  CHECK(right && as_much);
  omp_target_free(as_much, omp_get_default_device());
}

static void exits(void) {
  use_client(22);
  printf("buffered");
#pragma omp target
  call(EXIT, 42, 2);
}

static void calls_nonsense(void) {
  use_client(22);
#pragma omp target
  call(0x1234abcd, 0, 1);
}

static void calls_amds_services(void) {
  use_client(22);
#pragma omp target
  call(AMD_EMISSARY, 0, 1);
}

int main(int argc, char **argv) {
  serve_child(argc, argv);
  CHECK_SUCCEEDS(is_cut_to_fit, FEW_WAVES);
  CHECK_SUCCEEDS(is_cut_to_fit_on_19, FEW_WAVES);
  if (!simulated()) CHECK_SUCCEEDS(fills_the_device);
  CHECK_SUCCEEDS(just_fits, FEW_WAVES);
  struct child child = RUN(too_large, FEW_WAVES);
  CHECK_CHILD(child, stopped(child) && said(child, "5120") && said(child, "4096"));
  CHECK_CHILD(child, said(child, "OFFRAMP_RPC_OVERSUBSCRIBE"));
  CHECK_SUCCEEDS(too_large, FEW_WAVES, "OFFRAMP_RPC_OVERSUBSCRIBE=1");

  CHECK_SUCCEEDS(allocates, "LIBOMPTARGET_HEAP_SIZE=1M");
  CHECK_SUCCEEDS(outgrows_the_heap, "OFFRAMP_SIM_MEMORY=1G");
  child = RUN(exits);
  CHECK_CHILD(child, WEXITSTATUS(child.status) == 42 && !strcmp(child.out, "buffered"));
  child = RUN(calls_nonsense);
  CHECK_CHILD(child, stopped(child) && said(child, "0x1234abcd"));
  child = RUN(calls_amds_services);
  CHECK_CHILD(child, stopped(child) && said(child, "Emissary"));
  return pass();
}
