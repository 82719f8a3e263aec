// The GPU starts while the program begins, for exactly those programs that cannot be harmed by it.
// That depends on a program's imports, so the cases are small programs of their own. A simulated
// driver logs what starts on which thread, and starts slowly. On a real GPU, the children see only
// whether the driver is loaded.
// compilers: 19
// devices: cuda amdgpu
// library: early_region early_putenv early_workers early_lookup early_tool linked
// child: early_plain early_indirect early_forks early_chooses early_unified
#include "support/test.h"

#include <stdarg.h>

enum { EXIT_STATUS = 42 };

static char folder[4096], *log_file, *hold_file, *driver_log;
// Settings for the children.
static const char *held, *no_gpu, *two_gpus;
static const char slow[] = "OFFRAMP_SIM_START_DELAY=40000", optional[] = "OMP_TARGET_OFFLOAD=default";

static char *text(const char *format, ...) {
  char *result;
  va_list arguments;
  va_start(arguments, format);
  CHECK(vasprintf(&result, format, arguments) >= 0);
  va_end(arguments);
  return result;
}

static const char *with_library(const char *name) {
  return text("LD_PRELOAD=%s:%s/lib%s.so", getenv("LD_PRELOAD") ?: "", folder, name);
}

static struct child start(const char *command, const char *const *settings) {
  char *words[8] = {strtok(text("%s", command), ",")};
  for (int i = 1; (words[i] = strtok(NULL, ",")); i++) {}
  fclose(fopen(log_file, "w")), fclose(fopen(hold_file, "w"));
  struct child child = run_program(command, text("%s/%s", folder, words[0]), (const char **)words, settings);
  driver_log = contents(fopen(log_file, "r"));
  child.out = text("%s--- the driver's log\n%s", child.out, driver_log);
  return child;
}

// START("program,argument,...", "NAME=value", ...)
#define START(command, ...) start(command, (const char *const[]){__VA_ARGS__ __VA_OPT__(, ) NULL})
#define CHECK_RUNS(...)                                         \
  do {                                                          \
    struct child child_ = START(__VA_ARGS__);                   \
    CHECK_CHILD(child_, child_.status == 0 && !child_.err[0]); \
  } while (0)

static void a_plain_program_finds_its_gpu_ready(void) {
  CHECK_RUNS("early_plain,idle");
  CHECK_RUNS("early_indirect,idle");
  const char *clocks[] = {"omp_get_wtime", "gettimeofday", "clock_gettime", "chrono", "clock"};
  EACH(i, COUNT(clocks)) CHECK_RUNS(text("early_plain,clock,%s", clocks[i]), slow, held);
  CHECK_RUNS("early_plain,parallel", slow, held);
  CHECK_RUNS("early_plain,hurry", slow);
  CHECK_RUNS("early_plain,libraries", text("%s:%s/liblinked.so", with_library("early_region"), folder),
             "TEST_REGISTERS_LATER=1");
  CHECK_RUNS("early_plain,clock,gettimeofday", "OFFRAMP_LOCAL_RANK=3");
}

static void only_the_chosen_gpu_starts(void) {
  const char *ways[][2] = {{"clause"}, {"routine"}, {"default", "OFFRAMP_LOCAL_RANK=3"}, {"default", "OMP_DEFAULT_DEVICE=1"}};
  EACH(i, COUNT(ways)) {
    struct child child = START(text("early_plain,several,%s", ways[i][0]), two_gpus, ways[i][1]);
    CHECK_CHILD(child, !child.status && strstr(driver_log, "started gpu 1") && !strstr(driver_log, "gpu 0"));
  }
}

static void programs_that_fork_or_choose_stay_lazy(void) {
  CHECK_RUNS("early_forks,workers");
  CHECK_RUNS("early_plain,lazy", with_library("early_workers"));
  CHECK_RUNS("early_plain,lazy", with_library("early_lookup"));
  CHECK_RUNS("early_chooses,none", optional);
  CHECK_RUNS("early_plain,lazy", with_library("early_putenv"), optional);
  CHECK(!strstr(driver_log, "gpu"));
}

static void counting_the_devices_begins_the_start(void) {
  CHECK_RUNS("early_chooses,early", slow, two_gpus);
  CHECK_RUNS("early_forks,after_counting", slow);
  CHECK_RUNS("early_chooses,late", with_library("early_lookup"), two_gpus);
}

static void the_setting_overrides_the_imports(void) {
  CHECK_RUNS("early_plain,lazy", "OFFRAMP_EARLY_START=off");
  CHECK_RUNS("early_chooses,late", "OFFRAMP_EARLY_START=off", two_gpus);
  CHECK_RUNS("early_chooses,forced", "OFFRAMP_EARLY_START=on");
}

