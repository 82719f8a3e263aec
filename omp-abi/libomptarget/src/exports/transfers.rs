//! The routines that copy and fill memory, and their asynchronous forms, which run as tasks.

use std::ffi::c_int;
use std::ptr;

use offramp_core::hal::{Address, Direction, Rows};
use offramp_core::stream::Rect;
use offramp_core::{Result, error};
use offramp_omp::observe::Site;
use offramp_omp_abi::libomp::{Dependence, libomp};
use offramp_omp_process::{Caller, Memory};

use super::{FAILURE, SUCCESS};
use crate::state::PROCESS;

/// The number and the list of an asynchronous routine's depend objects.
type Depends = (c_int, *const *const Dependence);

/// Runs `work` now, or as a deferred task if the routine is asynchronous and so has `depends`.
///
/// # Safety
/// The depend objects are valid, and it is sound to run `work` on any thread.
unsafe fn run_or_defer(
    routine: &'static str,
    depends: Option<Depends>,
    work: impl FnOnce() -> Result<()> + 'static,
) -> c_int {
    let _call = PROCESS.enter(Caller::Program);
    let Some((count, objects)) = depends else {
        return PROCESS.check_routine(routine, work()).map_or(FAILURE, |()| SUCCESS);
    };
    // The routine returns success before the task runs, so a failure has to stop the program.
    let job = move || {
        let call = PROCESS.enter(Caller::DeferredTask);
        if PROCESS.leaves_out(&call) {
            return;
        }
        work().unwrap_or_else(|error| PROCESS.fatal(format_args!("{routine} failed: {error}")));
    };
    match libomp() {
        // SAFETY: the caller's promise.
        Some(libomp) => unsafe { libomp.defer(count, objects, Box::new(job)) },
        None => job(),
    }
    SUCCESS
}

/// Copies `rect` between two devices, either of which may be the host. `devices` has the
/// destination first.
///
/// # Safety
/// Both sides of `rect` stay valid until it has been copied. The depend objects are valid.
unsafe fn copy(
    routine: &'static str,
    rect: Result<Rect>,
    devices: [c_int; 2],
    depends: Option<Depends>,
) -> c_int {
    let rect = PROCESS.check_routine(routine, rect);
    let memories = devices.map(|number| PROCESS.routine_device(routine, number));
    let (Some(rect), [Some(to), Some(from)]) = (rect, memories) else { return FAILURE };
    let site = Site::default();
    // SAFETY: both sides stay valid until the copy is done, and any thread can make it.
    unsafe {
        run_or_defer(routine, depends, move || match (to, from) {
            (Memory::Host, Memory::Host) => rect.for_each_row(|to, from| {
                ptr::copy(from as *const u8, to as *mut u8, rect.row_size());
                Ok(())
            }),
            (Memory::Device(to), Memory::Host) => to.copy(&site, Direction::Upload, &rect),
            (Memory::Host, Memory::Device(from)) => from.copy(&site, Direction::Download, &rect),
            (Memory::Device(to), Memory::Device(from)) if ptr::eq(to, from) => {
                to.copy(&site, Direction::Within, &rect)
            }
            (Memory::Device(to), Memory::Device(from)) => to.copy_from(&site, from, &rect),
        })
    }
}

/// Checks the arguments of a contiguous copy. Each pair has the destination first.
fn contiguous([to, from]: [Address; 2], size: usize, offsets: [usize; 2]) -> Result<Rect> {
    if size > 0 && (to == 0 || from == 0) {
        return Err(error!(InvalidArgument, "a pointer is null"));
    }
    if size > isize::MAX as usize {
        return Err(error!(InvalidArgument, "{size} bytes are more than there is memory"));
    }
    Ok(Rect::new(to.wrapping_add(offsets[0] as u64), from.wrapping_add(offsets[1] as u64), size))
}

