//! Queues and their indices.

use std::time::Duration;

use offramp_testing_support::start_up;

use super::{Out, enter, enter_counting, enter_fallible, required};
use crate::counts::{CALLS, POLLS};
use crate::events::{QueueCallback, UserData};
use crate::gpu::Queue;
use crate::state::Guard;
use crate::status::{Error, Status, require};
use crate::topology::{Agent, MAX_QUEUES, QUEUE_SIZES};

versioned!(
    hsa_queue_create,
    hsa_queue_destroy,
    hsa_queue_load_read_index_relaxed,
    hsa_queue_load_read_index_scacquire,
    hsa_queue_load_write_index_relaxed,
    hsa_queue_add_write_index_relaxed,
    hsa_queue_add_write_index_screlease,
);

pub(super) fn find(state: &mut Guard, address: usize) -> &mut Queue {
    let queue = state.queues.values_mut().find(|queue| queue.address() == address);
    queue.unwrap_or_else(|| violation!("{address:#x} is not a live queue"))
}

#[unsafe(no_mangle)]
extern "C" fn hsa_queue_create(
    agent: u64,
    size: u32,
    queue_type: u32,
    callback: Option<QueueCallback>,
    data: UserData,
    _private_bytes: u32,
    _lds_bytes: u32,
    address: Out<'_, usize>,
) -> Status {
    let mut state = enter_fallible()?;
    let address = required(address)?;
    let gpu = Agent::from_handle(agent)?.gpu().ok_or(Error::INVALID_QUEUE_CREATION)?;
    let valid = size.is_power_of_two() && QUEUE_SIZES.contains(&size) && queue_type <= 1;
    require(valid, Error::INVALID_ARGUMENT)?;
    let existing = state.queues.values().filter(|queue| queue.gpu == gpu).count();
    require(existing < MAX_QUEUES as usize, Error::OUT_OF_RESOURCES)?;
    start_up::start_gpu(gpu);
    let doorbell = state.signals.create(0);
    let queue = Queue::new(gpu, size, queue_type, doorbell, callback.map(|call| (call, data)));
    address.write(queue.address());
    state.queues.insert(doorbell, queue);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn hsa_queue_destroy(address: usize) -> Status {
    let mut state = enter()?;
    require(address != 0, Error::INVALID_ARGUMENT)?;
    let doorbell = find(&mut state, address).doorbell();
    if let Some(mut queue) = state.queues.remove(&doorbell) {
        if !queue.is_idle() && !state.signals.after_fault {
            violation!("a queue was destroyed with work in it: {}", queue.describe());
        }
        queue.halt(&mut state.signals);
    }
    state.has_destroyed_queue = true;
    state.signals.destroy(doorbell);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn hsa_queue_load_read_index_scacquire(address: usize) -> u64 {
    let mut state = enter_counting(&POLLS);
    let queue = find(&mut state, address);
    let (index, overfull) = (queue.read_index, queue.is_overfull());
    drop(state);
    if overfull {
        // The caller is spinning for a slot: leave the CPU to the GPU.
        std::thread::sleep(Duration::from_micros(50));
    }
    index
}

#[unsafe(no_mangle)]
extern "C" fn hsa_queue_load_read_index_relaxed(queue: usize) -> u64 {
    hsa_queue_load_read_index_scacquire(queue)
}

#[unsafe(no_mangle)]
extern "C" fn hsa_queue_load_write_index_relaxed(queue: usize) -> u64 {
    find(&mut enter_counting(&POLLS), queue).write_index
}

#[unsafe(no_mangle)]
extern "C" fn hsa_queue_add_write_index_relaxed(address: usize, count: u64) -> u64 {
    let mut state = enter_counting(&CALLS);
    let queue = find(&mut state, address);
    let Some(next) = queue.write_index.checked_add(count) else {
        violation!("a reserved queue slot cannot be given back")
    };
    std::mem::replace(&mut queue.write_index, next)
}

#[unsafe(no_mangle)]
extern "C" fn hsa_queue_add_write_index_screlease(queue: usize, count: u64) -> u64 {
    hsa_queue_add_write_index_relaxed(queue, count)
}
