//! How a GPU's failure becomes known.
//!
//! The runtime's callbacks only raise an [`FaultState`]; every wait is short and looks at it. An alarm
//! stands for the rest of the process, because the copy engines and the other queues may be stuck
//! behind a signal that will never complete.

use alloc::format;
use alloc::string::String;
use core::ffi::c_void;
use core::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use hsa_sys::{FaultReason, Status};
use offramp_core::{Error, Result, error};

use crate::hsa::Hsa;

#[derive(Clone, Copy)]
pub(crate) enum FaultCause {
    /// A trap or a bad packet stopped the queue at this address.
    Queue {
        queue: usize,
        status: Status,
    },
    Memory {
        address: u64,
        reasons: u32,
    },
    /// The runtime reports only a process's first memory fault and its first reset, so a second on
    /// any other GPU would be a hang.
    OtherGpu,
    Reset,
    Copy {
        size: usize,
    },
    /// The runtime's threads, queues and memory stay with the parent of a fork.
    Forked,
}

static FORKED: AtomicBool = AtomicBool::new(false);

/// Sets off every alarm in a forked child.
pub(crate) extern "C" fn on_fork() {
    FORKED.store(true, Ordering::Relaxed);
}

/// Whether this process was forked after the runtime started, and so must never call it.
#[inline]
pub(crate) fn is_forked() -> bool {
    FORKED.load(Ordering::Relaxed)
}

/// Fails in such a process.
#[inline]
pub(crate) fn check_not_forked() -> Result<()> {
    if is_forked() { Err(forked()) } else { Ok(()) }
}

#[cold]
fn forked() -> Error {
    error!(
        Driver,
        "a forked child cannot use its parent's GPU; fork before the first use of a device, or \
         start the child with exec"
    )
}

#[derive(Default)]
pub(crate) struct FaultState {
    cause: spin::Once<FaultCause>,
    /// The GPU's commands that the host has not yet seen finish.
    pub(crate) unfinished: AtomicUsize,
}

impl FaultState {
    /// Keeps the first cause.
    pub(crate) fn record(&self, cause: FaultCause) {
        self.cause.call_once(|| cause);
    }

    #[inline]
    pub(crate) fn cause(&self) -> Option<&FaultCause> {
        if is_forked() { Some(&FaultCause::Forked) } else { self.cause.get() }
    }
}

impl FaultCause {
    /// The error for this cause, given the kernels that may be behind it.
    pub(crate) fn error(self, hsa: &Hsa, kernels: &[&str]) -> Error {
        let who = match kernels {
            [] => "the GPU".into(),
            [kernel] => format!("kernel {kernel}"),
            _ => format!("one of the kernels {}", kernels.join(", ")),
        };
        match self {
            Self::Queue { status, .. } => {
                let what = match status {
                    Status::ERROR_EXCEPTION => "trapped, as a failed assertion or an abort does",
                    Status::ERROR_MEMORY_APERTURE_VIOLATION => {
                        "made a memory fault beyond the largest address; check that what it uses \
                         is mapped"
                    }
                    Status::ERROR_OUT_OF_RESOURCES => {
                        "found no room for its stack; lower LIBOMPTARGET_STACK_SIZE or free \
                         device memory"
                    }
                    _ => &format!("failed: {}", hsa.describe(status)),
                };
                error!(DeviceFault, "{who} {what}").with_call("the HSA queue", status.0.into())
            }
            Self::Memory { address, reasons } => error!(
                DeviceFault,
                "{who} made a memory fault at {address:#x}{}; check that what it uses is mapped",
                describe_reasons(reasons)
            ),
            Self::OtherGpu => {
                error!(DeviceFault, "another GPU of this process had a memory fault or was reset")
            }
            Self::Reset => error!(DeviceFault, "{who} was stopped by a hardware reset"),
            Self::Copy { size } => error!(DeviceFault, "a copy of {size} bytes failed on the GPU"),
            Self::Forked => forked(),
        }
    }
}

fn describe_reasons(mask: u32) -> String {
    const REASONS: [(FaultReason, &str); 8] = [
        (FaultReason::PAGE_NOT_PRESENT, "page not present"),
        (FaultReason::READ_ONLY, "read-only page"),
        (FaultReason::NX, "page not executable"),
        (FaultReason::HOST_ONLY, "host-only page"),
        (FaultReason::DRAMECC, "memory ECC error"),
        (FaultReason::SRAMECC, "cache ECC error"),
        (FaultReason::HANG, "GPU hang"),
        (FaultReason::IMPRECISE, "address may be inexact"),
    ];
    let given = REASONS.iter().filter(|(reason, _)| mask & reason.0 != 0);
    given.map(|(_, words)| format!(" ({words})")).collect()
}

/// # Safety
/// `fault_state` points to an [`FaultState`].
pub(crate) unsafe extern "C" fn on_queue_error(
    status: Status,
    queue: *mut hsa_sys::Queue,
    fault_state: *mut c_void,
) {
    // SAFETY: the caller's promise.
    unsafe { &*fault_state.cast::<FaultState>() }
        .record(FaultCause::Queue { queue: queue.addr(), status });
}
