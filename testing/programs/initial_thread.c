// A region starts as a new initial thread with the device's own ICVs (OpenMP 5.2, 1.3 and 2.4),
// whatever encountered it. LLVM's host device runs it on the encountering thread, and fails.
#include "support/abi.h"

#ifdef __OPTIMIZE__
enum { IS_OPTIMISED = 1 };
#else
enum { IS_OPTIMISED = 0 };
#endif

struct view { int level, active_level, in_parallel, thread, threads, team, teams, in_final, max_threads, inner, iterations; };

static struct view look(void) {
  struct view v = {0};
#pragma omp target map(tofrom : v)
  {
    v.level = omp_get_level(), v.active_level = omp_get_active_level(), v.in_parallel = omp_in_parallel();
    v.thread = omp_get_thread_num(), v.threads = omp_get_num_threads();
    v.team = omp_get_team_num(), v.teams = omp_get_num_teams();
    v.max_threads = omp_get_max_threads();
#if !defined(__NVPTX__) && !defined(__AMDGCN__) // GPU runtimes treat every task as final.
    v.in_final = omp_in_final();
#endif
#pragma omp for
    EACH(i, 10) v.iterations++;
#pragma omp parallel num_threads(2)
#pragma omp atomic
    v.inner++;
  }
  return v;
}

static struct view fresh;

static void check_fresh(void) {
  struct view v = look();
  CHECK(!memcmp(&v, &fresh, sizeof v));
}

static void host_icvs_stay_out(void) {
  int before = omp_get_max_threads();
  omp_set_num_threads(fresh.max_threads + 3);
  check_fresh();
  omp_set_num_threads(before);
}

static void device_icvs_stay_in(void) {
  int threads = omp_get_max_threads();
#pragma omp target
  omp_set_num_threads(threads + 5);
  CHECK(omp_get_max_threads() == threads);
  check_fresh();
}

static void from_every_context(void) {
#pragma omp task final(1)
  check_fresh();
#pragma omp taskwait
#pragma omp parallel num_threads(1)
  check_fresh();
#pragma omp teams num_teams(2)
#pragma omp parallel num_threads(1)
  check_fresh();
  // One thread alone: a barrier in the region must not wait for the others.
#pragma omp parallel num_threads(3)
  if (omp_get_thread_num() == 2) {
    check_fresh();
    CHECK(omp_get_thread_num() == 2 && omp_get_level() == 1);
  }
}

static void deferred_region(void) {
  int level = -1, threads = -1;
#pragma omp target nowait map(from : level, threads)
  level = omp_get_level(), threads = omp_get_num_threads();
#pragma omp taskwait
  CHECK(level == 0 && threads == 1);
}

static void tasks_finish_with_the_region(void) {
  int done[8] = {0};
#pragma omp parallel num_threads(2)
#pragma omp single
#pragma omp target map(tofrom : done)
  EACH(i, 8) {
#pragma omp task shared(done)
    done[i] = 1;
  }
  EACH(i, 8) CHECK(done[i]);
}

// Each of these leaves the thread with a task team, which is not the region's.
static void after_a_deferred_region(void) {
  fresh = look();
  deferred_region();
  check_fresh(), check_fresh();
}

static void after_an_asynchronous_copy(void) {
  int from = 1, to = 0, host = omp_get_initial_device();
  fresh = look();
  CHECK(!EXPORT(omp_target_memcpy_async)(&to, &from, sizeof to, 0, 0, host, host, 0, NULL));
#pragma omp taskwait
  check_fresh(), check_fresh();
}

// The region's barrier must not wait for the task.
static void beside_a_detached_task(void) {
  fresh = look();
  omp_event_handle_t event;
#pragma omp task detach(event)
  {}
  check_fresh();
  omp_fulfill_event(event);
#pragma omp taskwait
}

// Before release 19, libomp breaks if its helper threads start while it has spare ones.
static void regions_leave_no_spare_threads(void) {
  omp_set_num_threads(1);
  EACH(round, 3) {
    int threads = 0;
#pragma omp target parallel map(tofrom : threads)
#pragma omp atomic
    threads++;
    CHECK(threads == 8);
  }
  EACH(round, 50) deferred_region();
}

int main(int argc, char **argv) {
  serve_child(argc, argv);
  fresh = look();
  CHECK(!fresh.level && !fresh.active_level && !fresh.in_parallel && !fresh.thread && !fresh.team && !fresh.in_final);
  CHECK(fresh.threads == 1 && fresh.teams == 1 && fresh.iterations == 10);
  // A GPU's device runtime gives one thread to a region that asks for less than a warp, unless it is
  // from 18 or later and the optimiser has made the kernel SPMD.
  int on_gpu = device_kind() != HOST_DEVICE, is_old_runtime = on_gpu && __clang_major__ < 18;
  CHECK(fresh.inner == (is_old_runtime || (on_gpu && !IS_OPTIMISED) ? 1 : 2));
  host_icvs_stay_out();
  device_icvs_stay_in();
  deferred_region();
  // The old runtimes read uninitialised memory in a task. For AMD, clang 23 passes a 32-bit pointer
  // to a task's code that expects a 64-bit one.
  if (!is_old_runtime && (__clang_major__ != 23 || device_kind() != AMDGPU)) tasks_finish_with_the_region();
  from_every_context();
  CHECK_SUCCEEDS(after_a_deferred_region);
  if (runtime_has(17)) CHECK_SUCCEEDS(after_an_asynchronous_copy);
  CHECK_SUCCEEDS(beside_a_detached_task);
  if (device_kind() == HOST_DEVICE) CHECK_SUCCEEDS(regions_leave_no_spare_threads, "OMP_NUM_THREADS=8");
  return pass();
}
