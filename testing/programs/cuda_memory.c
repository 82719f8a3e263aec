// Pooled device memory behaves as the driver's own does: it is reused only after the program's queued
// work, can be shared by IPC, takes about its own size, and is there for others once it is freed.
// devices: cuda
// compilers: 19+
// neighbours: no
// env: OFFRAMP_SIM_SHAPE=h100 OFFRAMP_SIM_MEMORY=1G
// flags: -fopenmp-version=51
#include "support/cuda.h"

static size_t free_bytes(void) {
  size_t free, total;
  CU(cuMemGetInfo_v2, &free, &total);
  return free;
}

static void start(void) { require_device(), use_primary_context(); }

// As with a cuBLAS call that nobody waits for, the input is read only after its data region has ended.
static void queued_work_keeps_its_input(int length) {
  enum { BATCHES = 6 };
  size_t busy = simulated() ? MIB : 256 * MIB;
  int *in = malloc(length * sizeof *in), results[BATCHES], *out = results;
  void *scratch = omp_target_alloc(busy, 0);
#pragma omp target data map(from : out[:BATCHES]) use_device_ptr(out)
  {
    EACH(batch, BATCHES) {
      in[length - 1] = batch;
#pragma omp target data map(to : in[:length]) use_device_ptr(in)
      {
        EACH(i, 20) CU(cuMemsetD8Async, scratch, i, busy, NULL);
        CU(cuMemcpyDtoDAsync_v2, out + batch, in + length - 1, sizeof *in, NULL);
      }
    }
    CU(cuCtxSynchronize, NULL);
  }
  EACH(batch, BATCHES) CHECK(results[batch] == batch);
  omp_target_free(scratch, 0), free(in);
}

typedef struct { char bytes[64]; } IpcHandle;

static void reads_a_shared_buffer(void) {
  IpcHandle handle;
  EACH(i, 64) CHECK(sscanf(getenv("HANDLE") + 2 * i, "%2hhx", handle.bytes + i) == 1);
  void *buffer;
  int first;
  use_primary_context();
  CHECK(!((int (*)(void **, IpcHandle, unsigned))cuda_function("cuIpcOpenMemHandle_v2"))(&buffer, handle, 1));
  CU(cuMemcpyDtoH_v2, &first, buffer, sizeof first);
  printf("%d", first);
}

static int first_in_another_process(void *buffer) {
  IpcHandle handle;
  char setting[160] = "HANDLE=";
  CU(cuIpcGetMemHandle, &handle, buffer);
  EACH(i, 64) sprintf(setting + strlen(setting), "%02hhx", handle.bytes[i]);
  struct child reader = RUN(reads_a_shared_buffer, setting);
  CHECK_CHILD(reader, reader.status == 0);
  return atoi(reader.out);
}

static void handles_open_their_own_buffer(void) {
  enum { N = 9 * KIB / sizeof(int) };
  static int left[N] = {1}, right[N] = {2};
  int *before = omp_target_alloc(sizeof left, 0), *allocated = omp_target_alloc(sizeof left, 0);
#pragma omp target is_device_ptr(before, allocated)
  *before = 3, *allocated = 4;
  CHECK(first_in_another_process(allocated) == 4);
#pragma omp target data map(to : left, right)
  CHECK(first_in_another_process(omp_get_mapped_ptr(right, 0)) == 2);
  omp_target_free(before, 0), omp_target_free(allocated, 0);
}

// Each tile enters along with a temporary that leaves at once. The driver rounds a size up to 512 bytes.
static void check_footprint(size_t tiles, size_t size, size_t temporary_size) {
  start();
  char *all = aligned_alloc(4096, tiles * size), *temporary = malloc(temporary_size + 1);
  size_t before = free_bytes();
  for (size_t tile = 0; tile < tiles; tile++) {
#pragma omp target enter data map(alloc : all[tile * size : size], temporary[:temporary_size])
#pragma omp target exit data map(delete : temporary[:temporary_size])
  }
  CHECK(before - free_bytes() <= (getenv("OFFRAMP_CHECK") ? 1.25 : 1.1) * tiles * ((size + 511) & -512) + 64 * MIB);
}

