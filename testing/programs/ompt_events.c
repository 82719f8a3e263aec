// A first-party tool sees begin/end pairs, the bytes that really moved, and the number
// of the device each construct ran on (also when that is the default device).
// Release 16's libomp accepts no target callback, and 18's none from a tool that ignores device_initialize.
// compilers: 19+
#include "support/test.h"

#include <omp-tools.h>
static int opened, closed, kernels, wrong_device, expected_device = -2, attached;
static size_t up, down;
static void on_target(ompt_target_t kind, ompt_scope_endpoint_t end, int device, ompt_data_t *task,
                      ompt_data_t *target_task, ompt_data_t *target, const void *pc) {
  opened += !!(end & ompt_scope_begin), closed += !!(end & ompt_scope_end);
  wrong_device += device != expected_device;
}
static void on_data(ompt_scope_endpoint_t end, ompt_data_t *target_task, ompt_data_t *target, ompt_id_t *id,
                    ompt_target_data_op_t op, void *src, int src_dev, void *dst, int dst_dev, size_t n, const void *pc) {
  if (!(end & ompt_scope_end) || n != 4000) return; // the runtime's own transfers don't count
  if (op == ompt_target_data_transfer_to_device) up += n;
  if (op == ompt_target_data_transfer_from_device) down += n;
}
static void on_submit(ompt_scope_endpoint_t end, ompt_data_t *target, ompt_id_t *id, unsigned teams) {
  kernels += !!(end & ompt_scope_begin);
}
static int start(ompt_function_lookup_t lookup, int host, ompt_data_t *data) {
  ompt_set_callback_t set = (ompt_set_callback_t)lookup("ompt_set_callback");
  set(ompt_callback_target_emi, (ompt_callback_t)on_target);
  set(ompt_callback_target_data_op_emi, (ompt_callback_t)on_data);
  set(ompt_callback_target_submit_emi, (ompt_callback_t)on_submit);
  return attached = 1;
}
static void stop(ompt_data_t *data) {}
ompt_start_tool_result_t *ompt_start_tool(unsigned version, const char *runtime) {
  static ompt_start_tool_result_t tool = {start, stop, {0}};
  return &tool;
}
int main(void) {
  int v[1000] = {0};
  expected_device = omp_get_default_device();
#pragma omp target enter data map(to : v)
#pragma omp target map(tofrom : v)
  v[9] = 1;
  CHECK(v[9] == 0);
#pragma omp target update from(v)
#pragma omp target exit data map(from : v)
  CHECK(v[9] == 1 && attached);
  CHECK(opened == 4 && closed == 4 && kernels == 1);
  CHECK(up == 4000 && down == 8000);
  CHECK(wrong_device == 0);
  return pass();
}
