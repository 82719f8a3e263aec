//! What all streams of one device share: queues, signals, staging memory and idle streams.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::time::Duration;

use super::commands::CommandList;
use super::staged::StagedStream;
use crate::event::{SharedSignal, TrackedSignal};
use crate::hal::{Device, MemoryKind, Queue, QueueModel};
use crate::memory::pool::{Limits, SlabPool};
use crate::queues::QueueSet;
use crate::sync::Mutex;
use crate::{Result, Settings};

/// The most idle streams and signals that are kept, unless more are asked for at the start.
const IDLE_STREAMS: usize = 32;
const IDLE_SIGNALS: usize = 1024;
/// The most pinned memory that is kept for the buffers of streams that do not exist.
const IDLE_ARENA_BYTES: usize = 4 << 20;

pub(crate) struct StreamResources {
    idle: Mutex<Vec<CommandList>>,
    most_idle: usize,
    most_idle_signals: usize,
    signals: Mutex<Vec<SharedSignal>>,
    /// Present where streams share queues.
    pub(super) queues: Option<Mutex<QueueSet<dyn Queue>>>,
    /// Pinned memory for copies that do not fit their stream's own buffer.
    pub(super) staging: SlabPool,
    /// The streams' own buffers. Outside the staging limit, so that a stream can always go on.
    pub(super) arenas: SlabPool,
    pub(super) device: Arc<dyn Device>,
    pub(crate) spin: Duration,
    pub(super) depth: usize,
    pub(super) copy_threads: usize,
}

impl StreamResources {
    pub(crate) fn new(device: &Arc<dyn Device>, settings: &Settings) -> Result<Self> {
        let info = device.info();
        let queues = match info.queues {
            QueueModel::Shared { limit, track_busy } => {
                Some(Mutex::new(QueueSet::new(device.create_queue()?.into(), limit, track_busy)))
            }
            _ => None,
        };
        let pinned = |idle: usize, total: usize| {
            SlabPool::new(Arc::clone(device), MemoryKind::Pinned, Limits { idle, total })
        };
        let signals = (0..info.initial_signals.max(settings.initial_events as usize))
            .map(|_| device.create_signal().map(TrackedSignal::shared))
            .collect::<Result<Vec<SharedSignal>>>()?;
        let resources = Self {
            idle: Mutex::default(),
            most_idle: IDLE_STREAMS.max(settings.initial_streams as usize),
            most_idle_signals: IDLE_SIGNALS.max(signals.len()),
            signals: Mutex::new(signals),
            queues,
            staging: pinned(settings.staging_limit, settings.staging_limit),
            arenas: pinned(IDLE_ARENA_BYTES, usize::MAX),
            device: Arc::clone(device),
            spin: info.spin.unwrap_or(Duration::from_micros(settings.spin_microseconds.into())),
            depth: settings.stream_depth as usize,
            copy_threads: settings.copy_threads as usize,
        };
        for _ in 0..settings.initial_streams {
            let commands = CommandList::new(&resources)?;
            resources.idle.lock().push(commands);
        }
        Ok(resources)
    }

    pub(crate) fn stream(self: &Arc<Self>) -> Result<StagedStream> {
        let idle = self.idle.lock().pop();
        Ok(StagedStream::new(Arc::clone(self), idle.map_or_else(|| CommandList::new(self), Ok)?))
    }

    /// Takes back a commands that has no unfinished work.
    pub(super) fn return_to_pool(&self, commands: CommandList) {
        let mut idle = self.idle.lock();
        if idle.len() < self.most_idle {
            return idle.push(commands);
        }
        drop(idle);
        commands.destroy(self);
    }

    pub(super) fn signal(&self) -> Result<SharedSignal> {
        let pooled = self.signals.lock().pop();
        pooled.map_or_else(|| self.device.create_signal().map(TrackedSignal::shared), Ok)
    }

    /// Takes back a signal that nobody else holds.
    pub(crate) fn return_signal(&self, signal: SharedSignal) {
        let mut signals = self.signals.lock();
        if signals.len() < self.most_idle_signals {
            signals.push(signal);
        }
    }
}

impl Drop for StreamResources {
    fn drop(&mut self) {
        for commands in core::mem::take(self.idle.get_mut()) {
            commands.destroy(self);
        }
    }
}
