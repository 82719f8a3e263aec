// What the children of early_start.c share. They cannot use test.h, whose imports would rule out the
// early start. On a real GPU there is no log, so the checks of the log pass without looking.
#pragma once
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) \
  ((condition) ? (void)0 : (printf("FAIL %s:%d: %s\n", __FILE__, __LINE__, #condition), fflush(NULL), _exit(1)))

enum { EXIT_STATUS = 42 };

static inline int lines_with(const char *path, const char *text) {
  FILE *file = fopen(path, "r");
  CHECK(file);
  int count = 0;
  for (char line[512]; fgets(line, sizeof line, file);) count += strstr(line, text) != NULL;
  fclose(file);
  return count;
}

static inline const char *driver_log(void) { return getenv("OFFRAMP_SIM_LOG"); }
static inline int logged(const char *text) { return !driver_log() || lines_with(driver_log(), text); }
static inline int not_logged(const char *text) { return !driver_log() || !lines_with(driver_log(), text); }

static inline void await_log(const char *text) {
  while (!logged(text)) usleep(1000);
}

// Lets the simulated driver's start go on.
static inline void release_start(void) {
  if (getenv("OFFRAMP_SIM_START_HOLD")) unlink(getenv("OFFRAMP_SIM_START_HOLD"));
}

// If there is an early start, it has ended when this returns.
static inline void read_clock(void) {
  struct timeval now;
  release_start();
  CHECK(!gettimeofday(&now, NULL) && now.tv_sec > 0);
}

static inline int driver_is_loaded(void) {
  return lines_with("/proc/self/maps", "/libcuda.so") || lines_with("/proc/self/maps", "/libhsa-runtime64.so");
}

static inline void check_lazy(void) {
  read_clock();
  CHECK(!driver_is_loaded());
}

static inline void check_ready(void) {
  CHECK(driver_is_loaded());
  CHECK(logged("started gpu 0 on another thread") && logged("load on another") && logged("kernel on another"));
}

// Names the GPUs that the process may use. A simulated machine has two.
static inline const char *visibility_variable(void) {
  return strcmp(getenv("TEST_DEVICE"), "cuda") ? "ROCR_VISIBLE_DEVICES" : "CUDA_VISIBLE_DEVICES";
}

// Runs `work` in two forked workers.
static inline void run_workers(pid_t (*fork_one)(void), void (*work)(void)) {
  for (int worker = 0; worker < 2; worker++) {
    int status;
    pid_t pid = fork_one();
    if (!pid) work(), exit(0);
    CHECK(pid > 0 && waitpid(pid, &status, 0) == pid && status == 0);
  }
}
