// cuBLAS works on mapped data through use_device_ptr, on the stream of an interop object, between
// two target regions. It finds the primary context by itself, as it does in any CUDA program.
// devices: cuda
// simulator: no
// flags: -fopenmp-version=51
#include "support/test.h"

#include <glob.h>

enum { N = 512, ROUNDS = 3, NO_TRANSPOSE = 0 };

static void *open_cublas(void) {
  static const char *const names[] = {"libcublas.so", "libcublas.so.13", "libcublas.so.12"};
  void *library = NULL;
  for (int i = 0; i < COUNT(names) && !library; i++) library = dlopen(names[i], RTLD_NOW);
  glob_t found;
  if (library || glob("/usr/local/cuda*/lib64/libcublas.so*", 0, NULL, &found)) return library;
  for (size_t i = 0; i < found.gl_pathc && !library; i++) library = dlopen(found.gl_pathv[i], RTLD_NOW);
  globfree(&found);
  return library;
}

static void *function(void *library, const char *name) {
  void *address = dlsym(library, name);
  CHECK(address);
  return address;
}

// Small integers, so that every sum is exact in any order.
#pragma omp begin declare target
static double left(int row, int column, int round) { return (row + 2 * column + round) % 7; }
static double right(int row, int column) { return (3 * row + column) % 5; }
#pragma omp end declare target

int main(void) {
  if (simulated()) skip("cuBLAS needs a real GPU");
  void *cublas = open_cublas(), *handle;
  if (!cublas) skip("cuBLAS is not installed");
  int (*create)(void **) = function(cublas, "cublasCreate_v2");
  int (*destroy)(void *) = function(cublas, "cublasDestroy_v2");
  int (*set_stream)(void *, void *) = function(cublas, "cublasSetStream_v2");
  int (*dgemm)(void *, int, int, int, int, int, const double *, const double *, int, const double *, int,
               const double *, double *, int) = function(cublas, "cublasDgemm_v2");

  omp_interop_t object = omp_interop_none;
#pragma omp interop init(targetsync : object)
  void *stream = omp_get_interop_ptr(object, omp_ipr_targetsync, NULL);
  CHECK(stream && !create(&handle) && !set_stream(handle, stream));

  double *a = malloc(N * N * sizeof *a), *b = malloc(N * N * sizeof *b), *c = malloc(N * N * sizeof *c);
  const double one = 1, zero = 0, *host_a = a;
  EACH(i, N * N) b[i] = right(i % N, i / N);
  // Later rounds find cuBLAS warm, when only the interop object's wait keeps the order.
  EACH(round, ROUNDS) {
#pragma omp target data map(alloc : a[:N * N]) map(to : b[:N * N]) map(from : c[:N * N])
    {
#pragma omp target teams distribute parallel for
      EACH(i, N * N) a[i] = left(i % N, i / N, round);
#pragma omp target data use_device_ptr(a, b, c)
      CHECK(a != host_a && !dgemm(handle, NO_TRANSPOSE, NO_TRANSPOSE, N, N, N, &one, a, N, b, N, &zero, c, N));
#pragma omp interop use(object)
#pragma omp target teams distribute parallel for
      EACH(i, N * N) c[i] += 1;
    }
    EACH(i, N * N) {
      double sum = 1;
      EACH(k, N) sum += left(i % N, k, round) * right(k, i / N);
      CHECK(c[i] == sum);
    }
  }
  CHECK(!destroy(handle));
#pragma omp interop destroy(object)
  return pass();
}
