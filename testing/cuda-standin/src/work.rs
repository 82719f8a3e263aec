//! The operations that a stream can hold.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crate::context::Context;
use crate::machine::Launch;
use crate::memory::Region;
use crate::status::{Status, report};
use crate::stream::Mark;
use crate::transfer::{Extent, Side};

pub(crate) enum Work {
    Copy {
        to: Side,
        from: Side,
        extent: Extent,
    },
    Fill {
        to: Side,
        pattern: Vec<u8>,
        extent: Extent,
    },
    Launch(Launch),
    Wait(Mark),
    /// Notes the time, for an event.
    Stamp(Arc<OnceLock<Instant>>),
    WriteWord(Word, u64),
    WaitWord(Word, Box<dyn Fn(u64) -> bool + Send>),
    /// Gets the context's status, so it runs even after a fault.
    Callback(Box<dyn FnOnce(Status) + Send>),
    Free(Arc<Region>),
}

impl Work {
    /// Whether this is known to touch `region`. A kernel is checked as it runs.
    pub(crate) fn uses(&self, region: &Arc<Region>) -> bool {
        match self {
            Self::Copy { to, from, .. } => to.is_in(region) || from.is_in(region),
            Self::Fill { to, .. } => to.is_in(region),
            Self::WriteWord(word, _) | Self::WaitWord(word, _) => word.place.is_in(region),
            Self::Free(freed) => Arc::ptr_eq(freed, region),
            Self::Launch(_) | Self::Wait(_) | Self::Stamp(_) | Self::Callback(_) => false,
        }
    }

    pub(crate) fn run(self, context: &Context) {
        let fault = context.fault.get().copied();
        match self {
            Self::Callback(callback) => {
                context.flush_output();
                callback(fault.unwrap_or(Status::SUCCESS));
            }
            Self::Free(region) => region.free(),
            // As on hardware, nothing after a fault happens: a polled word never changes.
            _ if fault.is_some() => {}
            Self::Copy { to, from, extent } => to.copy_from(&from, extent),
            Self::Fill { to, pattern, extent } => to.fill(&pattern, extent),
            Self::Launch(launch) => {
                if let Err(error) = launch.run() {
                    if let Some(complaint) = error.complaint {
                        report(format_args!("kernel {}: {complaint}", launch.kernel.name));
                    }
                    context.fault.get_or_init(|| error.status);
                }
            }
            Self::Wait(mark) => mark.wait(),
            Self::Stamp(time) => _ = time.set(Instant::now()),
            Self::WriteWord(word, value) => word.store(value),
            Self::WaitWord(word, is_ready) => {
                while !is_ready(word.load()) && context.fault.get().is_none() {
                    std::thread::sleep(Duration::from_micros(100));
                }
            }
        }
    }
}

/// An aligned word of 4 or 8 bytes that a device can reach.
pub(crate) struct Word {
    place: Side,
    size: usize,
}

impl Word {
    pub(crate) fn at(address: u64, size: usize) -> crate::status::Result<Self> {
        crate::status::require(address.is_multiple_of(size as u64), "the word is not aligned")?;
        Ok(Self { place: Side::on_device(address, [size; 2], [size, 1, 1])?, size })
    }

    fn load(&self) -> u64 {
        let start = self.place.start();
        // SAFETY: `at` checked alignment and bounds, and `place` keeps the memory alive.
        unsafe {
            match self.size {
                4 => AtomicU32::from_ptr(start.cast()).load(Ordering::Acquire).into(),
                _ => AtomicU64::from_ptr(start.cast()).load(Ordering::Acquire),
            }
        }
    }

    fn store(&self, value: u64) {
        let start = self.place.start();
        // SAFETY: as in `load`.
        unsafe {
            match self.size {
                4 => AtomicU32::from_ptr(start.cast()).store(value as u32, Ordering::Release),
                _ => AtomicU64::from_ptr(start.cast()).store(value, Ordering::Release),
            }
        }
    }
}
