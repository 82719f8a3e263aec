// Offload before main and after it: static constructors and destructors, an atexit
// handler, and a device-side global with a dynamic initializer.
#include "support/test.h"

#pragma omp begin declare target
struct Seed { int v; Seed(int x) : v(0) { volatile int half = x; v = 2 * half; } };
Seed seed(21);
#pragma omp end declare target
static int done;
struct Last { // built first, destroyed last
  ~Last() { if (done != 3) { puts("FAIL teardown"); fflush(stdout); _exit(1); } puts("ok"); }
} last;
struct Resident {
  int *p = new int[4]();
  void *raw = omp_target_alloc(256, omp_get_default_device());
  Resident() {
    int *q = p;
#pragma omp target enter data map(to : q[0:4])
#pragma omp target
    q[0] = seed.v;
  }
  ~Resident() {
    int *q = p;
#pragma omp target
    q[0] += 1;
    bool apart = q[0] == 0;
#pragma omp target exit data map(from : q[0:4])
    omp_target_free(raw, omp_get_default_device());
    done += apart && q[0] == 43;
    delete[] p;
  }
} early;
int main() {
  require_device();
  static Resident late;
  atexit([] { Resident brief; });
  CHECK(early.raw && late.raw && early.p[0] == 0);
}
