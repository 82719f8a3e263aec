// Many small independent jobs from several host threads: each filters a short signal and measures
// its energy, as a chain of `nowait` constructs. Prints the microseconds that the batch took.
#include "example.h"

enum { THREADS = 8, SAMPLES = 512, TAPS = 16, IN_FLIGHT = 16 };

typedef struct {
  int signal[SAMPLES + TAPS], filtered[SAMPLES];
  long energy;
} Job;

static void submit(Job *job, const int *taps) {
  int *signal = job->signal, *filtered = job->filtered;
  long *energy = &job->energy;
#pragma omp target enter data nowait depend(out : *job) map(to : signal[:SAMPLES + TAPS]) map(alloc : filtered[:SAMPLES])

#pragma omp target teams distribute parallel for nowait depend(inout : *job)
  for (int i = 0; i < SAMPLES; i++) {
    int sum = 0;
    for (int k = 0; k < TAPS; k++) sum += taps[k] * signal[i + k];
    filtered[i] = sum;
  }

#pragma omp target nowait depend(inout : *job) map(from : energy[:1])
  {
    long sum = 0;
#pragma omp parallel for reduction(+ : sum)
    for (int i = 0; i < SAMPLES; i++) sum += (long)filtered[i] * filtered[i];
    *energy = sum;
  }

#pragma omp target exit data nowait depend(in : *job) map(release : signal[:SAMPLES + TAPS]) map(from : filtered[:SAMPLES])
}

static void process(Job *jobs, int count, const int *taps) {
#pragma omp target data map(to : taps[:TAPS])
#pragma omp parallel for num_threads(THREADS) schedule(dynamic)
  for (int first = 0; first < count; first += IN_FLIGHT) {
    for (int j = first; j < first + IN_FLIGHT && j < count; j++) submit(&jobs[j], taps);
#pragma omp taskwait
  }
}

static void verify(const Job *job, const int *taps) {
  long energy = 0;
  for (int i = 0; i < SAMPLES; i++) {
    int sum = 0;
    for (int k = 0; k < TAPS; k++) sum += taps[k] * job->signal[i + k];
    require(job->filtered[i] == sum, "wrong filtered signal");
    energy += (long)sum * sum;
  }
  require(job->energy == energy, "wrong energy");
}

int main(void) {
  int count = 1 + 12000 / scale(), taps[TAPS];
  Job *jobs = calloc(count, sizeof *jobs);
  for (int k = 0; k < TAPS; k++) taps[k] = (k + 1) * (TAPS - k);
  for (int j = 0; j < count; j++)
    for (int i = 0; i < SAMPLES + TAPS; i++) jobs[j].signal[i] = rand() % 2001 - 1000;

  require_device();
  double start = omp_get_wtime();
  process(jobs, count, taps);
  double took = omp_get_wtime() - start;

  for (int j = 0; j < count; j++) verify(&jobs[j], taps);
  report("batch", took);
}
