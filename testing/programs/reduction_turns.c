// Clang 16 has one reduction buffer for a whole image. Kernels that do not use it run beside others.
// compilers: 16
// devices: cuda amdgpu
#include "support/test.h"

#include <pthread.h>

void *llvm_omp_target_alloc_host(size_t size, int device);
static int *step;

static void reduce(void) {
  long sum = 0;
#pragma omp target teams distribute parallel for reduction(+ : sum)
  EACH(i, 1000) sum += i;
  CHECK(sum == 499500);
}

static void *wait_on_device(void *unused) {
  volatile int *at = step;
#pragma omp target is_device_ptr(at)
  for (*at = 1; *at != 2;) {}
  return unused;
}

int main(void) {
  alarm(60);
  reduce();
  step = llvm_omp_target_alloc_host(sizeof *step, omp_get_default_device());
  *step = 0;
  pthread_t thread;
  CHECK(!pthread_create(&thread, NULL, wait_on_device, NULL));
  while (!__atomic_load_n(step, __ATOMIC_SEQ_CST)) usleep(1000);
  reduce();
  __atomic_store_n(step, 2, __ATOMIC_SEQ_CST);
  CHECK(!pthread_join(thread, NULL));
  return pass();
}
