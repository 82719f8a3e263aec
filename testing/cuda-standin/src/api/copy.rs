//! Copies and fills. Each returns as early as the real driver ever does.

use super::context::context_of;
use super::handles::Handle;
use super::stream::for_submitting;
use super::{complain, fallible};
use crate::counts;
use crate::settings::MAX_PITCH;
use crate::status::{Result, Status, require};
use crate::transfer::{Extent, Pitch, Side};
use crate::work::Work;

/// A `CUmemorytype`: what a call says that an address is.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
struct MemoryType(u32);

const HOST: MemoryType = MemoryType(1);
const DEVICE: MemoryType = MemoryType(2);
const UNIFIED: MemoryType = MemoryType(4);

/// One end of a copy, as yet unchecked.
struct End {
    memory: MemoryType,
    address: u64,
    pitch: Pitch,
}

impl End {
    /// # Safety
    /// As for [`Side::anywhere`].
    unsafe fn check(self, extent: Extent) -> Result<Side> {
        let [width, rows, slices] = extent;
        let [row_pitch, slice_pitch] = self.pitch;
        require(
            rows == 1 || (width..=MAX_PITCH).contains(&row_pitch),
            "the pitch is below the width or too large",
        )?;
        require(
            slices == 1 || slice_pitch >= row_pitch.saturating_mul(rows),
            "the slices overlap",
        )?;
        match self.memory {
            DEVICE => Side::on_device(self.address, self.pitch, extent),
            // SAFETY: the caller's promise.
            HOST => unsafe { Side::on_host(self.address, self.pitch, extent) },
            // SAFETY: the caller's promise.
            UNIFIED => unsafe { Side::anywhere(self.address, self.pitch, extent) },
            _ => {
                Err(Status::INVALID_VALUE.because("the memory type is not host, device or unified"))
            }
        }
    }
}

/// Queues a copy on `stream`, or with `None` makes a blocking one.
///
/// # Safety
/// An end in pageable memory holds the extent.
unsafe fn copy(to: End, from: End, extent: Extent, stream: Option<Handle>) -> Result {
    let blocks = stream.is_none();
    let stream = for_submitting(stream.unwrap_or(0))?;
    if extent.contains(&0) {
        return Ok(());
    }
    require(
        extent[1..] != [1, 1] || to.address.abs_diff(from.address) >= extent[0] as u64,
        "the ranges overlap",
    )?;
    // SAFETY: pageable memory is only touched before this returns.
    let (to, mut from) = unsafe { (to.check(extent)?, from.check(extent)?) };
    let waits = match (to.is_host_memory(), from.is_host_memory()) {
        (true, true) => true,
        (true, false) => blocks || to.is_pageable(),
        // Even a blocking copy from pageable memory returns before the bytes have arrived.
        (false, true) if from.is_pageable() => {
            if blocks {
                stream.outstanding().iter().for_each(|mark| mark.hurry());
            }
            from = from.staged(extent);
            false
        }
        (false, from_host) => blocks && from_host,
    };
    counts::COPIES.add(1);
    let done = stream.submit(Work::Copy { to, from, extent });
    if waits {
        done.hurry();
    }
    if blocks {
        stream.context.flush_output();
    }
    stream.context.check()
}

