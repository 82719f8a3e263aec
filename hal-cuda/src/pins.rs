//! Pins the program's host memory in place, with `cuMemHostRegister`.
//!
//! The driver registers a range once for all GPUs, and refuses a range that overlaps a registered
//! one. So all devices count their pins in one table, which decides when to call the driver.

use alloc::sync::Arc;

use offramp_core::Result;
use offramp_core::hal::Address;
use offramp_core::memory::{Lock, PinTable};
use offramp_core::sync::Mutex;

use crate::context::PrimaryContext;
use crate::driver::{call, get};
use crate::sys;

/// The context in which we registered a range, or `None` if the program had pinned it already.
/// The table keeps that context alive, because the registration would end with it.
type RegisteredIn = Option<Arc<PrimaryContext>>;

/// The pins of all devices.
pub(crate) type Pins = Mutex<PinTable<RegisteredIn>>;

/// Makes the table's entry for a range that no earlier pin covers. It registers the range, unless
/// the program has pinned it already.
///
/// # Safety
/// The range stays allocated until it is unpinned.
pub(crate) unsafe fn register(
    context: &Arc<PrimaryContext>,
    host: *mut u8,
    size: usize,
) -> Result<Lock<RegisteredIn>> {
    let driver = context.enter()?;
    let must_register = !is_pinned(context, host, size);
    // SAFETY: the caller keeps the range allocated, and the driver writes only the result.
    let device = unsafe {
        if must_register {
            call!(driver.cuMemHostRegister_v2(host, size, sys::HOST_PORTABLE_AND_MAPPED))?;
        }
        get!(driver.cuMemHostGetDevicePointer_v2(_, host, 0))
            .inspect_err(|_| _ = must_register.then(|| (driver.cuMemHostUnregister)(host)))?
    };
    let state = must_register.then(|| Arc::clone(context));
    Ok(Lock { host: host.addr()..host.addr() + size, device, state })
}

/// Whether all of a range is pinned, by us or by the program, and kernels reach it at its host
/// address. Write-combined or registered memory can have a different address on the device.
pub(crate) fn is_pinned(context: &PrimaryContext, host: *const u8, size: usize) -> bool {
    let Ok(driver) = context.make_current() else { return false };
    let address = host as Address;
    let which = [
        sys::POINTER_MEMORY_TYPE,
        sys::POINTER_ON_DEVICE,
        sys::POINTER_RANGE_START,
        sys::POINTER_RANGE_SIZE,
    ];
    let Some([memory, on_device, start, length]) = driver.inspect(address, which) else {
        return false;
    };
    let end = address.checked_sub(start).and_then(|offset| offset.checked_add(size as u64));
    memory == sys::MEMORY_HOST.into()
        && on_device == address
        && end.is_some_and(|end| end <= length)
}
