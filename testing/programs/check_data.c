// OFFRAMP_CHECK finds data that is stale, dropped, overwritten or never written, and has nothing to
// say when the same work is mapped rightly. It counts repeats, and keeps up with threads.
// flags: -gline-tables-only
#include "support/findings.h"

enum { N = 500 };

#pragma omp declare target
int scale = 1, tally;
#pragma omp end declare target

static int *filled(int count, int value) {
  int *array = malloc(count * sizeof *array);
  EACH(i, count) array[i] = value;
  return array;
}

static void stale(void) {
  int *x = filled(N, 1), sum = 0;
#pragma omp target data map(to : x[0:N])
  {
    x[100] = 2;
    WARNING("'x'", "the host has changed since the last copy");
#pragma omp target map(tofrom : sum)
    sum += x[100];
    EACH(again, 3) {
#pragma omp target map(tofrom : sum)
      sum += x[100];
    }
  }
}

// It is large enough for several threads to compare it.
static void stale_in_large_array(void) {
  int count = 5 * MIB, *x = filled(count, 1), seen;
#pragma omp target enter data map(to : x[0:count])
  x[count - 3] = 2;
  WARNING("'x'", "the host has changed");
#pragma omp target map(from : seen)
  seen = x[count - 3];
}

static void behind_an_idle_to(void) {
  int x[N] = {0}, seen;
#pragma omp target enter data map(to : x)
  x[0] = 1;
  WARNING("'x'", "copied nothing");
#pragma omp target enter data map(to : x)
#pragma omp target map(from : seen)
  seen = x[0];
}

static void never_sent(void) {
  int x[N], y[N] = {1}, seen;
#pragma omp target enter data map(alloc : x)
  EACH(i, N) x[i] = -i;
  WARNING("'x'", "the host has changed and never sent");
#pragma omp target map(from : seen)
  seen = x[1] == 0;
  WARNING("'y'", "nothing was sent");
#pragma omp target map(alloc : y) map(from : seen)
  seen = y[0] == 0;
}

static void stale_behind_a_pointer(void) {
  struct { int *values; } holder = {filled(N, 1)};
  int seen;
#pragma omp target enter data map(to : holder)
#pragma omp target enter data map(to : holder.values[0:N])
  holder.values[3] = 2;
  WARNING("'holder.values[0:N]'", "can reach");
#pragma omp target map(to : holder) map(from : seen)
  seen = holder.values[3];
}

static void stale_member(void) {
  struct { long first, skipped, last; } s = {1, 2, 3};
  long seen;
#pragma omp target enter data map(to : s.first, s.last)
  s.skipped = s.last = 4;
  WARNING("'s.last'", "the host has changed");
#pragma omp target map(alloc : s.first, s.last) map(from : seen)
  seen = s.first + s.last;
}

static void declared_variables(void) {
  scale = 2;
  WARNING("'scale'", "the host has changed"), WARNING("'tally'", "still not copied back");
#pragma omp target
  tally += scale;
}

static void dropped(void) {
  int x[N] = {0}, *y = filled(N, 0), *z = filled(N, 0);
  WARNING("'x'", "dropped");
#pragma omp target map(to : x)
  x[7] = 1;
#pragma omp target enter data map(to : y[0:N])
#pragma omp target
  EACH(i, N) y[i] = 1;
  WARNING("'y[0:N]'", "overwritten by the copy");
#pragma omp target update to(y[0:N])
#pragma omp target
  EACH(i, N) y[i] = 1;
  WARNING("'y[0:N]'", "dropped");
#pragma omp target exit data map(from : y[0:N - 2])
  WARNING("'z[0:N]'", "when the program ends");
#pragma omp target enter data map(to : z[0:N])
#pragma omp target map(from : z[0:N])
  z[0] = 1;
}

static void overwritten(void) {
  int x[N] = {0};
#pragma omp target enter data map(to : x)
  x[9] = 5;
  WARNING("'x'", "overwrites");
#pragma omp target exit data map(from : x)
}

static void unwritten(void) {
  int x[N], counts[N] = {0};
  double sum = 0, half[N] = {0}, last;
  WARNING("'x'", "nothing wrote");
#pragma omp target map(from : x)
  EACH(i, N / 2) x[i] = i;
  WARNING("'sum'", "nothing wrote");
#pragma omp target map(from : sum)
  sum += 1;
  WARNING("'counts'", "seem to be computed");
#pragma omp target map(from : counts)
  EACH(i, N) counts[i] += 3;
#pragma omp target enter data map(alloc : half)
#pragma omp target update to(half[0:N / 2])
  WARNING("'last'", "bytes of 'half' that nothing wrote");
#pragma omp target map(from : last)
  last = 2 * half[N - 1];
}

static void unmatched(void) {
  int x[N] = {0}, y[N] = {0};
  WARNING("'x'", "finds no mapping");
#pragma omp target update from(x)
  WARNING("'x[0:4:2]'", "finds no mapping");
#pragma omp target update to(x[0:4:2])
#pragma omp target enter data map(to : y[0:10])
  WARNING("'y'", "wider than the mapping");
#pragma omp target update to(y)
#pragma omp target exit data map(release : y[0:10])
  WARNING("'y[0:10]'", "finds no mapping");
#pragma omp target exit data map(from : y[0:10])
}

