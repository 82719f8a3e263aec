//! What each back end finds on this machine. No device is started.

use offramp_core::hal::{self, DeviceInfo};
use offramp_core::image::Machine;
use offramp_core::settings::Backends;
use offramp_core::{Result, Settings, error};

pub(crate) struct Backend {
    pub(crate) name: &'static str,
    pub(crate) machine: Machine,
    pub(crate) devices: Vec<DeviceInfo>,
    /// Why there are no devices, if there are none.
    pub(crate) reason: Option<String>,
}

/// Every back end, in the order in which the runtime numbers their devices.
pub(crate) fn survey(settings: &Settings) -> [Backend; 3] {
    [("amdgpu", Machine::Amdgcn), ("cuda", Machine::Nvptx), ("host", Machine::X86_64)].map(
        |(name, machine)| {
            let (devices, reason) = match discover(machine, settings) {
                Ok(found) if found.devices().is_empty() => {
                    (Vec::new(), Some("none is present".into()))
                }
                Ok(found) => (found.devices().into(), None),
                Err(error) => (Vec::new(), Some(error.to_string())),
            };
            Backend { name, machine, devices, reason }
        },
    )
}

fn discover(machine: Machine, settings: &Settings) -> Result<Box<dyn hal::Backend>> {
    let allowed = |backend| settings.backends.contains(backend);
    Ok(match machine {
        Machine::Amdgcn if allowed(Backends::AMDGPU) => {
            Box::new(offramp_hal_amdgpu::Amdgpu::discover(settings)?)
        }
        Machine::Nvptx if allowed(Backends::CUDA) => {
            Box::new(offramp_hal_cuda::Cuda::discover(settings)?)
        }
        Machine::X86_64 if allowed(Backends::HOST) => {
            Box::new(offramp_hal_host::Host::discover(settings)?)
        }
        _ => return Err(error!(Unavailable, "OFFRAMP_BACKENDS leaves it out")),
    })
}
