// A simulated driver's counts, while the program runs.
#pragma once
#include "test.h"

static inline int on_cuda(void) { return setting_is("TEST_DEVICE", "cuda"); }

// The driver must have started.
static inline long sim_count(const char *name) {
  void *driver = dlopen(on_cuda() ? "libcuda.so.1" : "libhsa-runtime64.so.1", RTLD_LAZY | RTLD_NOLOAD);
  CHECK(driver);
  long count = ((long (*)(const char *))dlsym(driver, "offramp_sim_count"))(name);
  CHECK(count >= 0);
  return count;
}

// How many kernels the driver has been given, whether or not they have begun.
static inline long kernels_queued(void) { return sim_count(on_cuda() ? "launches" : "dispatches"); }
