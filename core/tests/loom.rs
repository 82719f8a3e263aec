//! Tests hand-offs between threads, under the interleavings and stale reads that the C++ memory
//! model allows. The mock device panics if memory or a signal is reused too soon.
//!
//! Run with `RUSTFLAGS="--cfg loom" cargo test -p offramp-core --test loom`.
#![cfg(loom)]

use std::sync::Arc;

use lock_api::RawMutex;
use loom::thread;
use offramp_core::hal::QueueModel;
use offramp_core::sync::RawLock;
use offramp_testing_support::mock::{MODELS, SHARED};
use offramp_testing_support::model::{Watched, download, model, on_device, together, upload};

#[test]
fn the_lock_excludes_and_wakes_every_sleeper() {
    model(3, || {
        let shared = Arc::new((RawLock::default(), Watched::default()));
        let theirs = Arc::clone(&shared);
        together(3, move |_| {
            theirs.0.lock();
            theirs.1.increment();
            // SAFETY: this thread holds the lock.
            unsafe { theirs.0.unlock() };
        });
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
                let theirs = Arc::clone(&context);
                let start = memory.address();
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
                let first = memory.address();
                let second = memory.address() + 8;
                let mut producer = context.stream().unwrap();
                let mut consumer = context.stream().unwrap();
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
