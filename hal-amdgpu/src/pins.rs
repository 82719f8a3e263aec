//! Host memory that is pinned where it lies: for the program, or just for one large copy.

use alloc::vec::Vec;
use core::ops::Range;
use core::ptr::null_mut;
use core::time::Duration;

use hsa_sys::PointerType;
use offramp_core::hal::Address;
use offramp_core::sync::{Mutex, Patience};
use offramp_core::{Result, error};

use crate::hsa::Hsa;
use crate::pointer::inspect;
use crate::topology::Gpu;

/// Below this, pinning costs more than staging, whatever the settings call a large copy.
const WORTH_PINNING: usize = 1 << 20;

/// The ranges that are pinned for one copy, on any device. The runtime reports them like any other
/// pin, but nothing else may rely on one, or start where it does: an unlock names only the start.
static BRIEF_PINS: Mutex<Vec<Range<usize>>> = Mutex::new(Vec::new());

fn overlaps(ranges: &[Range<usize>], start: usize, size: usize) -> bool {
    ranges.iter().any(|range| range.start < start.saturating_add(size) && start < range.end)
}

/// Host memory that a GPU reaches at another address.
#[derive(Clone, Copy)]
struct Window {
    host: usize,
    size: usize,
    device: Address,
}

impl Window {
    fn translate(&self, host: usize, size: usize) -> Option<Address> {
        let offset = host.checked_sub(self.host)?;
        (size <= self.size.checked_sub(offset)?).then_some(self.device + offset as u64)
    }
}

pub(crate) struct Pins {
    hsa: &'static Hsa,
    gpu: &'static Gpu,
    /// This device's lasting pins, in order of host address. A range may be pinned more than once.
    windows: Mutex<Vec<Window>>,
}

impl Pins {
    pub(crate) fn new(hsa: &'static Hsa, gpu: &'static Gpu) -> Self {
        Self { hsa, gpu, windows: Mutex::default() }
    }

    /// # Safety
    /// The range stays allocated until it is unlocked.
    unsafe fn lock(&self, host: *mut u8, size: usize) -> Result<Address> {
        let mut device = null_mut();
        // SAFETY: the caller's promise. No list means every GPU, so that one device's pin cannot
        // take the range from another.
        unsafe {
            call!(self.hsa, hsa_amd_memory_lock(host.cast(), size, null_mut(), 0, &mut device))
        }?;
        Ok(device as Address)
    }

    /// # Safety
    /// The range stays allocated until it is unpinned.
    pub(crate) unsafe fn pin(&self, host: *mut u8, size: usize) -> Result<Address> {
        if host.is_null() || size == 0 {
            return Err(error!(InvalidArgument, "cannot pin {size} bytes at {host:p}"));
        }
        let mut patience = Patience::new(Duration::ZERO);
        let _brief = loop {
            let brief = BRIEF_PINS.lock();
            if !overlaps(&brief, host.addr(), size) {
                break brief;
            }
            drop(brief);
            patience.pause();
        };
        // SAFETY: the caller's promise.
        let device = unsafe { self.lock(host, size) }
            .map_err(|cause| cause.context(format_args!("cannot pin {size} bytes at {host:p}")))?;
        let mut windows = self.windows.lock();
        let place = windows.partition_point(|pin| pin.host <= host.addr());
        windows.insert(place, Window { host: host.addr(), size, device });
        Ok(device)
    }

    /// # Safety
    /// No unfinished work uses the range.
    pub(crate) unsafe fn unpin(&self, host: *mut u8) -> Result<()> {
        let mut windows = self.windows.lock();
        let Ok(place) = windows.binary_search_by_key(&host.addr(), |pin| pin.host) else {
            return Err(error!(InvalidArgument, "no pinned range starts at {host:p}"));
        };
        windows.remove(place);
        // The runtime does not say which of several pins on one address it undoes, so those that
        // are left are no longer trusted to translate.
        windows.iter_mut().filter(|pin| pin.host == host.addr()).for_each(|pin| pin.size = 0);
        drop(windows);
        // SAFETY: the caller's promise.
        unsafe { call!(self.hsa, hsa_amd_memory_unlock(host.cast())) }
    }

    pub(crate) fn pinned_address(&self, host: *const u8, size: usize) -> Option<Address> {
        let windows = self.windows.lock();
        let below = &windows[..windows.partition_point(|pin| pin.host <= host.addr())];
        let own = below.last().and_then(|pin| pin.translate(host.addr(), size));
        drop(windows);
        own.or_else(|| self.foreign_window(host)?.translate(host.addr(), size))
    }

    /// The allocation or lasting pin around `host`, whoever made it, if this GPU has access.
    fn foreign_window(&self, host: *const u8) -> Option<Window> {
        let brief = BRIEF_PINS.lock();
        if overlaps(&brief, host.addr(), 1) {
            return None;
        }
        let (info, users) = inspect(self.hsa, host.cast()).ok()?;
        let usable = matches!(info.kind, PointerType::HSA | PointerType::LOCKED)
            && !info.host_base.is_null()
            && users.contains(&self.gpu.agent);
        let (host, device) = (info.host_base.addr(), info.agent_base as Address);
        usable.then_some(Window { host, size: info.bytes, device })
    }

    /// Declines a range that starts in another pin, or that the driver will not pin, such as one
    /// that is read-only.
    ///
    /// # Safety
    /// The range is allocated, and `copy` leaves no unfinished work that uses it.
    pub(crate) unsafe fn while_pinned(
        &self,
        host: *mut u8,
        size: usize,
        copy: &mut dyn FnMut(Address) -> Result<()>,
    ) -> Option<Result<()>> {
        let (start, mut brief) = (host.addr(), BRIEF_PINS.lock());
        if size < WORTH_PINNING
            || overlaps(&brief, start, size)
            || inspect(self.hsa, host.cast()).ok()?.0.kind != PointerType::UNKNOWN
        {
            return None;
        }
        brief.push(start..start + size);
        drop(brief);
        // SAFETY: the caller's promise.
        let copied = unsafe { self.lock(host, size) }.ok().map(|address| {
            let copied = copy(address);
            if self.gpu.alarm.cause().is_some() {
                return copied;
            }
            // SAFETY: the caller's promise.
            copied.and(unsafe { call!(self.hsa, hsa_amd_memory_unlock(host.cast())) })
        });
        BRIEF_PINS.lock().retain(|range| range.start != start);
        copied
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_range_wholly_inside_a_window_is_translated() {
        let window = Window { host: 1000, size: 100, device: 5000 };
        assert_eq!(window.translate(1000, 100), Some(5000));
        assert_eq!(window.translate(1099, 1), Some(5099));
        for (host, size) in [(999, 2), (1099, 2), (1200, 1), (1001, usize::MAX)] {
            assert_eq!(window.translate(host, size), None);
        }
    }
}
