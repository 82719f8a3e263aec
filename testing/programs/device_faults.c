// A kernel that faults, and data that does not fit, stop the program with one message. It names the
// kernel or the variable, the source line and the likely cause. The host cannot take over from any.
// flags: -gline-tables-only
#include "support/test.h"

#define MAY_FALL_BACK "OMP_TARGET_OFFLOAD=default"
// Tells the parent that the construct on the next line is the one to blame.
#define BLAME_NEXT_LINE() (printf("device_faults.c:%d", __LINE__ + 1), fflush(stdout))
// More than any device has, at an address that nothing else uses or reads.
#define ABSURD_SIZE ((size_t)1 << 55)

static void strays(void) {
  uintptr_t nowhere = 64;
  int result = 0;
  BLAME_NEXT_LINE();
#pragma omp target map(tofrom : result)
  result = ++*(volatile int *)nowhere;
}

static void strays_unawaited(void) {
  uintptr_t nowhere = 64;
  BLAME_NEXT_LINE();
#pragma omp target nowait
  ++*(volatile int *)nowhere;
#pragma omp taskwait
}

static void forgets_to_map(void) {
  int *forgotten = calloc(4, sizeof(int)), mapped[4] = {0}, *found = mapped;
  uintptr_t nowhere = 64;
#pragma omp target enter data map(to : mapped)
  BLAME_NEXT_LINE();
#pragma omp target
  found[0] = forgotten[0] + *(volatile int *)nowhere;
}

// With no pool, the memory of a mapping goes back to the driver at once.
static void uses_what_has_left(void) {
  int gone[1000], *copy;
#pragma omp target data map(alloc : gone)
  copy = omp_get_mapped_ptr(gone, omp_get_default_device());
  BLAME_NEXT_LINE();
#pragma omp target is_device_ptr(copy)
  copy[10] = 1;
}

static void traps(void) {
  int wanted = 1;
  // At -O1, clang 18's code for AMD never reaches a trap that only one lane takes.
  enum { EVERY_LANE = __clang_major__ == 18 };
  BLAME_NEXT_LINE();
#pragma omp target teams distribute parallel for
  EACH(i, 64) if ((i == 40 || EVERY_LANE) && wanted) __builtin_trap();
}

static void overfills(void) {
  int fits[4] = {0};
  char *enormous = (char *)(2 * ABSURD_SIZE);
#pragma omp target enter data map(to : fits)
  BLAME_NEXT_LINE();
#pragma omp target enter data map(alloc : enormous[0:ABSURD_SIZE])
}

// Counts from the first of offramp's messages, since a simulator speaks before it.
static int times_said(struct child child, const char *words) {
  int count = 0;
  for (const char *at = strstr(child.err, "offramp: "); at && (at = strstr(at, words)); at++) count++;
  return count;
}

static void check_message(struct child child, const char *culprit, const char *cause, const char *other_cause) {
  CHECK_CHILD(child, stopped(child) && times_said(child, "offramp: ") == 1);
  CHECK_CHILD(child, *child.out && said(child, child.out) && times_said(child, culprit) == 1);
  CHECK_CHILD(child, said(child, cause) && said(child, other_cause));
}

static void goes_on_after_a_refusal(void) {
  int device = omp_get_default_device(), kept[1] = {1};
#pragma omp target enter data map(to : kept)
#pragma omp target
  kept[0] = 2;
  CHECK(!omp_target_alloc(ABSURD_SIZE, device));
  int *modest = omp_target_alloc(MIB, device);
  CHECK(modest);
#pragma omp target is_device_ptr(modest)
  kept[0] += modest[7] = 40;
#pragma omp target exit data map(from : kept)
  omp_target_free(modest, device);
  CHECK(kept[0] == 42);
}

int main(int argc, char **argv) {
  serve_child(argc, argv);
  if (!on_offramp()) skip("checks offramp's own messages");
  // On the host device a bad access is the process's own, and ends it with a signal.
  if (device_kind() != HOST_DEVICE) {
    const char *bad_access = device_kind() == CUDA ? "illegal address" : "memory fault";
    check_message(RUN(strays, MAY_FALL_BACK), "_strays_l", bad_access, "mapped");
    check_message(RUN(strays_unawaited, MAY_FALL_BACK), "_strays_unawaited_l", bad_access, "mapped");
    struct child forgot = RUN(forgets_to_map, MAY_FALL_BACK);
    check_message(forgot, "_forgets_to_map_l", "argument 'forgotten' (0x", "matched no mapping");
    // Only AMD's driver says where a fault was.
    if (device_kind() == AMDGPU)
      check_message(RUN(uses_what_has_left, "OFFRAMP_POOL_LIMIT=0"), "_has_left_l", "40 bytes into 'gone'", "no longer on the device");
    check_message(RUN(traps, MAY_FALL_BACK), "_traps_l", "trap", "assertion");
  }
  check_message(RUN(overfills, MAY_FALL_BACK), "'enormous[0:", "memory", "map less");
  goes_on_after_a_refusal();
  return pass();
}
