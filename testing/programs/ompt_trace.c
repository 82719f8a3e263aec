// OMPT's tracing interface gives one record for each operation, in order, with the device's times.
// The tool here makes the calls that Score-P and HPCToolkit make.
// Release 16's libomp accepts no target callback.
// compilers: 18+
#include "support/counts.h"

#include <omp-tools.h>
#include <sys/syscall.h>

#define ENTRY_POINTS(X)                                                                                             \
  X(get_device_num_procs) X(get_device_time) X(translate_time) X(set_trace_ompt) X(start_trace) X(pause_trace) X(flush_trace) \
  X(stop_trace) X(advance_buffer_cursor) X(get_record_type) X(get_record_ompt)
#define DECLARE(name) static ompt_##name##_t name;
ENTRY_POINTS(DECLARE)

typedef ompt_record_ompt_t record;
enum { MOST = 2000, THREADS = 4, REGIONS = 10 };

static ompt_device_t *handles[64], *handle;
static enum device_kind kind;
static int device, emi, v[777], w[333];

// --- Buffers ---

static record records[MOST];
static int count, lent, in_callback, misalignment;
static size_t buffer_size = 3 * sizeof(record) + 20;
static void (*in_complete)(void);

static void request(int number, ompt_buffer_t **buffer, size_t *bytes) {
  CHECK(!in_callback);
  *bytes = buffer_size;
  if (buffer_size) *buffer = (char *)malloc(buffer_size + misalignment) + misalignment, lent++;
}

static void complete(int number, ompt_buffer_t *buffer, size_t bytes, ompt_buffer_cursor_t cursor, int owned) {
  CHECK(!in_callback++ && owned && bytes <= buffer_size && (bytes > 0) == (buffer_size >= sizeof(record)));
  if (in_complete) in_complete();
  size_t before = count;
  for (record *it; (it = get_record_ompt(buffer, cursor));) {
    CHECK(get_record_type(buffer, cursor) == ompt_record_ompt && (uintptr_t)it % _Alignof(record) == 0 && count < MOST);
    records[count++] = *it;
    if (!advance_buffer_cursor(handles[number], buffer, bytes, cursor, &cursor)) break;
  }
  CHECK(get_record_type(buffer, cursor) == ompt_record_invalid && count - before == bytes / sizeof(record));
  free((char *)buffer - misalignment);
  lent--, in_callback--;
}

// --- Callbacks, which note each id so that the records can be matched to them ---

// The device's time at the callbacks of each operation. The plain form has no second callback.
static struct operation {
  ompt_id_t target;
  ompt_device_time_t begun, ended;
} operations[MOST];
static ompt_id_t last_id;

static void begin(ompt_id_t target, ompt_id_t id) {
  CHECK(id && id < MOST && !operations[id].begun);
  operations[id] = (struct operation){target, get_device_time(handle), emi ? 0 : -1};
}

static void on_step(ompt_scope_endpoint_t end, ompt_data_t *target, ompt_id_t *id) {
  if (end == ompt_scope_begin) begin(target->value, *id = __atomic_add_fetch(&last_id, 1, __ATOMIC_RELAXED));
  else operations[*id].ended = get_device_time(handle);
}

static void on_target_emi(ompt_target_t construct, ompt_scope_endpoint_t end, int number, ompt_data_t *task, ompt_data_t *target_task,
                          ompt_data_t *target, const void *pc) {
  on_step(end, target, &target->value);
}

static void on_data_emi(ompt_scope_endpoint_t end, ompt_data_t *task, ompt_data_t *target, ompt_id_t *id, ompt_target_data_op_t op,
                        void *from, int from_device, void *to, int to_device, size_t bytes, const void *pc) {
  // Score-P gives a routine an id too.
  if (!target->value) target->value = MOST;
  on_step(end, target, id);
}

static void on_submit_emi(ompt_scope_endpoint_t end, ompt_data_t *target, ompt_id_t *id, unsigned teams) { on_step(end, target, id); }

static void on_target(ompt_target_t construct, ompt_scope_endpoint_t end, int number, ompt_data_t *task, ompt_id_t id, const void *pc) {
  if (end == ompt_scope_begin) begin(0, id);
}

