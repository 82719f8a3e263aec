// Runs LLVM 19's RPC server over the file argv[1], until a client calls exit.
// Its first line gives the buffer's address and size, a function, and the client's size and fields.
#include <fcntl.h>
#include <llvmlibc_rpc_server.h>
#include <sched.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

static uint64_t buffer_size;
static void *buffer;

static void *map_file(uint64_t size, void *path) {
  int file = open(path, O_RDWR | O_CREAT | O_TRUNC, 0600);
  if (ftruncate(file, (off_t)size)) return NULL;
  buffer_size = size;
  return buffer = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
}

static uint64_t print_argument(void *text) { return (uint64_t)puts(text); }

int main(int argc, char **argv) {
  rpc_device_t device;
  if (argc != 2 || rpc_server_init(&device, 5, 32, map_file, argv[1])) return 1;
  const uint64_t *client = rpc_get_client_buffer(device);
  printf("%lu %lu %lu %lu %u %lu %lu %lu %lu\n", (uint64_t)buffer, buffer_size,
         (uint64_t)print_argument, rpc_get_client_size(), (uint32_t)client[0], client[1], client[2],
         client[3], client[4]);
  fflush(stdout);
  alarm(60);
  while (rpc_handle_server(device) == RPC_STATUS_SUCCESS) sched_yield();
  return 1;
}
