//! Counts pins of host memory, and decides when a driver must lock or unlock a range.
//!
//! A *pin* is one call of [`Device::pin`](crate::hal::Device::pin). A *lock* is a range that the
//! driver keeps resident. Drivers do not count their locks reliably, so pins are counted here.

use alloc::collections::BTreeMap;
use core::ops::Range;

use super::ranges::RangeMap;
use crate::hal::Address;
use crate::{Result, error};

/// A range of host memory that a driver has locked.
#[derive(Debug, PartialEq, Eq)]
pub struct Lock<T> {
    /// The host addresses.
    pub host: Range<usize>,
    /// The address at which devices reach the first byte.
    pub device: Address,
    /// Whatever else the back end needs to unlock the range.
    pub state: T,
}

/// A lock's start and end.
type LockKey = (usize, usize);

/// Pins that cannot be told apart. The fields are in the order in which `unpin` searches.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct PinKey {
    owner: usize,
    host: usize,
    lock_end: usize,
    lock_start: usize,
}

/// The pins of all the devices of one driver.
///
/// Every back end has this rule for overlaps:
///
/// - A range that lies wholly inside a lock shares that lock.
/// - A range that begins inside a lock of the same device, and runs past its end, is refused.
/// - Any other range gets a lock of its own. CUDA's driver refuses that if it overlaps another.
///
/// A lock ends when the last pin that shares it is undone.
pub struct PinTable<T> {
    /// How many there are of each pin.
    pins: BTreeMap<PinKey, usize>,
    /// Each lock, and how many pins share it.
    locks: BTreeMap<LockKey, (Lock<T>, usize)>,
    /// The device address of each lock that is not inside another. These locks may overlap, but
    /// the one that starts later also ends later, so one search still finds a covering lock.
    outermost: RangeMap<Address, usize>,
}

impl<T> Default for PinTable<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> PinTable<T> {
    /// Makes an empty table.
    pub const fn new() -> Self {
        Self { pins: BTreeMap::new(), locks: BTreeMap::new(), outermost: RangeMap::new() }
    }

    /// Counts a pin by the device `owner`, and returns the device address of `host`.
    ///
    /// If no lock holds the whole range, `lock` is called to make one that does. If another device
    /// has a shorter lock that also begins at `host`, `lock` is told its size, since not every
    /// driver can tell two such locks apart. If `lock` fails, the table stays as it was.
    pub fn pin(
        &mut self,
        owner: usize,
        host: usize,
        size: usize,
        lock: impl FnOnce(Option<usize>) -> Result<Lock<T>>,
    ) -> Result<Address> {
        let Some(end) = host.checked_add(size.max(1)) else {
            return Err(error!(InvalidArgument, "{size} bytes at {host:#x} cannot exist"));
        };
        let key = match self.outermost.covering(host..end) {
            Some((shared, _)) => (shared.start, shared.end),
            None if self.find(owner, host).is_some() => {
                return Err(error!(InvalidArgument, "{size} bytes at {host:#x} are partly pinned"));
            }
            None => {
                let shorter = self.locks.range((host, 0)..(host + 1, 0)).next_back();
                let mut new = lock(shorter.map(|(_, (lock, _))| lock.host.len()))?;
                // A pin of no bytes still needs a range by which to find it.
                new.host.end = new.host.end.max(end);
                let key = (new.host.start, new.host.end);
                Self::index(&mut self.outermost, &new);
                self.locks.insert(key, (new, 0));
                key
            }
        };
        let (lock_start, lock_end) = key;
        *self.pins.entry(PinKey { owner, host, lock_end, lock_start }).or_default() += 1;
        let (lock, users) = self.locks.get_mut(&key).expect("the lock was just found or made");
        *users += 1;
        Ok(lock.device + (host - lock_start) as u64)
    }

    /// Undoes one pin by the device `owner`. Returns the lock if this was its last pin, and the
    /// caller then has the driver unlock it.
    ///
    /// `host` is where the pin began, or any other address in its lock.
    pub fn unpin(&mut self, owner: usize, host: usize) -> Result<Option<Lock<T>>> {
        let pin = self.find(owner, host);
        let pin = pin.ok_or_else(|| error!(InvalidArgument, "{host:#x} is not pinned"))?;
        let count_down = |count: &mut usize| {
            *count -= 1;
            *count == 0
        };
        self.pins.extract_if(pin..=pin, |_, count| count_down(count)).for_each(drop);
        let key = (pin.lock_start, pin.lock_end);
        let ended = self.locks.extract_if(key..=key, |_, (_, users)| count_down(users)).next();
        let Some((_, (lock, _))) = ended else { return Ok(None) };
        if self.outermost.holding(lock.host.start).is_some_and(|(found, _)| found == lock.host) {
            self.outermost.remove(lock.host.start);
            // The locks that were inside this one may now be outermost.
            for (_, (inner, _)) in self.locks.range((lock.host.start, 0)..(lock.host.end, 0)) {
                Self::index(&mut self.outermost, inner);
            }
        }
        Ok(Some(lock))
    }