static void on_data(ompt_id_t target, ompt_id_t id, ompt_target_data_op_t op, void *from, int from_device, void *to, int to_device,
                    size_t bytes, const void *pc) {
  begin(target, id);
}

static void on_submit(ompt_id_t target, ompt_id_t id, unsigned teams) { begin(target, id); }

static void on_initialize(int number, const char *type, ompt_device_t *its_handle, ompt_function_lookup_t lookup, const char *docs) {
#define LOOK_UP(name) CHECK(name = (ompt_##name##_t)lookup("ompt_" #name));
  ENTRY_POINTS(LOOK_UP)
  CHECK(!lookup("ompt_set_trace_native") && its_handle && get_device_num_procs(its_handle) > 0);
  handles[number] = its_handle;
  if (number != device) return;
  handle = its_handle;
  int events[] = {ompt_callback_target_emi, ompt_callback_target_data_op_emi, ompt_callback_target_submit_emi};
  if (emi) EACH(i, 3) CHECK(set_trace_ompt(handle, 1, events[i]) == ompt_set_always);
  else CHECK(set_trace_ompt(handle, 1, 0) == ompt_set_sometimes);
  CHECK(set_trace_ompt(handle, 1, ompt_callback_parallel_begin) == ompt_set_never);
  CHECK(start_trace(handle, request, complete) && !lent);
}

static void on_finalize(int number) {
  CHECK(!lent);
  if (number == device) fprintf(stderr, "%d records at the end\n", count);
}

// Stands for the destructor of a C++ tool's static object. The program may still offload after it.
static void update(void);
static void destroy_statics(void) { CHECK(!lent && count == 2), update(); }

static int start(ompt_function_lookup_t lookup, int host, ompt_data_t *data) {
  ompt_set_callback_t set = (ompt_set_callback_t)lookup("ompt_set_callback");
#define SET(event, function) CHECK(set(ompt_callback_##event, (ompt_callback_t)function) == ompt_set_always)
  SET(device_initialize, on_initialize), SET(device_finalize, on_finalize);
  atexit(destroy_statics);
  emi = setting_is("TEST_TOOL", "emi");
  if (emi) SET(target_emi, on_target_emi), SET(target_data_op_emi, on_data_emi), SET(target_submit_emi, on_submit_emi);
  else SET(target, on_target), SET(target_data_op, on_data), SET(target_submit, on_submit);
  return 1;
}

// Score-P makes these calls after the device has been finalized.
static void stop(ompt_data_t *data) { CHECK(flush_trace(handle) && pause_trace(handle, 1) && stop_trace(handle)); }

ompt_start_tool_result_t *ompt_start_tool(unsigned version, const char *runtime) {
  static ompt_start_tool_result_t tool = {start, stop, {0}};
  return getenv("TEST_TOOL") ? &tool : NULL;
}

// --- Reading the records ---

static int is(record *it, int plain, int with_emi) { return it->type == (emi ? with_emi : plain); }
static int is_construct(record *it) { return is(it, ompt_callback_target, ompt_callback_target_emi); }
static int is_kernel(record *it) { return is(it, ompt_callback_target_submit, ompt_callback_target_submit_emi); }

// Checks a record against its callbacks, and returns its end.
static ompt_device_time_t check_record(record *it) {
  if (is_construct(it)) {
    ompt_record_target_t target = it->record.target;
    struct operation own = operations[it->target_id];
    CHECK(target.target_id == it->target_id && target.device_num == device && target.codeptr_ra && own.begun && own.begun <= it->time);
    CHECK(!emi || target.endpoint == ompt_scope_begin || own.ended <= it->time);
    return it->time;
  }
  CHECK(is_kernel(it) || is(it, ompt_callback_target_data_op, ompt_callback_target_data_op_emi));
  ompt_id_t id = is_kernel(it) ? it->record.target_kernel.host_op_id : it->record.target_data_op.host_op_id;
  ompt_device_time_t end = is_kernel(it) ? it->record.target_kernel.end_time : it->record.target_data_op.end_time;
  struct operation own = operations[id];
  CHECK(own.target == it->target_id && own.begun && own.begun <= it->time && it->time <= end && end <= own.ended);
  return end;
}

