// A setting that is typed loosely is understood. One that is malformed is named once, and either way
// the program stays on its device.
// compilers: 16 19
// devices: host
#include "support/test.h"

#define MAY_FALL_BACK "OMP_TARGET_OFFLOAD=default"

// The lines in which offramp names `word`. libomp has its own warnings for the variables that it reads too.
static int warnings(struct child child, const char *word) {
  int count = 0;
  for (char *rest = strdup(child.err), *line; (line = strsep(&rest, "\n"));)
    count += strstr(line, "offramp: warning: ") && strstr(line, word);
  return count;
}

int main(int argc, char **argv) {
  serve_child(argc, argv);
  if (!on_offramp() && !dlsym(RTLD_DEFAULT, "offramp_plugin_version")) skip("checks offramp's own messages");

  struct child bad = RUN(require_device, MAY_FALL_BACK, "LIBOMPTARGET_STACK_SIZE=lots", "OFFRAMP_BACKENDS=vulkan",
                         "OFFRAMP_HOST_DEVICES=99999", "OMP_NUM_TEAMS=4,2", "OFFRAMP_POOL_LIMT=0");
  CHECK_CHILD(bad, bad.status == 0);
  const char *named[] = {"LIBOMPTARGET_STACK_SIZE=\"lots\"", "OFFRAMP_BACKENDS", "OFFRAMP_HOST_DEVICES", "OMP_NUM_TEAMS",
                         "did you mean OFFRAMP_POOL_LIMIT"};
  EACH(i, COUNT(named)) CHECK_CHILD(bad, warnings(bad, named[i]) == 1);

  struct child loose = RUN(require_device, MAY_FALL_BACK, "LIBOMPTARGET_STACK_SIZE= 4k ", "LIBOMPTARGET_HEAP_SIZE=1Gi",
                           "OFFRAMP_POOL_LIMIT=1.5G", "OFFRAMP_STAGING_LIMIT=off", "OFFRAMP_CUDA_GRAPHS=Y", "OFFRAMP_BACKENDS=all",
                           "OFFRAMP_COPY_THREADS=", "LIBOMPTARGET_MEMORY_MANAGER_THRESHOLD=0");
  CHECK_CHILD(loose, loose.status == 0 && !*loose.err);
  return pass();
}
