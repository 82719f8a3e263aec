// Launches one region on DEVICE and, like a careless test, says `ok` whatever came of it.
// Then it does as THEN says. With arguments it is a benchmark of those rows.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int __tgt_target_kernel(void *, long device, int, int, void *, void *);
__attribute__((weak)) const char *offramp_version(void);

// offramp takes 2 and LLVM's runtime 6. The first start to reach CRASH_AT under CRASHER dies there.
static void benchmark(char **rows) {
  const char *crash_at = getenv("CRASH_AT") ? getenv("CRASH_AT") : "scalar";
  for (; *rows; rows++) {
    int doomed = !strcmp(*rows, crash_at) && !strcmp(getenv("CRASHER"), offramp_version ? "offramp" : "llvm");
    if (doomed && open(getenv("CRASHED"), O_CREAT | O_EXCL, 0600) >= 0) _exit(9);
    printf("%s %d\n", *rows, offramp_version ? 2 : 6);
    fflush(stdout);
  }
}

int main(int argc, char **argv) {
  __tgt_target_kernel(0, getenv("DEVICE") ? atoi(getenv("DEVICE")) : -1, 0, 0, 0, 0);
  benchmark(argv + 1);
  puts("ok");
  const char *then = getenv("THEN") ? getenv("THEN") : "";
  if (!strcmp(then, "hang")) pause();
  if (!strcmp(then, "chatter")) puts("more");
  return atoi(then);
}
