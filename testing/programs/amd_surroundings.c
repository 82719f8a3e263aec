// An AMD GPU in unusual surroundings: in a forked child, without the right to use the driver, with
// a wave size that is not the image's, and beside another library whose kernel faults.
// compilers: 19
// devices: amdgpu
// flags: -rdynamic -fopenmp-version=51
#include "support/test.h"

#include <fcntl.h>
#include <offramp/rpc.h>
#include <sys/syscall.h>

static void forks(void) {
  int device = omp_get_default_device(), status;
  static char large[2 * MIB];
  void *memory = omp_target_alloc(sizeof large, device);
  require_device();
  EACH(use, 3) {
    pid_t child = fork();
    if (!child) {
      if (use == 1) require_device();
      if (use == 2) exit(omp_target_memcpy(memory, large, sizeof large, 0, 0, device, omp_get_initial_device()) != 0);
      exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == (use > 0));
  }
  require_device();
}

// Stands in front of the C library's, to give the driver's device file the error that the test names.
int open64(const char *path, int flags, ...) {
  if (getenv("KFD_ERRNO") && !strcmp(path, "/dev/kfd")) return errno = atoi(getenv("KFD_ERRNO")), -1;
  return syscall(SYS_openat, AT_FDCWD, path, flags, 0666);
}

static void falls_back(void) { CHECK(device_kind() == FELL_BACK); }

static uint64_t twice(void *number) { return 2 * *(int *)number; }

static void uses_whole_waves(void) {
  offramp_host_function function = OFFRAMP_HOST_FUNCTION(twice);
  int right[128] = {0}, workers = 0;
#pragma omp target teams distribute parallel for num_teams(1) thread_limit(128) map(right)
  EACH(i, 128) right[i] = offramp_host_call(function, &i, sizeof i) == 2u * i;
  EACH(i, 128) CHECK(right[i]);
  volatile int limit = 64;
  // Inline assembly and a question about the thread keep the kernel generic, with a main wave.
#pragma omp target teams num_teams(1) thread_limit(limit) map(workers)
  {
    __asm__ volatile("" ::: "memory");
    workers = omp_get_thread_num();
#pragma omp parallel
#pragma omp atomic
    workers++;
  }
  CHECK(workers == 64);
}

#define HSA(name) dlsym(dlopen("libhsa-runtime64.so.1", RTLD_NOW), #name)
struct hsa_queue { uint32_t type, features; uint64_t *ring, doorbell; uint32_t size; };

#pragma omp begin declare target device_type(nohost)
#ifdef __AMDGCN__
__attribute__((amdgpu_kernel, used, visibility("protected"))) void stray(void) { *(volatile int *)0x5000 = 1; }
extern const char descriptor[64] __asm__("stray.kd") __attribute__((visibility("protected")));
#endif
#pragma omp end declare target

// Launches a kernel as another library would, and waits as if for its end.
static void another_library_faults(void) {
  uint64_t kernel = 0;
#pragma omp target map(from : kernel)
  {
    kernel = 0;
#ifdef __AMDGCN__
    kernel = (uint64_t)descriptor;
#endif
  }
  omp_interop_t object = omp_interop_none;
#pragma omp interop init(targetsync : object)
  struct hsa_queue *queue = omp_get_interop_ptr(object, omp_ipr_targetsync, NULL);
  uint64_t index = ((uint64_t(*)(void *, uint64_t))HSA(hsa_queue_add_write_index_relaxed))(queue, 1);
  // One thread, with no arguments and no signal.
  uint64_t *packet = queue->ring + index % queue->size * 8, rest[7] = {1 | 1ul << 32, 1 | 1ul << 32, 0, kernel};
  memcpy(packet + 1, rest, sizeof rest);
  __atomic_store_n(packet, 0x0001000100011402, __ATOMIC_RELEASE);
  ((void (*)(uint64_t, uint64_t))HSA(hsa_signal_store_screlease))(queue->doorbell, index);
  sleep(20);
}

// The simulator then fails `hsa_init` with the status that ROCr gives in both cases.
#define NO_START "OFFRAMP_SIM_FAIL=1", "OMP_TARGET_OFFLOAD=default"

int main(int argc, char **argv) {
  serve_child(argc, argv);
  struct child child = RUN(forks);
  CHECK_CHILD(child, child.status == 0 && said(child, "forked child"));
  if (simulated()) {
    child = RUN(falls_back, NO_START, "KFD_ERRNO=13");
    CHECK_CHILD(child, child.status == 0 && said(child, "warning") && said(child, "no right to open /dev/kfd"));
    child = RUN(falls_back, NO_START, "KFD_ERRNO=2");
    CHECK_CHILD(child, child.status == 0 && !*child.err);
    child = RUN(another_library_faults);
    CHECK_CHILD(child, WIFSIGNALED(child.status) && said(child, "no system event handler accepted"));
  }
  CHECK_SUCCEEDS(uses_whole_waves, "OFFRAMP_SIM_WAVE=32");
  return pass();
}
