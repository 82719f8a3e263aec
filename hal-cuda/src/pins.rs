//! Host memory that is pinned on request.
//!
//! The driver registers a range once, for all devices, and refuses to do so again. So a pin inside
//! a registered range shares it, and the last to go ends it.

use alloc::collections::BTreeMap;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::ffi::{c_uint, c_void};
use core::ops::Range;

use offramp_core::hal::Address;
use offramp_core::sync::Mutex;
use offramp_core::{Result, error};

use crate::context::PrimaryContext;
use crate::driver::call;
use crate::sys;

/// The pins of all devices.
#[derive(Default)]
pub(crate) struct Pins(Mutex<Tables>);

#[derive(Default)]
struct Tables {
    /// Each pin's registration, or `None` if the program had pinned the memory itself. The key is
    /// the address that was asked for and the context that asked.
    pins: BTreeMap<(usize, usize), Vec<Option<Arc<Registration>>>>,
    /// By their first byte. They never overlap.
    registrations: BTreeMap<usize, Weak<Registration>>,
}

struct Registration {
    /// The registration would end with it.
    context: Arc<PrimaryContext>,
    range: Range<usize>,
}

impl Pins {
    /// # Safety
    /// The range stays allocated until it is removed.
    pub(crate) unsafe fn add(
        &self,
        context: &Arc<PrimaryContext>,
        host: *mut u8,
        size: usize,
    ) -> Result<Address> {
        let mut tables = self.0.lock();
        let driver = context.enter()?;
        let range = host as usize..(host as usize).saturating_add(size);
        let below = tables.registrations.range(..=range.start).next_back();
        let mut registration = below
            .and_then(|(_, registration)| registration.upgrade())
            .filter(|it| it.range.contains(&range.start) && range.end <= it.range.end);
        let is_new = registration.is_none() && !is_pinned(context, host, size);
        let mut address = 0;
        // SAFETY: the caller keeps the range allocated, and the other pointer is to a local.
        unsafe {
            if is_new {
                call!(driver.cuMemHostRegister_v2(host, size, sys::HOST_PORTABLE_AND_MAPPED))?;
                registration = Some(Arc::new(Registration { context: Arc::clone(context), range }));
            }
            call!(driver.cuMemHostGetDevicePointer_v2(&mut address, host, 0))
                .inspect_err(|_| _ = is_new.then(|| (driver.cuMemHostUnregister)(host)))?;
        }
        if let Some(new) = registration.as_ref().filter(|_| is_new) {
            tables.registrations.insert(host as usize, Arc::downgrade(new));
        }
        tables.pins.entry((host as usize, context.handle.0)).or_default().push(registration);
        Ok(address)
    }

    /// # Safety
    /// No unfinished work of this context uses the range.
    pub(crate) unsafe fn remove(&self, context: &PrimaryContext, host: *mut u8) -> Result<()> {
        let mut tables = self.0.lock();
        let key = (host as usize, context.handle.0);
        let pins = tables.pins.get_mut(&key);
        let pins = pins.ok_or_else(|| error!(InvalidArgument, "{host:p} is not pinned"))?;
        let registration = pins.pop().flatten();
        if pins.is_empty() {
            tables.pins.remove(&key);
        }
        let Some(last) = registration.and_then(Arc::into_inner) else { return Ok(()) };
        tables.registrations.remove(&last.range.start);
        let driver = last.context.enter()?;
        // SAFETY: every pin of the range has gone, each with the caller's promise.
        unsafe { call!(driver.cuMemHostUnregister(last.range.start as *mut u8)) }
    }
}

/// Whether a range is pinned as a whole, by anyone, and has one address for copies and kernels.
/// Write-combined or registered memory may have two.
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
