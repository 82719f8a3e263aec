//! Pins host memory in place, either for the program or just for one large copy.
//!
//! We keep our own record of pins, because ROCr's is not enough. With shared virtual memory, ROCr
//! reports no lock at all. Without it, an unlock names only the start of a range, and silently does
//! nothing if locks of different sizes start there.

use alloc::vec::Vec;
use core::ops::Range;
use core::ptr::null_mut;
use core::time::Duration;

use hsa_sys::{AgentInfo, DeviceType, PointerType};
use offramp_core::hal::Address;
use offramp_core::memory::{Lock, PinTable};
use offramp_core::sync::{Backoff, Mutex};
use offramp_core::{Error, Result, error};

use crate::fault::FaultState;
use crate::hsa::Hsa;
use crate::pointer::inspect;
use crate::topology::Gpu;

/// For a copy below this size, pinning costs more than staging, whatever the settings say.
const MIN_TEMPORARY_PIN: usize = 1 << 20;

/// A pinned range. Its state is `LOCKED` if a lock pinned it. It is `HSA` for memory from one of
/// ROCr's pools, which is pinned already and which ROCr would refuse to lock.
type HsaLock = Lock<PointerType>;

static PINNED: Mutex<Pinned> = Mutex::new(Pinned { table: PinTable::new(), temporary: Vec::new() });

/// All that this process has pinned. A lock serves every GPU, whichever device made it.
struct Pinned {
    /// The program's pins, each an [`HsaLock`].
    table: PinTable<PointerType>,
    /// The ranges that are locked for one copy. Such a lock can end at any moment, so nothing else
    /// may use it, and no other lock may start at the same address.
    temporary: Vec<Range<usize>>,
}

impl Pinned {
    fn overlaps_temporary(&self, start: usize, size: usize) -> bool {
        let end = start.saturating_add(size);
        self.temporary.iter().any(|range| range.start < end && start < range.end)
    }
}

/// The device address of a host range, if all of the range is inside `lock`.
fn translate(lock: &HsaLock, host: usize, size: usize) -> Option<Address> {
    let offset = host.checked_sub(lock.host.start)?;
    (size <= lock.host.end.checked_sub(host)?).then_some(lock.device + offset as u64)
}

/// The error for a pin that would start where a lock of only `pinned` bytes does.
fn shorter_lock_error(pinned: usize) -> Error {
    error!(InvalidArgument, "only the first {pinned} are pinned; unpin those first")
}

/// One device's access to the process's pins.
pub(crate) struct Pins {
    pub(crate) hsa: &'static Hsa,
    pub(crate) gpu: &'static Gpu,
    pub(crate) faults: &'static FaultState,
}

impl Pins {
    /// Has ROCr lock a range for every GPU, and returns its device address.
    ///
    /// # Safety
    /// The range stays allocated until it is unlocked.
    unsafe fn lock(&self, host: *mut u8, size: usize) -> Result<Address> {
        let mut device = null_mut();
        // SAFETY: the caller keeps the range allocated. An empty list of agents means every GPU.
        unsafe {
            call!(self.hsa, hsa_amd_memory_lock(host.cast(), size, null_mut(), 0, &mut device))
        }?;
        Ok(device as Address)
    }

    /// Ends a lock. After a fault it does nothing, because the GPU may still be using the range.
    ///
    /// # Safety
    /// No unfinished work uses the range.
    unsafe fn unlock(&self, host: *mut u8) -> Result<()> {
        if self.faults.cause().is_some() {
            return Ok(());
        }
        // SAFETY: the caller promises that the GPU has finished with the range.
        unsafe { call!(self.hsa, hsa_amd_memory_unlock(host.cast())) }
    }

    /// Pins a range for the program. It first waits for any copy that has part of it locked.
    ///
    /// # Safety
    /// The range stays allocated until it is unpinned.
    pub(crate) unsafe fn pin(&self, host: *mut u8, size: usize) -> Result<Address> {
        let mut backoff = Backoff::new(Duration::ZERO);
        let mut pinned = loop {
            let pinned = PINNED.lock();
            if !pinned.overlaps_temporary(host.addr(), size) {
                break pinned;
            }
            drop(pinned);
            backoff.pause();
        };
        let lock = |shorter: Option<usize>| match shorter {
            Some(shorter) => Err(shorter_lock_error(shorter)),
            // SAFETY: the caller keeps the range allocated until the pin is undone.
            None => unsafe { self.lock_unless_pooled(host, size) },
        };
        let address = pinned.table.pin(self.gpu.agent.handle as usize, host.addr(), size, lock);
        address.map_err(|cause| cause.context(format_args!("cannot pin {size} bytes at {host:p}")))
    }

