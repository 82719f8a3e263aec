// The OMPT target callbacks, plain and EMI, report each event once, in order, with its addresses.
// Release 16's libomp accepts no target callback.
// compilers: 18+
#include "support/abi.h"

#include <omp-tools.h>

static int v[777], *device_copy, device, initialized, loaded, unloaded, finalized;
static ompt_id_t open_target, last_target;

// One letter an event. Constructs are T, E, X and U, in lower case with nowait, and end in ')'.
// Operations on `v` are + > < - [ ], and a kernel is k.
static char events[256];
static void note(char event) { events[strlen(events)] = event; }

static void check_events(const char *expected) {
  if (strcmp(events, expected)) printf("saw %s, expected %s\n", events, expected);
  CHECK(!strcmp(events, expected));
  memset(events, 0, sizeof events);
}

// Under the test runner, launches come by way of its guard library.
static int in_program(const void *pc) {
  Dl_info caller, program;
  return dladdr(pc, &caller) && dladdr(&device, &program) &&
         (caller.dli_fbase == program.dli_fbase || strstr(caller.dli_fname, "/libofframp_guard.so"));
}

static void on_target(ompt_target_t kind, ompt_scope_endpoint_t end, int number, ompt_data_t *task, ompt_id_t id, const void *pc) {
  CHECK(number == device && pc && (in_program(pc) || !on_offramp()));
  CHECK(end == ompt_scope_begin ? id != last_target : id == open_target);
  note(end == ompt_scope_begin ? "?TEXU????texu"[kind] : ')');
  open_target = last_target = id;
}

static void on_data(ompt_id_t target, ompt_id_t id, ompt_target_data_op_t op, void *from, int from_device, void *to,
                    int to_device, size_t bytes, const void *pc) {
  int host = omp_get_initial_device();
  op %= 16; // The asynchronous forms count the same.
  if (op == ompt_target_data_delete ? from != device_copy && to != device_copy : bytes != sizeof v) return;
  CHECK(target == open_target && (in_program(pc) || !on_offramp()));
  note("?+><-[]"[op]);
  if (op == ompt_target_data_transfer_to_device) device_copy = to;
  if (op == ompt_target_data_transfer_from_device) CHECK(from == device_copy && from_device == device && to == v && to_device == host);
  else if (op != ompt_target_data_delete) CHECK(from == v && from_device == host && to_device == device);
}

static void on_submit(ompt_id_t target, ompt_id_t id, unsigned teams) {
  CHECK(target == open_target && teams == 2);
  note('k');
}

enum { KNOWN_TASK = 31 };

static void on_new_task(ompt_data_t *parent, const ompt_frame_t *frame, ompt_data_t *task, int flags, int depends, const void *pc) {
  task->value = KNOWN_TASK;
}

// In the EMI forms the tool chooses the ids, and gets them back at the end of each scope.
static void on_target_emi(ompt_target_t kind, ompt_scope_endpoint_t end, int number, ompt_data_t *task,
                          ompt_data_t *target_task, ompt_data_t *target, const void *pc) {
  if (end == ompt_scope_begin) target->value = last_target + 1;
  if (kind >= ompt_target_nowait) CHECK(target_task->value == KNOWN_TASK);
  on_target(kind, end, number, task, target->value, pc);
}

static int finishes(ompt_scope_endpoint_t end, ompt_id_t *id) {
  if (end & ompt_scope_begin) *id = 4242;
  CHECK(*id == 4242);
  return end & ompt_scope_end;
}

static void on_data_emi(ompt_scope_endpoint_t end, ompt_data_t *target_task, ompt_data_t *target, ompt_id_t *id,
                        ompt_target_data_op_t op, void *from, int from_device, void *to, int to_device, size_t bytes, const void *pc) {
  if (finishes(end, id)) on_data(target->value, *id, op, from, from_device, to, to_device, bytes, pc);
}

static void on_submit_emi(ompt_scope_endpoint_t end, ompt_data_t *target, ompt_id_t *id, unsigned teams) {
  if (finishes(end, id)) on_submit(target->value, *id, teams);
}

static void on_initialize(int number, const char *type, ompt_device_t *handle, ompt_function_lookup_t lookup, const char *docs) {
  initialized += number == 0 && type;
}