/// Exports a blocking copy of one range, and its form for a stream.
macro_rules! linear_copies {
    ($($blocking:ident, $queued:ident: $from:ident to $to:ident;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $blocking(to: u64, from: u64, len: usize) -> Status {
            // SAFETY: the caller's buffers have that length.
            fallible(stringify!($blocking), || unsafe { copy_linear(($to, to), ($from, from), len, None) })
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $queued(to: u64, from: u64, len: usize, stream: Handle) -> Status {
            // SAFETY: the caller's buffers have that length.
            fallible(stringify!($queued), || unsafe { copy_linear(($to, to), ($from, from), len, Some(stream)) })
        }
    )*};
}

linear_copies! {
    cuMemcpy, cuMemcpyAsync: UNIFIED to UNIFIED;
    cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2: HOST to DEVICE;
    cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2: DEVICE to HOST;
    cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2: DEVICE to DEVICE;
}

/// # Safety
/// As for [`copy`].
unsafe fn copy_linear(
    to: (MemoryType, u64),
    from: (MemoryType, u64),
    len: usize,
    stream: Option<Handle>,
) -> Result {
    let [to, from] = [to, from].map(|(memory, address)| End { memory, address, pitch: [len; 2] });
    // SAFETY: the caller's promise.
    unsafe { copy(to, from, [len, 1, 1], stream) }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyPeerAsync(
    to: u64,
    to_context: Handle,
    from: u64,
    from_context: Handle,
    len: usize,
    stream: Handle,
) -> Status {
    fallible("cuMemcpyPeerAsync", || {
        for (address, context) in [(to, to_context), (from, from_context)] {
            let device = context_of(context)?.device;
            let region = crate::memory::Region::containing(address);
            let is_elsewhere = region.is_some_and(|region| {
                region.kind.is_on_device() && region.context.device != device
            });
            // LLVM's runtime swaps the contexts, and hardware goes by the addresses.
            if is_elsewhere {
                complain(
                    "cuMemcpyPeerAsync",
                    format_args!("{address:#x} is not on device {device}"),
                );
            }
        }
        // SAFETY: neither end can be pageable.
        unsafe { copy_linear((DEVICE, to), (DEVICE, from), len, Some(stream)) }
    })
}

/// Where one end's memory is, in `CUDA_MEMCPY2D` and `CUDA_MEMCPY3D`.
#[repr(C)]
struct Location {
    memory: MemoryType,
    host: u64,
    device: u64,
    array: Handle,
}

impl Location {
    fn end(&self, [x, y, z]: [usize; 3], pitch: Pitch) -> End {
        let start = if self.memory == HOST { self.host } else { self.device };
        let offset =
            x.wrapping_add(y.wrapping_mul(pitch[0])).wrapping_add(z.wrapping_mul(pitch[1]));
        End { memory: self.memory, address: start.wrapping_add(offset as u64), pitch }
    }
}

#[repr(C)]
struct End2d {
    origin: [usize; 2],
    location: Location,
    pitch: usize,
}

/// `CUDA_MEMCPY2D`
#[repr(C)]
struct Copy2d {
    from: End2d,
    to: End2d,
    width: usize,
    rows: usize,
}

#[repr(C)]
struct End3d {
    origin: [usize; 3],
    level_of_detail: usize,
    location: Location,
    reserved: usize,
    pitch: usize,
    rows: usize,
}

/// `CUDA_MEMCPY3D`
#[repr(C)]
pub(super) struct Copy3d {
    from: End3d,
    to: End3d,
    extent: Extent,
}

impl Copy3d {
    /// The destination and the source.
    fn ends(&self) -> [End; 2] {
        [&self.to, &self.from].map(|end| {
            end.location.end(end.origin, [end.pitch, end.pitch.saturating_mul(end.rows)])
        })
    }

    /// The checked destination, source and extent of a copy that will be made many times.
    pub(super) fn without_pageable_memory(&self) -> Result<(Side, Side, Extent)> {
        require(!self.extent.contains(&0), "the copy is empty")?;
        let [to, from] = self.ends().map(|end| {
            // SAFETY: a pageable side is dropped unused.
            let side = unsafe { end.check(self.extent) }?;
            require(!side.is_pageable(), "the host memory is not pinned").map(|()| side)
        });
        Ok((to?, from?, self.extent))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpy2DAsync_v2(request: Option<&Copy2d>, stream: Handle) -> Status {
    fallible("cuMemcpy2DAsync", || {
        let Copy2d { from, to, width, rows } = request.ok_or(Status::INVALID_VALUE)?;
        let [to, from] = [to, from]
            .map(|end| end.location.end([end.origin[0], end.origin[1], 0], [end.pitch, 0]));
        // Within a device the driver "may fail" on pitches that it did not choose.
        let within = to.memory == DEVICE && from.memory == DEVICE;
        if within && !(to.pitch[0] | from.pitch[0]).is_multiple_of(8) {
            return Err(Status::INVALID_VALUE.into());
        }
        // SAFETY: the caller's buffers hold the extent.
        unsafe { copy(to, from, [*width, *rows, 1], Some(stream)) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpy3DAsync_v2(request: Option<&Copy3d>, stream: Handle) -> Status {
    fallible("cuMemcpy3DAsync", || {
        let request = request.ok_or(Status::INVALID_VALUE)?;
        let [to, from] = request.ends();
        // SAFETY: the caller's buffers hold the extent.
        unsafe { copy(to, from, request.extent, Some(stream)) }
    })
}

/// Fills `rows` rows of `count` patterns each.
fn fill(
    address: u64,
    pitch: usize,
    pattern: &[u8],
    count: usize,
    rows: usize,
    stream: Handle,
) -> Result {
    let stream = for_submitting(stream)?;
    let extent = [count.saturating_mul(pattern.len()), rows, 1];
    if extent.contains(&0) {
        return Ok(());
    }
    require(
        (address as usize | pitch).is_multiple_of(pattern.len()),
        "the address or pitch is misaligned",
    )?;
    // SAFETY: the end cannot be pageable.
    let to = unsafe { End { memory: DEVICE, address, pitch: [pitch, 0] }.check(extent) }?;
    stream.submit(Work::Fill { to, pattern: pattern.into(), extent });
    Ok(())
}

/// Exports the fills of one element type: on the null stream, on any, and by rows.
macro_rules! fills {
    ($($element:ty: $plain:ident, $queued:ident, $by_rows:ident;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $plain(address: u64, value: $element, count: usize) -> Status {
            fallible(stringify!($plain), || fill(address, 0, &value.to_ne_bytes(), count, 1, 0))
        }

        #[unsafe(no_mangle)]
        extern "C" fn $queued(address: u64, value: $element, count: usize, stream: Handle) -> Status {
            fallible(stringify!($queued), || fill(address, 0, &value.to_ne_bytes(), count, 1, stream))
        }

        #[unsafe(no_mangle)]
        extern "C" fn $by_rows(
            address: u64, pitch: usize, value: $element, count: usize, rows: usize, stream: Handle,
        ) -> Status {
            fallible(stringify!($by_rows), || fill(address, pitch, &value.to_ne_bytes(), count, rows, stream))
        }
    )*};
}

fills! {
    u8: cuMemsetD8_v2, cuMemsetD8Async, cuMemsetD2D8Async;
    u16: cuMemsetD16_v2, cuMemsetD16Async, cuMemsetD2D16Async;
    u32: cuMemsetD32_v2, cuMemsetD32Async, cuMemsetD2D32Async;
}
