// A library that shared_libraries.c links against.
#pragma omp begin declare target
int linked_calls;
#pragma omp end declare target

// Doubles present data, and returns how often it has been called.
int double_all(int *v, int n) {
  int calls;
#pragma omp target map(from : calls)
  {
    for (int i = 0; i < n; i++) v[i] *= 2;
    calls = ++linked_calls;
  }
  return calls;
}
