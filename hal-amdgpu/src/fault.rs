//! How a GPU's failure becomes known.
//!
//! The runtime's callbacks only raise an [`Alarm`]; every wait is short and looks at it. An alarm
//! stands for the rest of the process, because the copy engines and the other queues may be stuck
//! behind a signal that will never complete.

use alloc::format;
use alloc::string::String;
use core::ffi::c_void;
use core::ptr;
use core::sync::atomic::{AtomicBool, Ordering};

use hsa_sys::{Event, EventType, FaultReason, Status};
use offramp_core::sync::Mutex;
use offramp_core::{Error, Result, error};

use crate::hsa::Hsa;
use crate::topology::{Gpu, System};

#[derive(Clone, Copy)]
pub(crate) enum Cause {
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
    Elsewhere,
    Reset,
    Copy {
        size: usize,
    },
}

#[derive(Default)]
pub(crate) struct Alarm {
    cause: spin::Once<Cause>,
    watched: AtomicBool,
}

impl Alarm {
    /// Keeps the first cause.
    pub(crate) fn raise(&self, cause: Cause) {
        self.cause.call_once(|| cause);
    }

    #[inline]
    pub(crate) fn cause(&self) -> Option<&Cause> {
        self.cause.get()
    }
}

impl Cause {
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
            Self::Elsewhere => {
                error!(DeviceFault, "another GPU of this process had a memory fault or was reset")
            }
            Self::Reset => error!(DeviceFault, "{who} was stopped by a hardware reset"),
            Self::Copy { size } => error!(DeviceFault, "a copy of {size} bytes failed on the GPU"),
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

/// Takes over the reporting of `gpu`'s memory faults, on which the runtime would abort.
pub(crate) fn watch(system: &'static System, gpu: &Gpu) -> Result<()> {
    static REGISTERED: Mutex<bool> = Mutex::new(false);
    let mut registered = REGISTERED.lock();
    if !*registered {
        let data = ptr::from_ref(system).cast_mut().cast();
        // SAFETY: the handler takes a system, which lives for ever.
        unsafe { call!(system.hsa, hsa_amd_register_system_event_handler(on_event, data)) }?;
        *registered = true;
    }
    gpu.alarm.watched.store(true, Ordering::Release);
    Ok(())
}

/// Declines events that are another library's business.
unsafe extern "C" fn on_event(event: *const Event, system: *mut c_void) -> Status {
    // SAFETY: this is the data that `watch` registered. Only the fields that the event's type has
    // are read from the union.
    let (system, agent, cause) = unsafe {
        let fault = &raw const (*event).memory_fault;
        let cause = match (*event).event_type {
            EventType::MEMORY_FAULT_EVENT => Cause::Memory {
                address: (*fault).virtual_address,
                reasons: (*fault).fault_reason_mask,
            },
            EventType::HW_EXCEPTION_EVENT => Cause::Reset,
            _ => return Status::ERROR,
        };
        (&*system.cast::<System>(), (*fault).agent, cause)
    };
    let is_ours = |gpu: &&Gpu| gpu.agent == agent && gpu.alarm.watched.load(Ordering::Acquire);
    let ours = system.gpus.iter().find(is_ours).inspect(|gpu| gpu.alarm.raise(cause));
    system.gpus.iter().for_each(|other| other.alarm.raise(Cause::Elsewhere));
    if ours.is_some() { Status::SUCCESS } else { Status::ERROR }
}

/// # Safety
/// `alarm` points to an [`Alarm`].
pub(crate) unsafe extern "C" fn on_queue_error(
    status: Status,
    queue: *mut hsa_sys::Queue,
    alarm: *mut c_void,
) {
    // SAFETY: the caller's promise.
    unsafe { &*alarm.cast::<Alarm>() }.raise(Cause::Queue { queue: queue.addr(), status });
}
