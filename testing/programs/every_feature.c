// A little of everything, for the sweep that fails each driver call in turn. So it repeats a routine
// that reports failure, and its results are the same if the host takes over at any point.
// library: plugin
// compilers: 19+
// flags: -fopenmp-version=51 -gline-tables-only
#include "support/abi.h"

#include <offramp/rpc.h>

#define TWICE_AT_MOST(succeeds) CHECK((succeeds) || (succeeds))

static int device, host;

struct vector {
  int length, *values;
};
#pragma omp declare mapper(struct vector v) map(v, v.values[0:v.length])

// Launched often enough to be replayed as a graph.
static void small_regions(void) {
  int sum = 0, terms[4] = {1, 2, 3, 4};
  EACH(round, 6) {
#pragma omp target map(tofrom : sum) firstprivate(terms)
    sum += terms[round % 4];
  }
  CHECK(sum == 13);
#pragma omp target teams distribute parallel for num_teams(2) reduction(+ : sum)
  EACH(i, 100) sum += 5;
  CHECK(sum == 513);
}

static void device_pointer(void) {
  int value = 1, *pointer = &value;
#pragma omp target data map(tofrom : pointer[0:1]) use_device_ptr(pointer)
#pragma omp target is_device_ptr(pointer)
  ++*pointer;
  CHECK(value == 2);
}

// One that goes through a pooled staging buffer, and one that is cut into chunks.
static void large_copies(void) {
  const int lengths[] = {30000, 600000};
  EACH(n, COUNT(lengths)) {
    int length = lengths[n], *data = malloc(length * sizeof *data);
    EACH(i, length) data[i] = i;
#pragma omp target map(tofrom : data[0:length])
    data[0]--, data[length - 1]--;
    EACH(i, length) CHECK(data[i] == i - (i == 0 || i == length - 1));
    free(data);
  }
}

static void resident_data(void) {
  int grid[4][8] = {0}, values[3] = {1, 2, 3};
  struct vector v = {3, values};
#pragma omp target enter data map(to : grid, v)
  EACH(i, 4) grid[i][2] = 10 * i;
#pragma omp target update to(grid[0:4][2:1])
#pragma omp target nowait depend(inout : grid)
  EACH(i, 3) v.values[i] += grid[i][2];
#pragma omp target nowait depend(inout : grid)
  EACH(i, 3) grid[i][5] = v.values[i];
#pragma omp taskwait
#pragma omp target update from(grid[0:3][5:1])
  CHECK(grid[2][5] == 23);
#pragma omp target exit data map(from : v) map(release : grid)
  CHECK(v.values == values && values[0] == 1 && values[1] == 12 && values[2] == 23);
}

static void routines(void) {
  char text[] = "abcdefgh", back[] = "........", *a, *b;
  size_t volume[] = {2, 2}, origin[] = {0, 0}, corner[] = {0, 1}, shape[] = {2, 4};
  TWICE_AT_MOST(a = omp_target_alloc(8, device));
  TWICE_AT_MOST(EXPORT(omp_target_memset)(a, '-', 8, device));
  TWICE_AT_MOST(!omp_target_memcpy_rect(a, text, 1, 2, volume, corner, origin, shape, shape, device, host));
  // A device that fails to start stays out of use.
  int other = omp_get_num_devices() > 1 ? !device : device;
  if (!(b = omp_target_alloc(8, other))) TWICE_AT_MOST(b = omp_target_alloc(8, other = device));
  TWICE_AT_MOST(!omp_target_memcpy(b, a, 8, 0, 0, other, device));
  TWICE_AT_MOST(!omp_target_memcpy(back, b, 8, 0, 0, host, other));
  CHECK(!strcmp(back, "-ab--ef-"));
  omp_target_free(a, device), omp_target_free(b, other);
}

static void pinned_memory(void) {
  enum { N = 16 * KIB };
  static int locked[N];
  int *pinned, *shared;
  TWICE_AT_MOST(pinned = llvm_omp_target_alloc_host(sizeof *pinned, device));
  TWICE_AT_MOST(shared = llvm_omp_target_alloc_shared(sizeof *shared, device));
  TWICE_AT_MOST(EXPORT(llvm_omp_target_lock_mem)(locked, sizeof locked, device));
  *pinned = 1, *shared = 2, locked[N - 1] = 3;
#pragma omp target is_device_ptr(pinned, shared) map(tofrom : locked)
  *pinned = *shared = locked[0] = *pinned + *shared + locked[N - 1];
  CHECK(*pinned == 6 && *shared == 6 && locked[0] == 6);
  EXPORT(llvm_omp_target_unlock_mem)(locked, device);
  llvm_omp_target_free_host(pinned, device), llvm_omp_target_free_shared(shared, device);
}

static uint64_t negate(void *number) { return -*(uint64_t *)number; }

static void host_call(void) {
  offramp_host_function function = OFFRAMP_HOST_FUNCTION(negate);
  uint64_t number = 7;
#pragma omp target map(tofrom : number)
  number = offramp_host_call(function, &number, sizeof number);
  CHECK(number == -7);
}

// Its variable has a constructor and a destructor. From here on the host can no longer take over.
static void library(void) {
  void *handle = dlopen("libplugin.so", RTLD_NOW);
  CHECK(handle);
  int (*deposit)(int, int *) = dlsym(handle, "deposit");
  CHECK(deposit(1, NULL) == 101 && deposit(2, NULL) == 103);
  CHECK(!dlclose(handle));
}

// Destroying the object would take its stream out of the pool, and so hide one that leaked.
static void interop(void) {
  omp_interop_t object = omp_interop_none;
#pragma omp interop init(targetsync : object)
#pragma omp interop use(object)
}

int main(void) {
  small_regions(), device_pointer();
  device = omp_get_default_device(), host = omp_get_initial_device();
  large_copies(), resident_data(), routines(), pinned_memory(), host_call(), library(), interop();
  if (setting_is("OMP_TARGET_OFFLOAD", "default")) return puts("ok") < 0;
  return pass();
}
