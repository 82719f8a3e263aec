// Interop objects, through the construct and through the calls that release 22 added. On NVIDIA
// they hold a real stream and the primary context, and on AMD a queue. LLVM's host device offers no interop at all.
// flags: -fopenmp-version=51
#include "support/abi.h"

#include <pthread.h>

static int device;

static void properties(omp_interop_t object) {
  int status = -99;
  CHECK(object != omp_interop_none);
  CHECK(EXPORT(omp_get_interop_int)(object, omp_ipr_device_num, &status) == device && status == omp_irc_success);
  CHECK(omp_get_interop_int(object, omp_ipr_device_num, NULL) == device);
  CHECK(EXPORT(omp_get_interop_str)(object, omp_ipr_vendor_name, &status) && status == omp_irc_success);
  CHECK(!EXPORT(omp_get_interop_ptr)(object, omp_ipr_device_num, &status) && status == omp_irc_type_int);
  CHECK(!EXPORT(omp_get_interop_int)(object, omp_ipr_vendor_name, &status) && status == omp_irc_type_str);
  CHECK(!EXPORT(omp_get_interop_int)(object, omp_ipr_first - 1, &status) && status == omp_irc_out_of_range);
  CHECK(!EXPORT(omp_get_interop_int)(omp_interop_none, omp_ipr_fr_id, &status) && status == omp_irc_empty);
  // OpenMP 5.2, 18.12. LLVM's runtime gives no names, and crashes on omp_interop_none above.
  const char *name = EXPORT(omp_get_interop_name)(object, omp_ipr_device_num);
  CHECK(name && !strcmp(name, "device_num") && EXPORT(omp_get_interop_type_desc)(object, omp_ipr_device_num));
  CHECK(!EXPORT(omp_get_interop_name)(object, omp_ipr_first - 1));
}

static void lifetime(void) {
  omp_interop_t object = omp_interop_none;
#pragma omp interop init(targetsync : object)
  properties(object);
#pragma omp interop use(object)
#pragma omp interop destroy(object)
  CHECK(object == omp_interop_none);
}

static void waits_for_dependences(void) {
#if __clang_major__ > 16 // clang 16 emits invalid code for these depend clauses.
  omp_interop_t object = omp_interop_none;
  int step = 0;
#pragma omp parallel num_threads(2)
#pragma omp single
  {
#pragma omp task depend(out : step) shared(step)
    usleep(10000), step = 1;
#pragma omp interop init(targetsync : object) depend(in : step)
    CHECK(step == 1);
#pragma omp task depend(out : step) shared(step)
    usleep(10000), step = 2;
#pragma omp interop use(object) depend(in : step)
    CHECK(step == 2);
#pragma omp interop destroy(object)
  }
#endif
}

// Calls a function of the CUDA driver, all of whose parameters fit integer registers.
#define DRIVER(name, ...) CHECK(((int (*)(void *, ...))dlsym(driver, #name))(__VA_ARGS__) == 0)

static void cuda_handles_are_real(void) {
  enum { N = MIB };
  void *driver = dlopen("libcuda.so.1", RTLD_NOW), *primary;
  omp_interop_t sync = omp_interop_none, target = omp_interop_none;
#pragma omp interop init(targetsync : sync)
#pragma omp interop init(target : target)
  void *stream = omp_get_interop_ptr(sync, omp_ipr_targetsync, NULL);
  void *context = omp_get_interop_ptr(target, omp_ipr_device_context, NULL);
  int runtime = omp_get_interop_int(sync, omp_ipr_fr_id, NULL);
  CHECK(driver && stream && context && runtime == omp_ifr_cuda);
  DRIVER(cuDevicePrimaryCtxRetain, &primary, device);
  CHECK(context == primary);
  DRIVER(cuCtxSetCurrent, context);

  // `use` and `destroy` wait for foreign work on the stream (OpenMP 5.2, 14.1). LLVM 19 does not.
  int *pinned = pinned_ints(N), *remote = omp_target_alloc(N * sizeof *remote, device);
  pinned[N - 1] = 41;
  DRIVER(cuMemcpyHtoDAsync_v2, remote, pinned, N * sizeof *remote, stream);
#pragma omp interop use(sync)
#pragma omp target is_device_ptr(remote)
  remote[N - 1]++;
  DRIVER(cuMemcpyDtoHAsync_v2, pinned, remote, N * sizeof *remote, stream);
#pragma omp interop destroy(sync)
  CHECK(pinned[N - 1] == 42);
#pragma omp interop destroy(target)
}

struct hsa_queue { uint32_t type, features; uint64_t *ring, doorbell; uint32_t size; };
#define HSA(result, name, ...) ((result(*)(uint64_t, ...))dlsym(dlopen("libhsa-runtime64.so.1", RTLD_NOW), #name))(__VA_ARGS__)

static void *open_soon(void *gate) {
  usleep(100000);
  HSA(void, hsa_signal_store_screlease, (uint64_t)gate, 0l);
  return NULL;
}

