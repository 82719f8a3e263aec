// libomptarget's binary interface, for C tests that call it by hand.
#pragma once
#include "test.h"

// The runtime's own definition: libomp defines some of the same names, and comes first.
static inline void *find_export(const char *name) {
  Dl_info runtime;
  CHECK(dladdr(dlsym(RTLD_DEFAULT, "__tgt_target_data_begin"), &runtime));
  void *function = dlsym(dlopen(runtime.dli_fname, RTLD_LAZY | RTLD_NOLOAD), name);
  if (!function) fail(__FILE__, __LINE__, name);
  return function;
}

// Looked up at run time, because a program links against a release that may lack the name.
#define EXPORT(name) ((__typeof__(name) *)find_export(#name))

enum { DEFAULT_DEVICE = -1, NO_TEAMS = -1 };
enum { MAP_TO = 0x1, MAP_FROM = 0x2, MAP_PARAMETER = 0x20, MAP_LITERAL = 0x100 };

struct location { int32_t reserved[4]; const char *text; };

struct entry {
#if __clang_major__ >= 20
  uint64_t zero;
  uint16_t version, kind;
  uint32_t flags;
  void *address;
  const char *name;
  uint64_t size, data, auxiliary;
#else
  void *address;
  const char *name;
  uint64_t size;
  int32_t flags, data;
#endif
};

struct image { char *start, *end; struct entry *entries, *entries_end; };
struct binary { int32_t image_count; struct image *images; struct entry *entries, *entries_end; };

struct kernel_args {
  uint32_t version, count;
  void **bases, **begins;
  int64_t *sizes, *types;
  void **names, **mappers;
  uint64_t trip_count, flags;
  uint32_t teams[3], threads[3], dynamic_memory;
};

enum { KERNEL_ARGS_VERSION = __clang_major__ >= 23 ? 5 : __clang_major__ >= 18 ? 3 : 2 };

// The id of the one target region in `function`.
static inline void *region_in(const struct binary *binary, const char *function) {
  for (struct entry *entry = binary->entries; entry < binary->entries_end; entry++)
    if (entry->address && !entry->size && strstr(entry->name, function)) return entry->address;
  fail(__FILE__, __LINE__, function);
}

int __tgt_target_kernel(struct location *, int64_t device, int teams, int threads, void *region, struct kernel_args *);
void __tgt_register_lib(struct binary *);
void __tgt_unregister_lib(struct binary *);
void __tgt_set_info_flag(uint32_t);
int __tgt_print_device_info(int64_t device);
void ompx_dump_mapping_tables(void);

void *omp_target_memset(void *, int, size_t, int);
void *omp_target_memset_async(void *, int, size_t, int, int, omp_depend_t *);
int omp_get_device_from_uid(const char *);
const char *omp_get_uid_from_device(int);
void *llvm_omp_target_alloc_device(size_t, int);
void *llvm_omp_target_alloc_host(size_t, int);
void *llvm_omp_target_alloc_shared(size_t, int);
void llvm_omp_target_free_device(void *, int);
void llvm_omp_target_free_host(void *, int);
void llvm_omp_target_free_shared(void *, int);
void *llvm_omp_target_lock_mem(void *, size_t, int);
void llvm_omp_target_unlock_mem(void *, int);

// Zeroed host memory that a kernel can use through is_device_ptr, with no copy.
static inline int *pinned_ints(int count) {
  int *ints = llvm_omp_target_alloc_host(count * sizeof *ints, omp_get_default_device());
  CHECK(ints);
  return memset(ints, 0, count * sizeof *ints);
}
