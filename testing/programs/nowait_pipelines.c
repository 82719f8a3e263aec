// Several host threads each queue a chain of deferred enter / kernel / update / exit
// tasks. Only depend clauses order them, and taskwait must see the last copy landed.
#include "support/test.h"

enum { LANES = 4, STEPS = 30, N = 128 };
static void lane(int id) {
  unsigned *v = malloc(N * sizeof *v), want = id, midway = 0;
  for (int i = 0; i < N; i++) v[i] = id;
#pragma omp target enter data nowait depend(out : v[0]) map(to : v[0:N])
  for (int s = 0; s < STEPS; s++) {
#pragma omp target nowait depend(inout : v[0]) map(alloc : v[0:N]) firstprivate(s)
    for (int i = 0; i < N; i++) v[i] = v[i] * 31 + s;
    want = want * 31 + s;
    if (s == STEPS / 2) {
      midway = want;
#pragma omp target update nowait depend(inout : v[0]) from(v[0:1])
    }
  }
#pragma omp target exit data nowait depend(inout : v[0]) map(from : v[2:N - 2])
#pragma omp taskwait
  CHECK(v[0] == midway && v[1] == (unsigned)id);
  for (int i = 2; i < N; i++) CHECK(v[i] == want);
  CHECK(!omp_target_is_present(v, omp_get_default_device()));
  free(v);
}
int main(void) {
  lane(9); // outside any parallel region too
#pragma omp parallel for num_threads(LANES)
  for (int id = 0; id < LANES; id++) lane(id);
  return pass();
}
