// `nowait` regions that outlast their turn on a thread, so that libomp queues their tasks again.
// Each waits at a gate in pinned memory, which the host opens.
#include "support/test.h"
#include <pthread.h>

#pragma clang diagnostic ignored "-Wopenmp-mapping"

// Long enough for the runtime to put idle helper threads to sleep.
enum { A_WHILE = 60000 };

struct Gate { volatile int reached, open; };

static Gate *new_gate() {
  auto allocate = (Gate * (*)(size_t, int)) dlsym(RTLD_DEFAULT, "llvm_omp_target_alloc_host");
  Gate *gate = allocate(sizeof *gate, omp_get_default_device());
  CHECK(gate);
  gate->reached = 0, gate->open = 0;
  return gate;
}

#pragma omp begin declare target
static void pass_through(Gate *gate) {
  gate->reached = 1;
  while (!gate->open) {}
}

// Counts the host's copies of itself.
struct Counted {
  int *alive;
  explicit Counted(int *alive) : alive(alive) { count(1); }
  Counted(const Counted &other) : alive(other.alive) { count(1); }
  ~Counted() { count(-1); }
  void count(int change) const { if (omp_is_initial_device()) *alive += change; }
};
#pragma omp end declare target

static void linger_at(Gate *gate) {
  while (!gate->reached) usleep(100);
  usleep(A_WHILE);
}

// On a thread that libomp does not know.
static Gate *gate_that_opens_later() {
  auto open = [](void *gate) -> void * { return linger_at((Gate *)gate), ((Gate *)gate)->open = 1, nullptr; };
  Gate *gate = new_gate();
  pthread_t thread;
  CHECK(!pthread_create(&thread, nullptr, open, gate) && !pthread_detach(thread));
  return gate;
}

static void private_objects_are_destroyed_once() {
  int alive = 0;
  Counted object(&alive);
  Gate *gate = new_gate();
#pragma omp target nowait firstprivate(object) is_device_ptr(gate)
  if (object.alive) pass_through(gate);
  linger_at(gate);
  CHECK(alive >= 2);
  gate->open = 1;
#pragma omp taskwait
  CHECK(alive == 1);
}

static void open_from_the_device(Gate *gate) {
#pragma omp target nowait is_device_ptr(gate)
  gate->open = 1;
}

static void a_late_region_starts_and_a_successor_follows() {
  // A driver may hold back a kernel's first launch until the device is idle.
  open_from_the_device(new_gate());
#pragma omp taskwait
  Gate *gate = new_gate();
  int value = 0;
#pragma omp taskgroup
  {
#pragma omp target nowait depend(out : value) map(from : value) is_device_ptr(gate)
    pass_through(gate), value = 1;
#pragma omp target nowait depend(inout : value) map(tofrom : value)
    value += 10;
    linger_at(gate);
    open_from_the_device(gate);
  }
  CHECK(value == 11);
}

static void a_cancelled_group_ends() {
  CHECK(omp_get_cancellation());
  Gate *gate = new_gate();
  int value = 0;
#pragma omp taskgroup
  {
#pragma omp target nowait map(from : value) is_device_ptr(gate)
    pass_through(gate), value = 1;
    linger_at(gate);
#pragma omp task
    {
#pragma omp cancel taskgroup
    }
    usleep(A_WHILE);
    gate->open = 1;
  }
  CHECK(value == 1);
}

static void slow_region_has_ended_at_the_taskwait() {
  Gate *gate = gate_that_opens_later();
  int value = 0;
#pragma omp target nowait depend(out : value) map(from : value) is_device_ptr(gate)
  pass_through(gate), value = 1;
#pragma omp task depend(in : value) shared(value)
  CHECK(value == 1);
#pragma omp taskwait
  CHECK(value == 1);
}

static void without_helper_threads() {
#pragma omp parallel num_threads(2)
#pragma omp single
  {
    slow_region_has_ended_at_the_taskwait();
#pragma omp task final(1)
    slow_region_has_ended_at_the_taskwait();
  }
  // A detachable task gives a lone thread a task team.
  omp_event_handle_t event;
#pragma omp task detach(event)
  {}
  omp_fulfill_event(event);
#pragma omp taskwait
  slow_region_has_ended_at_the_taskwait();
}

int main(int argc, char **argv) {
  serve_child(argc, argv);
  if (!on_offramp()) skip("checks how offramp suspends a task");
  CHECK_SUCCEEDS(private_objects_are_destroyed_once);
  CHECK_SUCCEEDS(a_late_region_starts_and_a_successor_follows);
  CHECK_SUCCEEDS(a_cancelled_group_ends, "OMP_CANCELLATION=true");
  CHECK_SUCCEEDS(without_helper_threads, "LIBOMP_USE_HIDDEN_HELPER_TASK=0");
  return pass();
}
