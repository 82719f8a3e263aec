//! A kernel that prints and makes host calls from divergent lanes. `docs/rpc.md` says how to build it.

#![no_std]
#![feature(abi_gpu_kernel, core_intrinsics)]
#![allow(internal_features)]

use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use offramp_rpc::File;
use offramp_rpc::client::{Arg, Descriptor, Gpu};

#[unsafe(export_name = "__offramp_rpc_client")]
static mut CLIENT: Descriptor = Descriptor::UNCONNECTED;

/// Each thread calls the host's `uint64_t increment(void *)` to add one to a number, and the first
/// thread prints a line. Afterwards `counters` holds the number of threads and the number of right
/// replies.
///
/// # Safety
/// `counters` is zeroed device memory.
#[unsafe(no_mangle)]
pub unsafe extern "gpu-kernel" fn rpc_example(increment: u64, counters: *const [AtomicU32; 2]) {
    // SAFETY: the runtime wrote the client before the launch, and the caller passes valid device
    // memory as `counters`.
    let (client, [threads, right]) =
        unsafe { ((&raw const CLIENT).read_volatile().client(), &*counters) };
    let Some(client) = client else { return };
    let mut caller = client.into_caller(Gpu);

    let ticket = threads.fetch_add(1, Relaxed);
    if ticket == 0 {
        caller.printf(File::Stdout, c"hello from %s\n", [Arg::Str(c"Rust")]);
    }
    let number = u64::from(ticket).to_le_bytes();
    let reply = if ticket.is_multiple_of(3) {
        // Too long for an express call.
        caller.host_call(increment, [number; 9].as_flattened())
    } else {
        caller.host_call(increment, &number)
    };
    right.fetch_add((reply == u64::from(ticket) + 1).into(), Relaxed);
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    core::intrinsics::abort()
}
