// What amdclang and amdflang add to LLVM's conventions: specialised kernels, other map bits, and more
// functions. The kernels and the calls are made by hand, after AMD's published source.
// compilers: 19
// devices: amdgpu
// library: amd_hostexec amd_multi_device amd_early_reduction
#include "support/hand_made.h"

enum { LOOP_TEAM = 192, REDUCING_TEAM = 1024 };

#ifdef KERNEL_CONVENTION
#pragma omp begin declare target
#define DESCRIBE(kernel, mode, team)                  \
  IN_IMAGE const uint8_t kernel##_exec_mode = mode;  \
  IN_IMAGE const uint16_t kernel##_wg_size = team;   \
  IN_IMAGE const uint8_t kernel##_multi_device = 0;
#define FIRST (TEAM(x) * THREADS(x) + THREAD(x))
#define STEP (TEAMS(x) * THREADS(x))

// Each loop counts its iterations, and leaves its shape after the counts.
static void visit(int *hits, int64_t n, int64_t step) {
  for (int64_t i = FIRST; i < n; i += step) hits[i]++;
  if (!FIRST) hits[n] = TEAMS(x), hits[n + 1] = THREADS(x);
}
KERNEL(no_loop_4, (void *environment, int *hits, int64_t n), visit(hits, n, n))
KERNEL(big_jump_5, (void *environment, int *hits, int64_t n), visit(hits, n, STEP))
KERNEL(no_loop_6, (void *environment, int *hits, int64_t n), visit(hits, n, n))
KERNEL(big_jump_7, (int *hits, int64_t n, void *environment), visit(hits, n, STEP))
DESCRIBE(no_loop_4, 4, LOOP_TEAM) DESCRIBE(big_jump_5, 5, LOOP_TEAM)
DESCRIBE(no_loop_6, 6, LOOP_TEAM) DESCRIBE(big_jump_7, 7, LOOP_TEAM)

// Adds each team's numbers into its own slot, and leaves out a thread that a tree of pairs would.
KERNEL(reduction, (void *environment, int *slots, int64_t n), {
  int sum = 0;
  for (int64_t i = FIRST; i < n; i += STEP) sum += i % 7;
  if (THREAD(x) < 1u << (31 - __builtin_clz(THREADS(x)))) __atomic_fetch_add(&slots[TEAM(x)], sum, __ATOMIC_RELAXED);
})
DESCRIBE(reduction, 8, REDUCING_TEAM)
IN_IMAGE const uint8_t __omp_plugin_enable_fast_reduction = 0;
#pragma omp end declare target
#else
LIST_KERNEL(no_loop_4);
LIST_KERNEL(big_jump_5);
LIST_KERNEL(no_loop_6);
LIST_KERNEL(big_jump_7);
LIST_KERNEL(reduction);

int ompx_get_team_procs(int), omp_is_coarse_grain_mem_region(void *, size_t);
void omp_register_coarse_grain_mem(void *, size_t, int);
void *llvm_omp_target_alloc_multi_devices(size_t, int, int *), *llvm_omp_get_dynamic_shared(void);
void __tgt_target_data_begin_mapper(struct location *, int64_t, int, void **, void **, int64_t *, int64_t *, void **, void **);

static int units(void) { return EXPORT(ompx_get_team_procs)(omp_get_default_device()); }

// Returns the number of teams. In version 5, a last item stands for the launch environment.
static int covers(void *region, uint32_t version, long n, uint32_t teams, uint32_t threads) {
  int *hits = pinned_ints(n + 2);
  struct kernel_args shape = {version, .trip_count = n, .teams = {teams}, .threads = {threads}};
  launch_with_values(region, shape, version == 5 ? 3 : 2, (void *[]){hits, (void *)n, NULL});
  EACH(i, n) CHECK(hits[i] == 1);
  CHECK(hits[n + 1] == (threads && threads < LOOP_TEAM ? threads : LOOP_TEAM));
  return hits[n];
}

static void loops_cover_every_iteration(void) {
  long n = LOOP_TEAM * 4 * units() + 1000;
  covers(&no_loop_4_region, 3, n, 0, 0), covers(&no_loop_6_region, 3, n, 0, 100);
  CHECK(covers(&big_jump_5_region, 3, n, 0, 0) * LOOP_TEAM < n);
  CHECK(covers(&big_jump_7_region, 5, n, 0, 0) * LOOP_TEAM < n);
  CHECK(covers(&big_jump_7_region, 5, 500, 0, 0) == 3);
  CHECK(covers(&big_jump_7_region, 5, 1000, 2, 4000) == 2);
}

