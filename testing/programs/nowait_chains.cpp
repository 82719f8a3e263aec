// A `nowait` region is queued while the one that it depends on still runs, and yet nothing sees a task
// end before its kernel. The kernels wait at gates in pinned memory, and leave their marks there.
// compilers: 19+
// devices: cuda amdgpu
// flags: -g
#include "support/counts.h"

#include <thread>

#pragma clang diagnostic ignored "-Wopenmp-mapping"

extern "C" void *llvm_omp_target_alloc_host(size_t, int);

template <class T> static T *pinned(int count = 1) {
  void *memory = llvm_omp_target_alloc_host(count * sizeof(T), omp_get_default_device());
  CHECK(memory);
  return (T *)memset(memory, 0, count * sizeof(T));
}

// The links of a chain are numbered from 1. Each waits until its gate is open.
struct Witness {
  volatile int reached, open, done, out_of_order;
};

#pragma omp begin declare target
static void step(Witness *w, int number) {
  if (w->done != number - 1) w->out_of_order = 1;
  w->reached = number;
  while (w->open < number) {}
  w->done = number;
}
#pragma omp end declare target

enum { LINKS = 4, ALL_OPEN = 1 << 30 };
// The first time that a directive runs, offramp does not yet know that its task is a region. So each
// case runs twice, and the chain is certain to form only the second time.
static bool expects_chain;

// The time for which a task that ended too early is given the chance to be seen.
static void linger(void) { usleep(3000); }

static void await_kernels(long count) {
  for (int waited = 0; kernels_queued() < count; waited++) CHECK(waited < 100000), usleep(200);
}

// Owns a witness, and the variable by which its links depend on each other.
struct Chain {
  Witness *w = pinned<Witness>();
  int links = 0;
  // The allocation above has started the driver.
  long kernels_before = simulated() ? kernels_queued() : 0;
  std::thread opener;

  void add(int count = LINKS) {
    EACH(i, count) {
      Witness *w = this->w;
      int number = ++links;
#pragma omp target nowait depend(inout : *w) is_device_ptr(w)
      step(w, number);
    }
  }

  // Waits until this many kernels are queued behind the closed gate.
  void await(int kernels) {
    if (expects_chain && simulated()) await_kernels(kernels_before + kernels);
  }

  // From now on, each link's gate opens a while after its kernel has reached it.
  void open_slowly() {
    opener = std::thread([w = w, links = links] {
      for (int number = 1; number <= links; number++) {
        while (w->reached < number) usleep(100);
        linger();
        w->open = number;
      }
    });
  }

  void start(int count = LINKS) { add(count), await(links), open_slowly(); }
  void check_done() { CHECK(w->done == links && !w->out_of_order); }

  ~Chain() {
#pragma omp taskwait
    if (opener.joinable()) opener.join();
    check_done();
  }
};

// --- Everything that waits for a task ---

static void taskwait() {
  Chain c;
  c.start();
#pragma omp taskwait
  c.check_done();
}

static void taskwait_depend() {
  Chain c;
  c.start();
#pragma omp taskwait depend(in : *c.w)
  c.check_done();
}

static void taskgroup() {
  Chain c;
  c.add(2);
#pragma omp taskgroup
  c.start(2);
  c.check_done();
}

static void barrier() {
  Chain c;
#pragma omp parallel num_threads(2)
  {
#pragma omp masked
    c.start();
#pragma omp barrier
    c.check_done();
  }
}

// The task that created the chain ends first, and its dependences are forgotten.
static void orphans() {
  Chain c;
#pragma omp parallel num_threads(2)
#pragma omp single
  {
#pragma omp taskgroup
    {
#pragma omp task shared(c)
      c.start();
    }
    c.check_done();
  }
}

static void check_in_a_task(Witness *w, int done) {
#pragma omp task depend(in : *w)
  CHECK(w->done == done);
}

static void host_tasks() {
  Chain c;
  c.add(), check_in_a_task(c.w, LINKS);
  c.add(), check_in_a_task(c.w, 2 * LINKS);
  c.await(LINKS), c.open_slowly();
}

