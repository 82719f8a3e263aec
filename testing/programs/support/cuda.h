// Calls of the CUDA driver, for tests that use it beside OpenMP.
#pragma once
#include "abi.h"

static inline void *cuda_function(const char *name) {
  void *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  if (!function) fail(__FILE__, __LINE__, name);
  return function;
}

// Every argument that is used in the tests fits a register, and 0 is success.
#define CU(name, first, ...) CHECK(!((int (*)(void *, ...))cuda_function(#name))((void *)(first)__VA_OPT__(, ) __VA_ARGS__))

// Makes the first GPU's primary context current, as the CUDA runtime does.
static inline void use_primary_context(void) {
  void *context;
  CU(cuInit, 0);
  CU(cuDevicePrimaryCtxRetain, &context, 0);
  CU(cuCtxSetCurrent, context);
}
