// Plain pthreads race for first use of the device, then map one shared table and one
// shared counter at once. A map clause's steps are atomic, so no thread may see a
// half-copied table and no increment may be lost between copy-back and unmap.
#include "support/test.h"

#include <pthread.h>
enum { T = 6, N = 2048 };
static int rounds;
static int table[N], hits[1];
static pthread_barrier_t go;
static void *worker(void *unused) {
  pthread_barrier_wait(&go);
  for (int r = 0; r < rounds; r++) {
    int ends = 0, mine[1] = {r};
#pragma omp target map(to : table, mine) map(tofrom : hits) map(from : ends)
    {
      ends = table[0] + table[N - 1] + mine[0];
      mine[0] = -1;
#pragma omp atomic
      hits[0]++;
    }
    CHECK(ends == N + 1 + r && mine[0] == r);
  }
  return unused;
}
int main(void) {
  pthread_t t[T];
  rounds = simulated() ? 50 : 1500;
  for (int i = 0; i < N; i++) table[i] = i + 1;
  pthread_barrier_init(&go, NULL, T);
  for (int i = 0; i < T; i++) CHECK(!pthread_create(&t[i], NULL, worker, NULL));
  for (int i = 0; i < T; i++) pthread_join(t[i], NULL);
  CHECK(hits[0] == T * rounds);
  CHECK(!omp_target_is_present(table, omp_get_default_device()));
  return pass();
}