static void late_host_task() {
  Chain c;
  c.add(), c.await(LINKS), linger();
  check_in_a_task(c.w, LINKS);
  c.open_slowly();
}

// The first link has one successor for a long time, but a task can still come to depend on it.
static void late_task_on_an_earlier_link() {
  EACH(way, 3) {
    Chain c;
    Witness *w = c.w;
    int other, *also = way == 0 ? &other : (int *)w, *second = way == 0 ? (int *)w : &other;
    c.links = 2;
    if (way < 2) {
#pragma omp target nowait depend(out : *w, *also) is_device_ptr(w)
      step(w, 1);
    } else {
#pragma omp target nowait depend(in : other) depend(out : *w) is_device_ptr(w)
      step(w, 1);
    }
    if (way == 1) {
#pragma omp target nowait depend(in : *w) depend(out : *second) is_device_ptr(w)
      step(w, 2);
    } else {
#pragma omp target nowait depend(inout : *w) is_device_ptr(w)
      step(w, 2);
    }
    while (!w->reached) usleep(100);
    linger();
    if (way < 2) {
#pragma omp task depend(in : *also)
      CHECK(w->done >= 1);
    } else {
#pragma omp task depend(out : other)
      CHECK(w->done >= 1);
    }
    c.open_slowly();
  }
}

// The host task is no successor of the first link, but must not run at the same time.
static void mutexinoutset() {
  Chain c;
  Witness *w = c.w;
#pragma omp parallel num_threads(2)
#pragma omp single
  {
#pragma omp target nowait depend(mutexinoutset : *w) is_device_ptr(w)
    step(w, 1);
    while (!w->reached) usleep(100);
#pragma omp task depend(mutexinoutset : *w)
    CHECK(w->done == 1);
    c.links = 1, c.add(1);
    check_in_a_task(w, 2), c.open_slowly();
  }
}

// --- Data ---

// Adds links that also count in mapped data.
static void add_counting(Chain &c, int *v, int count = LINKS) {
  EACH(i, count) {
    Witness *w = c.w;
    int number = ++c.links;
#pragma omp target nowait depend(inout : *w) is_device_ptr(w) map(tofrom : v[:1])
    step(w, number), v[0]++;
  }
}

static void copies_back() {
  EACH(way, 3) {
    int value = 0, *v = &value;
#pragma omp target enter data map(to : v[:1])
    {
      Chain c;
      Witness *w = c.w;
      add_counting(c, v);
      if (way == 0) {
#pragma omp target update from(v[:1]) nowait depend(inout : *w)
      } else if (way == 1) {
#pragma omp target exit data map(from : v[:1]) nowait depend(inout : *w)
      } else {
#pragma omp target map(always, from : v[:1]) nowait depend(inout : *w)
        v[0] += 0;
        // This changes the device's value, but only after the copy.
#pragma omp target nowait depend(inout : *w) map(alloc : v[:1])
        v[0] = -1;
      }
      // This region uploads the host's value, which must have arrived.
      int seen = 0;
#pragma omp target nowait depend(inout : *w) map(always, to : v[:1]) map(from : seen)
      seen = v[0];
      c.await(LINKS), c.open_slowly();
#pragma omp taskwait
      CHECK(value == LINKS && seen == LINKS);
    }
#pragma omp target exit data map(delete : v[:1])
  }
}

// Each link maps the data anew, and so must find it copied back.
static void links_that_map_their_own_data() {
  int value = 0;
  Chain c;
  add_counting(c, &value), c.open_slowly();
#pragma omp taskwait
  CHECK(value == LINKS && !present(&value));
}

// The host sees a later link's kernel run, so the first link has ended and holds no reference.
static void unmapped_under_a_later_link() {
  int value = 0, *v = &value;
  Chain c;
#pragma omp target enter data map(to : v[:1])
  add_counting(c, v, 1), c.add(2), c.await(3);
  for (c.w->open = 1; c.w->reached < 2;) usleep(100);
#pragma omp target exit data map(from : v[:1])
  CHECK(value == 1 && !present(v));
  c.w->open = ALL_OPEN;
}

