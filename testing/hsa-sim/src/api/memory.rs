//! Allocation, access grants, locking and copies.

use std::ffi::c_void;

use offramp_testing_support::start_up;

use super::{Out, enter, enter_fallible, list, required};
use crate::config::{CONFIG, Release};
use crate::copy::{self, End};
use crate::counts;
use crate::memory::Kind;
use crate::signal::Origin;
use crate::status::{Error, Status, require};
use crate::topology::{Access, Agent, Grain, Pool};

versioned!(
    hsa_amd_memory_pool_allocate,
    hsa_amd_memory_pool_free,
    hsa_amd_agents_allow_access,
    hsa_amd_memory_lock,
    hsa_amd_memory_unlock,
    hsa_amd_memory_fill,
    hsa_amd_memory_async_copy,
    hsa_memory_copy,
    hsa_amd_pointer_info,
);

fn agents(handles: &[u64]) -> Result<Vec<Agent>, Error> {
    handles.iter().map(|&handle| Agent::from_handle(handle)).collect()
}

#[unsafe(no_mangle)]
extern "C" fn hsa_amd_memory_pool_allocate(
    pool: u64,
    size: u64,
    _flags: u32,
    address: Out<'_, u64>,
) -> Status {
    let mut state = enter_fallible()?;
    require(size > 0, Error::INVALID_ARGUMENT)?;
    let pool = Pool::from_handle(pool)?;
    require(pool.grain != Grain::Group && size <= pool.size(), Error::INVALID_ALLOCATION)?;
    match pool.owner.gpu() {
        Some(gpu) => start_up::start_gpu(gpu),
        None => start_up::log(format_args!("pin {size}")),
    }
    let allocated = state.memory.allocate(pool, size);
    if allocated.is_err() && state.has_destroyed_queue && CONFIG.release > Release::V5_2 {
        violation!("memory ran out after a queue was destroyed, so ROCr would use the freed queue");
    }
    required(address)?.write(allocated?);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn hsa_amd_memory_pool_free(address: u64) -> Status {
    let mut state = enter()?;
    if address == 0 {
        return Ok(());
    }
    if !state
        .memory
        .find(address)
        .is_some_and(|it| it.base == address && it.kind == Kind::Allocation)
    {
        violation!("{address:#x} was freed, but no live allocation starts there");
    }
    state.check_unused(address, "freed");
    state.memory.remove(address);
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hsa_amd_agents_allow_access(
    count: u32,
    handles: *const u64,
    flags: *const u32,
    address: u64,
) -> Status {
    let mut state = enter_fallible()?;
    // SAFETY: the caller passes `count` agents.
    let agents = agents(unsafe { list(handles, count as usize) })?;
    require(!agents.is_empty() && flags.is_null(), Error::INVALID_ARGUMENT)?;
    let region =
        state.memory.find(address).filter(|it| it.base == address).ok_or(Error::GENERIC)?;
    if let Some(agent) = agents.iter().find(|&&agent| region.pool.access(agent) == Access::Never) {
        violation!("{agent:?} is never allowed to access the pool that holds {address:#x}");
    }
    let base = region.base;
    state.memory.grant(base, agents);
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hsa_amd_memory_lock(
    host: u64,
    size: u64,
    handles: *const u64,
    count: i32,
    device: Out<'_, u64>,
) -> Status {
    let mut state = enter_fallible()?;
    let valid = host != 0 && size > 0 && count >= 0 && handles.is_null() == (count == 0);
    require(valid, Error::INVALID_ARGUMENT)?;
    // SAFETY: the caller passes `count` agents.
    let agents = agents(unsafe { list(handles, count as usize) })?;
    let gpus = if agents.is_empty() { &Agent::ALL[..] } else { &agents };
    required(device)?.write(state.memory.lock(host, size, gpus.iter().copied().collect())?);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn hsa_amd_memory_unlock(host: u64) -> Status {
    let mut state = enter()?;
    let locks = state.memory.locks_from(host..=host);
    let bases: Vec<u64> = locks.map(|lock| lock.base).collect();
    let Some(&base) = bases.first() else {
        violation!("{host:#x} was unlocked, but it is not a host address that was locked")
    };
    if bases.iter().any(|&other| other != base) {
        violation!("locks of different sizes start at {host:#x}, so ROCr would undo none of them");
    }
    if !state.memory.unlock_if_shared(base) {
        state.check_unused(base, "unlocked");
        state.memory.remove(base);
    }
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn hsa_amd_memory_fill(address: u64, value: u32, words: u64) -> Status {
    let state = enter_fallible()?;
    require(address != 0 && address.is_multiple_of(4), Error::INVALID_ARGUMENT)?;
    if words > 0 {
        state.memory.find(address).ok_or(Error::INVALID_ALLOCATION)?;
        let region = state.memory.span(address, words.saturating_mul(4), "a fill of 32-bit words");
        let first = region.backing_of(address).cast::<u32>();
        // SAFETY: the words are aligned and lie in a region that the lock keeps alive.
        unsafe { std::slice::from_raw_parts_mut(first, words as usize) }.fill(value);
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hsa_amd_memory_async_copy(
    to: u64,
    to_agent: u64,
    from: u64,
    from_agent: u64,
    size: u64,
    dependency_count: u32,
    dependencies: *const u64,
    completion: u64,
) -> Status {
    let mut state = enter_fallible()?;
    let valid = to != 0 && from != 0 && dependencies.is_null() == (dependency_count == 0);
    require(valid, Error::INVALID_ARGUMENT)?;
    let to = End { address: to, agent: Agent::from_handle(to_agent)? };
    let from = End { address: from, agent: Agent::from_handle(from_agent)? };
    if completion == 0 {
        violation!("a copy needs a completion signal");
    }
    if size == 0 {
        state.signals.get(completion).origin = Origin::EmptyCopy;
        return Ok(());
    }
    // SAFETY: the caller passes `dependency_count` signals.
    let dependencies = unsafe { list(dependencies, dependency_count as usize) };
    copy::submit(state, [to, from], size, dependencies, completion);
    Ok(())
}

/// The synchronous copy, which takes ordinary host memory too.
#[unsafe(no_mangle)]
unsafe extern "C" fn hsa_memory_copy(to: u64, from: u64, size: u64) -> Status {
    let state = enter_fallible()?;
    require(to != 0 && from != 0, Error::INVALID_ARGUMENT)?;
    if size > 0 {
        let [to, from] = [to, from].map(|address| {
            if state.memory.is_device_address(address) {
                state.memory.span(address, size, "hsa_memory_copy").backing_of(address)
            } else {
                address as *mut u8
            }
        });
        counts::COPIES.add(1);
        counts::COPIED_BYTES.add(size);
        // SAFETY: device ranges were checked above, and the caller vouches for host ones.
        unsafe { to.copy_from(from, size as usize) };
    }
    Ok(())
}

/// `hsa_amd_pointer_info_t`.
#[derive(Default)]
#[repr(C)]
struct PointerInfo {
    size: u32,
    kind: u32,
    device_base: u64,
    host_base: u64,
    bytes: u64,
    user_data: u64,
    owner: u64,
    global_flags: u32,
    padding: u32,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hsa_amd_pointer_info(
    address: u64,
    out: *mut PointerInfo,
    allocate: Option<extern "C" fn(usize) -> *mut c_void>,
    agent_count: Out<'_, u32>,
    agent_list: Out<'_, *mut u64>,
) -> Status {
    let state = enter()?;
    require(address != 0 && !out.is_null(), Error::INVALID_ARGUMENT)?;
    // SAFETY: every version of the structure starts with its size.
    let size = unsafe { out.cast::<u32>().read() }.min(size_of::<PointerInfo>() as u32);
    require(size > 0, Error::INVALID_ARGUMENT)?;
    let region = state.memory.find(address).or_else(|| state.memory.find_lock(address));
    let region = region.filter(|region| !(CONFIG.svm && region.kind == Kind::Lock)).cloned();
    drop(state);

    let info = region.as_ref().map_or(PointerInfo { size, ..PointerInfo::default() }, |region| {
        PointerInfo {
            size,
            kind: if region.kind == Kind::Lock { 2 } else { 1 },
            device_base: region.base,
            host_base: if region.is_on_host() { region.backing } else { region.base },
            bytes: region.size,
            owner: region.pool.owner.handle(),
            global_flags: region.pool.grain as u32,
            ..PointerInfo::default()
        }
    });
    // SAFETY: the caller's structure has at least `size` bytes.
    unsafe { out.cast::<u8>().copy_from((&raw const info).cast(), size as usize) };

    if let (Some(allocate), Some(count), Some(list)) = (allocate, agent_count, agent_list) {
        let gpus = region.map(|region| region.gpus).unwrap_or_default();
        let granted =
            Agent::ALL.into_iter().filter(|it| it.gpu().is_some_and(|gpu| gpus.contains(gpu)));
        let handles: Vec<u64> = granted.map(Agent::handle).collect();
        let room = allocate(size_of::<[u64; Agent::ALL.len()]>()).cast::<u64>();
        require(!room.is_null(), Error::OUT_OF_RESOURCES)?;
        // SAFETY: there is room for every agent.
        unsafe { room.copy_from(handles.as_ptr(), handles.len()) };
        count.write(handles.len() as u32);
        list.write(room);
    }
    Ok(())
}
