//! Signals. A store to a queue's doorbell goes to that queue.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Out, enter, enter_counting, enter_fallible, required};
use crate::counts::{CALLS, POLLS};
use crate::events::{self, Handler, SignalCallback, UserData};
use crate::signal::{Condition, Origin, Watcher};
use crate::state::{self, Guard};
use crate::status::{Error, Status, require};
use crate::{gpu, report};

versioned!(
    hsa_signal_create,
    hsa_amd_signal_create,
    hsa_signal_destroy,
    hsa_signal_load_relaxed,
    hsa_signal_load_scacquire,
    hsa_signal_store_relaxed,
    hsa_signal_store_screlease,
    hsa_signal_add_relaxed,
    hsa_signal_add_screlease,
    hsa_signal_subtract_relaxed,
    hsa_signal_subtract_screlease,
    hsa_signal_wait_relaxed,
    hsa_signal_wait_scacquire,
    hsa_amd_signal_async_handler,
);

/// A thread that polls more often than this is put to sleep briefly, to leave the CPU to the GPU.
const EAGER_POLLS: u32 = 16;
const POLL_NAP: Duration = Duration::from_micros(100);
const STALL: Duration = Duration::from_secs(20);

#[unsafe(no_mangle)]
extern "C" fn hsa_signal_create(
    value: i64,
    consumer_count: u32,
    consumers: *const u64,
    signal: Out<'_, u64>,
) -> Status {
    hsa_amd_signal_create(value, consumer_count, consumers, 0, signal)
}

#[unsafe(no_mangle)]
extern "C" fn hsa_amd_signal_create(
    value: i64,
    consumer_count: u32,
    consumers: *const u64,
    _attributes: u64,
    signal: Out<'_, u64>,
) -> Status {
    let mut state = enter_fallible()?;
    require(consumer_count == 0 || !consumers.is_null(), Error::INVALID_ARGUMENT)?;
    required(signal)?.write(state.signals.create(value));
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn hsa_signal_destroy(signal: u64) -> Status {
    let mut state = enter()?;
    require(signal != 0 && !state.queues.contains_key(&signal), Error::INVALID_ARGUMENT)?;
    state.signals.destroy(signal);
    Ok(())
}

/// Sleeps until the signal changes or the deadline passes.
fn sleep_on(mut state: Guard, handle: u64, deadline: Instant) -> Guard {
    let signal = state.signals.get(handle);
    signal.sleepers += 1;
    signal.hurry();
    let changed = Arc::clone(&signal.changed);
    state = state::sleep(&changed, state, Some(deadline));
    state.signals.get(handle).sleepers -= 1;
    state
}

#[unsafe(no_mangle)]
extern "C" fn hsa_signal_load_scacquire(handle: u64) -> i64 {
    let mut state = enter_counting(&POLLS);
    let signal = state.signals.get(handle);
    signal.polls = signal.polls.saturating_add(1);
    if signal.value > 0 && signal.polls.is_multiple_of(EAGER_POLLS) {
        state = sleep_on(state, handle, Instant::now() + POLL_NAP);
    }
    state.signals.get(handle).value
}

#[unsafe(no_mangle)]
extern "C" fn hsa_signal_load_relaxed(signal: u64) -> i64 {
    hsa_signal_load_scacquire(signal)
}

#[unsafe(no_mangle)]
extern "C" fn hsa_signal_store_screlease(signal: u64, value: i64) {
    let mut state = enter_counting(&CALLS);
    if state.queues.contains_key(&signal) {
        gpu::ring_doorbell(&mut state, signal, value as u64);
    } else {
        state.signals.store(signal, value);
    }
}

#[unsafe(no_mangle)]
extern "C" fn hsa_signal_store_relaxed(signal: u64, value: i64) {
    hsa_signal_store_screlease(signal, value);
}

#[unsafe(no_mangle)]
extern "C" fn hsa_signal_add_screlease(signal: u64, amount: i64) {
    enter_counting(&CALLS).signals.update(signal, |value| value.wrapping_add(amount));
}

#[unsafe(no_mangle)]
extern "C" fn hsa_signal_add_relaxed(signal: u64, amount: i64) {
    hsa_signal_add_screlease(signal, amount);
}

#[unsafe(no_mangle)]
extern "C" fn hsa_signal_subtract_screlease(signal: u64, amount: i64) {
    hsa_signal_add_screlease(signal, amount.wrapping_neg());
}

#[unsafe(no_mangle)]
extern "C" fn hsa_signal_subtract_relaxed(signal: u64, amount: i64) {
    hsa_signal_subtract_screlease(signal, amount);
}

/// Sleeps even when asked to spin, and sometimes returns early, as HSA allows.
#[unsafe(no_mangle)]
extern "C" fn hsa_signal_wait_scacquire(
    handle: u64,
    condition: u32,
    operand: i64,
    nanoseconds: u64,
    _wait_state: u32,
) -> i64 {
    let mut state = enter_counting(&POLLS);
    let condition = Condition::new(condition, operand);
    let timeout = Duration::from_nanos(if state.random.one_in(16) { 0 } else { nanoseconds });
    let start = Instant::now();
    state.signals.watch(handle, Watcher::Thread(condition));
    let value = loop {
        let signal = state.signals.get(handle);
        let value = signal.value;
        if condition.holds(value) {
            break value;
        }
        if signal.origin == Origin::EmptyCopy {
            violation!("a wait for a copy of 0 bytes would hang: its signal never changes");
        }
        if value < 0 && condition == Condition::ZERO {
            violation!("a wait for \"== 0\" would hang on a failed signal: wait for \"< 1\"");
        }
        if start.elapsed() >= STALL {
            explain_stall(&state, handle, value);
            break value;
        }
        if start.elapsed() >= timeout {
            break value;
        }
        state = sleep_on(state, handle, start + timeout.min(STALL));
    };
    state.signals.unwatch(handle, Watcher::Thread(condition));
    value
}

fn explain_stall(state: &Guard, handle: u64, value: i64) {
    let queues: Vec<String> = state.queues.values().map(gpu::Queue::describe).collect();
    let copies: usize = state.engines.iter().map(|engines| engines.pending()).sum();
    report::note(format_args!(
        "signal {handle:#x} is still {value} after {STALL:?}; {copies} copies are pending; \
         queues: {queues:?}"
    ));
}

#[unsafe(no_mangle)]
extern "C" fn hsa_signal_wait_relaxed(
    signal: u64,
    condition: u32,
    operand: i64,
    nanoseconds: u64,
    wait_state: u32,
) -> i64 {
    hsa_signal_wait_scacquire(signal, condition, operand, nanoseconds, wait_state)
}

#[unsafe(no_mangle)]
extern "C" fn hsa_amd_signal_async_handler(
    signal: u64,
    condition: u32,
    operand: i64,
    callback: Option<SignalCallback>,
    data: UserData,
) -> Status {
    let mut state = enter_fallible()?;
    let condition = Condition::new(condition, operand);
    events::register(
        &mut state,
        Handler { signal, condition, callback: required(callback)?, data },
    );
    Ok(())
}
