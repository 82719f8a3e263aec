// The dyn_groupprivate clause, and each of its fallbacks for memory that does not fit.
// compilers: 23
// devices: cuda amdgpu
// flags: -fopenmp-version=61
#include "support/test.h"

#define PRAGMA(...) _Pragma(#__VA_ARGS__)

enum { TEAMS = 3 };

struct seen { size_t size; omp_memspace_handle_t space; int is_native; uintptr_t address; };

#pragma omp begin declare target
// Writes to both ends of the team's memory, and returns the sum of what is there afterwards.
static int use_memory(struct seen *seen) {
  volatile char *memory = omp_get_dyn_gprivate_ptr(0, omp_access_cgroup);
  size_t size = omp_get_dyn_gprivate_size(omp_access_cgroup);
  *seen = (struct seen){size, omp_get_dyn_gprivate_memspace(omp_access_cgroup),
                        memory && memory == omp_get_dyn_gprivate_nofb_ptr(0, omp_access_cgroup), (uintptr_t)memory};
  if (!size) return 0;
  memory[0] = 1, memory[size - 1] = omp_get_team_num();
  return memory[0] + memory[size - 1];
}
#pragma omp end declare target

// The reduction's buffer must keep clear of the memory that stands in for a team's.
#define CHECK_GETS(clause, expected_size, expected_space)                                          \
  do {                                                                                             \
    struct seen seen[TEAMS];                                                                       \
    int sum = 0;                                                                                   \
    PRAGMA(omp target teams num_teams(TEAMS) clause map(from : seen) reduction(+ : sum))           \
    sum += use_memory(&seen[omp_get_team_num()]);                                                  \
    CHECK(sum == (expected_size ? 6 : 0));                                                         \
    EACH(team, TEAMS) {                                                                            \
      CHECK(seen[team].size == expected_size && seen[team].space == expected_space);               \
      CHECK(seen[team].is_native == (expected_space == omp_cgroup_mem_space));                     \
      CHECK(!seen[team].address == !expected_size);                                                \
      if (expected_space == omp_default_mem_space)                                                 \
        CHECK(seen[team].address == seen[0].address + team * expected_size);                       \
    }                                                                                              \
  } while (0)

static size_t limit(void) { return omp_get_gprivate_limit(omp_get_default_device(), omp_access_cgroup); }

static void too_much_with_no_fallback(void) {
  size_t size = limit() + 1;
  CHECK_GETS(dyn_groupprivate(fallback(abort) : size), size, omp_cgroup_mem_space);
}

int main(int argc, char **argv) {
  serve_child(argc, argv);
  // The kernel has shared memory of its own, so the whole limit does not fit beside it.
  size_t half = limit() / 2, whole = limit(), twice = 2 * limit();
  CHECK(whole >= 32 * KIB);
  CHECK_GETS(, 0, omp_null_mem_space);
  CHECK_GETS(dyn_groupprivate(fallback(abort) : half), half, omp_cgroup_mem_space);
  CHECK_GETS(dyn_groupprivate(fallback(null) : half), half, omp_cgroup_mem_space);
  CHECK_GETS(dyn_groupprivate(half), half, omp_cgroup_mem_space);
  CHECK_GETS(dyn_groupprivate(fallback(null) : whole), 0, omp_null_mem_space);
  CHECK_GETS(dyn_groupprivate(fallback(default_mem) : whole), whole, omp_default_mem_space);
  CHECK_GETS(dyn_groupprivate(twice), twice, omp_default_mem_space);
  struct child child = RUN(too_much_with_no_fallback);
  CHECK_CHILD(child, stopped(child) && said(child, "shared memory"));
  return pass();
}
