// The suite's kernels for x86_64 and amdgcn. README.md says what each must do.
typedef unsigned long word;

#define EXPORT __attribute__((visibility("protected")))

#ifdef __AMDGCN__
#define KERNEL EXPORT __attribute__((amdgpu_kernel)) void
#define SHARED __attribute__((address_space(3)))
#define CONSTANT __attribute__((address_space(4)))
#define THREAD(axis) ((word)__builtin_amdgcn_workitem_id_##axis())
#define GROUP(axis) ((word)__builtin_amdgcn_workgroup_id_##axis())

// The launch's shape is read from where compiled programs of each version read it.
#if CODE_OBJECT >= 5
static word threads(int axis) { return ((CONSTANT unsigned short *)__builtin_amdgcn_implicitarg_ptr())[6 + axis]; }
static word groups(int axis) { return ((CONSTANT unsigned *)__builtin_amdgcn_implicitarg_ptr())[axis]; }
#else
static word threads(int axis) { return ((CONSTANT unsigned short *)__builtin_amdgcn_dispatch_ptr())[2 + axis]; }
static word groups(int axis) { return ((CONSTANT unsigned *)__builtin_amdgcn_dispatch_ptr())[3 + axis] / (unsigned)threads(axis); }
#endif

#define FIRST (GROUP(x) * threads(0) + THREAD(x))
#define STRIDE (groups(0) * threads(0))
#else
#define KERNEL EXPORT void
#define FIRST 0
#define STRIDE 1
#endif

EXPORT word counter = 41;
EXPORT word zeros[4];

KERNEL bump(void) { counter += 1 + zeros[3]; }

KERNEL transform(word *to, const word *from, word count, word addend) {
  for (word i = FIRST; i < count; i += STRIDE) to[i] = from[i] * 3 + addend;
}

KERNEL await(volatile word *flag) {
  while (!*flag) {}
}

#define EIGHT(each, row) each(row, 0) each(row, 1) each(row, 2) each(row, 3) each(row, 4) each(row, 5) each(row, 6) each(row, 7)
#define ALL(each) EIGHT(each, 0) EIGHT(each, 1) EIGHT(each, 2) EIGHT(each, 3) EIGHT(each, 4)
#define PARAMETER(row, column) , word a##row##column
#define STORE(row, column) to[row * 8 + column] = a##row##column;

KERNEL spread(word *to ALL(PARAMETER)) { ALL(STORE) }

#ifdef __AMDGCN__
KERNEL locate(word *to) {
  word group = (GROUP(z) * groups(1) + GROUP(y)) * groups(0) + GROUP(x);
  word index = ((group * threads(2) + THREAD(z)) * threads(1) + THREAD(y)) * threads(0) + THREAD(x);
  to[index] = THREAD(x) | THREAD(y) << 8 | THREAD(z) << 16 | GROUP(x) << 24 | GROUP(y) << 32 | GROUP(z) << 40 | groups(2) << 48;
}

extern SHARED word dynamic[];
static SHARED volatile word fixed __attribute__((loader_uninitialized));

KERNEL reverse(word *data, word count) {
  if (THREAD(x) == 0) fixed = count;
  for (word i = THREAD(x); i < count; i += threads(0)) dynamic[i] = data[i];
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
  for (word i = THREAD(x); i < count; i += threads(0)) data[i] = dynamic[fixed - 1 - i];
}
#endif
