//! offramp's back end for the CPU. Its devices have memory apart from the program's, as a GPU does.
//!
//! [`Host`] runs shared objects built for this CPU, which is x86-64 or aarch64. A kernel is a C
//! function that takes 64-bit words. A launch calls it once, whatever the launch's shape, and the
//! kernel starts any threads that it needs.

mod call;
mod call_graph;
mod device;
mod library;
mod memory;
mod module;
mod stack;
mod workers;

use std::sync::Arc;

use offramp_core::hal::{Backend, Device, DeviceInfo, QueueModel};
use offramp_core::image::Target;
use offramp_core::platform::linux;
use offramp_core::sync::Mutex;
use offramp_core::{Result, Settings, error};

use crate::device::{HostDevice, HostQueue};
pub use crate::workers::Workers;

/// Each device costs memory even when it is unused, so a mistyped setting must not create billions.
const MAX_DEVICES: u32 = 1024;

/// Chooses the thread on which a kernel runs.
///
/// Some runtimes, such as libomp, keep state for each thread, and a kernel that calls them must not
/// see the state of the thread that launched it. A kernel whose code provably calls nothing outside
/// its image cannot see such state. It always runs on the launching thread, and `run` is not
/// called.
///
/// # Safety
/// If [`run`](Self::run) returns `Ok`, it has called the kernel exactly once. If it fails, it has
/// not called the kernel. Safe code reads what a launch wrote as soon as the launch has succeeded.
pub unsafe trait Placement: Send + Sync {
    /// Calls `kernel` once, on this thread or through `workers`, and returns when it has finished.
    fn run(&self, kernel: &(dyn Fn() + Sync), workers: &Workers) -> Result<()>;
}

/// The back end named `host`.
pub struct Host {
    devices: Vec<DeviceInfo>,
    queue: HostQueue,
}

impl Host {
    /// Presents the CPU as [`Settings::host_devices`] devices. Kernels run on the thread that
    /// launches them.
    pub fn discover(settings: &Settings) -> Result<Self> {
        let count = settings.host_devices;
        if count > MAX_DEVICES {
            return Err(error!(
                InvalidSetting,
                "OFFRAMP_HOST_DEVICES={count} is too many: give at most {MAX_DEVICES}"
            ));
        }
        let cpus = linux::cpu_count() as u32;
        let workers = Arc::new(Workers::new(settings));
        let devices = (0..count).map(|index| describe(index, cpus)).collect();
        Ok(Self { devices, queue: HostQueue { workers, placement: None } })
    }

    /// Lets `placement` choose the thread for each kernel of the devices opened from now on.
    #[must_use]
    pub fn with_placement(mut self, placement: impl Placement + 'static) -> Self {
        self.queue.placement = Some(Arc::new(placement));
        self
    }
}

// SAFETY: a device is opened with the description that is listed for it.
unsafe impl Backend for Host {
    fn name(&self) -> &'static str {
        "host"
    }

    fn devices(&self) -> &[DeviceInfo] {
        &self.devices
    }

    fn open(&self, index: usize) -> Result<Box<dyn Device>> {
        let info = self.devices.get(index).ok_or_else(|| {
            error!(Unavailable, "there is no host device {index}; OFFRAMP_HOST_DEVICES adds more")
        })?;
        Ok(Box::new(HostDevice {
            info: info.clone(),
            queue: self.queue.clone(),
            pins: Mutex::default(),
        }))
    }
}

fn describe(index: u32, cpus: u32) -> DeviceInfo {
    let target = Target::host();
    let mut info = DeviceInfo::new("host CPU", target, QueueModel::Immediate);
    info.uid = format!("host-{index}");
    info.memory_bytes = memory::installed();
    info.compute_units = cpus;
    info.max_threads = module::MAX_LAUNCH_SIZE;
    info.max_groups = [module::MAX_LAUNCH_SIZE; 3];
    info.unified_memory = true;
    info
}
