// The runtime shares a process: it leaves the program its address space and its descriptors, gives a
// region its caller's stack, and takes no routine of GCC's libgomp for libomp's.
// compilers: 19
// devices: host
// library: linked
#include "support/test.h"

#include <pthread.h>

// LLVM installs a namesake that is libomp.
#ifdef __aarch64__
#define LIBGOMP "/usr/lib/aarch64-linux-gnu/libgomp.so.1"
#else
#define LIBGOMP "/usr/lib/x86_64-linux-gnu/libgomp.so.1"
#endif

static void follows_the_default_device(void) {
  Dl_info first;
  CHECK(dladdr(dlsym(RTLD_DEFAULT, "omp_get_default_device"), &first) && !strcmp(first.dli_fname, LIBGOMP));
  int value = 1, level = -1;
  omp_set_default_device(1);
#pragma omp target enter data map(to : value)
  CHECK(omp_target_is_present(&value, 1) && !omp_target_is_present(&value, 0));
#pragma omp parallel num_threads(2)
#pragma omp single
#pragma omp target map(from : level)
  level = omp_get_level();
  CHECK(level == 0 || !on_offramp());
}

// Within a task, a region that calls libomp runs on a thread of the runtime's.
static void region_in_a_task(void) {
  int on_host = 1;
#pragma omp task if (0) shared(on_host)
#pragma omp target map(from : on_host)
  on_host = omp_is_initial_device() || omp_get_num_threads() != 1;
  CHECK(!on_host);
}

__attribute__((noinline)) static void *fills_a_large_stack(void *unused) {
  int sum = 0;
#pragma omp task if (0) shared(sum)
#pragma omp target map(tofrom : sum)
  {
    volatile char work[80 * MIB];
    for (int i = sizeof work - 1; i >= 0; i -= MIB) work[i] = omp_get_num_threads(), sum += work[i];
  }
  CHECK(sum == 80);
  return unused;
}

static void stack_from_the_variable(void) {
  region_in_a_task();
#pragma omp parallel num_threads(2)
  if (omp_get_thread_num() == 1) fills_a_large_stack(NULL);
}

static void stack_from_the_caller(void) {
  pthread_attr_t attributes;
  pthread_t thread;
  region_in_a_task();
  pthread_attr_init(&attributes), pthread_attr_setstacksize(&attributes, 100 * MIB);
  CHECK(!pthread_create(&thread, &attributes, fills_a_large_stack, NULL) && !pthread_join(thread, NULL));
}

// Each region waits for all the others, so all are under way at once.
static void many_threads_in_little_address_space(void) {
  enum { THREADS = 64 };
  struct rlimit space = {3000000L * KIB, 3000000L * KIB};
  CHECK(!setrlimit(RLIMIT_AS, &space));
  int *arrived = calloc(1, sizeof *arrived);
#pragma omp parallel num_threads(THREADS)
#pragma omp target is_device_ptr(arrived)
  for (__atomic_fetch_add(arrived, omp_get_num_threads(), __ATOMIC_SEQ_CST); __atomic_load_n(arrived, __ATOMIC_SEQ_CST) < THREADS;)
    usleep(1000);
  CHECK(*arrived >= THREADS);
}

static void more_libraries_than_descriptors(void) {
  enum { DESCRIPTORS = 64, LIBRARIES = 100 };
  Dl_info linked;
  CHECK(dladdr(dlsym(dlopen("liblinked.so", RTLD_NOW), "double_all"), &linked));
  FILE *original = fopen(linked.dli_fname, "r");
  CHECK(original && !fseek(original, 0, SEEK_END));
  size_t size = ftell(original);
  char *bytes = contents(original), folder[] = "/tmp/offramp-test-XXXXXX", path[64];
  struct rlimit few = {DESCRIPTORS, DESCRIPTORS};
  CHECK(mkdtemp(folder) && !setrlimit(RLIMIT_NOFILE, &few));
  int v[1] = {0};
#pragma omp target enter data map(to : v)
  EACH(i, LIBRARIES) {
    snprintf(path, sizeof path, "%s/%d.so", folder, i);
    FILE *copy = fopen(path, "w");
    CHECK(copy && fwrite(bytes, 1, size, copy) == size && !fclose(copy));
    void *library = dlopen(path, RTLD_NOW);
    unlink(path);
    CHECK(library && ((int (*)(int *, int))dlsym(library, "double_all"))(v, 1) > 0);
  }
  rmdir(folder);
}

int main(int argc, char **argv) {
  serve_child(argc, argv);
  if (!access(LIBGOMP, R_OK)) CHECK_SUCCEEDS(follows_the_default_device, "LD_PRELOAD=" LIBGOMP);
  CHECK_SUCCEEDS(stack_from_the_variable, "OMP_STACKSIZE=100M");
  CHECK_SUCCEEDS(stack_from_the_caller);
  CHECK_SUCCEEDS(many_threads_in_little_address_space, "OMP_STACKSIZE=8M", "MALLOC_ARENA_MAX=8");
  CHECK_SUCCEEDS(more_libraries_than_descriptors);
  return pass();
}
