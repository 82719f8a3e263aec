// A library whose device code calls the host from the first moment to the last.
#include <offramp/rpc.h>

#pragma omp begin declare target
struct Greeter {
  Greeter() { offramp_printf("constructed\n"); }
  ~Greeter() { offramp_printf("destroyed\n"); }
};
#pragma omp end declare target

#pragma omp begin declare target device_type(nohost)
#if defined(__NVPTX__) || defined(__AMDGCN__)
// Two, because clang 19 skips a lone destructor on NVPTX.
Greeter first, second;
#endif
#pragma omp end declare target

extern "C" uint64_t ask(offramp_host_function function, int number) {
  uint64_t answer = 0;
#pragma omp target map(from : answer)
  answer = offramp_host_call(function, &number, sizeof number);
  return answer;
}

extern "C" void die() {
#pragma omp target
  {
    offramp_printf("last words\n");
    __builtin_trap();
  }
}