    /// Makes the table's entry for a range that no earlier pin covers.
    ///
    /// # Safety
    /// As for [`pin`](Self::pin).
    unsafe fn lock_unless_pooled(&self, host: *mut u8, mut size: usize) -> Result<HsaLock> {
        if host.is_null() || size == 0 {
            return Err(error!(InvalidArgument, "the range is null or empty"));
        }
        let start = host.addr();
        match self.reported_range(host) {
            Some(pooled) if pooled.state == PointerType::HSA => {
                if let Some(device) = translate(&pooled, start, size) {
                    return Ok(Lock { host: start..start + size, device, ..pooled });
                }
            }
            // Another library's lock starts here. ROCr counts ours with it only if the sizes match.
            Some(Lock { host: theirs, .. }) if theirs.start == start => {
                if size > theirs.len() {
                    return Err(shorter_lock_error(theirs.len()));
                }
                size = theirs.len();
            }
            _ => {}
        }
        // SAFETY: the caller keeps its range allocated, and the other library any bytes beyond it.
        let device = unsafe { self.lock(host, size) }?;
        Ok(Lock { host: start..start + size, device, state: PointerType::LOCKED })
    }

    /// Undoes one pin, and ends its lock if no other pin needs that.
    ///
    /// # Safety
    /// No unfinished work of this device uses the range.
    pub(crate) unsafe fn unpin(&self, host: *mut u8) -> Result<()> {
        // The table stays locked during the call, so that no new pin finds the old lock.
        let mut pinned = PINNED.lock();
        match pinned.table.unpin(self.gpu.agent.handle as usize, host.addr())? {
            // SAFETY: every pin of the lock has been undone, each by a caller whose work had
            // finished.
            Some(Lock { host, state: PointerType::LOCKED, .. }) => unsafe {
                self.unlock(host.start as _)
            },
            _ => Ok(()),
        }
    }

    /// The device address of a range that we or another library have pinned as a whole.
    pub(crate) fn pinned_address(&self, host: *const u8, size: usize) -> Option<Address> {
        let pinned = PINNED.lock();
        match pinned.table.device_address(host.addr(), size) {
            // ROCr would report a temporary lock like any other.
            None if !pinned.overlaps_temporary(host.addr(), 1) => {
                translate(&self.reported_range(host)?, host.addr(), size)
            }
            own => own,
        }
    }

    /// Asks ROCr for the host allocation or lock around `host`, whoever made it. Returns `None` if
    /// there is none, or if this GPU has no access to it.
    fn reported_range(&self, host: *const u8) -> Option<HsaLock> {
        let (info, users) = inspect(self.hsa, host.cast()).ok()?;
        // ROCr reports a host address for device memory too, so only the owner tells them apart.
        let usable = matches!(info.kind, PointerType::HSA | PointerType::LOCKED)
            && users.contains(&self.gpu.agent)
            && DeviceType(self.hsa.agent_info(info.owner, AgentInfo::DEVICE).ok()?)
                == DeviceType::CPU;
        let host = info.host_base.addr()..info.host_base.addr() + info.bytes;
        usable.then_some(Lock { host, device: info.agent_base as Address, state: info.kind })
    }

    /// Locks a large range while `copy` runs with its device address.
    ///
    /// Returns `None` if the copy must be staged instead: for example, if the range starts inside
    /// another pin, or if the driver refuses it because it is read-only.
    ///
    /// # Safety
    /// The range is allocated, and `copy` leaves no unfinished work that uses it.
    pub(crate) unsafe fn while_pinned(
        &self,
        host: *mut u8,
        size: usize,
        copy: &mut dyn FnMut(Address) -> Result<()>,
    ) -> Option<Result<()>> {
        // With unified memory (XNACK), kernels use the program's pages directly. A lock would make
        // those pages coarse-grained for good, so kernels would no longer be coherent with the
        // host.
        if size < MIN_TEMPORARY_PIN || self.gpu.info.unified_memory {
            return None;
        }
        let start = host.addr();
        let mut pinned = PINNED.lock();
        if pinned.overlaps_temporary(start, size)
            || pinned.table.device_address(start, 1).is_some()
            || inspect(self.hsa, host.cast()).ok()?.0.kind != PointerType::UNKNOWN
        {
            return None;
        }
        pinned.temporary.push(start..start + size);
        drop(pinned);
        // SAFETY: the range is allocated throughout, and `copy` waits for its work before the
        // unlock.
        let copied =
            unsafe { self.lock(host, size).ok().map(|at| copy(at).and(self.unlock(host))) };
        PINNED.lock().temporary.retain(|range| range.start != start);
        copied
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_range_wholly_inside_a_lock_is_translated() {
        let lock = Lock { host: 1000..1100, device: 5000, state: PointerType::LOCKED };
        assert_eq!(translate(&lock, 1000, 100), Some(5000));
        assert_eq!(translate(&lock, 1099, 1), Some(5099));
        for (host, size) in [(999, 2), (1099, 2), (1200, 1), (1001, usize::MAX)] {
            assert_eq!(translate(&lock, host, size), None);
        }
    }
}
