//! A point in a stream that others can wait for.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::ops::Deref;
use core::sync::atomic::AtomicBool;

use crate::Result;
use crate::hal::Signal;
use crate::stream::StreamResources;
use crate::sync::Backoff;

/// A signal that may be reused once only one owner is left.
#[cfg(not(loom))]
pub(crate) type SharedSignal = Arc<TrackedSignal>;
#[cfg(loom)]
pub(crate) type SharedSignal = loom::sync::Arc<TrackedSignal>;

/// A back end's signal, with what its stream knows of it.
pub(crate) struct TrackedSignal {
    signal: Box<dyn Signal>,
    /// The stream has submitted its command, and has not yet seen that finish.
    pub(crate) is_unfinished: AtomicBool,
}

impl TrackedSignal {
    pub(crate) fn shared(signal: Box<dyn Signal>) -> SharedSignal {
        SharedSignal::new(Self { signal, is_unfinished: AtomicBool::new(false) })
    }
}

impl Deref for TrackedSignal {
    type Target = dyn Signal;

    fn deref(&self) -> &Self::Target {
        &*self.signal
    }
}

/// Completes when the work that came before it in its stream has.
///
/// The default event is complete. Downloads reach host memory only when their own stream is polled
/// or synchronized, whatever an event says.
#[derive(Clone, Default)]
pub struct Event(Option<(SharedSignal, Arc<StreamResources>)>);

impl Event {
    pub(crate) fn new(signal: Option<SharedSignal>, resources: &Arc<StreamResources>) -> Self {
        Self(signal.map(|signal| (signal, Arc::clone(resources))))
    }

    pub(crate) fn signal(&self) -> Option<&SharedSignal> {
        self.0.as_ref().map(|(signal, _)| signal)
    }

    /// Whether it has completed.
    pub fn poll(&self) -> Result<bool> {
        self.signal().map_or(Ok(true), |signal| signal.poll())
    }

    /// Waits until it has.
    pub fn wait(&self) -> Result<()> {
        let Some((signal, resources)) = &self.0 else { return Ok(()) };
        wait(&***signal, &mut Backoff::new(resources.spin))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Some((mut signal, resources)) = self.0.take()
            && SharedSignal::get_mut(&mut signal).is_some()
        {
            resources.return_signal(signal);
        }
    }
}

/// Polls for as long as `backoff` lasts, then sleeps.
pub(crate) fn wait(signal: &dyn Signal, backoff: &mut Backoff) -> Result<()> {
    let mut complete = signal.poll()?;
    while !complete {
        complete = if backoff.spin() { signal.poll()? } else { signal.sleep()? };
    }
    Ok(())
}
