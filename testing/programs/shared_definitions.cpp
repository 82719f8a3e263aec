// One source that is built into several libraries runs each library's own kernel, and a `declare target`
// variable that they all define has one value on the device.
// compilers: 19+
// devices: host cuda
// library: first_twin
// library: second_twin
// library: third_twin
// flags: -lfirst_twin -lsecond_twin -rdynamic
#include "support/test.h"

#pragma omp begin declare target
inline int tuning = 1;
#pragma omp end declare target

extern int linked[2];
extern "C" int first_step(), second_step();

int main() {
  tuning = 1000;
#pragma omp target update to(tuning)
  CHECK(second_step() == 1020 && first_step() == 1040 && second_step() == 1042 && linked[1] == 41);

  // A library that comes later finds the value as it is, and leaves its change behind.
  void *third = dlopen("libthird_twin.so", RTLD_NOW);
  CHECK(third && ((int (*)())dlsym(third, "third_step"))() == 1062 && !dlclose(third));
  int seen;
#pragma omp target map(from : seen)
  seen = tuning++;
  CHECK(seen == 1121 && tuning == 1000);
#pragma omp target update from(tuning)
  CHECK(tuning == 1122 && first_step() == 1263);
  return pass();
}
