// Constructs leave alone what the program does with the CUDA driver itself: its own context, its
// capture of a stream, its pins, and memory that it frees and allocates again.
// devices: cuda
// simulator: no
// flags: -fopenmp-version=51
#include "support/cuda.h"

// Allocates, copies both ways and launches, often enough for graphs to come into use.
static void offload(int length) {
  int *data = calloc(length, sizeof *data);
  EACH(round, 50) {
#pragma omp target teams distribute parallel for map(tofrom : data[0:length])
    EACH(i, length) data[i] += i;
  }
  EACH(i, length) CHECK(data[i] == 50 * i);
  free(data);
}

static void own_context(void) {
  void *own, *current;
  CU(cuCtxCreate_v2, &own, 0, 0);
  offload(100), offload(MIB);
  CU(cuCtxGetCurrent, &current);
  CHECK(current == own);
  CU(cuCtxDestroy_v2, own);
}

static void capture(void) {
  enum { NON_BLOCKING = 1, GLOBAL_MODE = 0 };
  void *stream, *graph;
  size_t nodes = 1;
  offload(1);
  CU(cuStreamCreate, &stream, NON_BLOCKING);
  CU(cuStreamBeginCapture_v2, stream, GLOBAL_MODE);
  offload(3000), offload(3 * MIB);
  CU(cuStreamEndCapture, stream, &graph);
  CU(cuGraphGetNodes, graph, NULL, &nodes);
  CHECK(nodes == 0);
}

static void own_pin(void) {
  enum { N = 64 * KIB, PORTABLE_AND_MAPPED = 3 };
  int device = omp_get_default_device(), *data = aligned_alloc(4096, N * sizeof *data);
  CU(cuMemHostRegister_v2, data, N * sizeof *data, PORTABLE_AND_MAPPED);
  CHECK(EXPORT(llvm_omp_target_lock_mem)(data, N * sizeof *data, device));
#pragma omp target teams distribute parallel for map(from : data[0:N])
  EACH(i, N) data[i] = -i;
  EACH(i, N) CHECK(data[i] == -i);
  EXPORT(llvm_omp_target_unlock_mem)(data, device);
  CU(cuMemHostUnregister, data);
  free(data);
}

// The driver hands out the same address again, which is other memory to a graph.
static void own_memory(void) {
  int device = omp_get_default_device(), count[1] = {0};
  EACH(pass, 3) {
    void *memory;
    CU(cuMemAlloc_v2, &memory, (size_t)4 * MIB);
    CHECK(!omp_target_associate_ptr(count, memory, sizeof count, 0, device));
    EACH(round, 100) {
#pragma omp target map(always, tofrom : count)
      count[0]++;
    }
    CHECK(!omp_target_disassociate_ptr(count, device));
    CU(cuMemFree_v2, memory);
  }
  CHECK(count[0] == 300);
}

int main(void) {
  require_device();
  own_context();
  capture();
  own_pin();
  own_memory();
  return pass();
}
