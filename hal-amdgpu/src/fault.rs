//! Records that a GPU has faulted, and words the error.
//!
//! ROCr reports a fault through a callback, and completes no signal. Our callbacks only record the
//! cause in the GPU's [`FaultState`]. No wait sleeps for long, and each checks that state when it
//! wakes.
//!
//! A fault lasts for the rest of the process. The GPU's copy engines and other queues may be stuck
//! behind a signal that will never complete, so the GPU cannot be used again.

use alloc::format;
use alloc::string::String;
use alloc::sync::Arc;
use core::ffi::c_void;
use core::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use hsa_sys::{FaultReason, Status};
use offramp_core::{Error, Result, error};

use crate::hsa::Hsa;

/// Why a GPU can no longer be used.
#[derive(Clone, Copy)]
pub(crate) enum FaultCause {
    /// A trap or a bad packet stopped the HSA queue whose address is `queue`.
    Queue { queue: usize, status: Status },
    /// The GPU touched memory that it may not. `reasons` is a mask of `FaultReason`s.
    Memory { address: u64, reasons: u32 },
    /// Another GPU had a memory fault or was reset. ROCr reports only the first of each in a
    /// process, so a fault on this GPU would now be a silent hang.
    OtherGpu,
    /// The hardware was reset.
    Reset,
    /// A copy engine reported that a copy failed.
    Copy { size: usize },
    /// This process is a forked child. ROCr's threads, queues and memory stayed with the parent.
    Forked,
}

static FORKED: AtomicBool = AtomicBool::new(false);

/// Runs in the child of a `fork`, and makes every GPU count as faulted there.
pub(crate) extern "C" fn on_fork() {
    FORKED.store(true, Ordering::Relaxed);
}

/// Whether this process was forked after ROCr started. Such a process must never call ROCr.
#[inline]
pub(crate) fn is_forked() -> bool {
    FORKED.load(Ordering::Relaxed)
}

/// Fails if this process was forked after ROCr started.
#[inline]
pub(crate) fn check_not_forked() -> Result<()> {
    if is_forked() { Err(forked_error()) } else { Ok(()) }
}

#[cold]
fn forked_error() -> Error {
    error!(
        Driver,
        "a forked child cannot use its parent's GPU; fork before the first use of a device, or \
         start the child with exec"
    )
}

/// Whether one GPU has faulted, and why.
#[derive(Default)]
pub(crate) struct FaultState {
    cause: spin::Once<FaultCause>,
    /// How many of our commands on this GPU the host has not yet seen finish. The event handler
    /// uses it to tell whether a fault can be ours.
    pub(crate) unfinished: AtomicUsize,
}

impl FaultState {
    /// Records a fault. Only the first cause is kept.
    pub(crate) fn record(&self, cause: FaultCause) {
        self.cause.call_once(|| cause);
    }

    #[inline]
    pub(crate) fn cause(&self) -> Option<&FaultCause> {
        if is_forked() { Some(&FaultCause::Forked) } else { self.cause.get() }
    }
}

impl FaultCause {
    /// Words the error. `kernels` are those that were running, and so may have caused the fault.
    pub(crate) fn error(self, hsa: &Hsa, kernels: &[Arc<str>]) -> Error {
        let culprit = match kernels {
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
                error!(DeviceFault, "{culprit} {what}").with_call("the HSA queue", status.0.into())
            }
            Self::Memory { address, reasons } => error!(
                DeviceFault,
                "{culprit} made a memory fault at {address:#x}{}; check that what it uses is \
                 mapped",
                describe_reasons(reasons)
            )
            .with_address(address),
            Self::OtherGpu => {
                error!(DeviceFault, "another GPU of this process had a memory fault or was reset")
            }
            Self::Reset => error!(DeviceFault, "{culprit} was stopped by a hardware reset"),
            Self::Copy { size } => error!(DeviceFault, "a copy of {size} bytes failed on the GPU"),
            Self::Forked => forked_error(),
        }
    }
}

fn describe_reasons(mask: u32) -> String {
    let reasons = [
        (FaultReason::PAGE_NOT_PRESENT, "page not present"),
        (FaultReason::READ_ONLY, "read-only page"),
        (FaultReason::NX, "page not executable"),
        (FaultReason::HOST_ONLY, "host-only page"),
        (FaultReason::DRAMECC, "memory ECC error"),
        (FaultReason::SRAMECC, "cache ECC error"),
        (FaultReason::HANG, "GPU hang"),
        (FaultReason::IMPRECISE, "address may be inexact"),
    ];
    let given = reasons.iter().filter(|(reason, _)| mask & reason.0 != 0);
    given.map(|(_, words)| format!(" ({words})")).collect()
}

/// Records that a queue has stopped. ROCr calls it on a thread of its own.
///
/// # Safety
/// `faults` points to a [`FaultState`].
pub(crate) unsafe extern "C" fn on_queue_error(
    status: Status,
    queue: *mut hsa_sys::Queue,
    faults: *mut c_void,
) {
    // SAFETY: ROCr passes back the pointer to a `FaultState` that the queue was created with.
    unsafe { &*faults.cast::<FaultState>() }
        .record(FaultCause::Queue { queue: queue.addr(), status });
}
