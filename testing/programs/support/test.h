// What every test program shares. Include it first; it suits C and C++.
#pragma once
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
// For amdgcn, clang has already included <features.h>: have it read again.
#undef _FEATURES_H
#include <features.h>
#endif
#include <dlfcn.h>
#include <errno.h>
#include <omp.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
#define EACH(i, n) for (int i = 0; i < (n); i++)

enum { KIB = 1024, MIB = 1024 * 1024 };

// Skips exit handlers, so that a check may fail in one, or on any thread.
__attribute__((noreturn)) static inline void fail(const char *file, int line, const char *what) {
  printf("FAIL %s:%d: %s\n", file, line, what);
  fflush(NULL);
  _exit(1);
}

__attribute__((noreturn)) static inline void skip(const char *reason) {
  printf("skipped: %s\n", reason);
  exit(77);
}

static inline int setting_is(const char *name, const char *value) {
  return getenv(name) && !strcmp(getenv(name), value);
}

static inline int simulated(void) { return setting_is("TEST_SIMULATED", "1"); }

// --- The runtime under test ---

static inline int on_offramp(void) {
  Dl_info version, launch;
  return dladdr(dlsym(RTLD_DEFAULT, "offramp_version"), &version) &&
         dladdr(dlsym(RTLD_DEFAULT, "__tgt_target_kernel"), &launch) &&
         version.dli_fbase == launch.dli_fbase;
}

// TEST_ANY_RUNTIME=1 allows LLVM's runtime, to check the tests themselves.
__attribute__((constructor)) static void require_offramp(void) {
  CHECK(on_offramp() || setting_is("TEST_ANY_RUNTIME", "1"));
}

// Whether to check what only `release` and later export. offramp exports all of it to every compiler.
static inline int runtime_has(int release) { return __clang_major__ >= release || on_offramp(); }

// --- The device under test ---

enum device_kind { FELL_BACK, HOST_DEVICE, CUDA, AMDGPU };

// Runs a region on `device`. Without memory of its own, it counts as having fallen back.
static inline enum device_kind kind_of(int device) {
  int kind = FELL_BACK, probe[1] = {1};
#pragma omp target device(device) map(to : probe) map(from : kind)
  {
    probe[0] = 2;
#if defined(__NVPTX__)
    kind = CUDA;
#elif defined(__AMDGCN__)
    kind = AMDGPU;
#else
    kind = omp_is_initial_device() ? FELL_BACK : HOST_DEVICE;
#endif
  }
  return probe[0] == 1 ? (enum device_kind)kind : FELL_BACK;
}

static inline enum device_kind device_kind(void) { return kind_of(omp_get_default_device()); }

static inline void require_device(void) {
  static const char *const names[] = {"none", "host", "cuda", "amdgpu"};
  enum device_kind kind = device_kind();
  CHECK(kind != FELL_BACK);
  CHECK(!getenv("TEST_DEVICE") || setting_is("TEST_DEVICE", names[kind]));
}

static inline int present(const void *host) { return omp_target_is_present(host, omp_get_default_device()); }

// The device's copy of a mapped int, read without a construct.
static inline int on_device(const int *host) {
  int device = omp_get_default_device(), value = 0;
  void *copy = omp_get_mapped_ptr(host, device);
  CHECK(copy && !omp_target_memcpy(&value, copy, sizeof value, 0, 0, omp_get_initial_device(), device));
  return value;
}

// Ends `main`. The device is checked last, so that a test decides what its first use is.
static inline int pass(void) {
  require_device();
  puts("ok");
  return 0;
}

// --- Children: one function of this program, run in a fresh process ---

struct child {
  const char *name;
  int status;
  char *out, *err;
};

// `main` calls this first. In a child it runs the chosen function and exits.
static inline void serve_child(int argc, char **argv) {
  if (argc < 2) return;
  prctl(PR_SET_DUMPABLE, 0);
  ((void (*)(void))((intptr_t)serve_child + atol(argv[1])))();
  exit(0);
}

static inline char *contents(FILE *file) {
  CHECK(!fseek(file, 0, SEEK_END));
  size_t size = ftell(file);
  char *text = (char *)calloc(size + 1, 1);
  rewind(file);
  CHECK(fread(text, 1, size, file) == size && !fclose(file));
  return text;
}

// The inherited environment, where each "NAME=value" of `settings` replaces NAME.
static inline const char **environment_with(const char *const *settings) {
  int own = 0, inherited = 0;
  while (settings[own]) own++;
  while (environ[inherited]) inherited++;
  const char **all = (const char **)calloc(own + inherited + 1, sizeof *all), **next = all;
  EACH(i, own) *next++ = settings[i];
  EACH(i, inherited) {
    int replaced = 0;
    EACH(s, own) replaced |= !strncmp(environ[i], settings[s], strcspn(settings[s], "=") + 1);
    if (!replaced) *next++ = environ[i];
  }
  return all;
}

static inline struct child run_program(const char *name, const char *path, const char **arguments, const char *const *settings) {
  enum { HUNG_AFTER_SECONDS = 120 };
  const char **environment = environment_with(settings);
  FILE *out = tmpfile(), *err = tmpfile();
  CHECK(out && err);
  pid_t pid = vfork();
  if (!pid) {
    struct rlimit no_core = {0, 0};
    setrlimit(RLIMIT_CORE, &no_core);
    dup2(fileno(out), 1), dup2(fileno(err), 2), alarm(HUNG_AFTER_SECONDS);
    execve(path, (char **)arguments, (char **)environment);
    _exit(127);
  }
  struct child child = {name, 0, NULL, NULL};
  CHECK(pid > 0 && TEMP_FAILURE_RETRY(waitpid(pid, &child.status, 0)) == pid);
  child.out = contents(out), child.err = contents(err);
  free(environment);
  return child;
}

static inline struct child run_child(const char *name, void (*function)(void), const char *const *settings) {
  char offset[32];
  snprintf(offset, sizeof offset, "%ld", (long)((intptr_t)function - (intptr_t)serve_child));
  const char *arguments[] = {name, offset, NULL};
  return run_program(name, "/proc/self/exe", arguments, settings);
}

// RUN(function, "NAME=value", ...)
#define RUN(function, ...) run_child(#function, function, (const char *const[]){__VA_ARGS__ __VA_OPT__(, ) NULL})

// Like CHECK, and shows what the child printed.
#define CHECK_CHILD(child, condition) ((condition) ? (void)0 : (show_child(child), fail(__FILE__, __LINE__, #condition)))

static inline void show_child(struct child child) {
  printf("%s: wait status %#x\n--- stdout\n%s--- stderr\n%s---\n", child.name, child.status, child.out, child.err);
}

static inline int said(struct child child, const char *word) { return strcasestr(child.err, word) != NULL; }

// The runtime ended the child on purpose: it did not crash, hang or fail a check.
static inline int stopped(struct child child) {
  int ended = WIFEXITED(child.status) ? WEXITSTATUS(child.status) != 0 : WTERMSIG(child.status) == SIGABRT;
  return ended && !strstr(child.out, "FAIL ") && said(child, on_offramp() ? "offramp: error: " : "error");
}

#define CHECK_SUCCEEDS(...)                  \
  do {                                       \
    struct child child_ = RUN(__VA_ARGS__);  \
    CHECK_CHILD(child_, child_.status == 0); \
  } while (0)