/// Checks the arguments of `omp_target_memcpy_rect`, and converts them to byte addresses and
/// pitches. `arrays` and `lists` are in the order of the routine's parameters.
///
/// # Safety
/// Each list is null or has `rank` numbers.
unsafe fn subarray(
    arrays: [Address; 2],
    element_size: usize,
    rank: c_int,
    lists: [*const usize; 5],
) -> Result<Rect> {
    if rank < 1 || element_size == 0 || lists.contains(&ptr::null()) {
        return Err(error!(InvalidArgument, "the rank or element size is zero, or a list is null"));
    }
    // SAFETY: no list is null, so each has `rank` numbers.
    let lists = lists.map(|list| unsafe { std::slice::from_raw_parts(list, rank as usize) });
    let [volume, to_offsets, from_offsets, to_dimensions, from_dimensions] = lists;
    // One side's offset in bytes, and its pitches from the innermost dimension outwards. It is
    // `None` if the end of the block would overflow.
    let offset_and_pitches = |offsets: &[usize], dimensions: &[usize]| {
        let mut start = 0usize;
        let mut next_pitch = Some(element_size);
        let mut pitches = Vec::new();
        for axis in (0..volume.len()).rev() {
            let pitch = next_pitch?;
            offsets[axis].checked_add(volume[axis])?.checked_mul(pitch)?.checked_add(start)?;
            start += offsets[axis] * pitch;
            pitches.push(pitch);
            next_pitch = pitch.checked_mul(dimensions[axis]);
        }
        Some((start, pitches))
    };
    let too_large = || error!(InvalidArgument, "the block is larger than memory");
    let (to, to_pitches) = offset_and_pitches(to_offsets, to_dimensions).ok_or_else(too_large)?;
    let (from, from_pitches) =
        offset_and_pitches(from_offsets, from_dimensions).ok_or_else(too_large)?;
    let mut rect = contiguous(arrays, element_size, [to, from])?;
    for ((&count, to_pitch), from_pitch) in volume.iter().rev().zip(to_pitches).zip(from_pitches) {
        rect.repeat(Rows { count, to_pitch, from_pitch })?;
    }
    Ok(rect)
}

/// Fills `size` bytes with `value`. Returns `to`, or zero after a failure.
///
/// # Safety
/// The range stays valid until it has been filled, and the depend objects are valid.
unsafe fn set(
    routine: &'static str,
    to: Address,
    value: u8,
    size: usize,
    device: c_int,
    depends: Option<Depends>,
) -> Address {
    let Some(memory) = PROCESS.routine_device(routine, device) else { return 0 };
    // SAFETY: the range stays valid until it has been filled, and any thread can fill it.
    let status = unsafe {
        run_or_defer(routine, depends, move || match memory {
            _ if to == 0 || size == 0 => Ok(()),
            Memory::Host => {
                ptr::write_bytes(to as *mut u8, value, size);
                Ok(())
            }
            Memory::Device(device) => device.fill(to, value, size),
        })
    };
    if status == SUCCESS { to } else { 0 }
}

/// Defines the three routines. Their asynchronous forms take the `extra` parameters too.
macro_rules! routines {
    ($($memcpy:ident, $rect:ident, $memset:ident: ($($extra:ident: $ty:ty),*) => $depends:expr;)*) => {$(export! {
        fn $memcpy(
            to: Address, from: Address, size: usize, to_offset: usize, from_offset: usize,
            to_device: c_int, from_device: c_int, $($extra: $ty,)*
        ) -> c_int {
            let rect = contiguous([to, from], size, [to_offset, from_offset]);
            // SAFETY: OpenMP requires valid ranges and depend objects.
            unsafe { copy(stringify!($memcpy), rect, [to_device, from_device], $depends) }
        }

        fn $rect(
            to: Address, from: Address, element_size: usize, rank: c_int, volume: *const usize,
            to_offsets: *const usize, from_offsets: *const usize,
            to_dimensions: *const usize, from_dimensions: *const usize,
            to_device: c_int, from_device: c_int, $($extra: $ty,)*
        ) -> c_int {
            // Two null pointers ask how many dimensions are supported.
            if to == 0 && from == 0 {
                return c_int::MAX;
            }
            let lists = [volume, to_offsets, from_offsets, to_dimensions, from_dimensions];
            // SAFETY: OpenMP requires lists of `rank` numbers.
            let rect = unsafe { subarray([to, from], element_size, rank, lists) };
            // SAFETY: OpenMP requires valid arrays and depend objects.
            unsafe { copy(stringify!($rect), rect, [to_device, from_device], $depends) }
        }

        fn $memset(to: Address, value: c_int, size: usize, device: c_int, $($extra: $ty,)*) -> Address {
            // SAFETY: OpenMP requires a valid range and valid depend objects.
            unsafe { set(stringify!($memset), to, value as u8, size, device, $depends) }
        }
    })*};
}

routines! {
    omp_target_memcpy, omp_target_memcpy_rect, omp_target_memset: () => None;
    omp_target_memcpy_async, omp_target_memcpy_rect_async, omp_target_memset_async:
        (count: c_int, objects: *const *const Dependence) => Some((count, objects));
}