// The first link's task has ended and its kernel has not. Its data must outlast that kernel.
static void unmapped_under_its_own_kernel() {
  int value = 0, *v = &value;
  Chain c;
#pragma omp target enter data map(to : v[:1])
  add_counting(c, v, 1), c.add(2), c.await(3);
  while (!c.w->reached) usleep(100);
  c.open_slowly();
#pragma omp target exit data map(from : v[:1])
#pragma omp taskwait
  CHECK(value == 1 && !present(v));
}

// The first link is left with the last reference, so its end is what copies the data back.
static void last_reference() {
  int value = 0, seen = 0, *v = &value;
  Chain c;
  Witness *w = c.w;
#pragma omp target enter data map(to : v[:1])
  add_counting(c, v, 1);
  while (!w->reached) usleep(100);
#pragma omp target exit data map(release : v[:1])
#pragma omp target nowait depend(inout : *w) map(to : v[:1]) map(from : seen)
  seen = v[0]++;
  c.open_slowly();
#pragma omp taskwait
  CHECK(value == 1 && seen == 1 && !present(v));
}

static void uploads_what_the_predecessor_wrote() {
  Chain c;
  Witness *w = c.w;
  int *done = (int *)&w->done, seen = 0;
  c.add();
#pragma omp target nowait depend(inout : *w) map(to : done[:1]) map(from : seen)
  seen = done[0];
  c.await(LINKS), c.open_slowly();
#pragma omp taskwait
  CHECK(seen == LINKS);
}

// The mapper runs when its region begins, and reads the length that the chain has written.
struct Prefix {
  Witness *w;
  int *values;
};
#pragma omp declare mapper(Prefix p) map(to : p) map(tofrom : p.values[:p.w->done])

static void mapper() {
  int values[LINKS] = {0};
  Chain c;
  Witness *w = c.w;
  Prefix prefix = {w, values};
  c.add();
#pragma omp target nowait depend(inout : *w) map(prefix)
  EACH(i, LINKS) prefix.values[i] = 1;
  c.await(LINKS), c.open_slowly();
#pragma omp taskwait
  EACH(i, LINKS) CHECK(values[i] == 1);
}

// A task's private object may own what the kernel uses, and is destroyed when the task ends.
#pragma omp begin declare target
struct Owner {
  Witness *w;
  int number;
  bool is_copy = false;
  Owner(Witness *w, int number) : w(w), number(number) {}
  Owner(const Owner &other) : w(other.w), number(other.number), is_copy(true) {}
  ~Owner() {
    if (omp_is_initial_device() && is_copy && w->done < number) w->out_of_order = 1;
  }
};
#pragma omp end declare target

static void private_object_outlives_its_kernel() {
  Chain c;
  Witness *w = c.w;
  Owner owner(w, ++c.links);
#pragma omp target nowait depend(inout : *w) is_device_ptr(w) firstprivate(owner)
  step(w, owner.number);
  c.add(1), c.open_slowly();
#pragma omp taskwait
}

static void reductions() {
  long sum = 0;
#pragma omp target enter data map(to : sum)
  Chain c;
  Witness *w = c.w;
  EACH(round, 3) {
    c.add(1);
#pragma omp target teams distribute parallel for num_teams(2) thread_limit(64) reduction(+ : sum) nowait depend(inout : *w) is_device_ptr(w)
    EACH(i, 100) sum += w->done;
  }
#pragma omp target exit data map(from : sum) nowait depend(inout : *w)
  c.open_slowly();
#pragma omp taskwait
  CHECK(sum == 600);
}

// --- Successors that do not run on the same device ---

static void conditional_link(Chain &c, bool on_device) {
  Witness *w = c.w;
  int number = ++c.links;
#pragma omp target nowait depend(inout : *w) is_device_ptr(w) if (on_device)
  step(w, number);
}

