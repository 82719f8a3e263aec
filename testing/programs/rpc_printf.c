// offramp_printf gives the text and the results that the host's printf does, in program order.
// compilers: 19+
#include <offramp/rpc.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LONG_TEXT                                                                                  \
  "a string that is too long for one packet of sixty-four bytes, and for two as well, if only "    \
  "just, once it has this ending"

#define FORMATS(PRINT)                                                                             \
  PRINT("no arguments, 100%%\n");                                                                  \
  PRINT("%d %5d %-5d| %+d %05d %hhd\n", -seven, seven, seven, seven, -seven, (signed char)-seven); \
  PRINT("%u %#x %#o %lld %zu\n", 4000000000u, 255u, 8u, -1234567890123ll * seven, sizeof(long));   \
  PRINT("%f %.2e %g %10.3f %a\n", 1.5 * seven, 12345.678, 0.0001, 0.25f * seven, 0.75);            \
  PRINT("%c %s %.3s %*s %s|\n", 'x', "text", unterminated, seven, "pad", "");                      \
  PRINT("%d %s %f %s %p\n", 1, LONG_TEXT, 2.0, "last", (void *)0x1234)

enum { TEAMS = 2, THREADS = 64, CAPACITY = 1 << 16 };

static void check(int holds, const char *what) {
  if (holds) return;
  fprintf(stderr, "failed: %s\n", what);
  exit(1);
}

int main(void) {
  static char expected[CAPACITY], printed[CAPACITY];
  int seven = 7, length = 0, total = 0, on_host = 1, wrong = 0;
  char unterminated[3] = {'a', 'b', 'c'};

  FILE *capture = tmpfile();
  int terminal = dup(STDOUT_FILENO);
  check(capture && terminal >= 0 && dup2(fileno(capture), STDOUT_FILENO) >= 0, "capture stdout");

  printf("before\n");
#pragma omp target map(tofrom : total, on_host) map(to : unterminated)
  {
    on_host = omp_is_initial_device();
#define ON_DEVICE(...) total += offramp_printf(__VA_ARGS__)
    FORMATS(ON_DEVICE);
  }
  printf("after\n");

  // Lanes diverge, and those that print together differ in the number and length of their strings.
#pragma omp target teams distribute parallel for num_teams(TEAMS) thread_limit(THREADS)            \
    map(tofrom : wrong)
  for (int i = 0; i < TEAMS * THREADS; i++) {
    int got = i % 3 == 0 ? offramp_printf("<%03d>\n", i)
                         : offramp_printf(i % 2 ? "<%03d>%s%s\n" : "<%03d>%s\n", i,
                                          &LONG_TEXT[i % 100], "!");
    if (got != (i % 3 == 0 ? 6 : 6 + (int)sizeof LONG_TEXT - 1 - i % 100 + i % 2)) {
#pragma omp atomic
      wrong++;
    }
  }

  fflush(stdout);
  dup2(terminal, STDOUT_FILENO);
  check(pread(fileno(capture), printed, CAPACITY - 1, 0) > 0, "something was printed");
  check(!on_host, "the region ran on the device");

#define ON_HOST(...) length += snprintf(expected + length, CAPACITY - length, __VA_ARGS__)
  ON_HOST("before\n");
  FORMATS(ON_HOST);
  ON_HOST("after\n");
  if (strncmp(printed, expected, length)) fprintf(stderr, "%s\nis not\n%s\n", printed, expected);
  check(!strncmp(printed, expected, length), "the text is printf's, in order");
  check(total == length - (int)strlen("before\nafter\n"), "the results are the lengths");

  check(!wrong, "each lane got its own result");
  for (int i = 0; i < TEAMS * THREADS; i++) {
    const char *tail = i % 3 && i % 2 ? "!" : "";
    length += sprintf(expected, "<%03d>%s%s\n", i, i % 3 ? &LONG_TEXT[i % 100] : "", tail);
    check(strstr(printed, expected) != NULL, "each lane's line is whole");
  }
  check((int)strlen(printed) == length, "nothing else was printed");
  puts("ok");
}
