//! The two structures through which the host and LLVM's device runtime exchange settings.
//!
//! Each kernel has a *kernel environment*, which the compiler fills in and the host reads. Each
//! image has a *device environment*, which the host fills in.

use alloc::format;
use alloc::vec::Vec;

use offramp_core::image::Format;
use offramp_core::{Result, error};

use crate::geometry::KernelProperties;
use crate::program::abi::Loading;
use crate::program::memory::{read, write};
use crate::{EntryKind, Mode};

const KERNEL_ENVIRONMENT_SIZE: usize = 48;
/// LLVM 23 has dropped the length of the reduction buffer from the structure.
const KERNEL_ENVIRONMENT_SIZE_23: usize = 40;

fn mode_of(byte: u8, kernel: &str) -> Result<Mode> {
    match byte {
        0 => Ok(Mode::Bare),
        1 => Ok(Mode::Generic),
        2 => Ok(Mode::Spmd),
        3 => Ok(Mode::GenericSpmd),
        6 => Ok(Mode::SpmdNoLoop),
        _ => Err(error!(
            Unsupported,
            "kernel {kernel} has execution mode {byte}, which offramp does not know; build with \
             LLVM 16 to 23"
        )),
    }
}

/// The initial value of a variable, if the image has it. It is read from the file where possible,
/// which saves a copy from the device.
pub(super) fn initial_value(loading: &Loading<'_>, name: &str) -> Result<Option<Vec<u8>>> {
    let symbol = loading.symbols.get(name);
    if let Some(bytes) = symbol.and_then(|symbol| symbol.bytes) {
        return Ok(Some(bytes.into()));
    }
    if loading.image.format() == Format::Elf && symbol.is_none() {
        return Ok(None);
    }
    let Some(global) = loading.memory.global(name)? else { return Ok(None) };
    read(&loading.memory.context, global.address, global.size).map(Some)
}

/// Reads a kernel's mode, its limits on threads and the size of its reduction buffer.
pub(super) fn read_kernel(loading: &Loading<'_>, kernel: &str) -> Result<KernelProperties> {
    if loading.image.target().machine.is_cpu() {
        return Ok(KernelProperties { mode: Mode::Host, ..KernelProperties::default() });
    }
    let variable = |suffix| initial_value(loading, &format!("{kernel}_{suffix}"));
    let Some(bytes) = variable("kernel_environment")? else {
        // Clang 16 records only the mode. A bare kernel has neither variable.
        let byte = variable("exec_mode")?.and_then(|bytes| bytes.first().copied());
        let mode = mode_of(byte.unwrap_or(0), kernel)?;
        let environment_is_last = byte.map(|_| false);
        return Ok(KernelProperties { mode, environment_is_last, ..KernelProperties::default() });
    };
    decode_kernel(&bytes, kernel)
}

/// Decodes a kernel environment of either size.
fn decode_kernel(bytes: &[u8], kernel: &str) -> Result<KernelProperties> {
    let environment_is_last = bytes.len() == KERNEL_ENVIRONMENT_SIZE_23;
    if !environment_is_last && bytes.len() != KERNEL_ENVIRONMENT_SIZE {
        return Err(error!(
            Unsupported,
            "kernel {kernel} has a kernel environment of {} bytes, a layout that offramp does not \
             know; build with LLVM 16 to 23",
            bytes.len()
        ));
    }
    let (fields, _) = bytes.as_chunks::<4>();
    let field = |offset: usize| i32::from_le_bytes(fields[offset / 4]).max(0).unsigned_abs();
    Ok(KernelProperties {
        mode: mode_of(bytes[2], kernel)?,
        min_threads: field(4),
        max_threads: field(8),
        // The size of one partial result. Before LLVM 23, the buffer holds a fixed number of them.
        reduction_bytes: field(20) as usize
            * if environment_is_last { 1 } else { field(24) as usize },
        environment_is_last: Some(environment_is_last),
        ..KernelProperties::default()
    })
}

/// The shared memory that an AMD kernel always has, which is the first field of its descriptor.
pub(super) fn static_shared_bytes(loading: &Loading<'_>, kernel: &str) -> Option<u32> {
    let descriptor = loading.symbols.get(&format!("{kernel}.kd"))?.bytes?;
    descriptor.first_chunk().copied().map(u32::from_le_bytes)
}

/// Fills in the device environment, if the image has one.
pub(super) fn write_device_environment(loading: &mut Loading<'_>) -> Result<()> {
    let Some(global) = loading.memory.global("__omp_rtl_device_environment")? else {
        return Ok(());
    };
    let Loading { settings, options, .. } = *loading;
    let calls = indirect_calls(loading)?;
    let call_table =
        if calls.is_empty() { 0 } else { loading.memory.store(calls.as_flattened())? };
    let info = loading.memory.context.info();
    let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
    // Clang 16's structure ends after the first two words.
    let words = [
        pair(settings.device_rtl_debug, options.device_count as u32),
        pair(options.device_number as u32, settings.shared_memory_size),
        info.clock_hz,
        call_table,
        calls.len() as u64,
        info.resident_waves(),
    ];
    write(&loading.memory.context, global.address, &words, global.size)
}

/// The table by which device code turns a function's host address into its device address. It has
/// pairs of the two, sorted for a binary search.
fn indirect_calls(loading: &Loading<'_>) -> Result<Vec<[u64; 2]>> {
    let mut calls = Vec::new();
    for entry in loading.entries.iter().filter(|entry| entry.kind == EntryKind::Indirect) {
        let device = loading.memory.read_pointer(&entry.name)?;
        // A virtual table gets a pair for each of its slots.
        let offsets = (0..entry.size.max(8) as u64).step_by(8);
        calls.extend(offsets.map(|offset| [entry.host as u64 + offset, device + offset]));
    }
    calls.sort_unstable();
    Ok(calls)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An SPMD kernel of 1 to 128 threads, whose partial results have 8 bytes.
    fn decode(size: usize) -> Result<KernelProperties> {
        let words = [2u32 << 16, 1, 128, 0, 0, 8, 1024, 0, 0, 0, 0, 0, 0, 0];
        decode_kernel(&words.map(u32::to_le_bytes).as_flattened()[..size], "k")
    }

    #[test]
    fn the_size_of_a_kernel_environment_decides_its_layout() {
        let read = |size| decode(size).map(|it| (it.environment_is_last, it.reduction_bytes)).ok();
        assert_eq!(read(48), Some((Some(false), 8 * 1024)));
        assert_eq!(read(40), Some((Some(true), 8)));
        assert_eq!(read(56), None);
    }
}
