//! NVIDIA GPUs, through the CUDA driver API.
//!
//! The driver is loaded at run time, so nothing of CUDA is needed to build. Each device uses its
//! primary context and leaves that context's flags alone, so pointers and streams work with cuBLAS,
//! the CUDA runtime and GPU-aware MPI. That context stays current on the calling thread, unless
//! the thread had one that this crate has not opened, which is put back.
#![no_std]

extern crate alloc;

mod active_queues;
mod context;
mod copy_kernel;
mod device;
mod driver;
mod event;
mod graph;
mod info;
mod module;
mod pins;
mod queue;
mod status;
mod sys;

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicUsize, Ordering};

use offramp_core::hal::{Backend, Device, DeviceInfo};
use offramp_core::{Result, Settings, error};

use crate::context::{OpenedContexts, PrimaryContext};
use crate::device::CudaDevice;
use crate::driver::{Driver, call};
use crate::pins::Pins;

/// The CUDA driver and its devices.
pub struct Cuda {
    driver: Arc<Driver>,
    handles: Vec<sys::Device>,
    devices: Vec<DeviceInfo>,
    opened: OpenedContexts,
    pins: Arc<Pins>,
    settings: Settings,
}

impl Cuda {
    /// Loads and starts the driver, and lists its devices without starting any.
    ///
    /// With no driver or no GPU the error is [`Unavailable`](offramp_core::ErrorKind::Unavailable).
    pub fn discover(settings: &Settings) -> Result<Self> {
        let driver = Arc::new(Driver::load()?);
        let mut count = 0;
        // SAFETY: the pointer is to a local of the right type.
        unsafe {
            call!(driver.cuInit(0))?;
            call!(driver.cuDeviceGetCount(&mut count))?;
        }
        if count == 0 {
            return Err(error!(Unavailable, "the CUDA driver reports no GPU"));
        }
        let (mut handles, mut devices) = (Vec::new(), Vec::new());
        for ordinal in 0..count {
            let mut handle = 0;
            // SAFETY: as above.
            unsafe { call!(driver.cuDeviceGet(&mut handle, ordinal)) }?;
            devices.push(info::describe(&driver, handle)?);
            handles.push(handle);
        }
        let opened = handles.iter().map(|_| AtomicUsize::new(0)).collect();
        Ok(Self {
            driver,
            handles,
            devices,
            opened,
            pins: Arc::default(),
            settings: settings.clone(),
        })
    }
}

impl Backend for Cuda {
    fn name(&self) -> &'static str {
        "cuda"
    }

    fn devices(&self) -> &[DeviceInfo] {
        &self.devices
    }

    fn open(&self, index: usize) -> Result<Box<dyn Device>> {
        let (Some(&handle), Some(info)) = (self.handles.get(index), self.devices.get(index)) else {
            return Err(error!(InvalidArgument, "there is no CUDA device {index}"));
        };
        let Self { driver, opened, pins, settings, .. } = self;
        let context = PrimaryContext::retain(driver, handle, info.clone(), opened, settings)?;
        opened[index].store(context.handle.0, Ordering::Relaxed);
        Ok(Box::new(CudaDevice::new(context, Arc::clone(pins), settings)?))
    }
}
