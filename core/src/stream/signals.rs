//! The signals of one device: sharing them, reusing them, and waiting for one.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::sync::atomic::AtomicBool;
use core::time::Duration;

use crate::hal::{Device, Signal};
use crate::sync::{Backoff, Mutex};
use crate::{Result, Settings};

/// The most idle signals that are kept, unless the settings ask for more at the start.
const IDLE_SIGNALS: usize = 1024;

/// A signal that its command, later commands and events may all hold. The last owner to let go of
/// it may reuse it, since nothing can be waiting for it then.
#[cfg(not(loom))]
pub(super) type SharedSignal = alloc::sync::Arc<TrackedSignal>;
#[cfg(loom)]
pub(super) type SharedSignal = loom::sync::Arc<TrackedSignal>;

/// A back end's signal, with what its stream knows of it.
pub(super) struct TrackedSignal {
    pub(super) raw: Box<dyn Signal>,
    /// The stream has submitted the signal's command, and has not yet seen it finish.
    pub(super) is_unfinished: AtomicBool,
    /// It was made as a [timed signal](Device::create_timed_signal).
    pub(super) is_timed: bool,
}

impl TrackedSignal {
    /// Waits until the signal completes. It polls for as long as `backoff` allows, and then sleeps.
    pub(super) fn wait(&self, backoff: &mut Backoff) -> Result<()> {
        let mut complete = self.raw.poll()?;
        while !complete {
            complete = if backoff.spin() { self.raw.poll()? } else { self.raw.sleep()? };
        }
        Ok(())
    }
}

/// Keeps a device's idle signals, because making one is a driver call.
pub(super) struct SignalPool {
    idle: Mutex<Vec<SharedSignal>>,
    idle_timed: Mutex<Vec<SharedSignal>>,
    most_idle: usize,
    /// How long a wait polls before it sleeps.
    spin: Duration,
}

fn create(device: &dyn Device, is_timed: bool) -> Result<SharedSignal> {
    let raw = if is_timed { device.create_timed_signal() } else { device.create_signal() }?;
    Ok(SharedSignal::new(TrackedSignal { raw, is_unfinished: AtomicBool::new(false), is_timed }))
}

impl SignalPool {
    pub(super) fn new(device: &dyn Device, settings: &Settings) -> Result<Self> {
        let info = device.info();
        let count = info.initial_signals.max(settings.initial_events as usize);
        Ok(Self {
            idle: Mutex::new((0..count).map(|_| create(device, false)).collect::<Result<_>>()?),
            idle_timed: Mutex::default(),
            most_idle: IDLE_SIGNALS.max(count),
            spin: info.spin.unwrap_or(Duration::from_micros(settings.spin_microseconds.into())),
        })
    }

    /// Takes an idle signal, or has `device` make one.
    pub(super) fn take(&self, device: &dyn Device) -> Result<SharedSignal> {
        let idle = self.idle.lock().pop();
        idle.map_or_else(|| create(device, false), Ok)
    }

    /// As [`take`](Self::take), for a timed signal.
    #[cold]
    pub(super) fn take_timed(&self, device: &dyn Device) -> Result<SharedSignal> {
        let idle = self.idle_timed.lock().pop();
        idle.map_or_else(|| create(device, true), Ok)
    }

    /// Takes back a signal that has no other owner.
    pub(super) fn give_back(&self, signal: SharedSignal) {
        let mut idle = if signal.is_timed { &self.idle_timed } else { &self.idle }.lock();
        if idle.len() < self.most_idle {
            idle.push(signal);
        }
    }

    /// Starts the pacing of one wait for this device.
    pub(super) fn backoff(&self) -> Backoff {
        Backoff::new(self.spin)
    }
}
