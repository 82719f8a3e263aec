// The exports that no current compiler calls, with hand-made arguments.
#include "support/abi.h"

#define LIST int count, void **bases, void **begins, int64_t *sizes, int64_t *types
#define MAPPERS void **names, void **mappers
#define TEAMS int teams, int threads
#define DEPENDENCES int, void *, int, void *
#define NO_DEPENDENCES 0, NULL, 0, NULL

static struct binary *program;
static struct location here = {.text = ";entry_points.c;main;1;1;;"};

// Stands between this program's registration and the runtime, to learn its regions' ids.
void __tgt_register_lib(struct binary *binary) {
  program = binary;
  EXPORT(__tgt_register_lib)(binary);
}

static int v[4];
static void *addresses[] = {v};
static int64_t sizes[] = {sizeof v};
#define V(type) 1, addresses, addresses, sizes, (int64_t[]){type}

static void data_call(const char *name, int64_t type) {
  void *call = find_export(name);
  if (strstr(name, "mapper"))
    ((void (*)(struct location *, int64_t, LIST, MAPPERS, DEPENDENCES))call)(&here, DEFAULT_DEVICE, V(type), NULL, NULL, NO_DEPENDENCES);
  else
    ((void (*)(int64_t, LIST, DEPENDENCES))call)(DEFAULT_DEVICE, V(type), NO_DEPENDENCES);
#pragma omp taskwait
}

// The forms without dependences ignore the extra arguments.
static void data_calls(const char *begin, const char *update, const char *end) {
  v[3] = 1;
  data_call(begin, MAP_TO);
  CHECK(on_device(v + 3) == 1);
  v[3] = 2;
  data_call(update, MAP_TO);
  v[3] = 0;
  data_call(end, MAP_FROM);
  CHECK(v[3] == 2 && !present(v));
}

void increment(int *p) {
#pragma omp target map(tofrom : p[0:4])
  p[3]++;
}

#define IN_AND_OUT V(MAP_TO | MAP_FROM | MAP_PARAMETER)
#define CHECK_INCREMENTS(name, ...) (v[3] = 10, CHECK(!EXPORT(name)(__VA_ARGS__) && v[3] == 11 && !present(v)))

int __tgt_target_kernel_nowait(struct location *, int64_t, TEAMS, void *, struct kernel_args *, DEPENDENCES);
int __tgt_target(int64_t, void *, LIST);
int __tgt_target_nowait(int64_t, void *, LIST, DEPENDENCES);
int __tgt_target_mapper(struct location *, int64_t, void *, LIST, MAPPERS);
int __tgt_target_nowait_mapper(struct location *, int64_t, void *, LIST, MAPPERS, DEPENDENCES);
int __tgt_target_teams(int64_t, void *, LIST, TEAMS);
int __tgt_target_teams_nowait(int64_t, void *, LIST, TEAMS, DEPENDENCES);
int __tgt_target_teams_mapper(struct location *, int64_t, void *, LIST, MAPPERS, TEAMS);
int __tgt_target_teams_nowait_mapper(struct location *, int64_t, void *, LIST, MAPPERS, TEAMS, DEPENDENCES);
void __kmpc_push_target_tripcount(int64_t, uint64_t);
void __kmpc_push_target_tripcount_mapper(struct location *, int64_t, uint64_t);

static void launches(void) {
  void *region = region_in(program, "increment");
  // Clang 23 adds a last item, which stands for the launch environment.
  void *items[] = {v, NULL};
  int64_t item_sizes[] = {sizeof v, 0}, types[] = {MAP_TO | MAP_FROM | MAP_PARAMETER, MAP_LITERAL | MAP_PARAMETER};
  struct kernel_args args = {KERNEL_ARGS_VERSION, __clang_major__ >= 23 ? 2 : 1, items, items, item_sizes, types};
  CHECK_INCREMENTS(__tgt_target_kernel_nowait, &here, DEFAULT_DEVICE, NO_TEAMS, 0, region, &args, NO_DEPENDENCES);
  // The older calls pass no launch environment, which kernels expect from clang 18 on.
  if (__clang_major__ >= 18) return;
  EXPORT(__kmpc_push_target_tripcount)(DEFAULT_DEVICE, 1000);
  CHECK_INCREMENTS(__tgt_target, DEFAULT_DEVICE, region, IN_AND_OUT);
  EXPORT(__kmpc_push_target_tripcount_mapper)(&here, DEFAULT_DEVICE, 1000);
  CHECK_INCREMENTS(__tgt_target_mapper, &here, DEFAULT_DEVICE, region, IN_AND_OUT, NULL, NULL);
  CHECK_INCREMENTS(__tgt_target_nowait, DEFAULT_DEVICE, region, IN_AND_OUT, NO_DEPENDENCES);
  CHECK_INCREMENTS(__tgt_target_nowait_mapper, &here, DEFAULT_DEVICE, region, IN_AND_OUT, NULL, NULL, NO_DEPENDENCES);
  CHECK_INCREMENTS(__tgt_target_teams, DEFAULT_DEVICE, region, IN_AND_OUT, 1, 0);
  CHECK_INCREMENTS(__tgt_target_teams_nowait, DEFAULT_DEVICE, region, IN_AND_OUT, 1, 0, NO_DEPENDENCES);
  CHECK_INCREMENTS(__tgt_target_teams_mapper, &here, DEFAULT_DEVICE, region, IN_AND_OUT, NULL, NULL, 1, 0);
  CHECK_INCREMENTS(__tgt_target_teams_nowait_mapper, &here, DEFAULT_DEVICE, region, IN_AND_OUT, NULL, NULL, 1, 0, NO_DEPENDENCES);
}

