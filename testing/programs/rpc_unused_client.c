// Unoptimised builds of clang 20 to 22 keep LLVM's RPC client although nothing uses it. Such an image
// is not held to the client's ports. With this setting they would serve only 16 waves.
// compilers: 19
// devices: cuda amdgpu
// env: OFFRAMP_RPC_PORTS_PER_WAVE=256
#include "support/test.h"

#pragma omp begin declare target device_type(nohost)
// The neighbours are used, which must not count as a use of the client.
#define EXPORTED __attribute__((weak, used, visibility("protected")))
EXPORTED long before;
EXPORTED char __llvm_rpc_client[552];
EXPORTED long after;
// With -g, NVIDIA's tools keep such a function too. No kernel calls it.
EXPORTED char never_called(void) { return __llvm_rpc_client[0]; }
#pragma omp end declare target

int main(void) {
  enum { TEAMS = 40, THREADS = 128 };
  int teams = 0;
#pragma omp target teams distribute parallel for num_teams(TEAMS) thread_limit(THREADS) map(teams)
  EACH(i, TEAMS * THREADS) {
    if (i) continue;
    teams = omp_get_num_teams();
#if defined(__NVPTX__) || defined(__AMDGCN__)
    teams += before + after;
#endif
  }
  CHECK(teams == TEAMS);
  return pass();
}
