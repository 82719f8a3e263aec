// A library that device_heap.c loads many times over. It allocates on the device and calls the host.
#include <offramp/rpc.h>
#include <stdlib.h>

// Returns device memory whose first and last byte are `mark`.
char *allocate(size_t size, char mark) {
  char *block;
#pragma omp target map(from : block)
  {
    block = malloc(size);
    block[0] = block[size - 1] = mark;
    if (!mark) offramp_printf("a mark of zero proves nothing\n");
  }
  return block;
}
