// A program from LLVM's main branch between 22 and 23 may have either form of strided section, and an
// NVIDIA image does not name its compiler. A section is copied only if it has just one reading.
// compilers: 19
// devices: cuda
// library: snapshot_name
// child: snapshot_update
#include "support/test.h"

static struct child update(const char *element_size) {
  char folder[4096] = {0}, *program, *preload;
  CHECK(readlink("/proc/self/exe", folder, sizeof folder - 1) > 0);
  *strrchr(folder, '/') = 0;
  CHECK(asprintf(&program, "%s/snapshot_update", folder) > 0);
  CHECK(asprintf(&preload, "LD_PRELOAD=%s:%s/libsnapshot_name.so", getenv("LD_PRELOAD") ?: "", folder) > 0);
  const char *arguments[] = {program, element_size, NULL}, *settings[] = {preload, "OFFRAMP_STRIDED_NO_OUTER_STEP=1", NULL};
  return run_program(element_size, program, arguments, settings);
}

int main(void) {
  if (!on_offramp()) skip("checks what offramp refuses");
  struct child child = update("1");
  CHECK_CHILD(child, stopped(child) && said(child, "snapshot"));
  child = update("4");
  CHECK_CHILD(child, child.status == 0);
  return pass();
}