    /// The device address of a host range, if one lock holds all of it.
    pub fn device_address(&self, host: usize, size: usize) -> Option<Address> {
        let (lock, device) = self.outermost.covering(host..host.checked_add(size)?)?;
        Some(device + (host - lock.start) as u64)
    }

    /// Chooses the pin that an `unpin` of `host` undoes. If several pins began at `host`, that with
    /// the shortest lock goes first, so that the memory of the others stays locked.
    fn find(&self, owner: usize, host: usize) -> Option<PinKey> {
        let first = PinKey { owner, host, lock_end: 0, lock_start: 0 };
        let holds_host =
            |pin: &PinKey| pin.owner == owner && (pin.lock_start..pin.lock_end).contains(&host);
        let above = self.pins.range(first..).next().map(|(&pin, _)| pin).filter(holds_host);
        let below = self.pins.range(..first).next_back().map(|(&pin, _)| pin).filter(holds_host);
        above.filter(|pin| pin.host == host).or(below).or(above)
    }

    /// Adds `lock` to the outermost locks, in place of those inside it, unless it is inside one.
    fn index(outermost: &mut RangeMap<Address, usize>, lock: &Lock<T>) {
        if outermost.covering(lock.host.clone()).is_none() {
            outermost.remove_within(lock.host.clone());
            outermost.insert(lock.host.clone(), lock.device);
        }
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use super::*;

    /// Pins with a driver that locks anything, and maps it at 1000 times its start.
    fn pin(table: &mut PinTable<()>, owner: usize, host: Range<usize>) -> Address {
        let lock = Lock { host: host.clone(), device: host.start as u64 * 1000, state: () };
        table.pin(owner, host.start, host.len(), |_| Ok(lock)).unwrap()
    }

    fn unpin(table: &mut PinTable<()>, owner: usize, host: usize) -> Option<Range<usize>> {
        table.unpin(owner, host).unwrap().map(|lock| lock.host)
    }

    #[test]
    fn a_range_inside_a_lock_shares_it_until_the_last_pin_is_undone() {
        let mut table = PinTable::new();
        assert_eq!(pin(&mut table, 0, 10..50), 10_000);
        assert_eq!(pin(&mut table, 1, 20..30), 10_010);
        assert_eq!(unpin(&mut table, 0, 10), None);
        assert!(table.unpin(0, 20).is_err(), "the remaining pin is another device's");
        assert_eq!(table.device_address(49, 1), Some(10_039));
        assert_eq!(table.device_address(49, 2), None);
        assert_eq!(unpin(&mut table, 1, 20), Some(10..50));
        assert_eq!(table.device_address(20, 1), None);
    }

    #[test]
    fn any_address_in_a_lock_undoes_a_pin() {
        let mut table = PinTable::new();
        pin(&mut table, 0, 10..50);
        pin(&mut table, 0, 20..30);
        assert!(table.unpin(0, 50).is_err());
        assert_eq!(unpin(&mut table, 0, 15), None);
        assert_eq!(unpin(&mut table, 0, 10), Some(10..50));
    }

    #[test]
    fn a_refused_lock_changes_nothing() {
        let mut table = PinTable::new();
        pin(&mut table, 0, 10..50);
        let refuse = |shorter| Err(error!(InvalidArgument, "{shorter:?}"));
        let refused = table.pin(1, 10, 41, refuse).unwrap_err();
        assert_eq!(alloc::format!("{refused}"), "Some(40)");
        assert!(table.pin(0, 49, 2, |_| unreachable!()).is_err());
        assert!(table.pin(0, 10, usize::MAX, |_| unreachable!()).is_err());
        assert_eq!(unpin(&mut table, 0, 10), Some(10..50));
    }

    #[test]
    fn overlapping_pins_stay_locked_in_any_order() {
        let ranges: Vec<_> = (1..5).flat_map(|a| (a + 1..6).map(move |b| a..b)).collect();
        for case in 0..ranges.len().pow(3) * 3 {
            let mut table = PinTable::new();
            let range =
                |n: usize| ranges[case / 3 / ranges.len().pow(n as u32) % ranges.len()].clone();
            let mut live: Vec<_> = (0..3).map(|owner| (owner, range(owner))).collect();
            live.iter().for_each(|(owner, range)| _ = pin(&mut table, *owner, range.clone()));
            live.rotate_left(case % 3);
            while let Some((owner, range)) = live.pop() {
                unpin(&mut table, owner, range.start);
                assert!(
                    live.iter().all(|(_, it)| table.device_address(it.start, it.len()).is_some())
                );
            }
            assert!(table.pins.is_empty() && table.locks.is_empty() && table.outermost.is_empty());
        }
    }
}
