//! Allocating, registering and describing memory.

use std::ffi::c_void;
use std::sync::Arc;

use super::handles::Handle;
use super::stream::for_submitting;
use super::{Out, allocating, context::handle_of, fallible, reliable};
use crate::context::Context;
use crate::lock;
use crate::memory::{self, Kind, Region};
use crate::settings::SETTINGS;
use crate::status::{Result, Status, abort, require};
use crate::stream::any_pending;
use crate::work::Work;

const WRITE_COMBINED: u32 = 4;
const MEMORY_TYPE_HOST: u32 = 1;
const MEMORY_TYPE_DEVICE: u32 = 2;

fn allocate(address: Out<u64>, kind: Kind, len: u64) -> Result {
    let context = Context::current()?;
    require(len != 0, "the size is zero")?;
    let region = Region::allocate(&context, kind, len)?;
    address.put(region.address).inspect_err(|_| region.free())
}

/// The allocation that starts at `address`, which must be of one of the `kinds`.
fn allocation(call: &str, address: u64, kinds: &[Kind]) -> Arc<Region> {
    match Region::containing(address) {
        Some(region) if region.address == address && kinds.contains(&region.kind) => region,
        Some(region) => abort(format_args!(
            "{call}: cannot free {address:#x}, in {:?} memory that starts at {:#x}",
            region.kind, region.address
        )),
        None if memory::when_freed(address).is_some() => {
            abort(format_args!("{call}: {address:#x} is freed twice"))
        }
        None => abort(format_args!("{call}: {address:#x} is not allocated")),
    }
}

/// `cuda.h` does not promise a wait for queued work, so only an H100's shape lets a caller rely on it.
pub(super) fn check_unused(call: &str, region: &Arc<Region>) {
    if !SETTINGS.is_h100
        && region.context.fault.get().is_none()
        && any_pending(|work| work.uses(region))
    {
        abort(format_args!("{call}: queued work still uses the memory at {:#x}", region.address));
    }
}

