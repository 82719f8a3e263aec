// Heat diffusion on a periodic plate, with a band of rows on each MPI rank's device. Each step, the
// ranks swap their edge rows. The program chooses no device: the launcher does.
//
//   clang -O2 -fopenmp --offload-arch=ARCH halo.c $(pkg-config --cflags --libs mpi) -lm -o halo
//   mpirun -n 4 offramp run --bind-device ./halo
//
// flags: -lm
#include "../openmp/example.h"

#include <math.h>
#include <mpi.h>

#define RATE 0.125
// A band has `rows` rows between two rows of halo.
#define AT(x, y) ((y) * width + (x))

static int rank, ranks;

static void exchange_halo(int width, int rows, double *u) {
  int before = (rank + ranks - 1) % ranks, after = (rank + 1) % ranks;
#pragma omp target update from(u[AT(0, 1):width])
#pragma omp target update from(u[AT(0, rows):width])
  MPI_Sendrecv(&u[AT(0, 1)], width, MPI_DOUBLE, before, 0, &u[AT(0, rows + 1)], width, MPI_DOUBLE, after, 0,
               MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  MPI_Sendrecv(&u[AT(0, rows)], width, MPI_DOUBLE, after, 1, &u[AT(0, 0)], width, MPI_DOUBLE, before, 1,
               MPI_COMM_WORLD, MPI_STATUS_IGNORE);
#pragma omp target update to(u[AT(0, 0):width])
#pragma omp target update to(u[AT(0, rows + 1):width])
}

static void diffuse(int width, int rows, const double *u, double *next) {
#pragma omp target teams distribute parallel for collapse(2)
  for (int y = 1; y <= rows; y++)
    for (int x = 0; x < width; x++) {
      double around = u[AT((x + width - 1) % width, y)] + u[AT((x + 1) % width, y)] + u[AT(x, y - 1)] + u[AT(x, y + 1)];
      next[AT(x, y)] = u[AT(x, y)] + RATE * (around - 4 * u[AT(x, y)]);
    }
}

// A wave across the whole square plate, which keeps its shape and decays at a known rate.
static double wave(int width, int rows, int x, int y) { return sin(2 * M_PI * (x + rank * rows + y) / width); }

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  require_device();
  printf("rank %d of %d is on device %d of %d\n", rank, ranks, omp_get_default_device(), omp_get_num_devices());

  double shrink = cbrt(scale());
  int rows = fmax(2, 512 / shrink), width = rows * ranks, cells = width * (rows + 2);
  int steps = 2 * (int)fmax(1, 100 / shrink);
  double *u = calloc(cells, sizeof *u), *v = calloc(cells, sizeof *v);
  for (int y = 1; y <= rows; y++)
    for (int x = 0; x < width; x++) u[AT(x, y)] = wave(width, rows, x, y);

  double start = MPI_Wtime();
#pragma omp target data map(tofrom : u[:cells]) map(alloc : v[:cells])
  for (int step = 0; step < steps; step++) {
    double *from = step % 2 ? v : u, *to = step % 2 ? u : v;
    exchange_halo(width, rows, from);
    diffuse(width, rows, from, to);
  }
  double took = MPI_Wtime() - start;

  double decay = pow(1 - 4 * RATE * (1 - cos(2 * M_PI / width)), steps);
  for (int y = 1; y <= rows; y++)
    for (int x = 0; x < width; x++) require(fabs(u[AT(x, y)] - decay * wave(width, rows, x, y)) < 1e-10, "wrong temperature");
  if (rank == 0) report("halo", took);
  MPI_Finalize();
}
