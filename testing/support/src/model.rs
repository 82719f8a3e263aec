//! Helpers for tests under loom, which tries every interleaving of a few threads.

use std::sync::Arc;
use std::time::Duration;

use loom::cell::UnsafeCell;
use loom::thread;
use offramp_core::hal::{Address, QueueModel};
use offramp_core::platform::{self, Platform};
use offramp_core::stream::Piece;
use offramp_core::{Context, Stream};

use crate::mock::Mock;

/// Time stands still, so that every wait is a polling loop that loom can follow.
struct Timeless;

// SAFETY: it keeps the default of every method that the contract names.
unsafe impl Platform for Timeless {
    fn now(&self) -> Duration {
        thread::yield_now();
        Duration::ZERO
    }
}

/// Runs `body` under every interleaving that has at most this many `preemptions`.
pub fn model(preemptions: usize, body: impl Fn() + Send + Sync + 'static) {
    // This fails if another test has installed the platform already.
    drop(platform::install(&Timeless));
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.check(body);
}

/// Runs `work` with each number below `threads`, all at once.
pub fn together(threads: u64, work: impl Fn(u64) + Clone + 'static) {
    let spawn = |number| {
        let work = work.clone();
        thread::spawn(move || work(number))
    };
    let others: Vec<_> = (1..threads).map(spawn).collect();
    work(0);
    others.into_iter().for_each(|other| other.join().unwrap());
}

/// Runs `body` on a new device, which must have all its memory back afterwards.
pub fn on_device(queues: QueueModel, variables: &[(&str, &str)], body: impl FnOnce(Arc<Context>)) {
    let mock = Mock::default();
    mock.state().first_poll_is_pending = true;
    body(Arc::new(mock.context(queues, variables).unwrap()));
    assert!(mock.state().blocks.is_empty());
}

/// Adds an upload of one word to `stream`. `to` must be allocated on the mock device.
pub fn upload(stream: &mut dyn Stream, to: Address, mut word: u64) {
    // SAFETY: the mock checks the address, and so small an upload reads the word at once.
    unsafe { stream.upload(&[Piece::new((&raw mut word).cast(), to, 8)]) }.unwrap();
}

/// Downloads one word and waits for it. `from` must be allocated on the mock device.
pub fn download(stream: &mut dyn Stream, from: Address) -> u64 {
    let mut word = 0u64;
    // SAFETY: the mock checks the address, and the word outlives the wait.
    unsafe { stream.download(&[Piece::new((&raw mut word).cast(), from, 8)]) }.unwrap();
    stream.synchronize().unwrap();
    word
}

/// Memory whose every access loom checks for a race.
#[derive(Default)]
pub struct Watched(UnsafeCell<u64>);

// SAFETY: loom panics at a race, before it happens.
unsafe impl Sync for Watched {}

impl Watched {
    /// Adds one, and returns the value from before.
    pub fn increment(&self) -> u64 {
        // SAFETY: loom panics unless this access is ordered after every other.
        self.0.with_mut(|value| unsafe { value.replace(*value + 1) })
    }
}
