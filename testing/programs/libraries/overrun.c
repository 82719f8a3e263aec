// Writes past a section three times, and still exits with 0. The `command` step checks it.
int main(void) {
  for (int round = 0, x[8] = {0}; round < 3; round++) {
#pragma omp target map(tofrom : x[0:4])
    x[4] = 1;
  }
}