static void aligned_tiles(void) { check_footprint(400, MIB, 0); }
static void small_rows(void) { check_footprint(30000, 64, 0); }
static void survivors(void) { check_footprint(4000, 8, 8000), check_footprint(4000, 8, 64000); }

static void freed_memory_goes_back(void) {
  start();
  size_t before = free_bytes(), size = before / 16;
  omp_target_free(omp_target_alloc(size, 0), 0);
  CHECK(free_bytes() > before - size / 2);

  // A size that is asked for repeatedly is kept, but not for long.
  EACH(i, 3) omp_target_free(omp_target_alloc(size, 0), 0);
  for (int waits = 0; free_bytes() < before - size / 2; waits++) CHECK(waits < 600), usleep(100000);

  omp_target_free(omp_target_alloc(4 * MIB, 0), 0);
  size_t kept = free_bytes();
  // libomp passes omp_pause_resource on to tgt_pause_resource.
  CHECK(!omp_pause_resource(omp_pause_soft, 0) && free_bytes() >= kept + 4 * MIB);

  EACH(i, 3) omp_target_free(omp_target_alloc(size, 0), 0);
  CHECK(omp_target_alloc(before - size / 2, 0));
}

// CUDA's unified addressing lets a program name device memory where the host's is expected.
static void device_memory_as_the_hosts(int length) {
  int *v, value = 7;
  CU(cuMemAlloc_v2, &v, length * sizeof *v);
  CU(cuMemcpyHtoD_v2, v + length - 1, &value, sizeof value);
  CU(cuCtxSynchronize, NULL);
#pragma omp target map(tofrom : v[:length])
  v[length - 1]++;
  CU(cuMemcpyDtoH_v2, &value, v + length - 1, sizeof value);
  CHECK(value == 8);
  CU(cuMemFree_v2, v);
}

#pragma omp begin declare target
static int only_on_the_device;
#pragma omp end declare target

static enum device_kind maps_too_much(void) {
  size_t size = (size_t)1 << 40;
  char *huge = (char *)size;
  int on_host;
#pragma omp target map(alloc : huge[:size]) map(from : on_host)
  on_host = omp_is_initial_device();
  return on_host ? FELL_BACK : CUDA;
}

static void runs_out_after_a_region(void) {
#pragma omp target
  only_on_the_device = 1;
  maps_too_much();
}

static void runs_out_at_once(void) { CHECK(maps_too_much() == FELL_BACK); }

static void only_an_unused_device_falls_back(void) {
  struct child used = RUN(runs_out_after_a_region, "OMP_TARGET_OFFLOAD=default");
  CHECK_CHILD(used, stopped(used) && said(used, "cannot allocate"));
  CHECK_SUCCEEDS(runs_out_at_once, "OMP_TARGET_OFFLOAD=default");
}

// The checker's guards must neither move a buffer from the start of its allocation, nor cost a page each.
static void under_the_checker(void) { aligned_tiles(), handles_open_their_own_buffer(); }

int main(int argc, char **argv) {
  serve_child(argc, argv);
  only_an_unused_device_falls_back();
  CHECK_SUCCEEDS(aligned_tiles);
  CHECK_SUCCEEDS(under_the_checker, "OFFRAMP_CHECK=1");
  CHECK_SUCCEEDS(small_rows);
  CHECK_SUCCEEDS(survivors);
  CHECK_SUCCEEDS(freed_memory_goes_back);
  start();
  int lengths[] = {16, 16 * KIB, MIB / 2};
  EACH(i, COUNT(lengths)) queued_work_keeps_its_input(lengths[i]), device_memory_as_the_hosts(lengths[i]);
  handles_open_their_own_buffer();
  return pass();
}
