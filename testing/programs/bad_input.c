// Bad input gets a clear message, and OMP_TARGET_OFFLOAD decides between stopping and falling back
// to the host. The messages are offramp's own promise; LLVM's runtime crashes on some of these.
// flags: -gline-tables-only
#include "support/abi.h"

#include <elf.h>
#include <sys/mman.h>

#define STOP "OMP_TARGET_OFFLOAD=mandatory"
#define FALL_BACK "OMP_TARGET_OFFLOAD=default"

static struct binary *program;

static void replace(struct image *image, const char *old, const char *new) {
  char *at = memmem(image->start, image->end - image->start, old, strlen(old));
  if (at) memcpy(at, new, strlen(new));
}

static void retarget(struct image *image, Elf64_Ehdr *elf) {
  enum { GFX803 = 0x2a, SM_NUMBER_MOVED_IN_ABI = 8 };
  int shift = elf->e_machine == EM_CUDA && elf->e_ident[EI_ABIVERSION] >= SM_NUMBER_MOVED_IN_ABI ? 8 : 0;
  elf->e_flags = (elf->e_flags & ~(0xFFu << shift)) | (elf->e_machine == EM_CUDA ? 35 : GFX803) << shift;
  // clang 16's wrapper names the architecture too.
  struct image wrapper = {image->start, (char *)elf};
  replace(&wrapper, "sm_90", "sm_35"), replace(&wrapper, "gfx90a", "gfx803");
}

static void spoil(struct image *image) {
  uintptr_t page = (uintptr_t)image->start & -getpagesize();
  CHECK(!mprotect((void *)page, (uintptr_t)image->end - page, PROT_READ | PROT_WRITE));
  Elf64_Ehdr *elf = memmem(image->start, image->end - image->start, ELFMAG, SELFMAG);
  CHECK(elf);
  if (setting_is("TEST_IMAGE", "garbage")) memset(image->start, 0x5A, image->end - image->start);
  if (setting_is("TEST_IMAGE", "wild_tables")) elf->e_shoff = elf->e_phoff = UINT64_MAX - 63;
  if (setting_is("TEST_IMAGE", "bitcode")) memcpy(elf, "BC\xC0\xDE", 4);
  if (setting_is("TEST_IMAGE", "foreign")) retarget(image, elf);
}

// Stands between this program's registration and the runtime.
void __tgt_register_lib(struct binary *binary) {
  program = binary;
  if (getenv("TEST_IMAGE")) spoil(binary->images);
  EXPORT(__tgt_register_lib)(binary);
}

static void falls_back(void) { CHECK(device_kind() == FELL_BACK); }

// Runs `function` under both policies. Each time, the message must have both words.
#define CHECK_POLICY_DECIDES(function, setting, word, other_word)                            \
  do {                                                                                       \
    struct child strict = RUN(function, setting, STOP), lax = RUN(function, setting, FALL_BACK); \
    CHECK_CHILD(strict, stopped(strict) && said(strict, word) && said(strict, other_word));  \
    CHECK_CHILD(lax, lax.status == 0 && said(lax, "offramp: ") && said(lax, word));          \
  } while (0)

static void bad_images(void) {
  CHECK_POLICY_DECIDES(falls_back, "TEST_IMAGE=garbage", "image", "build");
  CHECK_POLICY_DECIDES(falls_back, "TEST_IMAGE=wild_tables", "image", "damaged");
  CHECK_POLICY_DECIDES(falls_back, "TEST_IMAGE=bitcode", "bitcode", "-fopenmp-target-jit");
  if (device_kind() == CUDA) CHECK_POLICY_DECIDES(falls_back, "TEST_IMAGE=foreign", "sm_35", "--offload-arch=sm_9");
  if (device_kind() == AMDGPU) CHECK_POLICY_DECIDES(falls_back, "TEST_IMAGE=foreign", "gfx803", "--offload-arch=gfx9");
}

void empty_region(void) {
#pragma omp target
  {}
}

static void launches_version_6(void) {
  struct location here = {.text = ";future.c;main;12;3;;"};
  struct kernel_args args = {.version = 6};
  CHECK(__tgt_target_kernel(&here, DEFAULT_DEVICE, NO_TEAMS, 0, region_in(program, "empty_region"), &args));
}

// More than any device has, at an address that nothing else uses or reads.
#define ABSURD_SIZE ((size_t)1 << 55)

static void maps_too_much(void) {
  char *enormous = (char *)(2 * ABSURD_SIZE);
  int on_host = 0;
  printf("bad_input.c:%d", __LINE__ + 1), fflush(stdout);
#pragma omp target map(alloc : enormous[0:ABSURD_SIZE]) map(from : on_host)
  on_host = omp_is_initial_device() && enormous;
  CHECK(on_host);
}

static void fails_while_the_device_holds_newer_data(void) {
  int v[1] = {1};
  char *enormous = (char *)(2 * ABSURD_SIZE);
#pragma omp target enter data map(to : v)
#pragma omp target
  v[0] = 2;
#pragma omp target map(alloc : enormous[0:ABSURD_SIZE])
  v[0] += enormous != NULL;
}

static void exhausted_memory(void) {
  CHECK(!omp_target_alloc(ABSURD_SIZE, omp_get_default_device()));
  CHECK(!omp_target_alloc(SIZE_MAX, omp_get_default_device()));
  require_device();
  CHECK_POLICY_DECIDES(maps_too_much, "TEST_CASE=memory", "memory", "enormous");
  struct child located = RUN(maps_too_much, STOP), lossy = RUN(fails_while_the_device_holds_newer_data, FALL_BACK);
  CHECK_CHILD(located, said(located, located.out));
  CHECK_CHILD(lossy, stopped(lossy) && said(lossy, "memory"));
}

int main(int argc, char **argv) {
  serve_child(argc, argv);
  if (!on_offramp()) skip("checks offramp's own messages");
  bad_images();
  CHECK_POLICY_DECIDES(launches_version_6, "TEST_CASE=version", "version 6", "future.c:12");
  exhausted_memory();
  return pass();
}