static void successor_with_if() {
  Chain c;
  c.add(1), conditional_link(c, true), conditional_link(c, false), conditional_link(c, true);
  c.await(2), c.open_slowly();
}

static void successor_elsewhere() {
  EACH(device, omp_get_num_devices() + 1) {
    Chain c;
    Witness *w = c.w;
    int *done = (int *)&w->done, seen = 0;
    c.add(2);
#pragma omp target nowait depend(inout : *w) device(device) map(to : done[:1]) map(from : seen)
    seen = done[0];
    c.await(2), c.open_slowly();
#pragma omp taskwait
    CHECK(seen == 2);
  }
}

// --- Shapes ---

static void join() {
  Chain a, b, c;
  Witness *x = a.w, *y = b.w, *z = c.w;
  int *seen = pinned<int>();
  a.add(2), b.add(3), c.add(1);
#pragma omp target nowait depend(inout : *x, *y, *z) is_device_ptr(x, y, z, seen)
  *seen = x->done + y->done + z->done;
  a.open_slowly(), b.open_slowly(), c.open_slowly();
#pragma omp taskwait
  CHECK(*seen == 6);
}

static void fork_and_join() {
  Chain c;
  Witness *w = c.w;
  int *seen = pinned<int>(3);
  c.add(2);
  EACH(branch, 3) {
#pragma omp target nowait depend(in : *w) is_device_ptr(w, seen)
    seen[branch] = w->done;
  }
  c.add(2), c.await(2), c.open_slowly();
#pragma omp taskwait
  EACH(branch, 3) CHECK(seen[branch] == 2);
}

static void chains_of_a_team_that_ends() {
  Chain chains[3];
#pragma omp parallel for num_threads(3)
  EACH(i, 3) chains[i].add(), chains[i].open_slowly();
  for (Chain &c : chains) c.check_done();
}

// Long enough that idle helper threads are given sleep tasks, which must end with the chain.
static void long_chain_of_a_team_that_ends() {
  Chain c;
#pragma omp parallel num_threads(2)
#pragma omp masked
  c.add(45), c.open_slowly();
  c.check_done();
}

// --- A random graph ---

enum { CELLS = 4, TASKS = 200 };

#pragma omp begin declare target
static void mix(volatile unsigned *cells, int to, int from, int task) {
  unsigned value = cells[to] * 31 + cells[from] + task;
  for (int i = 0; i < task % 4 * 20; i++) (void)cells[to];
  cells[to] = value;
}
#pragma omp end declare target

static void random_graph(unsigned seed) {
  unsigned *cells = pinned<unsigned>(CELLS), model[CELLS] = {0};
  auto random = [&](int below) { return (seed = seed * 1103515245 + 12345) / 65536 % below; };
  int to = 0;
#pragma omp parallel num_threads(2)
#pragma omp single
  EACH(task, TASKS) {
    if (!random(4)) to = random(CELLS);
    int from = random(3) ? to : random(CELLS), kind = random(40);
    mix(model, to, from, task);
    if (kind < 3) {
#pragma omp task depend(inout : cells[to]) depend(in : cells[from]) firstprivate(to)
      mix(cells, to, from, task);
    } else if (kind < 6) {
      unsigned *source = cells + from, *target = cells + to;
#pragma omp target nowait depend(inout : cells[to]) depend(in : cells[from]) map(always, to : source[:1]) is_device_ptr(target)
      *target = *target * 31 + *source + task;
    } else {
#pragma omp target nowait depend(inout : cells[to]) depend(in : cells[from]) is_device_ptr(cells) if (kind > 6)
      mix(cells, to, from, task);
    }
    if (kind == 39) {
#pragma omp taskwait depend(in : cells[from])
      CHECK(cells[from] == model[from]);
    }
  }
  EACH(i, CELLS) CHECK(cells[i] == model[i]);
}

// --- Counts, in children ---

static void learn_the_directive() {
  Chain c;
  c.w->open = ALL_OPEN;
  c.add(2);
}

