//! NVIDIA GPUs, through the CUDA driver API.
//!
//! The driver is loaded at run time, so nothing of CUDA is needed to build. Each device uses its
//! primary context and leaves that context's flags alone, so pointers and streams work with cuBLAS,
//! the CUDA runtime and GPU-aware MPI. Like them, it leaves the context current on the calling
//! thread.
#![no_std]

extern crate alloc;

mod copier;
mod device;
mod driver;
mod graph;
mod info;
mod module;
mod queue;
mod sys;

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;

use offramp_core::hal::{Backend, Device, DeviceInfo};
use offramp_core::{Result, Settings, error};

use crate::device::CudaDevice;
use crate::driver::{Driver, call};

/// The CUDA driver and its devices.
pub struct Cuda {
    driver: Arc<Driver>,
    handles: Vec<sys::Device>,
    devices: Vec<DeviceInfo>,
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
        Ok(Self { driver, handles, devices, settings: settings.clone() })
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
        Ok(Box::new(CudaDevice::open(&self.driver, handle, info.clone(), &self.settings)?))
    }
}
