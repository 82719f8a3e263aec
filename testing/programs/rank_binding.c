// The local rank chooses the default device of every thread: the first, those of a team, those that
// run deferred regions, and those that the program starts itself.
// env: OFFRAMP_LOCAL_RANK=7
#include "support/test.h"

#include <pthread.h>

static int own, mapped = 1;

static void *uses_own_device(void *unused) {
  int seen = 0;
  CHECK(omp_get_default_device() == own);
#pragma omp target map(to : mapped) map(from : seen) nowait
  seen = mapped;
#pragma omp taskwait
  CHECK(seen == 1);
  return NULL;
}

// Binding must leave libomp's other settings as the environment made them.
static void keeps_other_settings(void) {
  CHECK(omp_get_max_threads() == 3 && omp_get_proc_bind() == omp_proc_bind_spread && omp_get_num_places() > 0);
  CHECK(omp_get_default_device() == 7 % omp_get_num_devices());
}

int main(int argc, char **argv) {
  serve_child(argc, argv);
  if (!on_offramp()) skip("OFFRAMP_LOCAL_RANK is offramp's");
  if (omp_get_num_devices() < 2) skip("there is only one device");
  own = 7 % omp_get_num_devices();
  // Only the rank's device has the value 1.
#pragma omp target enter data map(to : mapped) device(own)
  mapped = 2;

  uses_own_device(NULL);
#pragma omp parallel num_threads(2)
  uses_own_device(NULL);
  pthread_t thread;
  CHECK(!pthread_create(&thread, NULL, uses_own_device, NULL) && !pthread_join(thread, NULL));
  CHECK_SUCCEEDS(keeps_other_settings, "OMP_NUM_THREADS=3", "OMP_PROC_BIND=spread", "OMP_PLACES=threads", "OMP_DEFAULT_DEVICE=0");
  return pass();
}
