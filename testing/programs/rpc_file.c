// A target region writes a file and reads it back, and the host sees the same bytes.
// compilers: 19+
#include <offramp/rpc.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { RECORD = 3, READERS = 64 };

#define REQUIRE(holds) (failed_line = failed_line || (holds) ? failed_line : __LINE__)

int main(void) {
  // Unless simulated, large enough to be sent in several parts.
  size_t records = getenv("TEST_SIMULATED") ? 333 : 400001, size = records * RECORD;
  unsigned char *written = malloc(size), *back = calloc(size + RECORD, 1), *seen = malloc(size + 1);
  for (size_t i = 0; i < size; i++) written[i] = (unsigned char)(i * 31 + i / 251);
  char path[] = "/tmp/offramp-rpc-XXXXXX";
  int failed_line = 0, descriptor = mkstemp(path);

#pragma omp target map(to : path, written[0 : size]) map(tofrom : back[0 : size + RECORD], failed_line)
  {
    REQUIRE(!omp_is_initial_device());
    REQUIRE(!offramp_fopen("/no/such/folder/file", "r"));
    void *file = offramp_fopen(path, "wb");
    REQUIRE(offramp_fwrite(written, RECORD, records, file) == records);
    REQUIRE(offramp_fwrite(written, 0, records, file) == 0);
    REQUIRE(offramp_fclose(file) == 0);
    file = offramp_fopen(path, "rb");
    REQUIRE(offramp_fread(back, RECORD, records + 1, file) == records);
    REQUIRE(offramp_fread(back, 1, 1, file) == 0);
    REQUIRE(offramp_fclose(file) == 0);
  }
  REQUIRE(!memcmp(back, written, size) && !back[size]);
  REQUIRE(pread(descriptor, seen, size + 1, 0) == (ssize_t)size && !memcmp(seen, written, size));

  // Each thread opens the file for itself and reads a different length.
  int wrong = 0;
#pragma omp target parallel for num_threads(READERS) map(to : path, written[0 : size])             \
    map(tofrom : wrong)
  for (int i = 0; i < READERS; i++) {
    unsigned char head[3 * READERS];
    void *file = offramp_fopen(path, "rb");
    int bad = offramp_fread(head, 1, 3 * i, file) != (size_t)(3 * i);
    for (int at = 0; at < 3 * i; at++) bad |= head[at] != written[at];
    if (offramp_fclose(file) || bad) {
#pragma omp atomic
      wrong++;
    }
  }
  REQUIRE(!wrong);

  unlink(path);
  if (failed_line) {
    fprintf(stderr, "failed at line %d\n", failed_line);
    return 1;
  }
  puts("ok");
}
