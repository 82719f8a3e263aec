//! One GPU: its queues, its packet processor, and the scheduler that runs its waves.

mod dispatch;
mod packet;
mod processor;
mod queue;
mod scheduler;
mod translation;

pub(crate) use processor::process_packets;
pub(crate) use queue::{Queue, ring_doorbell};
