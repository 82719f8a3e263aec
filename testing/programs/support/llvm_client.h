// Calls through one of LLVM's RPC clients, for tests that define such a client by hand. offramp's
// header speaks the same protocol, so it is lent the client's ports. Define PORTS first.
#pragma once
#include "test.h"

#define __offramp_rpc_client borrowed_client
#include <offramp/rpc.h>

#define EXPORTED __attribute__((weak, visibility("protected")))

#pragma omp begin declare target device_type(nohost)
uint32_t locks[PORTS];
#pragma omp end declare target

#if defined(__NVPTX__) || defined(__AMDGCN__)
#pragma omp begin declare target
#ifdef __NVPTX__
#define LANES 32
#else
#define LANES __builtin_amdgcn_wavefrontsize()
#endif

// Gives offramp's client the ports of the client at `from`. Its value is the lanes in a wave, or zero
// if that client has no ports.
#define BORROW(from)                                                                                     \
  (borrowed_client = (struct offramp_rpc_client){(from)->ports,   LANES,           (from)->inbox, (from)->outbox, \
                                                 (from)->headers, (from)->packets, NULL,          locks},         \
   (from)->ports ? LANES : 0)

// Sends `word` in each of `steps` packets.
static uint64_t call(uint32_t opcode, uint64_t word, int steps) {
  offramp_rpc_port port = offramp_rpc_announce(offramp_rpc_lock(), opcode);
  EACH(step, steps) {
    port.packet[0] = word;
    port = offramp_rpc_exchange(port);
  }
  return offramp_rpc_close(port);
}
#pragma omp end declare target
#else
#define BORROW(from) (abort(), 0)
static uint64_t call(uint32_t opcode, uint64_t word, int steps) { abort(); }
#endif
