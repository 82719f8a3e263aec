// A library that takes device addresses, as a vendor's BLAS does. fortran_variables.f90 calls it.
void scale_on_device(double *values, int count, double factor) {
#pragma omp target teams distribute parallel for is_device_ptr(values)
  for (int i = 0; i < count; i++) values[i] *= factor;
}
