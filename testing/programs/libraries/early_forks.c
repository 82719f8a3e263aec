// A child of early_start.c that forks workers before it offloads.
#include "early.h"

#include <omp.h>

static void offload(void) {
  int on_host = 1;
#pragma omp target map(from : on_host)
  on_host = omp_is_initial_device();
  CHECK(!on_host);
}

int main(int argc, char **argv) {
  if (!strcmp(argv[1], "workers")) {
    check_lazy();
    run_workers(fork, offload);
  } else {
    // Counting begins the start. A child that was forked in the middle of it would wait for a thread
    // that it does not have.
    CHECK(omp_get_num_devices() == 1);
    await_log("starting gpu 0 on another");
    pid_t pid = fork();
    if (!pid) _exit(!logged("kernel on another"));
    int status;
    CHECK(waitpid(pid, &status, 0) == pid && status == 0);
  }
  offload();
}
