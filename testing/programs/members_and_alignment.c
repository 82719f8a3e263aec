// Structure members move alone, and a device copy keeps its type's alignment. LLVM's runtime
// fails the checks above 16 bytes, which C requires of every object of the type.
#include "support/test.h"

// Hides an address from the optimiser, which would assume that it is aligned.
#define ADDRESS(object) ({ volatile uintptr_t address = (uintptr_t)&(object); address; })

struct Mixed {
  char tag;
  int first, skipped;
  struct { short a, b; } inner;
  double wide;
  _Alignas(64) int line[4];
  int last;
};

static void only_named_members_move(void) {
  struct Mixed m = {1, 2, 3, {4, 5}, 6, {7, 8, 9, 10}, 11};
#pragma omp target map(to : m.first) map(tofrom : m.inner.b, m.line[1:2]) map(from : m.last)
  {
    m.last = m.first + m.inner.b + m.line[2];
    m.first = m.inner.b = m.line[1] = -1;
  }
  CHECK(m.tag == 1 && m.first == 2 && m.skipped == 3 && m.inner.a == 4 && m.inner.b == -1 && m.wide == 6);
  CHECK(m.line[0] == 7 && m.line[1] == -1 && m.line[3] == 10 && m.last == 16 && !present(&m.first));
}

static void members_of_a_present_struct_share_its_count(void) {
  struct Mixed m = {.first = 1, .last = 2};
#pragma omp target enter data map(to : m)
  m.first = m.last = 50;
#pragma omp target map(tofrom : m.first) map(always, to : m.last)
  m.first += m.last;
  CHECK(m.first == 50 && on_device(&m.first) == 51);
  m.last = 0;
#pragma omp target exit data map(from : m.first) map(release : m.last)
  CHECK(m.first == 51 && m.last == 0 && !present(&m));
}

static void partly_mapped_struct_is_aligned(void) {
  struct Mixed m = {0};
  uintptr_t wide, line;
#pragma omp target map(m.first, m.wide, m.line) map(from : wide, line)
  wide = ADDRESS(m.wide), line = ADDRESS(m.line), m.first = 1;
  CHECK(wide % 8 == 0 && line % 64 == 0 && m.first == 1);
#pragma omp target map(m.inner.b, m.wide) map(from : wide)
  wide = ADDRESS(m.wide), m.inner.b = 2;
  CHECK(wide % 8 == 0 && m.inner.b == 2);
}

// Odd sizes sit between the aligned items, as they would in one packed transfer.
static void over_aligned_types(void) {
  struct { _Alignas(32) char c; } vector = {1};
  struct { _Alignas(256) char c; } block[2] = {{2}, {3}};
  struct { _Alignas(4096) char c; } page = {4};
  char one[1] = {5}, three[3] = {6};
  uintptr_t at[3];
  int sum = 0;
#pragma omp target map(to : one, vector, three, block[1:1], page) map(from : at, sum)
  {
    at[0] = ADDRESS(vector), at[1] = ADDRESS(block[1]), at[2] = ADDRESS(page);
    sum = one[0] + vector.c + three[0] + block[1].c + page.c;
  }
  CHECK(sum == 19 && at[0] % 32 == 0 && at[1] % 256 == 0 && at[2] % 4096 == 0);
#pragma omp target firstprivate(one, vector, three, block) map(from : at, sum)
  {
    at[0] = ADDRESS(vector), at[1] = ADDRESS(block[1]);
    sum = one[0] + vector.c + three[0] + block[1].c;
  }
  CHECK(sum == 15 && at[0] % 32 == 0 && at[1] % 256 == 0);
}

static void every_alignment_when_entered(void) {
  for (size_t alignment = 2; alignment <= 4096; alignment *= 2) {
    char *items = aligned_alloc(alignment, 4 * alignment);
    EACH(i, 4) {
#pragma omp target enter data map(alloc : items[i * alignment:alignment])
      CHECK((uintptr_t)omp_get_mapped_ptr(items + i * alignment, omp_get_default_device()) % alignment == 0);
    }
    EACH(i, 4) {
#pragma omp target exit data map(delete : items[i * alignment:alignment])
    }
    free(items);
  }
}

int main(void) {
  only_named_members_move();
  members_of_a_present_struct_share_its_count();
  partly_mapped_struct_is_aligned();
  over_aligned_types();
  every_alignment_when_entered();
  return pass();
}
