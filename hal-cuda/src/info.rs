//! Reads a GPU's properties, without starting the GPU.

use alloc::format;
use alloc::string::String;
use core::ffi::CStr;
use core::fmt::Write;

use offramp_core::Result;
use offramp_core::hal::{DeviceInfo, QueueModel};
use offramp_core::image::{Machine, Target};

use crate::driver::{Driver, call, get};
use crate::sys;

const DEFAULT_THREADS: u32 = 128;

pub(crate) fn describe(driver: &Driver, device: sys::Device) -> Result<DeviceInfo> {
    let attribute = |which| driver.attribute(device, which);
    let mut name = [0u8; 256];
    // SAFETY: the driver is told that `name` has 255 bytes, so the last NUL stays.
    unsafe { call!(driver.cuDeviceGetName(name.as_mut_ptr().cast(), 255, device)) }?;
    // SAFETY: the driver writes only the result.
    let memory_bytes: usize = unsafe { get!(driver.cuDeviceTotalMem_v2(_, device)) }?;
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
    let major = attribute(sys::COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(sys::COMPUTE_CAPABILITY_MINOR)?;
    let target = Target::new(Machine::Nvptx, format!("sm_{major}{minor}"));

    let mut info = DeviceInfo::new(name, target, QueueModel::InOrder);
    info.uid = uid(driver, device)?;
    info.memory_bytes = memory_bytes as u64;
    info.compute_units = attribute(sys::MULTIPROCESSOR_COUNT)?;
    info.wave_size = attribute(sys::WARP_SIZE)?.max(1);
    info.waves_per_unit = attribute(sys::MAX_THREADS_PER_MULTIPROCESSOR)? / info.wave_size;
    info.max_threads = attribute(sys::MAX_THREADS_PER_BLOCK)?;
    info.max_groups = driver.dimensions(device, sys::MAX_GRID_DIM)?;
    info.max_shared_bytes = attribute(sys::MAX_SHARED_MEMORY_PER_BLOCK)?
        .max(attribute(sys::MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?);
    info.default_threads = DEFAULT_THREADS;
    info.default_groups = (info.resident_waves() as u32 * info.wave_size / DEFAULT_THREADS).max(1);
    info.unified_memory = attribute(sys::PAGEABLE_MEMORY_ACCESS)? != 0;
    info.max_pitch = attribute(sys::MAX_PITCH)? as usize;
    info.fills = true;
    info.scatters = true;
    info.is_exclusive = attribute(sys::COMPUTE_MODE)? == sys::MODE_EXCLUSIVE_PROCESS;
    Ok(info)
}

/// The GPU's unique id, as `nvidia-smi -L` prints it.
fn uid(driver: &Driver, device: sys::Device) -> Result<String> {
    // SAFETY: the driver writes only the result.
    let whole: [u8; 16] = unsafe { get!(driver.cuDeviceGetUuid(_, device)) }?;
    // All MIG instances of a GPU have the same UUID above. Only the `_v2` function tells them
    // apart.
    let mut bytes = whole;
    if let Some(mig) = &driver.mig {
        // SAFETY: the driver writes 16 bytes, which is the size of `bytes`.
        let status = unsafe { (mig.cuDeviceGetUuid_v2)(&mut bytes, device) };
        driver.check("cuDeviceGetUuid_v2", status)?;
    }
    let mut text = String::from(if bytes == whole { "GPU" } else { "MIG" });
    for (index, byte) in bytes.into_iter().enumerate() {
        let dash = if matches!(index, 0 | 4 | 6 | 8 | 10) { "-" } else { "" };
        let _ = write!(text, "{dash}{byte:02x}");
    }
    Ok(text)
}
