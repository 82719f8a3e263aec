//! The GPUs' address space: pool allocations, locked host memory and loaded code.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::config::CONFIG;
use crate::pages::{self, PAGE, Pages};
use crate::status::{Error, require};
use crate::topology::{Agent, GpuSet, Grain, Pool};

/// Fresh memory is filled with this, up to `POISONED_BYTES`, since nothing promises zeroes.
const POISON: u8 = 0xCD;
const POISONED_BYTES: usize = 1 << 20;

/// Rises whenever an address loses its meaning, so that cached translations are dropped.
pub(crate) static GENERATION: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Allocation,
    Lock,
    Code,
}

#[derive(Clone)]
pub(crate) struct Region {
    pub(crate) kind: Kind,
    pub(crate) pool: Pool,
    /// The address that GPUs use.
    pub(crate) base: u64,
    pub(crate) size: u64,
    /// Where the bytes really are.
    pub(crate) backing: u64,
    pub(crate) gpus: GpuSet,
    /// Keeps the backing mapped for whoever holds a clone.
    _pages: Option<Arc<Pages>>,
}

impl Region {
    pub(crate) fn holds(&self, address: u64, size: u64) -> bool {
        address >= self.base && size <= self.size && address - self.base <= self.size - size
    }

    pub(crate) fn backing_of(&self, address: u64) -> *mut u8 {
        (self.backing + (address - self.base)) as *mut u8
    }

    pub(crate) fn is_on_host(&self) -> bool {
        self.pool.owner.gpu().is_none()
    }
}

pub(crate) struct Memory {
    regions: BTreeMap<u64, Region>,
    /// Each lock's base and how often it was taken, by its host address and size.
    locks: BTreeMap<(u64, u64), (u64, u64)>,
    /// No lock has ever been larger, which bounds the search for one that covers an address.
    largest_lock: u64,
    device_addresses: Range<u64>,
    next_address: u64,
    used: [u64; Agent::ALL.len()],
}

impl Memory {
    pub(crate) fn new() -> Self {
        let device_addresses = pages::reserve_device_addresses();
        Self {
            regions: BTreeMap::new(),
            locks: BTreeMap::new(),
            largest_lock: 0,
            next_address: device_addresses.start,
            device_addresses,
            used: Default::default(),
        }
    }

    /// Live allocations, their bytes, and live locks.
    pub(crate) fn census(&self) -> (u64, u64, u64) {
        let allocations = self.regions.values().filter(|region| region.kind == Kind::Allocation);
        let (count, bytes) = allocations.fold((0, 0), |(n, bytes), it| (n + 1, bytes + it.size));
        (count, bytes, self.locks.values().map(|(_, times)| times).sum())
    }

    pub(crate) fn available(&self, agent: Agent) -> u64 {
        Pool { owner: agent, grain: Grain::Coarse }.size() - self.used[agent.node() as usize]
    }

    pub(crate) fn find(&self, address: u64) -> Option<&Region> {
        let (_, region) = self.regions.range(..=address).next_back()?;
        region.holds(address, 1).then_some(region)
    }

    /// Of the locks that cover a host address, the one that starts last.
    pub(crate) fn find_lock(&self, host: u64) -> Option<&Region> {
        let mut near = self.locks_from(host.saturating_sub(self.largest_lock)..=host);
        near.rfind(|lock| host - lock.backing < lock.size)
    }

    /// The locks that start at these host addresses.
    pub(crate) fn locks_from(
        &self,
        hosts: RangeInclusive<u64>,
    ) -> impl DoubleEndedIterator<Item = &Region> {
        let locks = self.locks.range((*hosts.start(), 0)..=(*hosts.end(), u64::MAX));
        locks.map(|(_, (base, _))| &self.regions[base])
    }

    pub(crate) fn is_device_address(&self, address: u64) -> bool {
        self.device_addresses.contains(&address)
    }

    /// Whether kernels reach these addresses although HSA knows nothing of them.
    pub(crate) fn is_reached_by_xnack(&self, address: u64, size: u64) -> bool {
        CONFIG.xnack && !self.is_device_address(address) && pages::is_mapped(address, size)
    }

    pub(crate) fn is_live(&self, region: &Region) -> bool {
        self.regions.get(&region.base).is_some_and(|live| live.backing == region.backing)
    }

    /// The region for `size` bytes at `address`, which `what` needs in one piece.
    pub(crate) fn span(&self, address: u64, size: u64, what: &str) -> &Region {
        match self.find(address) {
            Some(region) if region.holds(address, size) => region,
            Some(Region { base, size: length, .. }) => violation!(
                "{what}: {size} bytes at {address:#x} overrun the {length} bytes at {base:#x}"
            ),
            None if self.is_device_address(address) => {
                violation!("{what}: {address:#x} is device memory that is not allocated")
            }
            None if self.find_lock(address).is_some() => {
                violation!("{what}: {address:#x} is locked: use the address that the lock returned")
            }
            None => violation!("{what}: {address:#x} is unpinned memory: stage it or lock it"),
        }
    }

