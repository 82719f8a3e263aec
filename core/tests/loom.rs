//! Hand-offs between threads, under the interleavings and stale reads of the C++ memory model. The
//! mock device panics if memory or a signal is reused too soon.
//!
//! Run with `RUSTFLAGS="--cfg loom" cargo test -p offramp-core --test loom`.
#![cfg(loom)]

#[path = "../../omp/src/map/claim.rs"]
mod flight;
#[path = "core/mock.rs"]
mod mock;

use std::sync::Arc;
use std::time::Duration;

use flight::Claim as Flight;
use loom::cell::UnsafeCell;
use loom::thread;
use mock::{MODELS, Mock, SHARED};
use offramp_core::hal::{Address, QueueModel};
use offramp_core::platform::{self, Platform};
use offramp_core::stream::Piece;
use offramp_core::sync::RawLock;
use offramp_core::{Context, Stream};

/// Time stands still, so that every wait is a polling loop that loom can follow.
struct Timeless;

// SAFETY: it keeps the default of every method that the contract names.
unsafe impl Platform for Timeless {
    fn now(&self) -> Duration {
        thread::yield_now();
        Duration::ZERO
    }
}

fn model(preemptions: usize, body: impl Fn() + Send + Sync + 'static) {
    // Another model may have been first.
    drop(platform::install(&Timeless));
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.check(body);
}

/// Runs `work` with each number below `threads`, all at once.
fn together(threads: u64, work: impl Fn(u64) + Clone + 'static) {
    let spawn = |number| {
        let work = work.clone();
        thread::spawn(move || work(number))
    };
    let others: Vec<_> = (1..threads).map(spawn).collect();
    work(0);
    others.into_iter().for_each(|other| other.join().unwrap());
}

/// Runs `body` on a new device, which must have all its memory back afterwards.
fn on_device(queues: QueueModel, variables: &[(&str, &str)], body: impl FnOnce(Arc<Context>)) {
    let mock = Mock::default();
    mock.state().hesitant = true;
    body(Arc::new(mock.context(queues, variables).unwrap()));
    assert!(mock.state().blocks.is_empty());
}

fn upload(stream: &mut dyn Stream, to: Address, mut word: u64) {
    // SAFETY: the address is allocated, and so small an upload reads the word at once.
    unsafe { stream.upload(&[Piece::new((&raw mut word).cast(), to, 8)]) }.unwrap();
}

fn download(stream: &mut dyn Stream, from: Address) -> u64 {
    let mut word = 0u64;
    // SAFETY: the address is allocated, and the word outlives the wait.
    unsafe { stream.download(&[Piece::new((&raw mut word).cast(), from, 8)]) }.unwrap();
    stream.synchronize().unwrap();
    word
}

/// Memory whose every access loom checks for a race.
#[derive(Default)]
struct Watched(UnsafeCell<u64>);

// SAFETY: loom panics at a race, before it happens.
unsafe impl Sync for Watched {}

impl Watched {
    fn increment(&self) -> u64 {
        // SAFETY: loom panics unless this access is ordered after every other.
        self.0.with_mut(|value| unsafe { value.replace(*value + 1) })
    }
}

#[test]
fn the_lock_excludes_and_wakes_every_sleeper() {
    model(3, || {
        let shared = Arc::new((RawLock::default(), Watched::default()));
        let theirs = Arc::clone(&shared);
        together(3, move |_| theirs.0.around(|| _ = theirs.1.increment()));
        assert_eq!(shared.1.increment(), 3);
    });
}

#[test]
fn the_pool_lends_memory_to_one_thread_at_a_time_and_trims_none_in_use() {
    // With the lower limit, every slab goes back as soon as it is unused.
    for limit in ["1K", "16M"] {
        model(3, move || {
            on_device(QueueModel::Immediate, &[("OFFRAMP_POOL_LIMIT", limit)], |context| {
                together(2, move |number| {
                    let memory = context.allocate(8, 8).unwrap();
                    let mut stream = context.stream().unwrap();
                    upload(&mut *stream, memory.address(), number);
                    context.trim();
                    assert_eq!(download(&mut *stream, memory.address()), number);
                    // SAFETY: the stream is idle.
                    unsafe { context.release(memory) };
                });
            });
        });
    }
}

#[test]
fn streams_and_their_queues_pass_between_threads() {
    let one_queue = QueueModel::Shared { limit: 1, track_busy: true };
    for queues in [QueueModel::InOrder, SHARED, one_queue] {
        model(2, move || {
            on_device(queues, &[], |context| {
                let memory = context.allocate(16, 8).unwrap();
                let (theirs, start) = (Arc::clone(&context), memory.address());
                together(2, move |number| {
                    // The second stream may be the one that the other thread has just dropped.
                    upload(&mut *theirs.stream().unwrap(), start + 8 * number, number + 1);
                    assert_eq!(
                        download(&mut *theirs.stream().unwrap(), start + 8 * number),
                        number + 1
                    );
                });
                // SAFETY: every stream is gone.
                unsafe { context.release(memory) };
            });
        });
    }
}

#[test]
fn a_signal_is_reused_only_once_its_last_waiter_is_done() {
    for queues in MODELS {
        model(2, move || {
            on_device(queues, &[], |context| {
                let memory = context.allocate(16, 8).unwrap();
                let (first, second) = (memory.address(), memory.address() + 8);
                let (mut producer, mut consumer) =
                    (context.stream().unwrap(), context.stream().unwrap());
                upload(&mut *producer, first, 1);
                let event = producer.record().unwrap();
                let waiter = thread::spawn(move || {
                    consumer.wait_for(&event).unwrap();
                    drop(event);
                    assert_eq!(download(&mut *consumer, first), 1);
                });
                producer.synchronize().unwrap();
                upload(&mut *producer, second, 2);
                producer.record().unwrap().wait().unwrap();
                assert_eq!(download(&mut *producer, second), 2);
                waiter.join().unwrap();
                // SAFETY: both streams are idle.
                unsafe { context.release(memory) };
            });
        });
    }
}

#[test]
fn a_landing_publishes_what_the_flight_wrote() {
    model(4, || {
        let shared = Arc::new((Flight::default(), Watched::default()));
        shared.0.begin(1);
        together(2, move |number| {
            let (flight, data) = &*shared;
            if number == 1 {
                flight.wait(1).unwrap();
            }
            assert_eq!(data.increment(), number);
            if number == 0 {
                flight.release();
            }
        });
    });
}

#[test]
fn a_waiter_sees_the_upload_arrive_and_lands_no_later_flight() {
    model(3, || {
        on_device(SHARED, &[], |context| {
            let (memory, flight) = (context.allocate(8, 8).unwrap(), Arc::new(Flight::default()));
            let (mut owner, mut other) = (context.stream().unwrap(), context.stream().unwrap());
            let (theirs, address) = (Arc::clone(&flight), memory.address());
            upload(&mut *other, address, 0);
            other.synchronize().unwrap();
            flight.begin(1);
            upload(&mut *owner, address, 7);
            let waiter = thread::spawn(move || {
                theirs.wait(1).unwrap();
                assert_eq!(download(&mut *other, address), 7);
            });
            flight.release_after(owner.record().unwrap());
            owner.synchronize().unwrap();
            flight.release();
            flight.begin(2);
            waiter.join().unwrap();
            assert!(flight.is_held());
            // SAFETY: both streams are idle.
            unsafe { context.release(memory) };
        });
    });
}
