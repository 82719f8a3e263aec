// Lambdas, references and `this`: addresses that C++ hides inside objects.
// flags: -Wno-openmp-mapping
#include "support/test.h"

template <class Body> static void for_all(int n, Body body) {
#pragma omp target teams distribute parallel for
  EACH(i, n) body(i);
}

static void lambda_captures_pointers_by_value() {
  int a[4] = {1, 2, 3, 4}, b[4] = {0}, *in = a, *out = b, factor = 3;
#pragma omp target data map(to : a) map(from : b)
  {
    a[3] = -1;
    for_all(4, [=](int i) { out[i] = factor * in[i]; });
    CHECK(b[3] == 0);
  }
  CHECK(b[0] == 3 && b[3] == 12);
}

static void lambda_captures_by_reference() {
  int total = 0, step = 2;
  auto add = [&](int times) { total += times * step; };
#pragma omp target data map(tofrom : total) map(to : step)
  {
    step = 100;
    EACH(round, 2) {
      // Left implicit, they would be firstprivate, and clang aims the closure at those copies on a GPU.
#pragma omp target map(alloc : total, step)
      add(5);
    }
    CHECK(total == 0);
  }
  // The host's closure still refers to the host's variables.
  add(1);
  CHECK(total == 120 && !present(&add));
}

static void references(int &scalar, int (&array)[3], int *&pointer) {
#pragma omp target map(tofrom : scalar, array[1:2], pointer[0:2])
  scalar++, array[2] = scalar, pointer[1] = 9;
}

static void reference_parameters() {
  int scalar = 1, array[3] = {0}, storage[2] = {0}, *pointer = storage;
  references(scalar, array, pointer);
  CHECK(scalar == 2 && array[2] == 2 && storage[1] == 9 && pointer == storage);
  CHECK(!present(&scalar) && !present(array + 1) && !present(storage) && !present(&pointer));
}

static void reference_member() {
  int target = 1;
  // The reference comes first, because clang gives the structure's address as the reference's.
  struct View { int &value; int offset; } view{target, 4};
#pragma omp target map(to : view.offset) map(tofrom : view.value)
  view.value += view.offset;
  CHECK(target == 5 && &view.value == &target && !present(&target));
}

struct Base { int scale = 3; };

class Array : Base {
  int size, *data;

public:
  Array(int *storage, int size) : size(size), data(storage) {
#pragma omp target enter data map(to : this[0:1])
#pragma omp target enter data map(to : data[0:this->size])
  }
  ~Array() {
#pragma omp target exit data map(from : data[0:size])
#pragma omp target exit data map(delete : this[0:1])
  }
  void rescale() {
#pragma omp target teams distribute parallel for
    EACH(i, size) data[i] *= scale;
  }
  // For a captured `this`, clang passes the address of the capture where it otherwise passes its
  // value. LLVM's runtime does not notice, and the device follows the host's pointer.
  void add_scale() { for_all(size, [this](int i) { data[i] += scale; }); }
};

static void object_that_maps_itself() {
  int v[3] = {1, 2, 3};
  {
    Array array(v, 3);
    array.rescale();
    array.add_scale();
    CHECK(v[2] == 3);
  }
  CHECK(v[0] == 6 && v[2] == 12 && !present(v));
}

int main() {
  lambda_captures_pointers_by_value();
  lambda_captures_by_reference();
  reference_parameters();
  reference_member();
  object_that_maps_itself();
  return pass();
}
