//! The back ends that offramp ships.

use std::fmt::Write;

use offramp_core::hal::Backend;
use offramp_core::image::Machine;
use offramp_core::settings::Backends;
use offramp_core::{Result, Settings, error};
use offramp_hal_amdgpu::Amdgpu;
use offramp_hal_cuda::Cuda;
use offramp_omp::Device;

use crate::initial_thread::host_backend;

const SHIPPED: [(Machine, &str, Backends); 3] = [
    (Machine::Amdgcn, "amdgpu", Backends::AMDGPU),
    (Machine::Nvptx, "cuda", Backends::CUDA),
    (Machine::X86_64, "host", Backends::HOST),
];

/// Starts the back end for `machine`, if the settings allow it and it has devices.
pub fn discover(machine: Machine, settings: &Settings) -> Result<Box<dyn Backend>> {
    let shipped = SHIPPED.into_iter().find(|(its, ..)| *its == machine);
    let (_, name, flag) =
        shipped.ok_or_else(|| error!(Unavailable, "no back end runs {machine:?}"))?;
    if !settings.backends.contains(flag) {
        return Err(error!(Unavailable, "OFFRAMP_BACKENDS leaves out {name}"));
    }
    Ok(match machine {
        Machine::Amdgcn => Box::new(Amdgpu::discover(settings)?),
        Machine::Nvptx => Box::new(Cuda::discover(settings)?),
        _ => Box::new(host_backend(settings)?),
    })
}

/// Every back end by name, in the order of device numbers, with why if it found nothing.
pub fn backends(settings: &Settings) -> Vec<(&'static str, Result<Box<dyn Backend>>)> {
    SHIPPED.into_iter().map(|(machine, name, _)| (name, discover(machine, settings))).collect()
}

/// A device's properties, as `__tgt_print_device_info` shows them.
pub fn describe(device: &Device) -> String {
    let info = device.info();
    let mut text = format!("Device {}: {}\n", device.number(), info.name);
    let rows: [(&str, &dyn std::fmt::Display); 9] = [
        ("Back end", &device.backend_name()),
        ("Architecture", &info.target),
        ("Unique id", &info.uid),
        ("Memory in bytes", &info.memory_bytes),
        ("Compute units", &info.compute_units),
        ("Threads per wave", &info.wave_size),
        ("Most threads per team", &info.max_threads),
        ("Shared memory per team", &info.max_shared_bytes),
        ("Unified shared memory", &info.unified_memory),
    ];
    for (name, value) in rows {
        let _ = writeln!(text, "    {name:<24}{value}");
    }
    text
}
