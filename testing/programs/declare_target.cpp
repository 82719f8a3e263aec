// Globals and functions that live in the device image.
// flags: -fopenmp-version=51
#include "support/test.h"

#pragma omp begin declare target
int resident[3] = {1, 2, 3};
int zeroed[1000];
int built;
struct Ranked {
  int rank;
  Ranked() : rank(++*(volatile int *)&built) {}
};
Ranked first, second;
#pragma omp end declare target

int linked[4] = {1, 2, 3, 4};
#pragma omp declare target link(linked)

#pragma omp begin declare target
static int bump_linked(int i) { return ++linked[i]; }
#pragma omp end declare target

// Also before the first construct, where LLVM 16 and 19 have not loaded the image yet.
static void globals_are_always_present() {
  resident[0] = 10;
  CHECK(on_device(resident) == 1 && on_device(zeroed + 999) == 0);
#pragma omp target map(tofrom : resident)
  resident[1] += resident[0];
#pragma omp target exit data map(delete : resident)
  CHECK(resident[1] == 2 && on_device(resident + 1) == 3);
#pragma omp target update to(resident[0:1])
#pragma omp target update from(resident[1:1])
#pragma omp target map(always, from : resident[2:1])
  resident[2] = resident[0];
  CHECK(resident[1] == 3 && resident[2] == 10);
}

static void constructors_ran_once_in_order() {
  CHECK(on_device(&built) == 2 && on_device(&first.rank) == 1 && on_device(&second.rank) == 2);
}

static void linked_globals_exist_while_mapped() {
  for (int round = 1; round <= 2; round++) {
    CHECK(!present(linked));
#pragma omp target data map(tofrom : linked)
    {
      int seen;
#pragma omp target map(from : seen)
      seen = bump_linked(2);
      CHECK(seen == 3 + round && linked[2] == 2 + round);
    }
    CHECK(linked[2] == 3 + round);
  }
}

#if __clang_major__ >= 19 // Earlier releases emit no table of indirect functions.
using Function = int(int);
int twice(int x) { return 2 * x; }
int square(int x) { return x * x; }
int negate(int x) { return -x; }
#pragma omp declare target to(twice, square, negate) indirect

// clang 19 leaves the translation of the address to the program.
#pragma omp begin declare target
#if defined(__NVPTX__) || defined(__AMDGCN__)
extern "C" void *__llvm_omp_indirect_call_lookup(void *);
static Function *translated(uintptr_t host) { return (Function *)__llvm_omp_indirect_call_lookup((void *)host); }
#else
static Function *translated(uintptr_t host) { return (Function *)host; }
#endif
#pragma omp end declare target

static void indirect_calls() {
  uintptr_t functions[] = {(uintptr_t)negate, (uintptr_t)twice, (uintptr_t)square};
  int results[3];
#pragma omp target map(to : functions) map(from : results)
  EACH(i, 3) results[i] = translated(functions[i])(5);
  CHECK(results[0] == -5 && results[1] == 10 && results[2] == 25);
  // A pointer that the region captures arrives translated.
  Function *volatile chosen = square, *captured = chosen;
#pragma omp target map(from : results)
  results[0] = captured(7);
  CHECK(results[0] == 49);
}
#endif

int main() {
  globals_are_always_present();
  constructors_ran_once_in_order();
  linked_globals_exist_while_mapped();
#if __clang_major__ >= 19
  indirect_calls();
#endif
  return pass();
}
