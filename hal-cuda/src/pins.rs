//! Host memory that is pinned on request.
//!
//! The driver registers a range once, for all devices, and refuses to do so again. So a pin inside
//! a registered range shares it, and the last to go ends it.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ffi::{c_uint, c_void};
use core::ops::Range;

use offramp_core::hal::Address;
use offramp_core::sync::Mutex;
use offramp_core::{Result, error};

use crate::context::Context;
use crate::driver::call;
use crate::sys::{self, Handle};

/// The pins of all devices.
#[derive(Default)]
pub(crate) struct Pins(Mutex<Vec<Pin>>);

struct Pin {
    /// The context that asked.
    user: Handle,
    host: usize,
    /// `None` if the program had pinned the memory itself.
    registration: Option<Arc<Registration>>,
}

struct Registration {
    /// The registration would end with it.
    context: Arc<Context>,
    range: Range<usize>,
}

impl Pins {
    /// # Safety
    /// The range stays allocated until it is removed.
    pub(crate) unsafe fn add(
        &self,
        context: &Arc<Context>,
        host: *mut u8,
        size: usize,
    ) -> Result<Address> {
        let (mut pins, driver) = (self.0.lock(), context.enter()?);
        let range = host as usize..(host as usize).saturating_add(size);
        let mut registration = pins
            .iter()
            .filter_map(|pin| pin.registration.as_ref())
            .find(|it| it.range.contains(&range.start) && range.end <= it.range.end)
            .cloned();
        let (is_new, mut address) = (registration.is_none() && !is_pinned(context, host, size), 0);
        // SAFETY: the caller keeps the range allocated, and the other pointer is to a local.
        unsafe {
            if is_new {
                call!(driver.cuMemHostRegister_v2(host, size, sys::HOST_PORTABLE_AND_MAPPED))?;
                registration = Some(Arc::new(Registration { context: Arc::clone(context), range }));
            }
            call!(driver.cuMemHostGetDevicePointer_v2(&mut address, host, 0))
                .inspect_err(|_| _ = is_new.then(|| (driver.cuMemHostUnregister)(host)))?;
        }
        pins.push(Pin { user: context.handle, host: host as usize, registration });
        Ok(address)
    }

    /// # Safety
    /// No unfinished work of this context uses the range.
    pub(crate) unsafe fn remove(&self, context: &Context, host: *mut u8) -> Result<()> {
        let mut pins = self.0.lock();
        let index = pins.iter().position(|pin| (pin.user, pin.host) == (context.handle, host as _));
        let index = index.ok_or_else(|| error!(InvalidArgument, "{host:p} is not pinned"))?;
        let Some(last) = pins.swap_remove(index).registration.and_then(Arc::into_inner) else {
            return Ok(());
        };
        let driver = last.context.enter()?;
        // SAFETY: every pin of the range has gone, each with the caller's promise.
        unsafe { call!(driver.cuMemHostUnregister(last.range.start as *mut u8)) }
    }
}

/// Whether a range is pinned as a whole, by anyone, and has one address for copies and kernels.
/// Write-combined or registered memory may have two.
pub(crate) fn is_pinned(context: &Context, host: *const u8, size: usize) -> bool {
    let Ok(driver) = context.make_current() else { return false };
    let address = host as Address;
    let (mut memory, mut length): (c_uint, usize) = (0, 0);
    let (mut on_device, mut start): (Address, Address) = (0, 0);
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
    // SAFETY: each answer has the type that its attribute is documented with.
    let status = unsafe {
        (driver.cuPointerGetAttributes)(4, which.as_ptr(), answers.as_mut_ptr(), address)
    };
    let end = address.checked_sub(start).and_then(|offset| offset.checked_add(size as u64));
    status == sys::SUCCESS
        && memory == sys::MEMORY_HOST
        && on_device == address
        && end.is_some_and(|end| end <= length as u64)
}
