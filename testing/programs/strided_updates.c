// A strided section moves exactly its elements, whatever its rank and element size. LLVM's
// runtime multiplies a lower bound by the stride, and so fails wherever both exceed their defaults.
//
// Only the innermost dimension has both here. For an outer one, clang 16 to 22 pass the bound as an
// index and the stride in bytes, but not the size of a row. This program has no line tables to say more.
#include "support/test.h"

#define PRAGMA(...) _Pragma(#__VA_ARGS__)

struct span { int extent, lower, count, stride; };

static int selected(size_t element, const struct span *spans, int rank) {
  for (int d = rank - 1; d >= 0; element /= spans[d--].extent) {
    int step = (int)(element % spans[d].extent) - spans[d].lower;
    if (step < 0 || step % spans[d].stride || step / spans[d].stride >= spans[d].count) return 0;
  }
  return 1;
}

// Host bytes are even and device bytes odd; otherwise they depend on their position.
static unsigned char pattern(size_t at, int from_device) { return (at % 127) * 2 + from_device; }

static void paint(void *object, size_t size) {
  unsigned char *bytes = object;
  for (size_t i = 0; i < size; i++) bytes[i] = pattern(i, 1);
#pragma omp target update to(bytes[0:size])
  for (size_t i = 0; i < size; i++) bytes[i] = pattern(i, 0);
}

struct layout { void *object; size_t size, array_offset, array_size, element_size; };

static int moved_exactly(struct layout l, int to_device, const struct span *spans, int rank) {
  unsigned char *bytes = l.object;
  if (to_device) {
#pragma omp target update from(bytes[0:l.size])
  }
  for (size_t i = 0; i < l.size; i++) {
    size_t at = i - l.array_offset;
    int moved = at < l.array_size && selected(at / l.element_size, spans, rank);
    if (bytes[i] != pattern(i, moved != to_device)) return 0;
  }
  return 1;
}

// Moves `section` of `array`, which lies in `object`, each way. The spans describe the section.
#define CHECK_SECTION(object, array, section, ...)                                                \
  do {                                                                                            \
    struct span spans[] = {__VA_ARGS__};                                                          \
    struct layout l = {&object, sizeof object, (char *)&array - (char *)&object, sizeof array, sizeof array}; \
    EACH(d, COUNT(spans)) l.element_size /= spans[d].extent;                                      \
    PRAGMA(omp target enter data map(alloc : object))                                             \
    paint(&object, sizeof object);                                                                \
    PRAGMA(omp target update from(section))                                                       \
    CHECK(moved_exactly(l, 0, spans, COUNT(spans)));                                              \
    paint(&object, sizeof object);                                                                \
    PRAGMA(omp target update to(section))                                                         \
    CHECK(moved_exactly(l, 1, spans, COUNT(spans)));                                              \
    PRAGMA(omp target exit data map(delete : object))                                             \
  } while (0)

static void every_rank(void) {
  static int two[8][9], three[5][6][7], five[3][4][3][4][5];
  CHECK_SECTION(two, two, two[0:4:2][0:3:3], {8, 0, 4, 2}, {9, 0, 3, 3});
  CHECK_SECTION(two, two, two[2:3][1:5], {8, 2, 3, 1}, {9, 1, 5, 1});
  CHECK_SECTION(two, two, two[0:8][4:1], {8, 0, 8, 1}, {9, 4, 1, 1});
  CHECK_SECTION(two, two, two[0:3:3][2:3:3], {8, 0, 3, 3}, {9, 2, 3, 3});
  CHECK_SECTION(three, three, three[0:2:3][1:3][3:2:3], {5, 0, 2, 3}, {6, 1, 3, 1}, {7, 3, 2, 3});
  CHECK_SECTION(three, three, three[1:3][0:3:2][0:7], {5, 1, 3, 1}, {6, 0, 3, 2}, {7, 0, 7, 1});
  CHECK_SECTION(five, five, five[1:2][0:2:3][1:1][0:2:2][2:2:2], {3, 1, 2, 1}, {4, 0, 2, 3}, {3, 1, 1, 1}, {4, 0, 2, 2}, {5, 2, 2, 2});
#if __clang_major__ >= 22 // Earlier releases drop the stride of a one-dimensional section.
  static int one[20];
  CHECK_SECTION(one, one, one[3:5:4], {20, 3, 5, 4});
#endif
}

