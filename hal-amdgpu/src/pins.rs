//! Host memory that is pinned where it lies: for the program, or just for one large copy.
//!
//! The process keeps its own record, because the runtime's is not enough. With shared virtual
//! memory it reports no lock at all. Without, an unlock names only the start, and silently does
//! nothing if locks of different sizes start there.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::Range;
use core::ptr::null_mut;
use core::time::Duration;

use hsa_sys::{AgentInfo, DeviceType, PointerType};
use offramp_core::hal::Address;
use offramp_core::image::Feature;
use offramp_core::sync::{Backoff, Mutex};
use offramp_core::{Result, error};

use crate::fault::FaultState;
use crate::hsa::Hsa;
use crate::pointer::inspect;
use crate::topology::Gpu;

/// Below this, pinning costs more than staging, whatever the settings call a large copy.
const MIN_TEMPORARY_PIN: usize = 1 << 20;

static RECORD: Mutex<Record> =
    Mutex::new(Record { lasting: BTreeMap::new(), temporary: Vec::new() });

/// What is pinned, through any device and for all of them.
struct Record {
    /// By host address.
    lasting: BTreeMap<usize, Pin>,
    /// Pinned for one copy. Nothing else may rely on one, or start where it does.
    temporary: Vec<Range<usize>>,
}

impl Record {
    fn overlaps_temporary(&self, start: usize, size: usize) -> bool {
        self.temporary
            .iter()
            .any(|range| range.start < start.saturating_add(size) && start < range.end)
    }

    fn translate(&self, host: usize, size: usize) -> Option<Address> {
        self.lasting.range(..=host).next_back()?.1.window.translate(host, size)
    }
}

struct Pin {
    window: Window,
    users: usize,
    /// False for memory from one of the runtime's pools, which it would refuse to lock.
    is_locked: bool,
}

/// Host memory, and the address at which a GPU reaches it.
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

    /// Its address for a second pin that starts where it does.
    fn share(&self, size: usize) -> Result<Address> {
        let pinned = self.size;
        self.translate(self.host, size).ok_or_else(|| {
            error!(InvalidArgument, "only the first {pinned} are pinned; unpin those first")
        })
    }
}

pub(crate) struct Pins {
    hsa: &'static Hsa,
    gpu: &'static Gpu,
    faults: &'static FaultState,
}

impl Pins {
    pub(crate) fn new(hsa: &'static Hsa, gpu: &'static Gpu, faults: &'static FaultState) -> Self {
        Self { hsa, gpu, faults }
    }

    /// # Safety
    /// The range stays allocated until it is unlocked.
    unsafe fn lock(&self, host: *mut u8, size: usize) -> Result<Address> {
        let mut device = null_mut();
        // SAFETY: the caller's promise. No list means every GPU.
        unsafe {
            call!(self.hsa, hsa_amd_memory_lock(host.cast(), size, null_mut(), 0, &mut device))
        }?;
        Ok(device as Address)
    }

    /// Does nothing after a fault, when the GPU may still hold the range.
    ///
    /// # Safety
    /// No unfinished work uses the range.
    unsafe fn unlock(&self, host: *mut u8) -> Result<()> {
        if self.faults.cause().is_some() {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { call!(self.hsa, hsa_amd_memory_unlock(host.cast())) }
    }

    /// # Safety
    /// The range stays allocated until it is unpinned.
    pub(crate) unsafe fn pin(&self, host: *mut u8, size: usize) -> Result<Address> {
        if host.is_null() || size == 0 {
            return Err(error!(InvalidArgument, "cannot pin {size} bytes at {host:p}"));
        }
        let mut backoff = Backoff::new(Duration::ZERO);
        let mut record = loop {
            let record = RECORD.lock();
            if !record.overlaps_temporary(host.addr(), size) {
                break record;
            }
            drop(record);
            backoff.pause();
        };
        let pinned = match record.lasting.get_mut(&host.addr()) {
            Some(pin) => pin.window.share(size).inspect(|_| pin.users += 1),
            // SAFETY: the caller's promise.
            None => unsafe { self.first_pin(host, size) }
                .map(|pin| record.lasting.entry(host.addr()).or_insert(pin).window.device),
        };
        pinned.map_err(|cause| cause.context(format_args!("cannot pin {size} bytes at {host:p}")))
    }

    /// # Safety
    /// As [`pin`](Self::pin).
    unsafe fn first_pin(&self, host: *mut u8, mut size: usize) -> Result<Pin> {
        let start = host.addr();
        let mut pooled = None;
        match self.reported_window(host) {
            Some((window, PointerType::HSA)) => pooled = window.translate(start, size),
            // The runtime counts another library's lock and this one only if they are alike.
            Some((window, _)) if window.host == start => {
                size = window.share(size).map(|_| window.size)?
            }
            _ => {}
        }
        // SAFETY: the caller's promise, and the other library's for what is beyond it.
        let device = pooled.map_or_else(|| unsafe { self.lock(host, size) }, Ok)?;
        let window = Window { host: start, size, device };
        Ok(Pin { window, users: 1, is_locked: pooled.is_none() })
    }

    /// # Safety
    /// No unfinished work uses the range.
    pub(crate) unsafe fn unpin(&self, host: *mut u8) -> Result<()> {
        let mut record = RECORD.lock();
        let Some(pin) = record.lasting.get_mut(&host.addr()) else {
            return Err(error!(InvalidArgument, "no pinned range starts at {host:p}"));
        };
        pin.users -= 1;
        if pin.users == 0 && record.lasting.remove(&host.addr()).is_some_and(|pin| pin.is_locked) {
            // SAFETY: the caller's promise.
            unsafe { self.unlock(host) }?;
        }
        Ok(())
    }

    pub(crate) fn pinned_address(&self, host: *const u8, size: usize) -> Option<Address> {
        let start = host.addr();
        let record = RECORD.lock();
        match record.translate(start, size) {
            None if !record.overlaps_temporary(start, 1) => {
                self.reported_window(host)?.0.translate(start, size)
            }
            own => own,
        }
    }

    /// The host allocation or lock around `host`, whoever made it, if this GPU has access.
    fn reported_window(&self, host: *const u8) -> Option<(Window, PointerType)> {
        let (info, users) = inspect(self.hsa, host.cast()).ok()?;
        // Device memory is reported with a host address too, so only its owner tells it apart.
        let usable = matches!(info.kind, PointerType::HSA | PointerType::LOCKED)
            && users.contains(&self.gpu.agent)
            && DeviceType(self.hsa.agent_info(info.owner, AgentInfo::DEVICE).ok()?)
                == DeviceType::CPU;
        let host = info.host_base.addr();
        let device = info.agent_base as Address;
        usable.then_some((Window { host, size: info.bytes, device }, info.kind))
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
        // A lock makes shared virtual memory coarse-grained, and no unlock undoes that. Kernels
        // that use those pages directly would stop being coherent with the host.
        if size < MIN_TEMPORARY_PIN || self.gpu.target.xnack == Feature::On {
            return None;
        }
        let start = host.addr();
        let mut record = RECORD.lock();
        if record.overlaps_temporary(start, size)
            || record.translate(start, 1).is_some()
            || inspect(self.hsa, host.cast()).ok()?.0.kind != PointerType::UNKNOWN
        {
            return None;
        }
        record.temporary.push(start..start + size);
        drop(record);
        // SAFETY: the caller's promise.
        let copied =
            unsafe { self.lock(host, size).ok().map(|at| copy(at).and(self.unlock(host))) };
        RECORD.lock().temporary.retain(|range| range.start != start);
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
