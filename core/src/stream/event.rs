//! A point in a stream that the host, or another stream, can wait for.

use alloc::sync::Arc;
use core::sync::atomic::Ordering;

use super::signals::{SharedSignal, SignalPool};
use crate::Result;

/// Completes when the work that came before it in its stream has finished.
///
/// The default event is already complete. A completed event does not mean that downloads have
/// reached host memory: they do so only when their own stream is polled or synchronized.
#[derive(Clone, Default)]
pub struct Event(Option<(SharedSignal, Arc<SignalPool>)>);

impl Event {
    /// An event for `signal`, which came from `pool`. With no signal, the event is complete.
    pub(super) fn new(signal: Option<SharedSignal>, pool: &Arc<SignalPool>) -> Self {
        Self(signal.map(|signal| (signal, Arc::clone(pool))))
    }

    /// The event's signal, if it has one and that came from `pool`.
    pub(super) fn signal_from(&self, pool: &Arc<SignalPool>) -> Option<&SharedSignal> {
        self.0.as_ref().filter(|(_, own)| Arc::ptr_eq(own, pool)).map(|(signal, _)| signal)
    }

    /// Whether the event's stream has yet to see its work finish. This makes no driver call.
    pub(crate) fn is_unfinished(&self) -> bool {
        self.0.as_ref().is_some_and(|(signal, _)| signal.is_unfinished.load(Ordering::Acquire))
    }

    /// Whether the event has completed.
    pub fn poll(&self) -> Result<bool> {
        self.0.as_ref().map_or(Ok(true), |(signal, _)| signal.raw.poll())
    }

    /// Waits until the event has completed.
    pub fn wait(&self) -> Result<()> {
        self.0.as_ref().map_or(Ok(()), |(signal, pool)| signal.wait(&mut pool.backoff()))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Some((mut signal, pool)) = self.0.take()
            && SharedSignal::get_mut(&mut signal).is_some()
        {
            pool.give_back(signal);
        }
    }
}
