// Regions that come back thousands of times, which a back end may replay by other means than it
// first ran them, while their data, arguments and shape keep changing.
// compilers: 19+
// devices: cuda
// env: OFFRAMP_SIM_DELAY=20
#include "support/test.h"

enum { ROUNDS = 1100, N = 640 };

static void words(int round) {
  static int in[N], out[N];
  int threads = round % 64 ? 1 : 2, at = round % (N - 1);
  in[at] = round, in[N - 1 - at] = -round, out[at] = 7;
#pragma omp target parallel num_threads(threads) map(to : in) map(tofrom : out)
  if (!omp_get_thread_num()) out[at] += in[at] - in[N - 1 - at], out[N - 1] = round;
  CHECK(out[N - 1] == round && out[at] == 7 + 2 * round);
}

static void odd_bytes(int round) {
  static char bytes[2 * KIB + 3];
  bytes[0] = round, bytes[sizeof bytes - 1] = 0;
#pragma omp target map(tofrom : bytes)
  bytes[sizeof bytes - 1] = bytes[0] + 1;
  CHECK(bytes[sizeof bytes - 1] == (char)(round + 1));
}

int main(void) {
  EACH(round, ROUNDS) words(round), odd_bytes(round);
  return pass();
}
