//! What all the streams of one device share: its queues, signals and pinned memory.

use alloc::sync::Arc;

use super::queues::QueueSet;
use super::signals::SignalPool;
use super::staging::StagingPool;
use crate::hal::{Device, MemoryKind, Queue, QueueModel};
use crate::memory::pool::SlabPool;
use crate::sync::Mutex;
use crate::{Result, Settings};

/// The most pinned memory that is kept for the arenas of streams that have been destroyed.
const IDLE_ARENA_BYTES: usize = 4 << 20;

pub(super) type SharedQueues = Arc<Mutex<QueueSet<dyn Queue>>>;

pub(super) struct StreamResources {
    /// Events hold this too, since an event may outlive its stream.
    pub(super) signals: Arc<SignalPool>,
    /// The hardware queues, if streams share them. Otherwise each stream makes its own.
    pub(super) queues: Option<SharedQueues>,
    /// Pinned memory for copies that do not fit in their stream's arena.
    pub(super) staging: StagingPool,
    /// Pinned memory for the streams' arenas. It does not count against the staging limit, so a
    /// stream can still copy when other streams hold all the staging memory.
    pub(super) arenas: SlabPool,
    pub(super) device: Arc<dyn Device>,
    /// How many commands a stream has room for before its lists grow.
    pub(super) depth: usize,
    /// The most threads that share one large copy.
    pub(super) copy_threads: usize,
}

impl StreamResources {
    pub(super) fn new(device: &Arc<dyn Device>, settings: &Settings) -> Result<Self> {
        let queues = match device.info().queues {
            QueueModel::Shared { limit, track_busy } => {
                let first = device.create_queue()?.into();
                Some(Arc::new(Mutex::new(QueueSet::new(first, limit, track_busy))))
            }
            _ => None,
        };
        Ok(Self {
            signals: Arc::new(SignalPool::new(&**device, settings)?),
            queues,
            staging: StagingPool::new(Arc::clone(device), settings.staging_limit),
            arenas: SlabPool::new(Arc::clone(device), MemoryKind::Pinned, IDLE_ARENA_BYTES),
            device: Arc::clone(device),
            depth: settings.stream_depth as usize,
            copy_threads: settings.copy_threads as usize,
        })
    }
}