static void kernels_wait_their_turn() {
  learn_the_directive();
  Chain c;
  c.add();
  while (!c.w->reached) usleep(100);
  usleep(100000);
  CHECK(kernels_queued() == c.kernels_before + 1);
  c.w->open = ALL_OPEN;
}

static void check_resources(long streams, long signals) {
  const char *name = on_cuda() ? "live_events" : "live_signals";
  printf("%s %ld, live_allocations %ld\n", name, sim_count(name), sim_count("live_allocations"));
  if (on_cuda()) printf("live_streams %ld\n", sim_count("live_streams"));
  CHECK(sim_count(name) <= signals && sim_count("live_allocations") <= streams + 20);
  CHECK(!on_cuda() || sim_count("live_streams") <= streams);
}

static void a_long_chain_holds_little() {
  enum { LONG = 3000, MOST_AHEAD = 40 };
  learn_the_directive();
  Chain c;
  c.add(LONG);
  const int stops[] = {1, LONG / 2, LONG - 100};
  for (int stop : stops) {
    c.w->open = stop - 1;
    await_kernels(c.kernels_before + stop + 8), linger();
    CHECK(kernels_queued() < c.kernels_before + stop + MOST_AHEAD);
    check_resources(16, 200);
  }
  c.w->open = ALL_OPEN;
}

// A region in a chain has no stream of its own.
static void several_chains_hold_little() {
  learn_the_directive();
  Chain chains[3];
  for (Chain &c : chains) c.add(16);
  await_kernels(chains[0].kernels_before + 3 * 16);
  check_resources(20, 200);
  for (Chain &c : chains) c.w->open = ALL_OPEN;
}

// Each region's only successor is also waiting for a chain that is held up.
static void held_up_successors_hold_little() {
  enum { PAIRS = 300 };
  int *counters = pinned<int>(PAIRS);
  EACH(round, 2) {
    int pairs = round ? PAIRS : 1;
    Chain first, second;
    Witness *x = first.w, *y = second.w;
    first.links = 1, second.add(1);
#pragma omp target nowait depend(iterator(i = 0 : pairs), out : counters[i]) is_device_ptr(x)
    step(x, 1);
    EACH(i, pairs) {
      int *counter = counters + i;
      *counter = 0;
#pragma omp target nowait depend(out : *counter) is_device_ptr(counter)
      *counter = 1;
#pragma omp target nowait depend(inout : *counter) depend(in : *y) is_device_ptr(counter)
      ++*counter;
    }
    x->open = ALL_OPEN;
    EACH(i, pairs) while (!((volatile int *)counters)[i]) usleep(100);
    check_resources(120, 1000);
    y->open = ALL_OPEN;
  }
  EACH(i, PAIRS) CHECK(counters[i] == 2);
}

// --- Output and endings, in children ---

// For AMD, printf needs a C library for the GPU.
#ifdef __AMDGCN__
#define PRINT(format, value) (void)value
#else
#define PRINT printf
#endif

static void prints() {
  Witness *w = pinned<Witness>();
  EACH(round, 2) {
    EACH(i, 3) {
#pragma omp target nowait depend(inout : *w)
      PRINT("link %d\n", i);
    }
#pragma omp task depend(in : *w)
    puts("host");
  }
#pragma omp taskwait
}

static void exits_with_a_chain_under_way() {
  learn_the_directive();
  expects_chain = true;
  Chain &c = *new Chain;
  c.add(50), c.await(LINKS), c.open_slowly();
  exit(42);
}

enum { FAULTY_LINE = __LINE__ + 2 };
static void link_that_writes(Witness *w, int *address) {
#pragma omp target nowait depend(inout : *w) is_device_ptr(address)
  *address = 1;
}

