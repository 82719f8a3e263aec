// A HIP runtime with three GPUs, each with some work queued.
#include <stdio.h>

int queued[3] = {1, 1, 1}, current = 2, status;

int hipGetDeviceCount(int *count) { return *count = 3, 0; }
int hipGetDevice(int *device) { return *device = current, 0; }
int hipSetDevice(int device) { return current = device, 0; }
int hipDeviceSynchronize(void) { return queued[current] = 0, status; }

int hipDeviceGetPCIBusId(char *text, int size, int device) {
  return snprintf(text, size, "%04x:%02x:03.0", device == 0, 0xc1 + (device == 2)), 0;
}
