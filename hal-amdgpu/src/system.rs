//! The started HSA runtime, its event handler, and the changing state of each GPU.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::ffi::c_void;
use core::ptr;
use core::sync::atomic::Ordering;

use hsa_sys::{Event, EventType, Status, SystemInfo};
use offramp_core::sync::Mutex;
use offramp_core::{Result, platform};

use crate::engines::CopyEngines;
use crate::fault::{self, FaultCause, FaultState};
use crate::hsa::{Hsa, explain, query};
use crate::no_gpu;
use crate::ring::SpareRings;
use crate::topology::{Gpu, find_gpus};

/// The process's one HSA runtime.
///
/// It is never shut down, because its event handlers cannot be removed, and because programs
/// offload from their last destructors.
pub(crate) struct System {
    pub(crate) hsa: Hsa,
    pub(crate) gpus: Vec<GpuState>,
    /// The rate of the clock in which HSA takes timeouts.
    pub(crate) ticks_per_second: u64,
}

/// One GPU, with the state that all devices opened on it share. It lasts as long as the process.
pub(crate) struct GpuState {
    pub(crate) gpu: Gpu,
    pub(crate) faults: FaultState,
    pub(crate) engines: CopyEngines,
    pub(crate) spare_rings: SpareRings,
}

impl GpuState {
    fn new(gpu: Gpu) -> Self {
        Self { gpu, faults: <_>::default(), engines: <_>::default(), spare_rings: <_>::default() }
    }
}

impl System {
    /// Returns the runtime, and starts it if no earlier call has succeeded.
    pub(crate) fn get() -> Result<&'static Self> {
        static STARTED: Mutex<Option<&'static System>> = Mutex::new(None);
        let mut started = STARTED.lock();
        match *started {
            Some(system) => Ok(system),
            None => Ok(started.insert(Box::leak(Box::new(Self::start()?)))),
        }
    }

    fn start() -> Result<Self> {
        let hsa = Hsa::load()?;
        // SAFETY: `hsa_init` has no precondition.
        unsafe { call!(hsa, hsa_init()) }.map_err(|cause| {
            let (kind, why) = no_gpu::explain();
            explain(&cause, kind, format_args!("the HSA runtime did not start: {why}"))
        })?;
        let discover = || {
            // SAFETY: `query` supplies a buffer that is large enough for any attribute.
            let ticks_per_second = query(|buffer| unsafe {
                call!(hsa, hsa_system_get_info(SystemInfo::TIMESTAMP_FREQUENCY, buffer))
            })?;
            let gpus = find_gpus(&hsa)?.into_iter().map(GpuState::new).collect();
            platform::current().on_fork(fault::on_fork).map(|()| (ticks_per_second, gpus))
        };
        // SAFETY: this undoes the `hsa_init` above, and we keep no handle of the runtime's.
        let shut_down = |_: &_| _ = unsafe { (hsa.api.hsa_shut_down)() };
        let (ticks_per_second, gpus) = discover().inspect_err(shut_down)?;
        Ok(Self { hsa, gpus, ticks_per_second })
    }

    /// Asks the runtime to tell us of memory faults and resets. Otherwise it aborts the process.
    pub(crate) fn register_event_handler(&'static self) -> Result<()> {
        static REGISTERED: Mutex<bool> = Mutex::new(false);
        fault::check_not_forked()?;
        let mut registered = REGISTERED.lock();
        if !*registered {
            let data = ptr::from_ref(self).cast_mut().cast();
            // SAFETY: `on_event` takes its data to be a `System`, and this one is never freed.
            unsafe { call!(self.hsa, hsa_amd_register_system_event_handler(on_event, data)) }?;
            *registered = true;
        }
        Ok(())
    }
}

/// Records a memory fault or a reset. The runtime calls it on a thread of its own.
///
/// If the GPU has none of our work, no wait of ours would report the event, so the handler declines
/// it. The runtime then aborts the process, unless another library takes the event.
unsafe extern "C" fn on_event(event: *const Event, system: *mut c_void) -> Status {
    // SAFETY: `system` is the pointer that `register_event_handler` passed.
    let system = unsafe { &*system.cast::<System>() };
    // SAFETY: the event is valid during the call. Only the fields that its type has are read from
    // the union, and both types start with the agent.
    let (agent, cause) = unsafe {
        let fault = &raw const (*event).memory_fault;
        let cause = match (*event).event_type {
            EventType::MEMORY_FAULT_EVENT => FaultCause::Memory {
                address: (*fault).virtual_address,
                reasons: (*fault).fault_reason_mask,
            },
            EventType::HW_EXCEPTION_EVENT => FaultCause::Reset,
            _ => return Status::ERROR,
        };
        ((*fault).agent, cause)
    };
    let is_ours = |state: &&GpuState| {
        state.gpu.agent == agent && state.faults.unfinished.load(Ordering::Acquire) > 0
    };
    let ours = system.gpus.iter().find(is_ours).inspect(|state| state.faults.record(cause));
    system.gpus.iter().for_each(|other| other.faults.record(FaultCause::OtherGpu));
    if ours.is_some() { Status::SUCCESS } else { Status::ERROR }
}
