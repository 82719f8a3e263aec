// A child of early_start.c that imports nothing to rule out the early start. Its arguments say what
// it does. A preloaded library can take part through the weak functions.
#include "early_exits.h"

#include <chrono>
#include <ctime>
#include <omp.h>

extern "C" {
__attribute__((weak)) void before_offloading(void (*offload)());
__attribute__((weak)) int library_region(int value);
__attribute__((weak)) int double_all(int *v, int n);
}

static void offload_to(int device) {
  int on_host = 1;
#pragma omp target device(device) map(from : on_host)
  on_host = omp_is_initial_device();
  CHECK(on_host == !omp_get_num_devices());
}

static void offload() { offload_to(omp_get_default_device()); }

static void read_clock_named(const char *name) {
  timespec now;
  release_start();
  if (!strcmp(name, "omp_get_wtime")) CHECK(omp_get_wtime() > 0);
  if (!strcmp(name, "gettimeofday")) read_clock();
  if (!strcmp(name, "clock_gettime")) CHECK(!clock_gettime(CLOCK_MONOTONIC, &now) && clock_gettime(1 << 20, &now) == -1);
  if (!strcmp(name, "chrono")) CHECK(std::chrono::steady_clock::now().time_since_epoch().count() > 0);
  if (!strcmp(name, "clock")) CHECK(clock() > 0);
}

// The first region has nothing left to start.
static void offload_to_ready_gpu() {
  check_ready();
  CHECK(logged("pin "));
  offload();
  CHECK(not_logged("load on the main") && not_logged("kernel on the main"));
}

static void host_parallelism() {
  int sum = 0;
#pragma omp parallel num_threads(3) reduction(+ : sum)
  {
#pragma omp for schedule(dynamic)
    for (int i = 0; i < 30; i++) sum++;
#pragma omp task
    usleep(1000);
  }
  CHECK(sum == 30);
}

int main(int argc, char **argv) {
  auto is = [&](const char *name) { return !strcmp(argv[1], name); };
  if (is("exit")) exit_during_start(argv[2], argv[3]);
  if (is("idle")) {
    await_log("kernel on another");
    read_clock();
    offload_to_ready_gpu();
  } else if (is("clock")) {
    read_clock_named(argv[2]);
    offload_to_ready_gpu();
  } else if (is("parallel")) {
    // The start is held up meanwhile. Had this waited for it, it would have given up, and the clock
    // would not wait again.
    host_parallelism();
    read_clock();
    offload_to_ready_gpu();
  } else if (is("hurry")) {
#pragma omp parallel num_threads(3)
    offload();
  } else if (is("several")) {
    read_clock();
    CHECK(driver_is_loaded() && omp_get_num_devices() == 2);
    read_clock();
    CHECK(not_logged("gpu"));
    if (!strcmp(argv[2], "routine")) omp_set_default_device(1);
    offload_to(strcmp(argv[2], "clause") ? omp_get_default_device() : 1);
  } else if (is("libraries")) {
    read_clock();
    int v[1] = {1};
#pragma omp target data map(v)
    CHECK(double_all(v, 1) == 1);
    CHECK(v[0] == 2 && library_region(1) == 2);
    offload_to_ready_gpu();
  } else if (is("no_device")) {
    read_clock();
    CHECK(omp_get_num_devices() == 0);
    offload();
  } else if (is("late")) {
    read_clock();
    CHECK(not_logged("gpu"));
    offload();
  } else if (is("unused")) {
    read_clock();
  } else {
    CHECK(is("lazy"));
    check_lazy();
    if (before_offloading) before_offloading(offload);
    offload();
  }
}
