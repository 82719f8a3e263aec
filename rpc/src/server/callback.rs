//! Lending a port to a callback that was written for LLVM 23's own server.
//!
//! Such a callback is C++ that has LLVM's `rpc::Port` inlined in it, so it is given an object with
//! that layout. It takes all the steps of its call before it returns, and waits for the device in
//! between.

use core::ffi::c_void;
use core::ptr;

use crate::atomic::Ordering::{Relaxed, Release};
use crate::atomic::{AtomicU32, AtomicU64};
use crate::{Cause, Generation, Ports};

/// A callback for LLVM 23's server. It takes an `rpc::Server::Port` and the lanes in a wave, and
/// returns an `rpc::RPCStatus`.
pub type LlvmCallback = unsafe extern "C" fn(port: *mut c_void, lanes: u32) -> u32;

const SUCCESS: u32 = 0;
/// The status with which an [`LlvmCallback`] declines a call, without having touched its port.
pub const UNHANDLED_OPCODE: u32 = 0x1001;

/// Shows which port a callback has at the moment.
///
/// A callback cannot be interrupted, so one that waits for a kernel that has died never returns.
/// With this, another thread can notice that and stop waiting for the server.
#[derive(Default)]
pub struct Loan {
    /// The port's index plus one, or zero.
    port: AtomicU32,
}

impl Loan {
    /// If a callback is running and has handed its port to the device, returns a number that changes
    /// with each packet. `ports` are those of the callback's server.
    pub fn waiting_step(&self, ports: &Ports) -> Option<u32> {
        let index = self.port.load(Relaxed).checked_sub(1)?;
        let [inbox, outbox] = [ports.inbox, ports.outbox].map(|it| it.get(index as usize));
        let bit = inbox?.load(Relaxed) & 1;
        (bit == outbox?.load(Relaxed) & 1).then_some(index << 1 | bit)
    }
}

/// `rpc::Process`: the server's view of the buffer, in which the mailboxes have swapped names.
#[repr(C)]
struct Process {
    port_count: u32,
    doorbell: *const [u64; 8],
    inbox: *const AtomicU32,
    outbox: *const AtomicU32,
    headers: *const AtomicU64,
    packets: *const AtomicU64,
    locks: [u32; Generation::Llvm23.port_limit() as usize / 32],
}

/// `rpc::Port`.
#[repr(C)]
struct Port {
    process: *mut Process,
    /// The lanes of the side that holds the port. The host has one.
    lane_mask: u64,
    lanes: u32,
    index: u32,
    /// The value of the mailbox that the server writes.
    out: u32,
    has_received: bool,
    owns_buffer: bool,
}

/// Offers the call that has begun on the port `index` to `callback`, and returns whether it was
/// served.
///
/// # Safety
/// `callback` is sound to call with a port of LLVM 23, and the server owns this one.
pub(super) unsafe fn offer(
    ports: &Ports,
    index: usize,
    callback: LlvmCallback,
    loan: &Loan,
) -> Result<bool, Cause> {
    let doorbell = [0; 8];
    let mut process = Process {
        port_count: ports.count() as u32,
        doorbell: &doorbell,
        inbox: ports.outbox.as_ptr(),
        outbox: ports.inbox.as_ptr(),
        headers: ports.headers.as_ptr(),
        packets: ports.packets.as_ptr(),
        locks: [0; _],
    };
    let lanes = ports.lanes as u32;
    let mut port = Port {
        process: &raw mut process,
        lane_mask: 1,
        lanes,
        index: index as u32,
        out: ports.inbox[index].load(Relaxed),
        has_received: false,
        owns_buffer: true,
    };
    loan.port.store(index as u32 + 1, Relaxed);
    // SAFETY: the port has LLVM 23's layout, and all that it points to outlives the call.
    let status = unsafe { callback(ptr::from_mut(&mut port).cast(), lanes) };
    loan.port.store(0, Relaxed);
    match status {
        UNHANDLED_OPCODE => return Ok(false),
        SUCCESS => {}
        status => return Err(Cause::CallbackFailed(status)),
    }
    // A call that ends with a packet from the device leaves the port to be handed back.
    if port.owns_buffer {
        ports.inbox[index].store(u32::from(port.out == 0), Release);
    }
    Ok(true)
}