// The program allocates the slots itself, for as many teams as fill the device.
static void reduction_stays_in_its_slots(long n, uint32_t teams, uint32_t threads) {
  int count = units() * (2048 / REDUCING_TEAM), *slots = pinned_ints(4 * count), sum = 0;
  struct kernel_args shape = {3, .trip_count = n, .teams = {teams}, .threads = {threads}};
  launch_with_values(&reduction_region, shape, 2, (void *[]){slots, (void *)n});
  EACH(i, count) sum += slots[i];
  EACH(i, n) sum -= i % 7;
  CHECK(sum == 0);
}

static void map_bits_are_one_higher(void) {
  enum { RETURN = 0x40, ATTACH = 0x8000, NULL_IF_ABSENT = 0x10000 };
  static int data[4], absent, *pointer = data;
  void *bases[] = {&pointer, data, &pointer, &absent}, *begins[] = {&pointer, data, data, &absent}, *attached;
  int64_t sizes[] = {8, sizeof data, 8, 0}, types[] = {MAP_TO, MAP_TO, ATTACH, RETURN | NULL_IF_ABSENT};
  __tgt_target_data_begin_mapper(NULL, DEFAULT_DEVICE, 4, bases, begins, sizes, types, NULL, NULL);
  int device = omp_get_default_device();
  CHECK(!omp_target_memcpy(&attached, omp_get_mapped_ptr(&pointer, device), 8, 0, 0, omp_get_initial_device(), device));
  CHECK(attached == omp_get_mapped_ptr(data, device) && !bases[3]);
}

static void unknown_map_bit(void) {
  void *item = &item;
  __tgt_target_data_begin_mapper(NULL, DEFAULT_DEVICE, 1, &item, &item, (int64_t[]){8}, (int64_t[]){0x4000 | MAP_TO}, NULL, NULL);
}

static void memory_routines(void) {
  int device = omp_get_default_device(), *shared = EXPORT(llvm_omp_target_alloc_multi_devices)(4 * 66, 1, &device);
  CHECK(shared && !EXPORT(llvm_omp_target_alloc_multi_devices)(8, 0, &device));
  EXPORT(omp_register_coarse_grain_mem)(shared, 8, 1);
  CHECK(!EXPORT(omp_is_coarse_grain_mem_region)(shared, 8) && !EXPORT(llvm_omp_get_dynamic_shared)());
  shared[63] = 41;
  launch_with_values(&no_loop_6_region, (struct kernel_args){3, .trip_count = 64}, 2, (void *[]){shared, (void *)64});
  CHECK(shared[63] == 42);
  omp_target_free(shared, device);
}

static void calls_by_name(void) { ((void (*)(void))find_export(getenv("TEST_NAME")))(); }

static void launches_from_library(void) {
  void *library = dlopen(getenv("TEST_NAME"), RTLD_NOW);
  CHECK(library);
  ((void (*)(void))dlsym(library, "launch_refused"))();
}

static void the_rest_is_refused_by_name(void) {
  const char *functions[] = {"TEST_NAME=printf_allocate", "TEST_NAME=printf_execute", "TEST_NAME=global_allocate", "TEST_NAME=global_free"};
  EACH(i, COUNT(functions)) {
    struct child child = RUN(calls_by_name, functions[i]);
    CHECK_CHILD(child, stopped(child) && said(child, strchr(functions[i], '=') + 1));
  }
  const char *images[][2] = {{"TEST_NAME=$ORIGIN/libamd_hostexec.so", "hostexec"},
                             {"TEST_NAME=$ORIGIN/libamd_multi_device.so", "-fopenmp-target-multi-device"},
                             {"TEST_NAME=$ORIGIN/libamd_early_reduction.so", "early release of ROCm"}};
  EACH(i, COUNT(images)) {
    struct child child = RUN(launches_from_library, images[i][0]);
    CHECK_CHILD(child, stopped(child) && said(child, images[i][1]));
  }
  struct child child = RUN(unknown_map_bit);
  CHECK_CHILD(child, stopped(child) && said(child, "0x4001"));
}

int main(int argc, char **argv) {
  serve_child(argc, argv);
  if (!on_offramp()) skip("needs AMD's additions");
  loops_cover_every_iteration();
  reduction_stays_in_its_slots(64 * 8 * units(), 0, 64);
  reduction_stays_in_its_slots(100 * 8 * units(), 8 * units(), 100);
  reduction_stays_in_its_slots(3000, 0, 0);
  map_bits_are_one_higher();
  memory_routines();
  the_rest_is_refused_by_name();
  return pass();
}
#endif
