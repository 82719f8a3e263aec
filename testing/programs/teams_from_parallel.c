// Each host thread launches `target teams`. A target region starts a new initial
// thread, so it is at nesting level 0 and a worksharing loop in it binds to its own team.
#include "support/test.h"

enum { T = 3, N = 300 };
int main(void) {
#pragma omp parallel num_threads(T)
  for (int r = 0; r < 5; r++) {
    int v[N], me = omp_get_thread_num(), level = -1;
    long sum = 0;
    for (int i = 0; i < N; i++) v[i] = i + me;
#pragma omp target teams distribute parallel for map(to : v) reduction(+ : sum)
    for (int i = 0; i < N; i++) { sum += v[i]; v[i] = -1; }
    CHECK(sum == N * (N - 1) / 2 + N * me && v[1] == 1 + me);
#pragma omp target map(from : level) map(tofrom : v)
    {
      level = omp_get_level();
#pragma omp for nowait
      for (int i = 0; i < N; i++) v[i] = 7;
    }
    for (int i = 0; i < N; i++) CHECK(v[i] == 7);
    CHECK(level == 0);
  }
  return pass();
}
