//! Allocates memory from HSA's pools, and grants GPUs access to it.
//!
//! A GPU can use memory from its own pool at once. For host memory or another GPU's memory, it must
//! be granted access to each allocation.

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

/// Allocates from one HSA pool, and grants a fixed set of GPUs access to each allocation.
pub(crate) struct PoolAllocator {
    pool: MemoryPool,
    users: Vec<Agent>,
    /// True if the only user is the GPU that owns the pool.
    needs_no_grant: bool,
    name: &'static str,
}

impl PoolAllocator {
    pub(crate) fn kernargs(gpu: &Gpu) -> Self {
        let pool = gpu.host.kernarg_pool;
        Self { pool, users: vec![gpu.agent], needs_no_grant: false, name: "kernel argument" }
    }

    pub(crate) fn allocate(&self, hsa: &Hsa, size: usize) -> Result<Address> {
        let mut start = null_mut();
        // SAFETY: the runtime gave us this pool's handle, and it writes only `start`.
        let allocated =
            unsafe { call!(hsa, hsa_amd_memory_pool_allocate(self.pool, size, 0, &mut start)) };
        let granted = allocated.and_then(|()| {
            self.grant_access(hsa, start).inspect_err(|_| {
                // SAFETY: the address has not been given out, so nothing uses the allocation.
                unsafe { (hsa.api.hsa_amd_memory_pool_free)(start) };
            })
        });
        granted.map(|()| start as Address).map_err(|cause| {
            let action = format!("cannot allocate {size} bytes of {} memory", self.name);
            match status_of(&cause) {
                // ROCr gives the second status for a size that is larger than the whole pool.
                Some(Status::ERROR_OUT_OF_RESOURCES | Status::ERROR_INVALID_ALLOCATION) => {
                    explain(&cause, ErrorKind::OutOfMemory, format_args!("{action}: out of memory"))
                }
                _ => cause.context(action),
            }
        })
    }

    /// Grants all users access to an allocation. A grant replaces the previous one, so it must
    /// always name every user.
    fn grant_access(&self, hsa: &Hsa, start: *const c_void) -> Result<()> {
        if self.needs_no_grant {
            return Ok(());
        }
        let count = self.users.len() as u32;
        let users = self.users.as_ptr();
        // SAFETY: `users` points to `count` agents, and the runtime checks the address.
        unsafe { call!(hsa, hsa_amd_agents_allow_access(count, users, null(), start)) }
    }
}

/// The allocators of one device.
pub(crate) struct Memory {
    hsa: &'static Hsa,
    gpu: &'static Gpu,
    device: PoolAllocator,
    host: PoolAllocator,
    /// The device memory that we have allocated, all of which peers can already use.
    allocations: Mutex<RangeMap<()>>,
}

impl Memory {
    /// Each allocation will be granted to all of `gpus` that can use its pool.
    pub(crate) fn new(hsa: &'static Hsa, gpu: &'static Gpu, gpus: &[Agent]) -> Result<Self> {
        let allocator = |pool, name| {
            let mut users = Vec::new();
            for &agent in gpus {
                users.extend(hsa.may_access(agent, pool)?.then_some(agent));
            }
            let needs_no_grant = pool != gpu.host.fine_pool && users.len() == 1;
            Result::Ok(PoolAllocator { pool, users, needs_no_grant, name })
        };
        let device = allocator(gpu.pool, "device")?;
        let host = allocator(gpu.host.fine_pool, "pinned host")?;
        Ok(Self { hsa, gpu, device, host, allocations: Mutex::default() })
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
    /// `start` came from [`allocate`](Self::allocate), and no unfinished work uses that memory.
    pub(crate) unsafe fn free(&self, start: Address) -> Result<()> {
        self.allocations.lock().remove(start);
        // SAFETY: the caller promises that this is an allocation which nothing uses.
        unsafe { call!(self.hsa, hsa_amd_memory_pool_free(start as _)) }
    }

    /// Whether the GPU `agent` can be given access to this device's memory.
    pub(crate) fn is_reachable_by(&self, agent: Agent) -> bool {
        self.device.users.contains(&agent)
    }

    /// Lets this GPU's peers use the device memory at `address`. Our own allocations allow that
    /// from the start, but a module's variables and other libraries' memory do not.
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
