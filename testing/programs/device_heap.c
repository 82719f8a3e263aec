// All the images on an AMD GPU share one heap for `malloc`, and one for their RPC clients.
// compilers: 19
// devices: amdgpu
// library: allocator
// env: LIBOMPTARGET_HEAP_SIZE=64M
#include "support/test.h"

#include <pthread.h>

enum { LIBRARIES = 3, HEAP = 64 * MIB };
typedef char *allocator(size_t size, char mark);

static char *allocate_here(size_t size, char mark) {
  char *block;
#pragma omp target map(from : block)
  {
    block = malloc(size);
    block[0] = block[size - 1] = mark;
  }
  return block;
}

// Under another name, the library is another library.
static void *load_copy(void) {
  static char file[4 * MIB];
  char name[] = "/tmp/offramp-allocator-XXXXXX", original[4096] = "";
  CHECK(readlink("/proc/self/exe", original, sizeof original - 32) > 0);
  strcpy(strrchr(original, '/'), "/liballocator.so");
  FILE *from = fopen(original, "rb"), *to = fdopen(mkstemp(name), "wb");
  CHECK(from && to && fwrite(file, fread(file, 1, sizeof file, from), 1, to) && feof(from));
  CHECK(!fclose(from) && !fclose(to));
  void *library = dlopen(name, RTLD_NOW);
  CHECK(library && !unlink(name));
  return library;
}

static allocator *allocator_of(void *library) { return dlsym(library, "allocate"); }

static void check_marks(char *block, size_t size, char mark) {
  int right = 0;
#pragma omp target is_device_ptr(block) map(from : right)
  right = block[0] == mark && block[size - 1] == mark;
  CHECK(right);
}

// The largest allocation to be had, to within 16 MiB.
static size_t room(void) {
  size_t size = 0;
  for (size_t step = (size_t)1 << 39; step >= 16 * MIB; step /= 2) {
    void *block = omp_target_alloc(size + step, omp_get_default_device());
    if (block) size += step;
    omp_target_free(block, omp_get_default_device());
  }
  return size;
}

static void images_share_without_overlap(void) {
  allocator *images[LIBRARIES + 1] = {allocate_here, allocator_of(load_copy())};
  images[1](16, 1);
  size_t before = room();
  for (int i = 2; i <= LIBRARIES; i++) images[i] = allocator_of(load_copy());
  char *blocks[3 * COUNT(images)];
#pragma omp parallel for num_threads(2)
  EACH(i, COUNT(blocks)) blocks[i] = images[i % COUNT(images)](KIB, i + 1);
  EACH(i, COUNT(blocks)) check_marks(blocks[i], KIB, i + 1);
  CHECK(!simulated() || room() + HEAP > before);
}

static void one_image_can_have_nearly_all_until_it_is_closed(void) {
  EACH(round, 2) {
    void *library = load_copy();
    check_marks(allocator_of(library)(HEAP - MIB, 7), HEAP - MIB, 7);
    CHECK(!dlclose(library));
  }
}

void *llvm_omp_target_alloc_host(size_t size, int device);

// It is pinned, since a copy that waits for the kernel could hold up the other image's copies.
struct meeting { int step; char *early, *late; };

static void *allocate_around_a_wait(void *meeting) {
  struct meeting *at = meeting;
#pragma omp target is_device_ptr(at)
  {
    *(at->early = malloc(1)) = 1;
    __atomic_store_n(&at->step, 1, __ATOMIC_SEQ_CST);
    while (__atomic_load_n(&at->step, __ATOMIC_SEQ_CST) != 2) {}
    *(at->late = malloc(1)) = 2;
  }
  return NULL;
}

static void a_running_kernel_does_not_stop_another_image(void) {
  allocator *allocate = allocator_of(load_copy());
  allocate(16, 1);
  struct meeting *at = llvm_omp_target_alloc_host(sizeof *at, omp_get_default_device());
  at->step = 0;
  pthread_t thread;
  CHECK(!pthread_create(&thread, NULL, allocate_around_a_wait, at));
  while (!__atomic_load_n(&at->step, __ATOMIC_SEQ_CST)) usleep(1000);
  char *between = allocate(1, 3);
  __atomic_store_n(&at->step, 2, __ATOMIC_SEQ_CST);
  CHECK(!pthread_join(thread, NULL));
  check_marks(at->early, 1, 1), check_marks(at->late, 1, 2), check_marks(between, 1, 3);
}

static void fits_a_small_device(void) { check_marks(allocate_here(KIB, 1), KIB, 1); }

int main(int argc, char **argv) {
  serve_child(argc, argv);
  alarm(60);
  CHECK_SUCCEEDS(fits_a_small_device, "OFFRAMP_SIM_MEMORY=32M");
  one_image_can_have_nearly_all_until_it_is_closed();
  images_share_without_overlap();
  a_running_kernel_does_not_stop_another_image();
  return pass();
}