void __tgt_register_requires(int64_t);
void __tgt_init_all_rtls(void);
void __tgt_rtl_init(void);
void __tgt_rtl_deinit(void);

// A nested start and stop of the runtime leaves the program's data alone.
static void start_up_calls(void) {
  enum { REQUIRES_NOTHING = 1 };
  v[0] = 9;
#pragma omp target data map(to : v)
  {
    EXPORT(__tgt_register_requires)(REQUIRES_NOTHING);
    EXPORT(__tgt_init_all_rtls)();
    if (runtime_has(19)) EXPORT(__tgt_rtl_init)(), EXPORT(__tgt_rtl_deinit)();
    CHECK(on_device(v) == 9);
  }
}

// Only a GPU's teams have memory of their own. The groups are the contention group and the team.
static void group_memory_limit(void) {
  size_t (*limit)(int, int) = find_export("omp_get_gprivate_limit");
  int device = omp_get_default_device();
  CHECK((limit(device, 0) >= 32 * KIB) == (device_kind() != HOST_DEVICE));
  CHECK(!limit(device, 1) && !limit(omp_get_initial_device(), 0));
}

struct dim3 { unsigned x, y, z; };
int __tgt_activate_record_replay(int64_t, uint64_t, void *, _Bool, _Bool, uint64_t *);
int __tgt_target_kernel_replay(struct location *, int64_t, void *, void *, int64_t, void **, ptrdiff_t *, int, TEAMS, uint64_t);
unsigned __llvmPushCallConfiguration(struct dim3, struct dim3, size_t, void *);
unsigned __llvmPopCallConfiguration(struct dim3 *, struct dim3 *, size_t *, void **);
unsigned llvmLaunchKernel(const void *, struct dim3, struct dim3, void *, size_t, void *);

static struct dim3 one = {1, 1, 1};
static void record(void) { CHECK(EXPORT(__tgt_activate_record_replay)(0, MIB, NULL, 1, 0, &(uint64_t){0})); }
static void replay(void) { CHECK(EXPORT(__tgt_target_kernel_replay)(&here, 0, region_in(program, "increment"), NULL, 0, NULL, NULL, 0, 1, 1, 0)); }
static void push_configuration(void) { CHECK(EXPORT(__llvmPushCallConfiguration)(one, one, 0, NULL)); }
static void pop_configuration(void) { CHECK(EXPORT(__llvmPopCallConfiguration)(&one, &one, &(size_t){0}, &(void *){0})); }
static void launch_kernel(void) { CHECK(EXPORT(llvmLaunchKernel)(region_in(program, "increment"), one, one, NULL, 0, NULL)); }

int __tgt_get_num_devices(void);
void __tgt_target_nowait_query(void **);

// nowait_overlap.c has libomp call it with real handles.
static void query_without_a_handle(void) { EXPORT(__tgt_target_nowait_query)(&(void *){NULL}); }

// Either way of refusing will do: returning a failure, or ending the program.
static void check_refused(struct child child, const char *word) {
  CHECK_CHILD(child, (child.status == 0 || stopped(child)) && said(child, "offramp: ") && said(child, word));
}

int main(int argc, char **argv) {
  serve_child(argc, argv);
  data_calls("__tgt_target_data_begin", "__tgt_target_data_update", "__tgt_target_data_end");
  data_calls("__tgt_target_data_begin_nowait", "__tgt_target_data_update_nowait", "__tgt_target_data_end_nowait");
  data_calls("__tgt_target_data_begin_mapper", "__tgt_target_data_update_mapper", "__tgt_target_data_end_mapper");
  data_calls("__tgt_target_data_begin_nowait_mapper", "__tgt_target_data_update_nowait_mapper", "__tgt_target_data_end_nowait_mapper");
  launches();
  start_up_calls();
  if (on_offramp()) {
    group_memory_limit();
    check_refused(RUN(record), "replay"), check_refused(RUN(replay), "replay");
    check_refused(RUN(push_configuration), "CUDA"), check_refused(RUN(pop_configuration), "CUDA");
    check_refused(RUN(launch_kernel), "CUDA"), check_refused(RUN(query_without_a_handle), "handle");
    CHECK(EXPORT(__tgt_get_num_devices)() == omp_get_initial_device() && omp_get_initial_device() > 0);
  }
  return pass();
}
