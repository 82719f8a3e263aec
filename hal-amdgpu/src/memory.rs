//! Allocation, access grants and pinning.

use alloc::alloc::{alloc, dealloc};
use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use alloc::{format, vec};
use core::alloc::Layout;
use core::ffi::c_void;
use core::ptr::{self, null, null_mut};

use hsa_sys::{Agent, MemoryPool, PointerInfo, PointerType, Status};
use offramp_core::hal::{Address, MemoryKind};
use offramp_core::sync::Mutex;
use offramp_core::{ErrorKind, Result, error};

use crate::hsa::{Hsa, explain, status_of};
use crate::topology::{Gpu, System};

/// A pool, and the GPUs to which its allocations are opened.
pub(crate) struct Source {
    pool: MemoryPool,
    users: Vec<Agent>,
    /// Its only user owns it.
    private: bool,
    name: &'static str,
}

impl Source {
    pub(crate) fn kernargs(gpu: &Gpu) -> Self {
        let (pool, users) = (gpu.host.kernarg_pool, vec![gpu.agent]);
        Self { pool, users, private: false, name: "kernel argument" }
    }

    fn shared(system: &System, gpu: &Gpu, pool: MemoryPool, name: &'static str) -> Result<Self> {
        let users = system.gpus_for(pool)?;
        Ok(Self { pool, private: pool != gpu.host.fine_pool && users.len() == 1, users, name })
    }

    pub(crate) fn allocate(&self, hsa: &Hsa, size: usize) -> Result<Address> {
        let mut start = null_mut();
        // SAFETY: the pool is the runtime's own.
        let made =
            unsafe { call!(hsa, hsa_amd_memory_pool_allocate(self.pool, size, 0, &mut start)) };
        let opened = made.and_then(|()| {
            self.open(hsa, start).inspect_err(|_| {
                // SAFETY: nothing has seen the allocation.
                unsafe { (hsa.api.hsa_amd_memory_pool_free)(start) };
            })
        });
        opened.map(|()| start as Address).map_err(|cause| {
            let doing = format!("cannot allocate {size} bytes of {} memory", self.name);
            match status_of(&cause) {
                // The second is the answer to a size beyond the whole pool.
                Some(Status::ERROR_OUT_OF_RESOURCES | Status::ERROR_INVALID_ALLOCATION) => {
                    explain(&cause, ErrorKind::OutOfMemory, &format!("{doing}: out of memory"))
                }
                _ => cause.context(doing),
            }
        })
    }

    /// A grant replaces the one before, so it always names every user.
    fn open(&self, hsa: &Hsa, start: *const c_void) -> Result<()> {
        if self.private {
            return Ok(());
        }
        let (count, users) = (self.users.len() as u32, self.users.as_ptr());
        // SAFETY: the list has that many agents, and the runtime checks the address.
        unsafe { call!(hsa, hsa_amd_agents_allow_access(count, users, null(), start)) }
    }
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

pub(crate) struct Memory {
    hsa: &'static Hsa,
    gpu: &'static Gpu,
    device: Source,
    host: Source,
    /// The sizes of device allocations, by their start.
    allocations: Mutex<BTreeMap<Address, usize>>,
    /// In order of host address. A range may be pinned more than once.
    pins: Mutex<Vec<Window>>,
}

impl Memory {
    pub(crate) fn new(system: &'static System, gpu: &'static Gpu) -> Result<Self> {
        Ok(Self {
            hsa: &system.hsa,
            gpu,
            device: Source::shared(system, gpu, gpu.pool, "device")?,
            host: Source::shared(system, gpu, gpu.host.fine_pool, "pinned host")?,
            allocations: Mutex::default(),
            pins: Mutex::default(),
        })
    }

    pub(crate) fn allocate(&self, kind: MemoryKind, size: usize) -> Result<Address> {
        match kind {
            MemoryKind::Device => self.device.allocate(self.hsa, size).inspect(|&start| {
                self.allocations.lock().insert(start, size);
            }),
            MemoryKind::Pinned | MemoryKind::Managed => self.host.allocate(self.hsa, size),
            _ => Err(error!(Unsupported, "an AMD GPU has no {kind:?} memory")),
        }
    }

    /// # Safety
    /// `start` is an allocation's, and no unfinished work uses it.
    pub(crate) unsafe fn free(&self, start: Address) -> Result<()> {
        self.allocations.lock().remove(&start);
        // SAFETY: the caller's promise.
        unsafe { call!(self.hsa, hsa_amd_memory_pool_free(start as _)) }
    }

    pub(crate) fn can_open_to(&self, agent: Agent) -> bool {
        self.device.users.contains(&agent)
    }

