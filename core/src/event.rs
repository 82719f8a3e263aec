//! A point in a stream that others can wait for.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::time::Duration;

use crate::Result;
use crate::hal::Signal;
use crate::sync::Patience;

/// A signal that may be reused once only one owner is left.
pub(crate) type SharedSignal = Arc<Box<dyn Signal>>;

/// Completes when the work that came before it in its stream has.
///
/// The default event is complete. Downloads reach host memory only when their own stream is polled
/// or synchronized, whatever an event says.
#[derive(Clone, Default)]
pub struct Event {
    pub(crate) signal: Option<SharedSignal>,
    pub(crate) spin: Duration,
}

impl Event {
    /// Whether it has completed.
    pub fn poll(&self) -> Result<bool> {
        self.signal.as_ref().map_or(Ok(true), |signal| signal.poll())
    }

    /// Waits until it has.
    pub fn wait(&self) -> Result<()> {
        self.signal
            .as_ref()
            .map_or(Ok(()), |signal| wait(&***signal, &mut Patience::new(self.spin)))
    }
}

/// Polls for as long as `patience` lasts, then sleeps.
pub(crate) fn wait(signal: &dyn Signal, patience: &mut Patience) -> Result<()> {
    let mut complete = signal.poll()?;
    while !complete {
        complete = if patience.spin() { signal.poll()? } else { signal.sleep()? };
    }
    Ok(())
}
