//! Pins the program's host memory in place, with `cuMemHostRegister`.
//!
//! The driver registers a range once for all GPUs, and refuses a range that overlaps a registered
//! one. So all devices count their pins in one table, which decides when to call the driver.

use alloc::sync::Arc;
use core::ffi::{c_uint, c_void};

use offramp_core::Result;
use offramp_core::hal::Address;
use offramp_core::memory::{Lock, PinTable};
use offramp_core::sync::Mutex;

use crate::context::PrimaryContext;
use crate::driver::call;
use crate::sys;

/// The context in which we registered a range, or `None` if the program had pinned it already.
/// The table keeps that context alive, because the registration would end with it.
type RegisteredIn = Option<Arc<PrimaryContext>>;

/// The pins of all devices.
#[derive(Default)]
pub(crate) struct Pins(Mutex<PinTable<RegisteredIn>>);

impl Pins {
    /// Pins a range for the device of `context`, and returns its device address.
    ///
    /// # Safety
    /// The range stays allocated until it is unpinned.
    pub(crate) unsafe fn pin(
        &self,
        context: &Arc<PrimaryContext>,
        host: *mut u8,
        size: usize,
    ) -> Result<Address> {
        self.0.lock().pin(context.handle.0, host.addr(), size, |_| {
            let driver = context.enter()?;
            let must_register = !is_pinned(context, host, size);
            let mut device = 0;
            // SAFETY: the caller keeps the range allocated, and the driver only writes `device`.
            unsafe {
                if must_register {
                    call!(driver.cuMemHostRegister_v2(host, size, sys::HOST_PORTABLE_AND_MAPPED))?;
                }
                call!(driver.cuMemHostGetDevicePointer_v2(&mut device, host, 0)).inspect_err(
                    |_| _ = must_register.then(|| (driver.cuMemHostUnregister)(host)),
                )?;
            }
            let state = must_register.then(|| Arc::clone(context));
            Ok(Lock { host: host.addr()..host.addr() + size, device, state })
        })
    }

    /// Undoes one pin, and unregisters the range if no other pin needs it.
    ///
    /// # Safety
    /// No unfinished work of this context uses the range.
    pub(crate) unsafe fn unpin(&self, context: &PrimaryContext, host: *mut u8) -> Result<()> {
        // The table stays locked during the call, so that no new pin finds the old registration.
        let mut table = self.0.lock();
        let ended = table.unpin(context.handle.0, host.addr())?;
        let Some(Lock { host, state: Some(registered_in), .. }) = ended else { return Ok(()) };
        let driver = registered_in.enter()?;
        // SAFETY: every pin of the range has been undone, each by a caller whose work had finished.
        unsafe { call!(driver.cuMemHostUnregister(host.start as *mut u8)) }
    }
}

/// Whether all of a range is pinned, by us or by the program, and kernels reach it at its host
/// address. Write-combined or registered memory can have a different address on the device.
pub(crate) fn is_pinned(context: &PrimaryContext, host: *const u8, size: usize) -> bool {
    let Ok(driver) = context.make_current() else { return false };
    let address = host as Address;
    let mut memory: c_uint = 0;
    let mut length: usize = 0;
    let mut on_device: Address = 0;
    let mut start: Address = 0;
    let which = [
        sys::POINTER_MEMORY_TYPE,
        sys::POINTER_ON_DEVICE,
        sys::POINTER_RANGE_START,
        sys::POINTER_RANGE_SIZE,
    ];
    let mut answers: [*mut c_void; 4] = [
        (&raw mut memory).cast(),
        (&raw mut on_device).cast(),
        (&raw mut start).cast(),
        (&raw mut length).cast(),
    ];
    // SAFETY: each pointer in `answers` is to a local of its attribute's documented type.
    let status = unsafe {
        (driver.cuPointerGetAttributes)(4, which.as_ptr(), answers.as_mut_ptr(), address)
    };
    let end = address.checked_sub(start).and_then(|offset| offset.checked_add(size as u64));
    status == sys::SUCCESS
        && memory == sys::MEMORY_HOST
        && on_device == address
        && end.is_some_and(|end| end <= length as u64)
}
