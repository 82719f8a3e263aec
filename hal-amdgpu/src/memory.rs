//! Allocation and access grants.

use alloc::vec::Vec;
use alloc::{format, vec};
use core::ffi::c_void;
use core::ptr::{null, null_mut};

use hsa_sys::{Agent, MemoryPool, PointerType, Status};
use offramp_core::hal::{Address, MemoryKind};
use offramp_core::memory::RangeMap;
use offramp_core::sync::Mutex;
use offramp_core::{ErrorKind, Result, error};

use crate::hsa::{Hsa, explain, status_of};
use crate::pointer::inspect;
use crate::topology::Gpu;

/// A pool, and the GPUs to which its allocations are opened.
pub(crate) struct PoolAllocator {
    pool: MemoryPool,
    users: Vec<Agent>,
    /// Its only user owns it.
    private: bool,
    name: &'static str,
}

impl PoolAllocator {
    pub(crate) fn kernargs(gpu: &Gpu) -> Self {
        let pool = gpu.host.kernarg_pool;
        let users = vec![gpu.agent];
        Self { pool, users, private: false, name: "kernel argument" }
    }

    /// An allocator whose memory is granted to each of `gpus` that can use `pool`.
    fn shared(
        hsa: &Hsa,
        gpu: &Gpu,
        gpus: &[Agent],
        pool: MemoryPool,
        name: &'static str,
    ) -> Result<Self> {
        let allowed =
            |&agent| hsa.may_access(agent, pool).map(|may| may.then_some(agent)).transpose();
        let users: Vec<_> = gpus.iter().filter_map(allowed).collect::<Result<_>>()?;
        Ok(Self { pool, private: pool != gpu.host.fine_pool && users.len() == 1, users, name })
    }

    pub(crate) fn allocate(&self, hsa: &Hsa, size: usize) -> Result<Address> {
        let mut start = null_mut();
        // SAFETY: the pool is the runtime's own.
        let allocated =
            unsafe { call!(hsa, hsa_amd_memory_pool_allocate(self.pool, size, 0, &mut start)) };
        let granted = allocated.and_then(|()| {
            self.grant_access(hsa, start).inspect_err(|_| {
                // SAFETY: nothing has seen the allocation.
                unsafe { (hsa.api.hsa_amd_memory_pool_free)(start) };
            })
        });
        granted.map(|()| start as Address).map_err(|cause| {
            let action = format!("cannot allocate {size} bytes of {} memory", self.name);
            match status_of(&cause) {
                // The second is the answer to a size beyond the whole pool.
                Some(Status::ERROR_OUT_OF_RESOURCES | Status::ERROR_INVALID_ALLOCATION) => {
                    explain(&cause, ErrorKind::OutOfMemory, &format!("{action}: out of memory"))
                }
                _ => cause.context(action),
            }
        })
    }

    /// A grant replaces the one before, so it always names every user.
    fn grant_access(&self, hsa: &Hsa, start: *const c_void) -> Result<()> {
        if self.private {
            return Ok(());
        }
        let count = self.users.len() as u32;
        let users = self.users.as_ptr();
        // SAFETY: the list has that many agents, and the runtime checks the address.
        unsafe { call!(hsa, hsa_amd_agents_allow_access(count, users, null(), start)) }
    }
}

pub(crate) struct Memory {
    hsa: &'static Hsa,
    gpu: &'static Gpu,
    device: PoolAllocator,
    host: PoolAllocator,
    /// The sizes of device allocations, by their start.
    allocations: Mutex<RangeMap<()>>,
}

impl Memory {
    pub(crate) fn new(hsa: &'static Hsa, gpu: &'static Gpu, gpus: &[Agent]) -> Result<Self> {
        Ok(Self {
            hsa,
            gpu,
            device: PoolAllocator::shared(hsa, gpu, gpus, gpu.pool, "device")?,
            host: PoolAllocator::shared(hsa, gpu, gpus, gpu.host.fine_pool, "pinned host")?,
            allocations: Mutex::default(),
        })
    }

    pub(crate) fn allocate(&self, kind: MemoryKind, size: usize) -> Result<Address> {
        match kind {
            MemoryKind::Device => self.device.allocate(self.hsa, size).inspect(|&start| {
                self.allocations.lock().insert(start..start + size as u64, ());
            }),
            MemoryKind::Pinned | MemoryKind::Managed => self.host.allocate(self.hsa, size),
            _ => Err(error!(Unsupported, "an AMD GPU has no {kind:?} memory")),
        }
    }

    /// # Safety
    /// `start` is an allocation's, and no unfinished work uses it.
    pub(crate) unsafe fn free(&self, start: Address) -> Result<()> {
        self.allocations.lock().remove(start);
        // SAFETY: the caller's promise.
        unsafe { call!(self.hsa, hsa_amd_memory_pool_free(start as _)) }
    }

    pub(crate) fn is_reachable_by(&self, agent: Agent) -> bool {
        self.device.users.contains(&agent)
    }

    /// Opens the device memory at `address` to this GPU's peers. Allocations are open from the
    /// start; a module's variables and other libraries' memory are not.
    pub(crate) fn grant_to_peers(&self, address: Address) -> Result<()> {
        if self.allocations.lock().holding(address).is_some() {
            return Ok(());
        }
        let (info, users) = inspect(self.hsa, address as _)?;
        let is_granted = self.device.users.iter().all(|user| users.contains(user));
        if info.kind != PointerType::HSA || info.owner != self.gpu.agent || is_granted {
            return Ok(());
        }
        self.device.grant_access(self.hsa, info.agent_base)
    }
}
