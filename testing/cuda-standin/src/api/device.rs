//! Start-up, error texts, and what each device says about itself.

use std::ffi::c_char;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use offramp_testing_support::start_up;

use super::{INITIALIZED, Out, anytime, fallible, inject};
use crate::settings::{self, Mode, SETTINGS};
use crate::status::{Result, Status, require};

const DRIVER_VERSION: i32 = 12090;

/// The index of the device with this ordinal.
pub(super) fn index_of(ordinal: i32) -> Result<usize> {
    let index = usize::try_from(ordinal).ok().filter(|&index| index < SETTINGS.devices);
    index
        .ok_or_else(|| Status::INVALID_DEVICE.because(format_args!("there is no device {ordinal}")))
}

/// Writes as much of `text` as fits, and a NUL.
///
/// # Safety
/// `buffer` has room for `capacity` bytes, which is not zero.
pub(super) unsafe fn write_text(buffer: *mut u8, capacity: usize, text: &str) {
    let len = text.len().min(capacity - 1);
    // SAFETY: the caller's promise.
    unsafe {
        buffer.copy_from(text.as_ptr(), len);
        buffer.add(len).write(0);
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(flags: u32) -> Status {
    static FORKED: AtomicBool = AtomicBool::new(false);
    static WATCH_FORKS: Once = Once::new();
    // As with the real driver, a forked child cannot use the devices.
    extern "C" fn in_child() {
        FORKED.store(true, Relaxed);
        INITIALIZED.store(false, Relaxed);
    }
    anytime("cuInit", || {
        inject("cuInit", Status::UNKNOWN)?;
        require(flags == 0, "the flags must be 0")?;
        if FORKED.load(Relaxed) {
            return Err(Status::NOT_INITIALIZED.into());
        } else if SETTINGS.devices == 0 {
            return Err(Status::NO_DEVICE.into());
        }
        // SAFETY: the handler only stores to atomics, and the library is never unloaded.
        WATCH_FORKS.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        start_up::start_driver();
        INITIALIZED.store(true, Relaxed);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<i32>) -> Status {
    anytime("cuDriverGetVersion", || version.put(DRIVER_VERSION))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(status: Status, name: Out<*const c_char>) -> Status {
    anytime("cuGetErrorName", || {
        put_text(name, status.texts().map(|(name, _)| name.as_ptr().cast()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(status: Status, text: Out<*const c_char>) -> Status {
    anytime("cuGetErrorString", || put_text(text, status.texts().map(|(_, text)| text.as_ptr())))
}

fn put_text(out: Out<*const c_char>, text: Option<*const c_char>) -> Result {
    out.put(text.unwrap_or_default())?;
    text.map(drop).ok_or(Status::INVALID_VALUE.into())
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<i32>) -> Status {
    fallible("cuDeviceGetCount", || count.put(SETTINGS.devices as i32))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<i32>, ordinal: i32) -> Status {
    fallible("cuDeviceGet", || index_of(ordinal).and_then(|_| device.put(ordinal)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(name: *mut u8, capacity: i32, device: i32) -> Status {
    fallible("cuDeviceGetName", || {
        index_of(device)?;
        require(!name.is_null() && capacity > 0, "there is no room for the name")?;
        // SAFETY: the caller has that much room.
        unsafe {
            write_text(name, capacity as usize, &format!("Simulated sm_{} GPU", SETTINGS.arch))
        };
        Ok(())
    })
}

fn uuid_of(number: usize) -> [u8; 16] {
    let mut bytes = *b"cuda-standin\0\0\0\0";
    bytes[15] = number as u8;
    bytes
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, device: i32) -> Status {
    fallible("cuDeviceGetUuid", || uuid.put(uuid_of(index_of(device)?)))
}

/// The first form, which names the whole GPU of a MIG instance.
#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid(uuid: Out<[u8; 16]>, device: i32) -> Status {
    fallible("cuDeviceGetUuid", || {
        let index = index_of(device)?;
        uuid.put(uuid_of(if SETTINGS.mode == Mode::Mig { settings::MAX_DEVICES } else { index }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(bytes: Out<u64>, device: i32) -> Status {
    fallible("cuDeviceTotalMem", || index_of(device).and_then(|_| bytes.put(SETTINGS.memory)))
}

/// The first form, with 32 bits, which LLVM 16 loads.
#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem(bytes: Out<u32>, device: i32) -> Status {
    let total = SETTINGS.memory.try_into().unwrap_or(u32::MAX);
    fallible("cuDeviceTotalMem", || index_of(device).and_then(|_| bytes.put(total)))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceCanAccessPeer(can: Out<i32>, device: i32, peer: i32) -> Status {
    fallible("cuDeviceCanAccessPeer", || can.put((index_of(device)? != index_of(peer)?).into()))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Out<u32>, attribute: u32, device: i32) -> Status {
    fallible("cuDeviceGetAttribute", || {
        let device = index_of(device)? as u32;
        value.put(match attribute {
            1 => settings::MAX_BLOCK_THREADS,
            2..=4 => settings::MAX_BLOCK[attribute as usize - 2],
            5..=7 => settings::MAX_GRID[attribute as usize - 5],
            8 => settings::SHARED_PER_BLOCK,
            9 => 64 << 10, // constant memory
            10 => crate::ptx::WARP_SIZE as u32,
            11 => settings::MAX_PITCH as u32,
            12 | 82 => 64 << 10, // registers in a block, and in a multiprocessor
            13 | 36 => 1_000_000, // the clocks, in kHz
            14 => 512,           // texture alignment
            16 => settings::multiprocessors(),
            // The compute mode.
            20 if SETTINGS.mode == Mode::Prohibited => 2,
            20 if matches!(SETTINGS.mode, Mode::Exclusive | Mode::Taken) => 3,
            33 => device + 1, // PCI bus
            37 => 64,         // memory bus width
            38 => 1 << 20,    // L2 cache
            39 => settings::THREADS_PER_MULTIPROCESSOR,
            40 => 2, // copy engines
            75 => SETTINGS.arch / 10,
            76 => SETTINGS.arch % 10,
            81 | 97 => settings::SHARED_PER_BLOCK_OPT_IN,
            106 => settings::BLOCKS_PER_MULTIPROCESSOR,
            // Overlapping work; mapped, unified, managed and registered memory; 64-bit stream words.
            15 | 31 | 19 | 41 | 83 | 89 | 91 | 99 | 122 => 1,
            // Every other feature is absent, access to pageable memory among them.
            17..=143 => 0,
            _ => return Err(Status::INVALID_VALUE.into()),
        })
    })
}