static void on_load(int number, const char *file, int64_t offset, void *vma, size_t bytes, void *host, void *remote, uint64_t module) {
  loaded += number == 0 && initialized && bytes > 0;
}

static void on_unload(int number, uint64_t module) { unloaded += number == 0 && !finalized; }

static void on_finalize(int number) {
  if (number == 0 && !finalized++) fputs("device finalized\n", stderr);
}

static int start(ompt_function_lookup_t lookup, int host, ompt_data_t *data) {
  ompt_set_callback_t set = (ompt_set_callback_t)lookup("ompt_set_callback");
#define SET(event, function) CHECK(set(ompt_callback_##event, (ompt_callback_t)function) == ompt_set_always)
  SET(device_initialize, on_initialize), SET(device_load, on_load), SET(device_finalize, on_finalize);
  // libomp answers that this one never comes, but keeps it.
  set(ompt_callback_device_unload, (ompt_callback_t)on_unload);
  SET(task_create, on_new_task);
  if (setting_is("TEST_TOOL", "emi")) SET(target_emi, on_target_emi), SET(target_data_op_emi, on_data_emi), SET(target_submit_emi, on_submit_emi);
  else SET(target, on_target), SET(target_data_op, on_data), SET(target_submit, on_submit);
  return 1;
}

static void stop(ompt_data_t *data) { CHECK((unloaded == 1 && finalized == 1) || !on_offramp()); }

ompt_start_tool_result_t *ompt_start_tool(unsigned version, const char *runtime) {
  static ompt_start_tool_result_t tool = {start, stop, {0}};
  return getenv("TEST_TOOL") ? &tool : NULL;
}

static void traced_constructs(void) {
#pragma omp target teams distribute num_teams(2) map(tofrom : v)
  EACH(i, 2) v[i]++;
  check_events("T+>k<-)");
  CHECK(initialized == 1 && loaded == 1 && !finalized);
#pragma omp target data map(to : v)
  {
#pragma omp target update from(v)
  }
  check_events("E+>)U<)X-)");
  // OpenMP 5.2 has kinds for nowait, which LLVM's runtime does not report.
  if (!on_offramp()) return;
#pragma omp target enter data nowait depend(inout : v) map(to : v)
#pragma omp target teams distribute nowait depend(inout : v) num_teams(2)
  EACH(i, 2) v[i]++;
#pragma omp target update nowait depend(inout : v) from(v)
#pragma omp target exit data nowait depend(inout : v) map(release : v)
#pragma omp taskwait
  check_events("e+>)tk)u<)x-)");

  // Routines are in no construct.
  int host = omp_get_initial_device();
  open_target = ompt_id_none;
  void *memory = omp_target_alloc(sizeof v + 1, device);
  CHECK(!omp_target_memcpy(memory, v, sizeof v, 0, 0, device, host));
  CHECK(!omp_target_associate_ptr(v, memory, sizeof v, 0, device) && !omp_target_disassociate_ptr(v, device));
  omp_target_free(memory, device);
  check_events(">[]-");
}

void ompt_libomptarget_connect(ompt_start_tool_result_t *);
static int connected;

static int connect(ompt_function_lookup_t lookup, int host, ompt_data_t *data) { return connected = lookup != NULL; }

// How LLVM 18's plugins reach the tool's callbacks.
static void plugin_connects(void) {
  static ompt_start_tool_result_t plugin = {connect, stop, {0}};
  traced_constructs();
  EXPORT(ompt_libomptarget_connect)(&plugin);
  CHECK(connected);
}

int main(int argc, char **argv) {
  serve_child(argc, argv);
  struct child plain = RUN(traced_constructs, "TEST_TOOL=plain"), emi = RUN(traced_constructs, "TEST_TOOL=emi");
  CHECK_CHILD(plain, plain.status == 0 && said(plain, "device finalized"));
  CHECK_CHILD(emi, emi.status == 0 && said(emi, "device finalized"));
  if (on_offramp() || __clang_major__ < 22) CHECK_SUCCEEDS(plugin_connects, "TEST_TOOL=emi");
  return pass();
}