static void every_element_size(void) {
  static char bytes[6][11];
  static short shorts[6][11];
  static double plane[70][300];
  CHECK_SECTION(bytes, bytes, bytes[0:3:2][1:4:3], {6, 0, 3, 2}, {11, 1, 4, 3});
#if __clang_major__ >= 23 // Only the image shows that this outer bound is in bytes.
  CHECK_SECTION(bytes, bytes, bytes[1:2:3][1:4:3], {6, 1, 2, 3}, {11, 1, 4, 3});
#else
  CHECK_SECTION(bytes, bytes, bytes[1:5][1:4:3], {6, 1, 5, 1}, {11, 1, 4, 3});
#endif
  CHECK_SECTION(shorts, shorts, shorts[0:3:2][1:4:3], {6, 0, 3, 2}, {11, 1, 4, 3});
  CHECK_SECTION(plane, plane, plane[1:69][5:98:3], {70, 1, 69, 1}, {300, 5, 98, 3});
}

// The inner lower bound is a constant, or else clang takes the section for a contiguous one.
static void run_time_bounds(int lower, int count, int stride) {
  static int v[9][10];
  CHECK_SECTION(v, v, v[lower:count][1:count:stride], {9, lower, count, 1}, {10, 1, count, stride});
}

// The base address is the structure's. Only the item for the enclosing structure tells where the section starts.
static void member_of_a_struct(void) {
#if __clang_major__ >= 22 // Earlier releases lose the number of dimensions.
  static struct { double before[3]; int grid[6][7]; int after[40]; } s;
  CHECK_SECTION(s, s.grid, s.grid[0:3:2][0:3:3], {6, 0, 3, 2}, {7, 0, 3, 3});
  CHECK_SECTION(s, s.grid, s.grid[1:2][2:2:4], {6, 1, 2, 1}, {7, 2, 2, 4});
#endif
}

static void several_in_one_construct(void) {
  int a[4][4] = {{0}}, whole[2] = {0}, absent[4][4] = {{0}};
#pragma omp target data map(to : a, whole)
  {
    a[2][3] = a[2][2] = whole[1] = 1;
#pragma omp target update to(a[0:2:2][1:2:2]) to(absent[0:2:2][0:2:2]) to(whole)
    CHECK(on_device(&a[2][3]) == 1 && on_device(&a[2][2]) == 0 && on_device(whole + 1) == 1);
  }
}

static void attached_pointers_stay(void) {
  int v[1] = {1}, *grid[4][4] = {{0}}, seen;
  grid[2][2] = v;
#pragma omp target enter data map(to : grid)
#pragma omp target enter data map(to : grid[2][2][0:1])
  v[0] = -1;
#pragma omp target update to(grid[0:2:2][0:2:2])
#pragma omp target map(from : seen)
  seen = *grid[2][2];
#pragma omp target update from(grid[0:2:2][0:2:2])
  CHECK(seen == 1 && grid[2][2] == v);
#pragma omp target exit data map(delete : grid, v)
}

// Rows of half the length and a step of 2 would be passed in the same way.
static void could_have_a_step(void) {
  static int v[8][8];
  CHECK_SECTION(v, v, v[1:2][0:3], {8, 1, 2, 1}, {8, 0, 3, 1});
}

static void two_readings_are_not_guessed_between(void) {
  if (__clang_major__ >= 23) return could_have_a_step();
  struct child undecided = RUN(could_have_a_step);
  CHECK_CHILD(undecided, stopped(undecided) && said(undecided, "-gline-tables-only"));
  CHECK_CHILD(undecided, said(undecided, "OFFRAMP_STRIDED_NO_OUTER_STEP=1"));
  CHECK_SUCCEEDS(could_have_a_step, "OFFRAMP_STRIDED_NO_OUTER_STEP=1");
}

int main(int argc, char **argv) {
  serve_child(argc, argv);
  every_rank();
  every_element_size();
  run_time_bounds(2, 3, 2);
  run_time_bounds(1, 0, 2);
  member_of_a_struct();
  several_in_one_construct();
  attached_pointers_stay();
  two_readings_are_not_guessed_between();
  return pass();
}
