// OFFRAMP_PROFILE counts calls and bytes by line, and blames only real waste, by name.
// flags: -gline-tables-only
#include "support/test.h"

#include <time.h>

enum { N = 256, ROUNDS = 5 };
static int fixed[N], varying[N], round_trip[N], leaked[N], tidy[N], grid[8][N];

#pragma omp begin declare target
int global[N];
#pragma omp end declare target

static void wasteful(void) {
  EACH(round, ROUNDS) {
    varying[N - 1] = round;
#line 1000 "work.c"
#pragma omp target map(to : fixed, varying) map(tofrom : round_trip)
    round_trip[0] += fixed[0] + varying[N - 1] + 1;
  }
#line 2000 "work.c"
#pragma omp target enter data map(to : leaked)
#line 24 "profile_report.c"
}

static void unmap_late(void) {
#pragma omp target exit data map(release : tidy)
}

static void frugal(void) {
  atexit(unmap_late);
#pragma omp target enter data map(to : tidy)
#pragma omp target data map(to : varying, grid)
  EACH(round, ROUNDS) {
    int sum = 0;
    varying[0] = round + 1, grid[7][0] = round + 1;
#pragma omp target update to(varying)
    // Only the last row differs, and it lies far beyond the section's size.
#pragma omp target update to(grid[0 : 8][0 : 4])
#pragma omp target map(tofrom : sum) map(to : round)
    sum += varying[0] + global[0];
    CHECK(sum == round + 1);
  }
}

static void copies_by_routine(void) {
  int device = omp_get_default_device();
  void *memory = omp_target_alloc(sizeof fixed, device);
  CHECK(!omp_target_memcpy(memory, fixed, sizeof fixed, 0, 0, device, omp_get_initial_device()));
  omp_target_free(memory, device);
}

// A GPU has these regions queued behind each other, and gives their times after they have ended.
static void chained(void) {
#pragma omp target data map(tofrom : tidy)
  {
    EACH(round, 40) {
#line 3000 "work.c"
#pragma omp target teams distribute parallel for num_teams(2) thread_limit(64) nowait depend(inout : tidy)
      EACH(i, N) tidy[i]++;
#line 62 "profile_report.c"
    }
#pragma omp taskwait
  }
  CHECK(tidy[N - 1] == 40);
}

static void idle(void) {}

// The first reading of a clock waits for an early start.
static void timed_from_the_start(void) { CHECK(clock() >= 0), copies_by_routine(); }

// Whether the first line after `heading` that has `key` also has each of the words, in order.
static int has_row(struct child child, const char *heading, const char *key, const char *const *words) {
  const char *section = strstr(child.err, heading), *at = section ? strstr(section, key) : NULL;
  const char *blank = section ? strstr(section, "\n\n") : NULL;
  if (!at || (blank && at > blank)) return 0;
  const char *end = strchr(at, '\n');
  while (at[-1] != '\n') at--;
  for (; *words; at += strlen(*words++))
    if (!(at = strstr(at, *words)) || at > end) return 0;
  return 1;
}

#define ROW(child, heading, key, ...) has_row(child, heading, key, (const char *const[]){__VA_ARGS__ __VA_OPT__(, ) NULL})

int main(int argc, char **argv) {
  serve_child(argc, argv);
  if (!on_offramp()) skip("LLVM's runtime has no such report");
  const char *costs = "in kernels", *resent = "sent again", *remapped = "mapped afresh", *live = "Still mapped";

  struct child child = RUN(wasteful, "OFFRAMP_PROFILE=1");
  CHECK_CHILD(child, child.status == 0);
  CHECK_CHILD(child, ROW(child, costs, "target at work.c:1000 in wasteful", " 5 ", "s ", "s ", " 15.0 KiB", " 5.0 KiB"));
  CHECK_CHILD(child, ROW(child, costs, "total", " 6 ", " 16.0 KiB", " 5.0 KiB"));
  CHECK_CHILD(child, ROW(child, resent, "fixed, target at work.c:1000", " 4 ", " 4.0 KiB"));
  CHECK_CHILD(child, ROW(child, resent, "round_trip, target at work.c:1000", " 4 ", " 4.0 KiB"));
  CHECK_CHILD(child, !ROW(child, resent, "varying") && !ROW(child, resent, "leaked"));
  CHECK_CHILD(child, ROW(child, remapped, "varying, target at work.c:1000", " 4 ", " 4.0 KiB"));
  CHECK_CHILD(child, ROW(child, live, "leaked, enter data at work.c:2000", " 1 ", " 1.0 KiB"));
  CHECK_CHILD(child, !ROW(child, live, "fixed"));

  CHECK_CHILD(child, ROW(child, "never used", "leaked, enter data at work.c:2000", " 1 ", " 1.0 KiB", "s "));
  CHECK_CHILD(child, ROW(child, "GB/s", "from device  round_trip, target at work.c:1000", " 5 ", " 5 ", " 5.0 KiB", "s ", "."));
  CHECK_CHILD(child, ROW(child, "spent on", "wall time", "100.0%") && said(child, "): 3.0 KiB of "));

  child = RUN(chained, "OFFRAMP_PROFILE=1");
  CHECK_CHILD(child, ROW(child, "occupancy", "work.c:3000", "100.0%", " 40 ", " 40 ", "s ", "s ", "s "));
  CHECK_CHILD(child, child.status == 0 && !said(child, "never used") && !said(child, "copied back"));

  child = RUN(frugal, "OFFRAMP_PROFILE=1");
  CHECK_CHILD(child, child.status == 0 && ROW(child, costs, "in unmap_late", " 1 "));
  CHECK_CHILD(child, !said(child, resent) && !said(child, remapped) && !said(child, live));

  child = RUN(copies_by_routine, "OFFRAMP_PROFILE=1");
  CHECK_CHILD(child, child.status == 0 && ROW(child, costs, "memcpy at copies_by_routine+0x", " 1 ", " 1.0 KiB"));

  child = RUN(timed_from_the_start, "OFFRAMP_PROFILE=1", "OFFRAMP_EARLY_START=on");
  CHECK_CHILD(child, child.status == 0 && said(child, "on a thread of its own") == (device_kind() != HOST_DEVICE));

  child = RUN(idle, "OFFRAMP_PROFILE=1");
  CHECK_CHILD(child, child.status == 0 && said(child, "no construct ran"));

  child = RUN(wasteful, "OFFRAMP_PROFILE=0", "LIBOMPTARGET_PROFILE=/dev/null/trace.json");
  CHECK_CHILD(child, child.status == 0 && said(child, "/dev/null/trace.json cannot be written") && !said(child, costs));
  return pass();
}
