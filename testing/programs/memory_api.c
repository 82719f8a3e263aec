// The device memory routines.
#include "support/abi.h"

static int device, host;

static void copies_with_offsets(void) {
  char text[] = "abcdefgh", back[] = "........", *a = omp_target_alloc(16, device), *b = omp_target_alloc(16, device);
  CHECK(a && b && !omp_target_alloc(0, device));
  CHECK(!omp_target_memcpy(a, text, 5, 3, 1, device, host));
  CHECK(!omp_target_memcpy(b, a, 4, 7, 4, device, device));
  CHECK(!omp_target_memcpy(back, b, 3, 2, 8, host, device));
  CHECK(!omp_target_memcpy(back, text, 1, 7, 0, host, host));
  CHECK(!strcmp(back, "..def..a"));
  CHECK(omp_target_memcpy(NULL, text, 1, 0, 0, device, host));
  omp_target_free(a, device), omp_target_free(b, device), omp_target_free(NULL, device);
}

// A box goes host, device, device, host, between arrays of three shapes.
static void rectangles(int rank, size_t element) {
  enum { RANK = 4, ROOM = 6 * 6 * 6 * 6 * 24 };
  static const size_t volume[] = {2, 3, 2, 3}, shapes[3][RANK] = {{4, 5, 3, 6}, {2, 3, 2, 3}, {3, 6, 4, 5}};
  static const size_t offsets[3][RANK] = {{1, 2, 0, 3}, {0, 0, 0, 0}, {1, 1, 2, 1}};
  static unsigned char source[ROOM], result[ROOM], expected[ROOM];
  EACH(i, ROOM) source[i] = 1 + i % 251, result[i] = expected[i] = 0;
  size_t count = 1;
  EACH(d, rank) count *= volume[d];
  for (size_t i = 0; i < count; i++) {
    size_t from = 0, to = 0, inner = count;
    EACH(d, rank) {
      size_t index = i / (inner /= volume[d]) % volume[d];
      from = from * shapes[0][d] + offsets[0][d] + index, to = to * shapes[2][d] + offsets[2][d] + index;
    }
    memcpy(expected + to * element, source + from * element, element);
  }
  void *a = omp_target_alloc(ROOM, device), *b = omp_target_alloc(ROOM, device);
#define COPY(to, t, to_device, from, f, from_device) \
  CHECK(!omp_target_memcpy_rect(to, from, element, rank, volume, offsets[t], offsets[f], shapes[t], shapes[f], to_device, from_device))
  COPY(a, 1, device, source, 0, host);
  COPY(b, 0, device, a, 1, device);
  COPY(result, 2, host, b, 0, device);
  CHECK(!memcmp(result, expected, ROOM));
  memset(result, 0, ROOM);
  COPY(result, 2, host, source, 0, host);
  CHECK(!memcmp(result, expected, ROOM));
  omp_target_free(a, device), omp_target_free(b, device);
}

static void asynchronous_forms_follow_dependences(void) {
  enum { N = 64 };
  unsigned char in[N] = {0}, out[N] = {0}, *d = omp_target_alloc(N, device);
  size_t volume[] = {2, 8}, origin[] = {0, 0}, shape[] = {8, 8};
  omp_depend_t order;
#pragma omp depobj(order) depend(inout : in)
#pragma omp parallel num_threads(2)
#pragma omp single
  {
#pragma omp task depend(inout : in)
    usleep(20000), memset(in, 7, N);
    CHECK(!EXPORT(omp_target_memcpy_async)(d, in, N, 0, 0, device, host, 1, &order));
    CHECK(EXPORT(omp_target_memset_async)(d + 9, 3, 2, device, 1, &order) == d + 9);
    CHECK(!EXPORT(omp_target_memcpy_rect_async)(out, d, 1, 2, volume, origin, origin, shape, shape, host, device, 1, &order));
#pragma omp taskwait
  }
  EACH(i, N) CHECK(out[i] == (i >= 16 ? 0 : i == 9 || i == 10 ? 3 : 7));
  CHECK(!EXPORT(omp_target_memcpy_async)(out, d, 1, N - 1, N - 1, host, device, 0, NULL));
#pragma omp taskwait
  CHECK(out[N - 1] == 7);
#pragma omp depobj(order) destroy
  omp_target_free(d, device);
}

