// Plain pthreads race for first use of the device, then map one shared table and one
// shared counter at once. A map clause's steps are atomic, so no thread may see a
// half-copied table and no increment may be lost between copy-back and unmap.
#include "support/test.h"

#include <pthread.h>
#include <unistd.h>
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

// One thread gives up its reference while another's kernel is still at work on the data.
static int late[1];
static void *slow_writer(void *unused) {
  long steps = simulated() ? 50000 : 10000000;
  pthread_barrier_wait(&go);
#pragma omp target map(tofrom : late)
  {
    unsigned odd = 2 * late[0] + 1;
    for (long i = 0; i < steps; i++) odd = (odd ^ (odd >> 7 << 1)) * 2654435761u;
    late[0] += odd != 0;
  }
  return unused;
}
static void unmap_under_a_kernel(void) {
  pthread_barrier_init(&go, NULL, 2);
  for (int r = 0; r < 4; r++) {
    pthread_t writer;
#pragma omp target enter data map(to : late)
    CHECK(!pthread_create(&writer, NULL, slow_writer, NULL));
    pthread_barrier_wait(&go);
    usleep(5000);
#pragma omp target exit data map(from : late)
    pthread_join(writer, NULL);
    CHECK(late[0] == r + 1);
  }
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
  pthread_barrier_destroy(&go);
  unmap_under_a_kernel();
  return pass();
}
