// Heat diffusion in a periodic 3D box, by a seven-point stencil. Each step, the faces are packed on
// the device and pass through the host, where an MPI program would send them to its neighbours.
// Prints the microseconds that the time loop took, transfers included.
// flags: -lm
#include "example.h"

#include <math.h>

#define RATE 0.125
// A grid has n^3 cells inside one layer of halo.
#define AT(x, y, z) (((z) * (n + 2) + (y)) * (n + 2) + (x))

enum { FACES = 6 };

// Cell (i, j) of the plane at `layer` along the axis of `face`. Faces 2k and 2k + 1 are opposite.
#pragma omp begin declare target
static int plane_cell(int n, int face, int layer, int i, int j) {
  return face < 2 ? AT(layer, i, j) : face < 4 ? AT(i, layer, j) : AT(i, j, layer);
}
#pragma omp end declare target

static void exchange_halo(int n, double *u, double *sent, double *received) {
  int area = n * n;
  for (int face = 0; face < FACES; face++) {
#pragma omp target teams distribute parallel for collapse(2)
    for (int j = 0; j < n; j++)
      for (int i = 0; i < n; i++) sent[face * area + j * n + i] = u[plane_cell(n, face, face % 2 ? n : 1, i + 1, j + 1)];
#pragma omp target update from(sent[face * area:area])
  }
  for (int face = 0; face < FACES; face++) {
    for (int k = 0; k < area; k++) received[face * area + k] = sent[(face ^ 1) * area + k];
#pragma omp target update to(received[face * area:area])
#pragma omp target teams distribute parallel for collapse(2)
    for (int j = 0; j < n; j++)
      for (int i = 0; i < n; i++) u[plane_cell(n, face, face % 2 ? n + 1 : 0, i + 1, j + 1)] = received[face * area + j * n + i];
  }
}

static void diffuse(int n, const double *u, double *next) {
#pragma omp target teams distribute parallel for collapse(3)
  for (int z = 1; z <= n; z++)
    for (int y = 1; y <= n; y++)
      for (int x = 1; x <= n; x++) {
        double around = u[AT(x - 1, y, z)] + u[AT(x + 1, y, z)] + u[AT(x, y - 1, z)] + u[AT(x, y + 1, z)] +
                        u[AT(x, y, z - 1)] + u[AT(x, y, z + 1)];
        next[AT(x, y, z)] = u[AT(x, y, z)] + RATE * (around - 6 * u[AT(x, y, z)]);
      }
}

// `steps` is even, so the result lands in `u`.
static void simulate(int n, int steps, double *u) {
  int cells = (n + 2) * (n + 2) * (n + 2), halo = FACES * n * n;
  double *v = malloc(cells * sizeof *v), *sent = malloc(halo * sizeof *sent), *received = malloc(halo * sizeof *received);
#pragma omp target data map(tofrom : u[:cells]) map(alloc : v[:cells], sent[:halo], received[:halo])
  for (int step = 0; step < steps; step++) {
    double *from = step % 2 ? v : u, *to = step % 2 ? u : v;
    exchange_halo(n, from, sent, received);
    diffuse(n, from, to);
  }
  free(v), free(sent), free(received);
}

// A wave that keeps its shape and decays at a known rate.
static double wave(int n, int x, int y, int z) { return sin(2 * M_PI * (x + y + z) / n); }

int main(void) {
  double shrink = pow(scale(), 0.25);
  int n = fmax(4, 160 / shrink), steps = 2 * (int)fmax(1, 500 / shrink);
  double *u = calloc((n + 2) * (n + 2) * (n + 2), sizeof *u);
  for (int z = 1; z <= n; z++)
    for (int y = 1; y <= n; y++)
      for (int x = 1; x <= n; x++) u[AT(x, y, z)] = 1 + wave(n, x, y, z);

  require_device();
  double start = omp_get_wtime();
  simulate(n, steps, u);
  double took = omp_get_wtime() - start;

  double decay = pow(1 - 6 * RATE * (1 - cos(2 * M_PI / n)), steps);
  for (int z = 1; z <= n; z++)
    for (int y = 1; y <= n; y++)
      for (int x = 1; x <= n; x++) require(fabs(u[AT(x, y, z)] - 1 - decay * wave(n, x, y, z)) < 1e-10, "wrong temperature");
  report("stencil", took);
}
