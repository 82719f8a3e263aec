// Conjugate gradients on a sparse matrix: Poisson's equation on a square, in CSR form.
// Prints the microseconds that the solve took, transfers included.
#include "example.h"

typedef struct {
  int rows, *row_start, *column;
  double *value;
} Matrix;

static Matrix laplacian(int side) {
  int rows = side * side, entries = 0;
  Matrix a = {rows, malloc((rows + 1) * sizeof(int)), malloc(5 * rows * sizeof(int)), malloc(5 * rows * sizeof(double))};
  for (int row = 0; row < rows; row++) {
    int x = row % side, y = row / side;
    int columns[] = {row - side, row - 1, row, row + 1, row + side};
    int inside[] = {y > 0, x > 0, 1, x < side - 1, y < side - 1};
    a.row_start[row] = entries;
    for (int k = 0; k < 5; k++) {
      if (!inside[k]) continue;
      a.column[entries] = columns[k];
      a.value[entries++] = columns[k] == row ? 4 : -1;
    }
  }
  a.row_start[rows] = entries;
  return a;
}

// y = A x
static void multiply(const Matrix *a, const double *x, double *y) {
  const int rows = a->rows, *row_start = a->row_start, *column = a->column;
  const double *value = a->value;
#pragma omp target teams distribute parallel for
  for (int row = 0; row < rows; row++) {
    double sum = 0;
    for (int k = row_start[row]; k < row_start[row + 1]; k++) sum += value[k] * x[column[k]];
    y[row] = sum;
  }
}

static double dot(int n, const double *x, const double *y) {
  double sum = 0;
#pragma omp target teams distribute parallel for reduction(+ : sum)
  for (int i = 0; i < n; i++) sum += x[i] * y[i];
  return sum;
}

// y = a x + b y
static void combine(int n, double a, const double *x, double b, double *y) {
#pragma omp target teams distribute parallel for
  for (int i = 0; i < n; i++) y[i] = a * x[i] + b * y[i];
}

// Solves A x = b from x = 0, and tells whether it converged.
static int solve(const Matrix *a, const double *b, double *x, double tolerance) {
  int n = a->rows, entries = a->row_start[n], converged = 0;
  const int *row_start = a->row_start, *column = a->column;
  const double *value = a->value;
  double *r = malloc(n * sizeof *r), *p = malloc(n * sizeof *p), *ap = malloc(n * sizeof *ap);
#pragma omp target data map(to : row_start[:n + 1], column[:entries], value[:entries], b[:n]) \
    map(from : x[:n]) map(alloc : r[:n], p[:n], ap[:n])
  {
#pragma omp target teams distribute parallel for
    for (int i = 0; i < n; i++) x[i] = 0, r[i] = p[i] = b[i];
    double rr = dot(n, r, r), goal = rr * tolerance * tolerance;
    for (int iteration = 0; iteration < 2 * n && !converged; iteration++) {
      multiply(a, p, ap);
      double alpha = rr / dot(n, p, ap), previous = rr;
      combine(n, alpha, p, 1, x);
      combine(n, -alpha, ap, 1, r);
      rr = dot(n, r, r);
      combine(n, 1, r, rr / previous, p);
      converged = rr <= goal;
    }
  }
  free(r), free(p), free(ap);
  return converged;
}

int main(void) {
  // The work grows with the cube of the side.
  int side = 1000;
  while (side > 4 && (double)side * side * side * scale() > 1e9) side--;
  Matrix a = laplacian(side);
  int n = a.rows;
  double *exact = malloc(n * sizeof *exact), *b = calloc(n, sizeof *b), *x = malloc(n * sizeof *x);
  for (int i = 0; i < n; i++) exact[i] = 1 + i % 17 / 16.0;
  for (int row = 0; row < n; row++)
    for (int k = a.row_start[row]; k < a.row_start[row + 1]; k++) b[row] += a.value[k] * exact[a.column[k]];

  require_device();
  double start = omp_get_wtime();
  int converged = solve(&a, b, x, 1e-11);
  double took = omp_get_wtime() - start;

  require(converged, "the solver did not converge");
  for (int i = 0; i < n; i++) require(x[i] - exact[i] < 1e-5 && exact[i] - x[i] < 1e-5, "wrong solution");
  report("cg", took);
}