// Constructs are T, E, X and U, and end in ')'. Data operations are + > < -, and a kernel is k.
static char letter(record *it) {
  if (is_construct(it)) return it->record.target.endpoint == ompt_scope_end ? ')' : "?TEXU????texu"[it->record.target.kind];
  return is_kernel(it) ? 'k' : "?+><-"[it->record.target_data_op.optype];
}

// Flushes, and checks this thread's records since the last call. They stay in `records`.
static void expect(const char *expected) {
  char seen[64] = "";
  ompt_device_time_t last = 0;
  CHECK(flush_trace(handle) && !lent && count < COUNT(seen));
  EACH(i, count) {
    CHECK(records[i].time >= last && records[i].thread_id == syscall(SYS_gettid));
    last = check_record(records + i);
    seen[i] = letter(records + i);
  }
  if (strcmp(seen, expected)) printf("saw %s, expected %s\n", seen, expected);
  CHECK(!strcmp(seen, expected) && last <= get_device_time(handle));
  count = 0;
}

static void region(void) {
#pragma omp target teams distribute num_teams(2) map(tofrom : v)
  EACH(i, 2) v[i]++;
}

static void update(void) {
#pragma omp target update to(v)
}

// --- The cases ---

static void each_operation_has_a_record(void) {
  int host = omp_get_initial_device();
  region();
  CHECK(count == 6 && lent == 1);
  expect("T+>k<-)");
  ompt_record_target_data_op_t up = records[2].record.target_data_op, down = records[4].record.target_data_op;
  CHECK(up.src_addr == v && up.src_device_num == host && up.dest_device_num == device && up.bytes == sizeof v && up.codeptr_ra);
  CHECK(down.src_addr == up.dest_addr && down.src_device_num == device && down.dest_addr == v && down.dest_device_num == host);
  ompt_record_target_kernel_t kernel = records[3].record.target_kernel;
  CHECK(kernel.requested_num_teams == 2 && kernel.granted_num_teams == (kind == HOST_DEVICE ? 0 : 2));
  CHECK(up.end_time > records[2].time && kernel.end_time > records[3].time && down.end_time > records[4].time);

#pragma omp target data map(to : v, w)
  {
#pragma omp target update from(v)
  }
  expect("E++>>)U<)X--)");

#pragma omp target firstprivate(v)
  v[0]++;
  expect("T+>k-)");

  // The pointer is a transfer of its own, as under LLVM's runtime.
  static struct { int *data; } holder = {v};
#pragma omp target enter data map(alloc : holder)
  expect("E+)");
#pragma omp target enter data map(alloc : holder.data[:COUNT(v)])
  expect("E+>)");
  up = records[2].record.target_data_op;
  CHECK(up.src_addr == &holder.data && up.dest_addr == omp_get_mapped_ptr(&holder, device) && up.bytes == sizeof holder);
#pragma omp target exit data map(delete : v, holder)
  expect("X--)");

  // An association is no work for the device, and has no record.
  char *memory = omp_target_alloc(2 * sizeof v, device);
  CHECK(!omp_target_memcpy(memory, v, sizeof v, 0, 0, device, host));
  CHECK(!omp_target_memcpy(memory, memory, sizeof v, sizeof v, 0, device, device));
  CHECK(!omp_target_associate_ptr(v, memory, sizeof v, 0, device) && !omp_target_disassociate_ptr(v, device));
  omp_target_free(memory, device);
  expect("+><-");
}

// The kernel reads its own clock, so its record must be at least as long as it says it ran.
static void a_kernel_has_its_own_time(void) {
  double inside[2], before = omp_get_wtime();
#pragma omp target map(from : inside)
  {
    double first = omp_get_wtime(), last = first;
    for (int i = 0; i < 1000 * 1000 && last < first + 1e-3; i++) last = omp_get_wtime();
    inside[0] = first, inside[1] = last;
  }
  double after = omp_get_wtime(), error = 1e-5;
  expect("T+k<-)");
  double start = translate_time(handle, records[2].time), end = translate_time(handle, records[2].record.target_kernel.end_time);
  CHECK(before - error <= start && end <= after + error);
  // A simulated GPU's clock does not follow the host's.
  if (!simulated()) CHECK(inside[1] > inside[0] && end - start >= 0.95 * (inside[1] - inside[0]) - error);
  if (kind == HOST_DEVICE) CHECK(start - error <= inside[0] && inside[1] <= end + error);
}

