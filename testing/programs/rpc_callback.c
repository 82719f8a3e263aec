// The callbacks of __tgt_register_rpc_callback are offered each call from LLVM 23's client. Both the
// client and the callbacks are made by hand here, so that any release can build them.
// compilers: 19 23
// devices: cuda amdgpu
#include "support/abi.h"

enum { PORTS = 16384 };
#include "support/llvm_client.h"

enum { MALLOC = 0x6300000a, ADD = 0x41000000, STORE, BROKEN };
enum { SUCCESS = 0, ERROR = 0x1000, UNHANDLED = 0x1001 };

#pragma omp begin declare target
struct process {
  uint32_t ports;
  void *doorbell;
  uint32_t *inbox, *outbox;
  uint64_t *headers, *packets;
  uint32_t lock_bits[PORTS / 32];
};
#pragma omp end declare target

#pragma omp begin declare target device_type(nohost)
EXPORTED struct process __llvm_rpc_client;
#pragma omp end declare target

#pragma omp begin declare target
static int borrow(void) { return BORROW((volatile struct process *)&__llvm_rpc_client); }
#pragma omp end declare target

struct port {
  struct process *process;
  uint64_t lane_mask;
  uint32_t lanes, index, out;
  _Bool has_received, owns_buffer;
};

static uint32_t opcode_of(struct port *port) { return port->process->headers[2 * port->index + 1]; }

// Waits for a packet, and returns that of the first calling lane.
static uint64_t *receive(struct port *port) {
  while (__atomic_load_n(&port->process->inbox[port->index], __ATOMIC_ACQUIRE) == port->out) usleep(50);
  port->owns_buffer = 1;
  int lane = __builtin_ctzll(port->process->headers[2 * port->index]);
  return &port->process->packets[(port->index * port->lanes + lane) * 8];
}

static void send(struct port *port) {
  port->out = !port->out, port->owns_buffer = 0;
  __atomic_store_n(&port->process->outbox[port->index], port->out, __ATOMIC_RELEASE);
}

static int offers;
static uint64_t stored;

// Answers the second of two packets with their sum.
static unsigned add(void *port, unsigned lanes) {
  offers++;
  CHECK(lanes == ((struct port *)port)->lanes);
  if (opcode_of(port) != ADD) return UNHANDLED;
  uint64_t first = *receive(port);
  send(port);
  *receive(port) += first;
  send(port);
  return SUCCESS;
}

// Leaves the port for the server to hand back.
static unsigned store(void *port, unsigned lanes) {
  if (opcode_of(port) != STORE) return opcode_of(port) == BROKEN ? ERROR : UNHANDLED;
  stored = *receive(port);
  return SUCCESS;
}

void __tgt_register_rpc_callback(unsigned (*)(void *, unsigned));

static uint64_t call_from_device(uint32_t opcode, uint64_t word, int steps) {
  uint64_t answer;
#pragma omp target map(from : answer)
  answer = borrow() ? call(opcode, word, steps) : 0;
  return answer;
}

static void callback_fails(void) {
  EXPORT(__tgt_register_rpc_callback)(store);
  call_from_device(BROKEN, 0, 1);
}

// The callback waits for a second packet, which the kernel never sends.
static void kernel_ends_in_a_call(void) {
  EXPORT(__tgt_register_rpc_callback)(add);
  call_from_device(ADD, 0, 1);
}

int main(int argc, char **argv) {
  serve_child(argc, argv);
  EACH(twice, 2) EXPORT(__tgt_register_rpc_callback)(add);
  EACH(round, 3) CHECK(call_from_device(ADD, 20 + round, 2) == 40u + 2 * round);
  EXPORT(__tgt_register_rpc_callback)(store);
  EACH(round, 3) call_from_device(STORE, 7 + round, 1), CHECK(stored == 7u + round);
  CHECK(call_from_device(MALLOC, 64, 1) > 64 && offers == 7);
  struct child child = RUN(callback_fails);
  CHECK_CHILD(child, stopped(child) && said(child, "callback") && said(child, "0x1000"));
  // This takes seconds, and is the same on each device.
  if (device_kind() == CUDA) {
    child = RUN(kernel_ends_in_a_call);
    CHECK_CHILD(child, stopped(child) && said(child, "callback") && said(child, "kernel that has ended"));
  }
  return pass();
}
