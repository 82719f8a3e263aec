// With line tables, a section's text supplies the steps that clang leaves out of the call. A step that
// the text cannot supply stops the program.
// devices: host
// compilers: 19+
// flags: -gline-tables-only
#include "support/test.h"

#define PRAGMA(...) _Pragma(#__VA_ARGS__)

// The rows of `array` that an update of `section` fetches, as bits.
#define ROWS(array, section)                                            \
  ({                                                                    \
    int rows = 0, *cells = (int *)array, count = sizeof array / sizeof(int); \
    EACH(i, count) cells[i] = 1;                                        \
    PRAGMA(omp target data map(to : array)) {                           \
      EACH(i, count) cells[i] = 0;                                      \
      PRAGMA(omp target update from(section))                           \
    }                                                                   \
    EACH(i, count) rows |= cells[i] << i / (count / COUNT(array));      \
    rows;                                                               \
  })

static int grid[16][8], line[16];

static void step_is_a_variable(void) {
  volatile int step = 2;
  printf("%x", ROWS(grid, grid[1:2:step][0:3]));
}

int main(int argc, char **argv) {
  serve_child(argc, argv);
  CHECK(ROWS(grid, grid[1:3:4][0:8]) == 0x222);
  CHECK(ROWS(grid, grid[1:2:2][0:3]) == 0xa);
  CHECK(ROWS(grid, grid[1:2][0:3]) == 0x6);
  CHECK(ROWS(grid, grid[2:2:12 / 4][1:2:2]) == 0x24);
  CHECK(ROWS(line, line[3:3:4]) == 0x888);
  struct child variable = RUN(step_is_a_variable);
  if (__clang_major__ >= 23) CHECK_CHILD(variable, variable.status == 0 && !strcmp(variable.out, "a"));
  else CHECK_CHILD(variable, stopped(variable) && said(variable, "grid[1:2:step]"));
  return pass();
}
