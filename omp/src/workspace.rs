//! The stream and working memory that a construct borrows from its device.

use alloc::boxed::Box;
use alloc::vec::Vec;

use offramp_core::{Context, Result, Stream};

use crate::MapList;
use crate::host_memory::WritablePages;
use crate::map::Plan;

/// Lists that grew past this many items give their memory back.
const KEPT_ITEMS: usize = 1 << 14;

/// A stream and the working memory of one construct at a time.
#[derive(Default)]
pub(crate) struct Workspace {
    /// First, so that its work ends before the buffers go.
    pub(crate) stream: Option<Box<dyn Stream>>,
    pub(crate) plan: Plan,
    pub(crate) list: MapList,
    pub(crate) read_ahead: Vec<u8>,
    pub(crate) arguments: Vec<u64>,
    pub(crate) writable: WritablePages,
}

// SAFETY: the raw pointers in a plan are only used by the thread that has the lane.
unsafe impl Send for Workspace {}

impl Workspace {
    pub(crate) fn new(stream: Box<dyn Stream>, plan: Plan, list: MapList) -> Self {
        Self { stream: Some(stream), plan, list, ..Self::default() }
    }

    /// Readies it for the next construct.
    pub(crate) fn reset(&mut self) {
        if self.list.items.len() > KEPT_ITEMS {
            self.list.items = Vec::new();
            self.plan.shrink();
        }
        self.list.clear();
    }
}

/// The lane's stream, or a new one in place of one that failed or was given back.
pub(crate) fn stream_or_new<'a>(
    slot: &'a mut Option<Box<dyn Stream>>,
    context: &Context,
) -> Result<&'a mut dyn Stream> {
    match slot {
        Some(stream) => Ok(&mut **stream),
        None => Ok(&mut **slot.insert(context.stream()?)),
    }
}