static void deferred(void) {
  int x[N] = {0}, y[N] = {0};
#pragma omp target enter data map(to : x) nowait depend(out : x)
#pragma omp taskwait
  x[0] = 1;
  WARNING("'x'", "the host has changed"), WARNING("'y'", "dropped");
#pragma omp target map(to : y) nowait depend(inout : x)
  y[0] = x[0] + 1;
#pragma omp taskwait
}

// Halos and results share blocks, and each thread has its own rows of one mapping.
static void right_with_threads(void) {
  enum { THREADS = 4, ROW = 37 };
  int *grid = filled(THREADS * ROW, 0);
#pragma omp target data map(tofrom : grid[0:THREADS * ROW])
#pragma omp parallel for num_threads(THREADS)
  EACH(thread, THREADS) EACH(step, 5) {
    int *row = grid + thread * ROW, check;
#pragma omp target map(row[0:ROW]) map(from : check) nowait depend(inout : row[0])
    EACH(i, ROW - 1) check = row[i + 1] = row[0] + 1;
#pragma omp target update from(row[ROW - 1:1]) depend(inout : row[0])
    row[0] = row[ROW - 1];
#pragma omp target update to(row[0:1])
    CHECK(check == step + 1);
  }
  CHECK(grid[THREADS * ROW - 2] == 5);
}

static void right(void) {
  struct { int count, unused, *values; } holder = {N, 0, filled(N, 1)};
  int result[N];
  scale = 3;
#pragma omp target update to(scale)
#pragma omp target data map(to : holder, holder.values[0:N]) map(alloc : result)
  EACH(round, 3) {
    holder.values[2 * round] = 5;
#pragma omp target update to(holder.values[2 * round:1])
#pragma omp target map(to : holder)
    EACH(i, holder.count) result[i] = scale * holder.values[i];
#pragma omp target update from(result)
    CHECK(result[2 * round] == 15);
  }
  free(holder.values);
}

// The rows are too many to follow one by one.
static void right_with_fine_strides(void) {
  int count = 10000, *x = filled(count, 1), seen;
#pragma omp target data map(to : x[0:count])
  {
    EACH(i, count / 2) x[2 * i] = 2;
#pragma omp target update to(x[0:5000:2])
#pragma omp target map(from : seen)
    seen = x[count - 2] + x[count - 1];
  }
  CHECK(seen == 3);
}

// The checker may leave out most of these regions, but it keeps coming back to them.
static void stale_in_a_long_loop(void) {
  int count = MIB, *x = filled(count, 1);
#pragma omp target enter data map(to : x[0:count])
  EACH(step, 5000) {
    if (step == 3000) {
      EACH(i, count) x[i] = 2;
    }
    if (step == 0) WARNING("'x'", "the host has changed");
#pragma omp target
    (void)x[step];
  }
}

// Prints how far the process's memory has grown, in KiB. On the host device that has the device's too.
static void maps_much(void) {
  enum { ARRAYS = 64, COUNT = MIB / sizeof(int) };
  int *arrays[ARRAYS];
  struct rusage before, after;
  EACH(i, ARRAYS) arrays[i] = filled(COUNT, i);
  CHECK(!present(arrays) && !getrusage(RUSAGE_SELF, &before));
  EACH(i, ARRAYS) {
    int *array = arrays[i];
#pragma omp target enter data map(to : array[0:COUNT])
  }
  CHECK(!getrusage(RUSAGE_SELF, &after));
  printf("%ld", after.ru_maxrss - before.ru_maxrss);
}

int main(int argc, char **argv) {
  serve_child(argc, argv);
  if (!on_offramp()) skip("checks offramp's own messages");
  struct child child = CHECKED(stale);
  CHECK_CHILD(child, said(child, "bytes 400 to 407 of 2000, mapped as 'x[0:N]' at ") && said(child, "`target update to(x)`"));
  CHECK_CHILD(child, said(child, "0 errors and 1 warning") && said(child, "4 times: "));
  CHECKED_SAYING(stale_in_large_array, "bytes 20971504 to 20971511 ");
  CHECKED_SAYING(behind_an_idle_to, "map(always, to: x)");
  CHECKED(never_sent);
  CHECKED(stale_behind_a_pointer);
  CHECKED_SAYING(stale_member, "mapped as 's' at");
  CHECKED(declared_variables);
  CHECKED_SAYING(dropped, "copied nothing, as the data stayed mapped");
  CHECKED(overwritten);
  CHECKED_SAYING(unwritten, "bytes 1000 to 1999 of 2000");
  CHECKED_SAYING(unmatched, "ended at ");
  CHECKED(deferred);
  CHECKED(right_with_threads);
  CHECKED(right);
  CHECKED(right_with_fine_strides);
  if (device_kind() == HOST_DEVICE) {
    as_expected(RUN(stale_in_a_long_loop, "OFFRAMP_CHECK=1"));
    long plain = atol(RUN(maps_much).out), checked = atol(RUN(maps_much, "OFFRAMP_CHECK=1").out);
    CHECK(plain > 60 * KIB && checked > plain && checked - plain < 64 * KIB / 4 + 4 * KIB);
  }
  CHECK(!*RUN(stale, "OFFRAMP_CHECK=off").err);
  return pass();
}
