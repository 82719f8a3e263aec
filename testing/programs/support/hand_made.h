// Kernels that are written by hand, to stand for those of compilers that the tests do not have.
#pragma once
#include "abi.h"

// Device code has these for its place in the grid, along the axis x, y or z.
#if defined(__AMDGCN__)
#define KERNEL_CONVENTION amdgpu_kernel
// Clang hides every function of the program's in an image, whatever its attributes say.
#define REVEAL(kernel) __asm__ volatile(".protected " #kernel)
#define THREAD(axis) __builtin_amdgcn_workitem_id_##axis()
#define TEAM(axis) __builtin_amdgcn_workgroup_id_##axis()
#define THREADS(axis) __builtin_amdgcn_workgroup_size_##axis()
#define TEAMS(axis) (__builtin_amdgcn_grid_size_##axis() / THREADS(axis))
#elif defined(__NVPTX__)
#define KERNEL_CONVENTION nvptx_kernel
#define REVEAL(kernel)
#define THREAD(axis) __nvvm_read_ptx_sreg_tid_##axis()
#define TEAM(axis) __nvvm_read_ptx_sreg_ctaid_##axis()
#define THREADS(axis) __nvvm_read_ptx_sreg_ntid_##axis()
#define TEAMS(axis) __nvvm_read_ptx_sreg_nctaid_##axis()
#endif

// Begins the definition of a variable that only the device image has.
#define IN_IMAGE __attribute__((used, retain, visibility("protected")))
// KERNEL(name, (parameters), statements) defines a kernel.
#define KERNEL(name, parameters, ...) \
  IN_IMAGE __attribute__((KERNEL_CONVENTION)) void name parameters { REVEAL(name); __VA_ARGS__; }

// Adds the kernel to the host's table of entries, and defines the id of its region as NAME_region.
#define LIST_KERNEL(kernel)                                                                          \
  static char kernel##_region;                                                                       \
  __attribute__((used, retain, section("omp_offloading_entries"), aligned(1))) struct entry kernel##_entry = { \
      .address = &kernel##_region, .name = #kernel}

// Launches a region whose parameters are `count` plain values. `shape` has all else but the map list.
static inline void launch_with_values(void *region, struct kernel_args shape, int count, void **values) {
  int64_t sizes[8] = {0}, types[8];
  EACH(i, 8) types[i] = MAP_PARAMETER | MAP_LITERAL;
  shape.count = count, shape.bases = shape.begins = values, shape.sizes = sizes, shape.types = types;
  CHECK(!__tgt_target_kernel(NULL, DEFAULT_DEVICE, shape.teams[0], shape.threads[0], region, &shape));
}