// A driver must not shut down in the middle of its start, or be used after it has shut down.
static void an_exit_waits_for_the_start(void) {
  const char *programs[] = {"early_plain", "early_indirect"}, *ways[] = {"main", "thread", "signal"};
  const char *moments[] = {"", ",starting driver", ",starting gpu", ",kernel"};
  EACH(p, COUNT(programs)) EACH(w, COUNT(ways)) EACH(m, simulated() ? COUNT(moments) : 1) {
    struct child child = START(text("%s,exit,%s%s", programs[p], ways[w], moments[m]), "OFFRAMP_SIM_START_DELAY=15000");
    CHECK_CHILD(child, WIFEXITED(child.status) && WEXITSTATUS(child.status) == EXIT_STATUS && !child.err[0]);
    const char *last = strstr(driver_log, "exit handler");
    CHECK_CHILD(child, !simulated() || (last && !strchr(last, '\n')[1]));
    CHECK_CHILD(child, !strstr(driver_log, "starting gpu") || strstr(driver_log, "kernel"));
  }
}

// A program that never offloads hears nothing of a failure, and one that does gets the usual error.
static void a_start_that_fails_is_silent(void) {
  CHECK_RUNS("early_plain,unused", no_gpu);
  CHECK_RUNS("early_plain,no_device", no_gpu, optional);
  struct child child = START("early_plain,no_device", no_gpu);
  CHECK_CHILD(child, stopped(child) && said(child, "mandatory"));
  CHECK_RUNS("early_plain,lazy", "OMP_TARGET_OFFLOAD=disabled");
  CHECK(!*driver_log);
  if (!simulated() || !setting_is("TEST_DEVICE", "cuda")) return;
  // A context would keep every other process from this GPU.
  CHECK_RUNS("early_plain,late", "OFFRAMP_SIM_MODE=exclusive");
  CHECK_RUNS("early_plain,unused", "OFFRAMP_SIM_MODE=prohibited");
  child = START("early_plain,hurry", "OFFRAMP_SIM_MODE=prohibited");
  CHECK_CHILD(child, stopped(child) && said(child, "cannot start"));
}

static void unified_memory_is_required_before_the_start(void) {
  CHECK_RUNS("early_unified,unused", "HSA_XNACK=0");
  if (!simulated()) return;
  CHECK(!strstr(driver_log, "gpu"));
  struct child child = START("early_unified,offload", "HSA_XNACK=0");
  CHECK_CHILD(child, stopped(child) && said(child, "unified_shared_memory"));
  if (setting_is("TEST_DEVICE", "amdgpu")) CHECK_RUNS("early_unified,ready", "HSA_XNACK=1");
}

static void observers_see_the_start(void) {
  const char *tools[] = {text("OMP_TOOL_LIBRARIES=%s/libearly_tool.so", folder), with_library("early_tool")};
  const char *commands[] = {"early_plain,late", "early_chooses,late"};
  EACH(t, COUNT(tools)) EACH(i, COUNT(commands)) {
    struct child child = START(commands[i], tools[t], i ? two_gpus : NULL);
    CHECK_CHILD(child, !child.status && strstr(child.out, "saw a device start") && !strstr(driver_log, "another thread"));
  }
  struct child child = START("early_plain,clock,gettimeofday", "OFFRAMP_PROFILE=1");
  CHECK_CHILD(child, !child.status && said(child, "offload_to"));
  child = START("early_plain,exit,main,starting gpu", "OFFRAMP_PROFILE=1", slow);
  CHECK_CHILD(child, WIFEXITED(child.status) && WEXITSTATUS(child.status) == EXIT_STATUS);
}

int main(void) {
  if (!on_offramp()) skip("checks how offramp starts");
  if (!simulated() && omp_get_num_devices() != 1) skip("needs a machine with one GPU");
  CHECK(readlink("/proc/self/exe", folder, sizeof folder - 1) > 0);
  *strrchr(folder, '/') = 0;
  char *scratch = mkdtemp(text("%s/early-start-XXXXXX", getenv("TMPDIR") ?: "/tmp"));
  CHECK(scratch);
  log_file = text("%s/log", scratch), hold_file = text("%s/hold", scratch);
  const char *visible = setting_is("TEST_DEVICE", "cuda") ? "CUDA_VISIBLE_DEVICES" : "ROCR_VISIBLE_DEVICES";
  held = text("OFFRAMP_SIM_START_HOLD=%s", hold_file), no_gpu = text("%s=-1", visible);
  if (simulated()) {
    two_gpus = text("%s=0,1", visible);
    setenv(visible, "0", 1), setenv("OFFRAMP_SIM_LOG", log_file, 1);
    only_the_chosen_gpu_starts();
  }
  a_plain_program_finds_its_gpu_ready();
  programs_that_fork_or_choose_stay_lazy();
  counting_the_devices_begins_the_start();
  the_setting_overrides_the_imports();
  a_start_that_fails_is_silent();
  unified_memory_is_required_before_the_start();
  observers_see_the_start();
  an_exit_waits_for_the_start();
  unsetenv("OFFRAMP_SIM_LOG");
  CHECK(!unlink(log_file) && (!unlink(hold_file) || errno == ENOENT) && !rmdir(scratch));
  return pass();
}