// The fault comes while the chain is held up, so it is found by a region that is about to join.
static void faults_before_a_late_link() {
  learn_the_directive();
  link_that_writes(pinned<Witness>(), pinned<int>());
#pragma omp taskwait
  expects_chain = true;
  Chain c;
  Witness *w = c.w;
  int ahead = atoi(getenv("LINKS")), late = 0, blocker;
  // The last directive runs twice, and the second time it is known as a region.
  EACH(round, 2) {
    if (round) c.add(ahead), link_that_writes(w, (int *)16);
    omp_event_handle_t event;
#pragma omp task detach(event) depend(out : blocker)
    {}
#pragma omp target nowait depend(inout : *w) depend(in : blocker) map(tofrom : late)
    late++;
    if (round) c.await(2 + ahead), usleep(20000), w->open = ALL_OPEN, usleep(20000);
    omp_fulfill_event(event);
#pragma omp taskwait
  }
}

static void faults_in_the_middle() {
  learn_the_directive();
  link_that_writes(pinned<Witness>(), pinned<int>());
#pragma omp taskwait
  expects_chain = true;
  Chain c;
  c.add(2), link_that_writes(c.w, (int *)16), c.add(atoi(getenv("LINKS")));
  c.await(LINKS);
#pragma omp task depend(in : *c.w)
  puts("FAIL the successor ran"), fflush(stdout);
  c.w->open = ALL_OPEN;
}

static void check_fault_is_explained(struct child child) {
  char line[64];
  snprintf(line, sizeof line, "nowait_chains.cpp:%d", FAULTY_LINE);
  const char *error = strstr(child.err, "offramp: error: ");
  CHECK_CHILD(child, stopped(child) && strstr(error, line) && !strstr(error + 1, "offramp: error: "));
}

#define CASE(name) {#name, name}

static void every_case() {
  const struct { const char *name; void (*run)(); } cases[] = {
      CASE(taskwait), CASE(taskwait_depend), CASE(taskgroup), CASE(barrier), CASE(orphans), CASE(host_tasks),
      CASE(late_host_task), CASE(late_task_on_an_earlier_link), CASE(mutexinoutset), CASE(copies_back),
      CASE(links_that_map_their_own_data), CASE(last_reference), CASE(uploads_what_the_predecessor_wrote),
      CASE(unmapped_under_a_later_link), CASE(unmapped_under_its_own_kernel),
      CASE(mapper), CASE(private_object_outlives_its_kernel), CASE(reductions), CASE(successor_with_if),
      CASE(successor_elsewhere), CASE(join), CASE(fork_and_join), CASE(chains_of_a_team_that_ends),
      CASE(long_chain_of_a_team_that_ends)};
  for (auto [name, run] : cases) EACH(round, 2) {
    printf("%s\n", name), fflush(stdout);
    expects_chain = round == 1;
    run();
  }
}

static void random_graphs() { EACH(seed, simulated() ? 3 : 100) random_graph(seed); }

int main(int argc, char **argv) {
  serve_child(argc, argv);
  if (!on_offramp()) skip("checks how offramp chains regions");
  CHECK_SUCCEEDS(every_case);
  CHECK_SUCCEEDS(random_graphs);
  if (on_cuda()) {
    struct child child = RUN(prints);
    CHECK_CHILD(child, !child.status && !strcmp(child.out, "link 0\nlink 1\nlink 2\nhost\nlink 0\nlink 1\nlink 2\nhost\n"));
  }
  struct child child = RUN(exits_with_a_chain_under_way);
  CHECK_CHILD(child, WIFEXITED(child.status) && WEXITSTATUS(child.status) == 42 && (!child.err[0] || said(child, "is left out")));
  if (!simulated()) return pass();

  CHECK_SUCCEEDS(kernels_wait_their_turn, "OFFRAMP_CHAIN_REGIONS=off");
  CHECK_SUCCEEDS(a_long_chain_holds_little);
  if (on_cuda()) CHECK_SUCCEEDS(several_chains_hold_little);
  CHECK_SUCCEEDS(held_up_successors_hold_little);
  check_fault_is_explained(RUN(faults_in_the_middle, "LINKS=2"));
  check_fault_is_explained(RUN(faults_in_the_middle, "LINKS=50"));
  check_fault_is_explained(RUN(faults_before_a_late_link, "LINKS=1"));
  return pass();
}