pub(super) fn free(call: &str, address: u64, kinds: &[Kind]) -> Status {
    reliable(call, || {
        Context::current_even_if_faulted()?;
        if address == 0 {
            return Ok(());
        }
        let region = allocation(call, address, kinds);
        check_unused(call, &region);
        if region.kind != Kind::Registered {
            region.context.drain();
        }
        region.free();
        region.context.check()
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: Out<u64>, len: u64) -> Status {
    allocating("cuMemAlloc", || allocate(address, Kind::Device, len))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocAsync(address: Out<u64>, len: u64, stream: Handle) -> Status {
    allocating("cuMemAllocAsync", || {
        for_submitting(stream).and_then(|_| allocate(address, Kind::Device, len))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocManaged(address: Out<u64>, len: u64, flags: u32) -> Status {
    allocating("cuMemAllocManaged", || {
        require(matches!(flags, 1 | 2), "the flags must be CU_MEM_ATTACH_GLOBAL or _HOST")?;
        allocate(address, Kind::Managed, len)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(address: Out<u64>, len: u64, flags: u32) -> Status {
    allocating("cuMemHostAlloc", || {
        require(flags < 8, "unknown flags")?;
        let kind = if flags & WRITE_COMBINED == 0 { Kind::Pinned } else { Kind::WriteCombined };
        allocate(address, kind, len)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocHost_v2(address: Out<u64>, len: u64) -> Status {
    allocating("cuMemAllocHost", || allocate(address, Kind::Pinned, len))
}

/// The first form, with 32 bits, which LLVM 16 loads.
#[unsafe(no_mangle)]
extern "C" fn cuMemAllocHost(address: Out<u64>, len: u32) -> Status {
    cuMemAllocHost_v2(address, len.into())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> Status {
    free("cuMemFree", address, &[Kind::Device, Kind::Managed])
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(address: u64) -> Status {
    free("cuMemFreeHost", address, &[Kind::Pinned, Kind::WriteCombined])
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync(address: u64, stream: Handle) -> Status {
    reliable("cuMemFreeAsync", || {
        let stream = for_submitting(stream)?;
        stream.submit(Work::Free(allocation("cuMemFreeAsync", address, &[Kind::Device])));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostRegister_v2(address: u64, len: u64, flags: u32) -> Status {
    allocating("cuMemHostRegister", || {
        let context = Context::current()?;
        require(
            address != 0 && len != 0 && flags < 16,
            "a null pointer, no bytes or unknown flags",
        )?;
        require(!memory::is_device_address(address), "this is a device address")?;
        Region::register(&context, address, len)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostUnregister(address: u64) -> Status {
    let is_registered =
        |region: Arc<Region>| region.kind == Kind::Registered && region.address == address;
    if Region::containing(address).is_some_and(is_registered) {
        return free("cuMemHostUnregister", address, &[Kind::Registered]);
    }
    reliable("cuMemHostUnregister", || {
        Err(Status::HOST_MEMORY_NOT_REGISTERED
            .because(format_args!("{address:#x} is not registered")))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostGetDevicePointer_v2(
    on_device: Out<u64>,
    address: u64,
    flags: u32,
) -> Status {
    fallible("cuMemHostGetDevicePointer", || {
        Context::current()?;
        require(flags == 0, "the flags must be 0")?;
        let region = Region::containing(address)
            .filter(|region| !region.kind.is_on_device())
            .ok_or(Status::INVALID_VALUE)?;
        on_device.put(region.on_device(address))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) -> Status {
    fallible("cuMemGetInfo", || {
        free.offer(SETTINGS.memory - lock(&Context::current()?.pages).used);
        total.offer(SETTINGS.memory);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAddressRange_v2(start: Out<u64>, len: Out<u64>, address: u64) -> Status {
    fallible("cuMemGetAddressRange", || {
        Context::current()?;
        let region = Region::containing(address).ok_or(Status::NOT_FOUND)?;
        start.offer(region.address);
        len.offer(region.len);
        Ok(())
    })
}

/// The bytes of a `CUpointer_attribute`. Unknown memory gets the defaults.
fn attribute_of(attribute: u32, address: u64, region: Option<&Region>) -> Result<Vec<u8>> {
    let wide = |value: fn(&Region, u64) -> u64| {
        region.map_or(0, |region| value(region, address)).to_ne_bytes().into()
    };
    let narrow =
        |value: fn(&Region) -> u32, default| region.map_or(default, value).to_ne_bytes().into();
    let memory_type = |region: &Region| {
        if region.kind.is_pinned() { MEMORY_TYPE_HOST } else { MEMORY_TYPE_DEVICE }
    };
    Ok(match attribute {
        1 => wide(|region, _| handle_of(region.context.device) as u64),
        2 => narrow(memory_type, 0),
        3 => wide(Region::on_device),
        4 => wide(|region, host_pointer| if region.kind.is_on_device() { 0 } else { host_pointer }),
        8 => narrow(|region| (region.kind == Kind::Managed).into(), 0),
        9 => narrow(|region| region.context.device as u32, -2i32 as u32),
        11 => wide(|region, _| region.address),
        12 => wide(|region, _| region.len),
        _ => {
            return Err(Status::INVALID_VALUE
                .because(format_args!("attribute {attribute} is not simulated")));
        }
    })
}

/// # Safety
/// `data` is null or has room for the attribute.
unsafe fn put_attribute(
    data: *mut c_void,
    attribute: u32,
    address: u64,
    region: Option<&Region>,
) -> Result {
    require(!data.is_null(), "a result pointer is null")?;
    let bytes = attribute_of(attribute, address, region)?;
    // SAFETY: the caller's promise.
    unsafe { data.copy_from(bytes.as_ptr().cast(), bytes.len()) };
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuPointerGetAttribute(
    data: *mut c_void,
    attribute: u32,
    address: u64,
) -> Status {
    fallible("cuPointerGetAttribute", || {
        let region = Region::containing(address).ok_or(Status::INVALID_VALUE)?;
        // SAFETY: the caller has room for the attribute.
        unsafe { put_attribute(data, attribute, address, Some(&region)) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuPointerGetAttributes(
    count: u32,
    attributes: *const u32,
    data: *const *mut c_void,
    address: u64,
) -> Status {
    fallible("cuPointerGetAttributes", || {
        require(!attributes.is_null() && !data.is_null(), "an array is null")?;
        let region = Region::containing(address);
        (0..count as usize).try_for_each(|index| {
            // SAFETY: both arrays have `count` items, and each result has room.
            unsafe {
                put_attribute(*data.add(index), *attributes.add(index), address, region.as_deref())
            }
        })
    })
}
