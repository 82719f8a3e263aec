// An OMPT tool for the children of early_start.c, which says when it hears of a device.
// flags: -fno-openmp -Qunused-arguments
#include <omp-tools.h>
#include <stdio.h>

static void on_device(int device, const char *type, ompt_device_t *handle, ompt_function_lookup_t lookup, const char *text) {
  puts("the tool saw a device start");
}

static int initialize(ompt_function_lookup_t lookup, int host, ompt_data_t *data) {
  ((ompt_set_callback_t)lookup("ompt_set_callback"))(ompt_callback_device_initialize, (ompt_callback_t)on_device);
  return 1;
}

static void finalize(ompt_data_t *data) {}

ompt_start_tool_result_t *ompt_start_tool(unsigned version, const char *runtime) {
  static ompt_start_tool_result_t tool = {initialize, finalize};
  return &tool;
}