    /// Addresses rise, with a gap after each region, so overruns and stale pointers hit nothing.
    fn take_addresses(&mut self, size: u64) -> Result<u64, Error> {
        let length = size.next_multiple_of(PAGE) + 16 * PAGE;
        let mut wrapped = false;
        loop {
            let (start, end) = (self.next_address, self.next_address + length);
            if end > self.device_addresses.end {
                require(!std::mem::replace(&mut wrapped, true), Error::OUT_OF_RESOURCES)?;
                self.next_address = self.device_addresses.start;
                continue;
            }
            let last = self.regions.range(..end).next_back();
            match last.map(|(base, region)| base + region.size).filter(|&taken| taken > start) {
                Some(taken) => self.next_address = taken.next_multiple_of(PAGE) + PAGE,
                None => {
                    self.next_address = end;
                    return Ok(start);
                }
            }
        }
    }

    pub(crate) fn allocate(&mut self, pool: Pool, size: u64) -> Result<u64, Error> {
        let region = self.add(Kind::Allocation, pool, size, |_, bytes| {
            let poisoned = bytes.len().min(POISONED_BYTES);
            bytes[..poisoned].fill(POISON);
            Ok(())
        })?;
        Ok(region.base)
    }

    /// Adds zeroed memory, which `fill` sets up given its base address.
    pub(crate) fn add(
        &mut self,
        kind: Kind,
        pool: Pool,
        size: u64,
        fill: impl FnOnce(u64, &mut [u8]) -> Result<(), Error>,
    ) -> Result<&Region, Error> {
        let rounded = size.checked_next_multiple_of(PAGE).unwrap_or(u64::MAX);
        require(rounded <= self.available(pool.owner), Error::OUT_OF_RESOURCES)?;
        let mut pages = Pages::new(rounded).ok_or(Error::OUT_OF_RESOURCES)?;
        let backing = pages.start;
        let base = if pool.owner.gpu().is_some() { self.take_addresses(size)? } else { backing };
        fill(base, pages.bytes_mut())?;
        self.used[pool.owner.node() as usize] += rounded;
        let gpus = [pool.owner].into_iter().collect();
        let region = Region { kind, pool, base, size, backing, gpus, _pages: Some(pages.into()) };
        Ok(self.regions.entry(base).or_insert(region))
    }

    /// Returns the address that GPUs must use, which is never the host's.
    pub(crate) fn lock(&mut self, host: u64, size: u64, gpus: GpuSet) -> Result<u64, Error> {
        if self.is_device_address(host) {
            violation!("hsa_amd_memory_lock was given the device address {host:#x}");
        }
        require(pages::is_mapped(host, size), Error::GENERIC)?;
        let is_pooled = self.find(host).is_some_and(|region| host - region.base < PAGE);
        require(!is_pooled, Error::GENERIC)?;
        if let Some((base, times)) = self.locks.get_mut(&(host, size)) {
            *times += 1;
            return Ok(*base);
        }
        let base = self.take_addresses(size + PAGE)? + host % PAGE;
        let pool = Pool { owner: Agent::Cpu(0), grain: Grain::Coarse };
        let lock = Region { kind: Kind::Lock, pool, base, size, backing: host, gpus, _pages: None };
        self.regions.insert(base, lock);
        self.locks.insert((host, size), (base, 1));
        self.largest_lock = self.largest_lock.max(size);
        Ok(base)
    }

    /// Undoes one lock at `base`, unless it is the last.
    pub(crate) fn unlock_if_shared(&mut self, base: u64) -> bool {
        let Region { backing, size, .. } = self.regions[&base];
        let shared = self.locks.get_mut(&(backing, size)).filter(|(_, times)| *times > 1);
        shared.map(|(_, times)| *times -= 1).is_some()
    }

    pub(crate) fn remove(&mut self, base: u64) {
        let Some(region) = self.regions.remove(&base) else { return };
        match region.kind {
            Kind::Lock => _ = self.locks.remove(&(region.backing, region.size)),
            _ => self.used[region.pool.owner.node() as usize] -= region.size.next_multiple_of(PAGE),
        }
        GENERATION.fetch_add(1, Relaxed);
    }

    /// Replaces the set of GPUs, the owner aside, that reach the region at `base`.
    pub(crate) fn grant(&mut self, base: u64, agents: Vec<Agent>) {
        if let Some(region) = self.regions.get_mut(&base) {
            region.gpus = agents.into_iter().chain([region.pool.owner]).collect();
            GENERATION.fetch_add(1, Relaxed);
        }
    }
}