static void fills(void) {
  enum { N = 70001 };
  static unsigned char back[N];
  unsigned char *d = omp_target_alloc(N, device);
  CHECK(EXPORT(omp_target_memset)(d, 1, N, device) == d && EXPORT(omp_target_memset)(d + 3, 0x1FE, N - 5, device) == d + 3);
  CHECK(EXPORT(omp_target_memset)(d, 9, 0, device) == d && !omp_target_memcpy(back, d, N, 0, 0, host, device));
  EACH(i, N) CHECK(back[i] == (i < 3 || i >= N - 2 ? 1 : 0xFE));
  CHECK(EXPORT(omp_target_memset)(back, 5, 1, host) == back && back[0] == 5 && back[1] == 1);
  omp_target_free(d, device);
}

static void associations(void) {
  int v[4] = {1, 2, 3, 4}, *d = omp_target_alloc(8 * sizeof *d, device);
  CHECK(!omp_target_associate_ptr(v, d, sizeof v, 2 * sizeof *d, device));
  CHECK(!omp_target_associate_ptr(v, d, sizeof v, 2 * sizeof *d, device));
  CHECK(omp_target_associate_ptr(v, d, sizeof v, 0, device));
  CHECK(omp_get_mapped_ptr(v + 1, device) == d + 3);
#pragma omp target update to(v)
#pragma omp target map(tofrom : v)
  v[3] += 10;
#pragma omp target exit data map(delete : v)
  CHECK(v[3] == 4 && on_device(v + 3) == 14);
  CHECK(!omp_target_disassociate_ptr(v, device) && !present(v) && omp_target_disassociate_ptr(v, device));
  // The storage is still the program's.
  CHECK(!omp_target_memcpy(v, d, sizeof *v, 0, 5 * sizeof *d, host, device) && v[0] == 14);
  omp_target_free(d, device);
#pragma omp target data map(to : v)
  CHECK(omp_target_disassociate_ptr(v, device) && present(v));
}

static void add_through(int *pinned, int *shared, int *local) {
  *pinned = 1, *shared = 2;
#pragma omp target is_device_ptr(pinned, shared, local)
  *local = *pinned + *shared;
#pragma omp target is_device_ptr(pinned, shared, local)
  *pinned = *shared = *local;
  CHECK(*pinned == 3 && *shared == 3);
}

static void allocators(void) {
  int *pinned = llvm_omp_target_alloc_host(4, device), *shared = llvm_omp_target_alloc_shared(4, device);
  int *local = llvm_omp_target_alloc_device(4, device);
  add_through(pinned, shared, local);
  if (on_offramp()) CHECK(EXPORT(omp_target_is_accessible)(pinned, 4, device) && EXPORT(omp_target_is_accessible)(shared, 4, device));
  llvm_omp_target_free_host(pinned, device), llvm_omp_target_free_shared(shared, device), llvm_omp_target_free_device(local, device);

  pinned = omp_alloc(4, llvm_omp_target_host_mem_alloc), shared = omp_alloc(4, llvm_omp_target_shared_mem_alloc);
  local = omp_alloc(4, llvm_omp_target_device_mem_alloc);
  add_through(pinned, shared, local);
  omp_free(pinned, llvm_omp_target_host_mem_alloc), omp_free(shared, llvm_omp_target_shared_mem_alloc);
  omp_free(local, llvm_omp_target_device_mem_alloc);
}

static void the_host_as_a_device(int number) {
  int v = 5, *p = omp_target_alloc(sizeof v, number);
  CHECK(p && !omp_target_memcpy(p, &v, sizeof v, 0, 0, number, number) && *p == 5);
  CHECK(omp_target_is_present(&v, number) && omp_get_mapped_ptr(&v, number) == &v);
  if (runtime_has(22)) CHECK(EXPORT(omp_target_is_accessible)(&v, sizeof v, number));
  omp_target_free(p, number);
}

int main(void) {
  device = omp_get_default_device(), host = omp_get_initial_device();
  copies_with_offsets();
  CHECK(omp_target_memcpy_rect(NULL, NULL, 0, 0, NULL, NULL, NULL, NULL, NULL, host, device) >= 4);
  for (int rank = 1; rank <= 4; rank++) rectangles(rank, 1), rectangles(rank, 8), rectangles(rank, 24);
  if (runtime_has(19)) asynchronous_forms_follow_dependences(), fills();
  associations();
  allocators();
  the_host_as_a_device(host);
  // omp_initial_device (OpenMP 5.2, 18.1), which LLVM's runtime takes for an error.
  if (on_offramp()) the_host_as_a_device(-1);
  return pass();
}
