// Each device has its own mappings and globals, and data moves between any two.
// flags: -fopenmp-version=51
#include "support/abi.h"

#pragma omp begin declare target
int visits = 100;
#pragma omp end declare target

static int devices, host;

static void numbering(void) {
  CHECK(devices > 0 && host == devices && omp_get_device_num() == host);
  CHECK(EXPORT(omp_get_num_devices)() == devices && EXPORT(omp_get_initial_device)() == host);
  CHECK(EXPORT(omp_get_device_num)() == host);
  if (device_kind() == HOST_DEVICE && !getenv("OFFRAMP_HOST_DEVICES")) CHECK(devices == 4);
  EACH(d, devices) CHECK(kind_of(d) == device_kind());
  CHECK(kind_of(host) == FELL_BACK);
}

// OpenMP 5.2, 18.7.5. On LLVM's host device the call reaches libomp, which answers for the host.
static void a_region_knows_its_device(void) {
  EACH(d, devices) {
    int number = -1;
#pragma omp target device(d) map(from : number)
    number = omp_get_device_num();
    CHECK(number == d);
  }
}

static void state_is_per_device(void) {
  int v[1];
  EACH(d, devices) {
    v[0] = d;
    CHECK(!omp_target_is_present(v, d));
#pragma omp target enter data device(d) map(to : v)
  }
#pragma omp parallel for num_threads(devices)
  EACH(d, devices) {
    omp_set_default_device(d);
    EACH(i, d + 1) {
#pragma omp target
      v[0] += 10, visits++;
    }
  }
  EACH(d, devices) {
#pragma omp target update device(d) from(visits)
#pragma omp target exit data device(d) map(from : v)
    CHECK(v[0] == d + 10 * (d + 1) && visits == 101 + d && !omp_target_is_present(v, d));
  }
}

static void data_travels_round_the_devices(int n) {
  int *v = malloc(n * sizeof *v), *from = v, from_device = host;
  EACH(i, n) v[i] = i;
  EACH(hop, devices + 1) {
    int d = hop % devices, *to = omp_target_alloc(n * sizeof *to, d);
    CHECK(!omp_target_memcpy(to, from, n * sizeof *to, 0, 0, d, from_device));
#pragma omp target device(d) is_device_ptr(to)
    to[n - 1]++;
    if (from != v) omp_target_free(from, from_device);
    from = to, from_device = d;
  }
  memset(v, 0, n * sizeof *v);
  CHECK(!omp_target_memcpy(v, from, n * sizeof *v, 0, 0, host, from_device));
  EACH(i, n) CHECK(v[i] == (i < n - 1 ? i : i + devices + 1));
  omp_target_free(from, from_device), free(v);
}

static void unique_ids(void) {
  enum { INVALID_DEVICE = -2 };
  EACH(d, devices + 1) CHECK(EXPORT(omp_get_device_from_uid)(EXPORT(omp_get_uid_from_device)(d)) == d);
  CHECK(EXPORT(omp_get_device_from_uid)("no such device") == INVALID_DEVICE);
  CHECK(EXPORT(omp_get_device_from_uid)(NULL) == INVALID_DEVICE && !EXPORT(omp_get_uid_from_device)(INVALID_DEVICE));
}

static void runs_on_the_host(void) { CHECK(device_kind() == FELL_BACK); }
static void uses_device_77(void) { CHECK(kind_of(77) == FELL_BACK); }

int main(int argc, char **argv) {
  serve_child(argc, argv);
  devices = omp_get_num_devices(), host = omp_get_initial_device();
  numbering();
  state_is_per_device();
  data_travels_round_the_devices(3);
  data_travels_round_the_devices(MIB + 1);
  if (runtime_has(22)) unique_ids();

  char host_by_default[64];
  snprintf(host_by_default, sizeof host_by_default, "OMP_DEFAULT_DEVICE=%d", host);
  CHECK_SUCCEEDS(runs_on_the_host, host_by_default, "OMP_TARGET_OFFLOAD=mandatory");
  struct child missing = RUN(uses_device_77, "OMP_TARGET_OFFLOAD=mandatory");
  CHECK_CHILD(missing, stopped(missing) && (!on_offramp() || said(missing, "77")));
  a_region_knows_its_device();
  return pass();
}