    /// Opens the device memory at `address` to this GPU's peers. Allocations are open from the
    /// start; a module's variables and other libraries' memory are not.
    pub(crate) fn open_to_peers(&self, address: Address) -> Result<()> {
        let below = self.allocations.lock().range(..=address).next_back().map(|(&a, &b)| (a, b));
        if below.is_some_and(|(start, size)| address - start < size as u64) {
            return Ok(());
        }
        let (info, users) = self.inspect(address as _)?;
        let is_open = self.device.users.iter().all(|user| users.contains(user));
        if info.kind != PointerType::HSA || info.owner != self.gpu.agent || is_open {
            return Ok(());
        }
        self.device.open(self.hsa, info.agent_base)
    }

    /// # Safety
    /// The range stays allocated until it is unpinned.
    pub(crate) unsafe fn pin(&self, host: *mut u8, size: usize) -> Result<Address> {
        if host.is_null() || size == 0 {
            return Err(error!(InvalidArgument, "cannot pin {size} bytes at {host:p}"));
        }
        let mut device = null_mut();
        // SAFETY: the caller's promise. No list means every GPU, so that one device's pin cannot
        // take the range from another.
        unsafe {
            call!(self.hsa, hsa_amd_memory_lock(host.cast(), size, null_mut(), 0, &mut device))
        }
        .map_err(|cause| cause.context(format_args!("cannot pin {size} bytes at {host:p}")))?;
        let mut pins = self.pins.lock();
        let place = pins.partition_point(|pin| pin.host <= host.addr());
        pins.insert(place, Window { host: host.addr(), size, device: device as Address });
        Ok(device as Address)
    }

    /// # Safety
    /// No unfinished work uses the range.
    pub(crate) unsafe fn unpin(&self, host: *mut u8) -> Result<()> {
        let mut pins = self.pins.lock();
        let Ok(place) = pins.binary_search_by_key(&host.addr(), |pin| pin.host) else {
            return Err(error!(InvalidArgument, "no pinned range starts at {host:p}"));
        };
        pins.remove(place);
        // The runtime does not say which of several pins on one address it undoes, so those that
        // are left are no longer trusted to translate.
        pins.iter_mut().filter(|pin| pin.host == host.addr()).for_each(|pin| pin.size = 0);
        drop(pins);
        // SAFETY: the caller's promise.
        unsafe { call!(self.hsa, hsa_amd_memory_unlock(host.cast())) }
    }

    pub(crate) fn pinned_address(&self, host: *const u8, size: usize) -> Option<Address> {
        let pins = self.pins.lock();
        let nearest = pins[..pins.partition_point(|pin| pin.host <= host.addr())].last().copied();
        drop(pins);
        nearest.and_then(|pin| pin.translate(host.addr(), size)).or_else(|| {
            let (info, users) = self.inspect(host.cast()).ok()?;
            let usable = matches!(info.kind, PointerType::HSA | PointerType::LOCKED)
                && !info.host_base.is_null()
                && users.contains(&self.gpu.agent);
            let (start, device) = (info.host_base.addr(), info.agent_base as Address);
            let window = usable.then_some(Window { host: start, size: info.bytes, device })?;
            window.translate(host.addr(), size)
        })
    }

    /// What the runtime knows of an address, and the agents that have access to it.
    fn inspect(&self, address: *const c_void) -> Result<(PointerInfo, Vec<Agent>)> {
        let mut info = PointerInfo { size: size_of::<PointerInfo>() as u32, ..Default::default() };
        let (mut count, mut list) = (0, null_mut());
        // SAFETY: the structure states its size, and a list comes from `allocate_list`.
        unsafe {
            let allocator = Some(allocate_list as _);
            call!(
                self.hsa,
                hsa_amd_pointer_info(address, &mut info, allocator, &mut count, &mut list)
            )?;
            Ok((info, take_list(list, count as usize)))
        }
    }
}

/// The layout of a list of `size` bytes, behind a word that holds that size.
fn list_layout(size: usize) -> Option<Layout> {
    Layout::array::<usize>(1 + size.div_ceil(size_of::<usize>())).ok()
}

extern "C" fn allocate_list(size: usize) -> *mut c_void {
    // SAFETY: the layout has at least the word that is written.
    unsafe {
        let block = list_layout(size).map_or(null_mut(), |layout| alloc(layout).cast::<usize>());
        if block.is_null() {
            return null_mut();
        }
        block.write(size);
        block.add(1).cast()
    }
}

/// # Safety
/// `list` is null, or came from [`allocate_list`] and holds `count` agents.
unsafe fn take_list(list: *mut Agent, count: usize) -> Vec<Agent> {
    if list.is_null() {
        return Vec::new();
    }
    // SAFETY: the caller's promise.
    unsafe {
        let agents = (*ptr::slice_from_raw_parts(list, count)).to_vec();
        let block = list.cast::<usize>().sub(1);
        if let Some(layout) = list_layout(block.read()) {
            dealloc(block.cast(), layout);
        }
        agents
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