// `use` and `destroy` wait for the program's packets. Here that is a barrier that another thread ends.
static void amd_packets_are_waited_for(void) {
  enum { BARRIER_AND = 3 };
  omp_interop_t object = omp_interop_none;
#pragma omp interop init(targetsync : object)
  struct hsa_queue *queue = omp_get_interop_ptr(object, omp_ipr_targetsync, NULL);
  EACH(round, 2) {
    uint64_t gate, done;
    CHECK(!HSA(int, hsa_amd_signal_create, 1, 0, NULL, 0l, &gate) && !HSA(int, hsa_amd_signal_create, 1, 0, NULL, 0l, &done));
    uint64_t index = HSA(uint64_t, hsa_queue_add_write_index_relaxed, (uint64_t)queue, 1l);
    uint64_t *packet = queue->ring + index % queue->size * 8, rest[7] = {gate, [6] = done};
    memcpy(packet + 1, rest, sizeof rest);
    __atomic_store_n(packet, BARRIER_AND, __ATOMIC_RELEASE);
    HSA(void, hsa_signal_store_screlease, queue->doorbell, index);
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, open_soon, (void *)gate));
    if (round == 0) {
#pragma omp interop use(object)
    } else {
#pragma omp interop destroy(object)
    }
    CHECK(HSA(int64_t, hsa_signal_load_scacquire, done) == 0 && !pthread_join(thread, NULL));
  }
}

struct context { uint32_t version, flags; int thread; };
enum { TARGETSYNC = 1, IMPLICIT = 1 };
int __kmpc_global_thread_num(struct location *);
omp_interop_t __tgt_interop_get(struct location *, int type, int64_t device, int preference_count, void *preferences, struct context *, void *dependences);
int __tgt_interop_use60(struct location *, omp_interop_t, struct context *, void *dependences);
int __tgt_interop_release(struct location *, omp_interop_t, struct context *, void *dependences);
int ompx_interop_add_completion_callback(omp_interop_t, void (*)(omp_interop_t, void *), void *);
void __tgt_target_sync(struct location *, int thread, void *task, void *event);

static void count_call(omp_interop_t object, void *calls) { ++*(int *)calls; }

static void release_22_calls(void) {
  struct context context = {0, 0, __kmpc_global_thread_num(NULL)};
  int calls = 0;
  omp_interop_t object = EXPORT(__tgt_interop_get)(NULL, TARGETSYNC, DEFAULT_DEVICE, 0, NULL, &context, NULL);
  properties(object);
  CHECK(EXPORT(ompx_interop_add_completion_callback)(object, count_call, &calls) == omp_irc_success);
  CHECK(!EXPORT(__tgt_interop_use60)(NULL, object, &context, NULL) && calls == 1);
  CHECK(EXPORT(ompx_interop_add_completion_callback)(object, count_call, &calls) == omp_irc_success);
  CHECK(!EXPORT(__tgt_interop_release)(NULL, object, &context, NULL) && calls == 2);
  CHECK(EXPORT(__tgt_interop_use60)(NULL, omp_interop_none, &context, NULL));

  // An implicit object belongs to the runtime, which waits for it at the thread's next synchronization.
  context.flags = IMPLICIT;
  object = EXPORT(__tgt_interop_get)(NULL, TARGETSYNC, device, 0, NULL, &context, NULL);
  CHECK(EXPORT(ompx_interop_add_completion_callback)(object, count_call, &calls) == omp_irc_success);
  EXPORT(__tgt_target_sync)(NULL, context.thread, NULL, NULL);
  CHECK(calls == 3);
}

static int runtime_for(int first, int second) {
  struct { int runtime, attributes; int64_t vendor_attributes; } preferences[] = {{first}, {second}};
  struct context context = {0, 0, __kmpc_global_thread_num(NULL)};
  omp_interop_t object = EXPORT(__tgt_interop_get)(NULL, TARGETSYNC, device, 2, preferences, &context, NULL);
  int runtime = omp_get_interop_int(object, omp_ipr_fr_id, NULL);
  CHECK(!EXPORT(__tgt_interop_release)(NULL, object, &context, NULL));
  return runtime;
}

static void cuda_follows_the_preference(void) {
  CHECK(runtime_for(omp_ifr_hip, omp_ifr_cuda_driver) == omp_ifr_cuda_driver);
  CHECK(runtime_for(omp_ifr_cuda, omp_ifr_cuda_driver) == omp_ifr_cuda);
  CHECK(runtime_for(omp_ifr_hip, omp_ifr_sycl) == omp_ifr_cuda);
}

int main(void) {
  if (!on_offramp() && device_kind() == HOST_DEVICE) skip("LLVM's host device has no interop");
  device = omp_get_default_device();
  lifetime();
  waits_for_dependences();
  if (device_kind() == CUDA) cuda_handles_are_real();
  if (on_offramp() && device_kind() == CUDA) cuda_follows_the_preference();
  if (on_offramp() && device_kind() == AMDGPU) amd_packets_are_waited_for();
  if (runtime_has(22)) release_22_calls();
  return pass();
}
