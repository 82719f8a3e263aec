// The source of the libraries first_twin, second_twin and third_twin. Its region has the same name in
// each, and its variables have a copy in each image.

#pragma omp begin declare target
inline int tuning = 1;
#pragma omp end declare target

inline int linked[2] = {10, 20};
#pragma omp declare target link(linked)

// Adds this library's number to `tuning` and `linked[1]`, and returns their sum from before.
static int step() {
  int before;
#pragma omp target map(from : before) map(tofrom : linked)
  {
    before = tuning + linked[1];
    tuning += NUMBER, linked[1] += NUMBER;
  }
  return before;
}

extern "C" int STEP() { return step(); }
