// LIBOMPTARGET_INFO and the calls that print the runtime's state.
// flags: -gline-tables-only
#include "support/abi.h"

static int tracked[1111];

static void workload(void) {
#pragma omp target data map(tofrom : tracked)
#pragma omp target map(tofrom : tracked)
  tracked[0]++;
}

static void turns_info_on(void) {
  __tgt_set_info_flag(0x20);
  workload();
}

static void dumps_the_table(void) {
#pragma omp target data map(to : tracked)
  EXPORT(ompx_dump_mapping_tables)();
}

static void describes_the_device(void) {
  require_device();
  __tgt_print_device_info(omp_get_default_device());
}

// The words are those of LLVM's messages, which people search their logs for.
#define CHECK_REPORTS(word, other_word, ...)                                                  \
  do {                                                                                        \
    struct child child = RUN(__VA_ARGS__);                                                    \
    CHECK_CHILD(child, child.status == 0 && said(child, word) && said(child, other_word));    \
  } while (0)

int main(int argc, char **argv) {
  serve_child(argc, argv);
  struct child quiet = RUN(workload, "LIBOMPTARGET_INFO=0");
  CHECK_CHILD(quiet, quiet.status == 0 && !*quiet.out && !*quiet.err);
  CHECK_REPORTS("info_messages.c:9", "tofrom(tracked)[4444]", workload, "LIBOMPTARGET_INFO=1");
  CHECK_REPORTS("exists", "tracked", workload, "LIBOMPTARGET_INFO=2");
  CHECK_REPORTS("creating", "removing", workload, "LIBOMPTARGET_INFO=8");
  CHECK_REPORTS("launching", "workload", workload, "LIBOMPTARGET_INFO=16");
  CHECK_REPORTS("host to device", "device to host", workload, "LIBOMPTARGET_INFO=32");
  CHECK_REPORTS("launching", "tracked", workload, "LIBOMPTARGET_INFO=-1");
  CHECK_REPORTS("4444", "tracked", turns_info_on);
  if (runtime_has(19)) {
    struct child table = RUN(dumps_the_table);
    CHECK_CHILD(table, table.status == 0 && strstr(table.out, "4444") && strstr(table.out, "tracked"));
  }
  struct child copies = RUN(workload, "LIBOMPTARGET_INFO=32"), description = RUN(describes_the_device);
  CHECK_CHILD(copies, !said(copies, "launching") && !said(copies, "creating"));
  CHECK_CHILD(description, description.status == 0 && (*description.out || *description.err));
  return pass();
}