static void flush_again(void) { CHECK(flush_trace(handle)); }
static void stop_now(void) { CHECK(stop_trace(handle)); }

// The AMD simulator's count of calls does not depend on timing.
static long driver_calls(void) { return simulated() && kind == AMDGPU ? sim_count("calls") : 0; }

static void the_tool_controls_the_trace(void) {
  long at_first = driver_calls();
  CHECK(pause_trace(handle, 1)), region(), expect("");
  long untraced = driver_calls() - at_first;
  CHECK(pause_trace(handle, 0)), region(), expect("T+>k<-)");
  // Only the traced region asks the driver for the times of its two copies and its kernel.
  CHECK(!untraced || driver_calls() - at_first - untraced >= untraced + 3);
  // Either form of an event turns its records off.
  CHECK(set_trace_ompt(handle, 0, ompt_callback_target_data_op) == ompt_set_always), region(), expect("Tk)");
  set_trace_ompt(handle, 1, emi ? ompt_callback_target_data_op_emi : ompt_callback_target_data_op);

  update();
  CHECK(stop_trace(handle) && !lent), region(), expect("U)");
  CHECK(start_trace(handle, request, complete)), update(), expect("U)");

  in_complete = flush_again, region(), expect("T+>k<-)");
  in_complete = stop_now, region(), expect("T+>");
  in_complete = NULL;

  // With no buffer, or one that is too small, the trace stops until it is started again.
  size_t usual = buffer_size;
  for (buffer_size = 0; buffer_size <= 8; buffer_size += 8) {
    size_t refused = buffer_size;
    CHECK(start_trace(handle, request, complete)), update(), expect("");
    buffer_size = usual, update(), expect(""), buffer_size = refused;
  }
  buffer_size = usual, misalignment = 3;
  CHECK(start_trace(handle, request, complete)), region(), expect("T+>k<-)");
  misalignment = 0;

  // Score-P asks for the time with a pointer that is no handle.
  CHECK(get_device_time(&count) && set_trace_ompt(&count, 1, 0) == ompt_set_error && !flush_trace(NULL));
  CHECK(!start_trace(handle, NULL, complete));
}

// Each construct's records are complete and in order, whatever other threads do.
static void threads_share_the_trace(void) {
#pragma omp parallel num_threads(THREADS)
  EACH(i, REGIONS) {
    int x[1] = {i};
#pragma omp target map(tofrom : x) nowait
    x[0]++;
#pragma omp taskwait
    CHECK(x[0] == i + 1);
  }
  CHECK(flush_trace(handle) && count == THREADS * REGIONS * 7);
  static char seen[MOST][8];
  EACH(i, count) {
    char *letters = seen[records[i].target_id];
    check_record(records + i);
    letters[strlen(letters)] = letter(records + i);
    if (letter(records + i) == ')') CHECK(!strcmp(letters, "t+>k<-)"));
  }
  count = 0;
}

static void traced(void) {
  device = omp_get_default_device(), kind = device_kind();
  CHECK(flush_trace(handle));
  count = 0;
  each_operation_has_a_record();
  a_kernel_has_its_own_time();
  the_tool_controls_the_trace();
  threads_share_the_trace();
  // These two records are left for the exit.
  update();
  CHECK(count == 0);
}

int main(int argc, char **argv) {
  serve_child(argc, argv);
  if (!on_offramp()) skip("LLVM's runtime has no tracing interface");
  struct child children[] = {RUN(traced, "TEST_TOOL=plain"), RUN(traced, "TEST_TOOL=emi")};
  EACH(i, 2) {
    struct child it = children[i];
    CHECK_CHILD(it, it.status == 0 && said(it, "4 records at the end") && said(it, "buffer of 8 bytes cannot hold a record"));
  }
  return pass();
}
