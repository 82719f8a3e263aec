//! The stream and working memory that a construct borrows from its device.

use alloc::boxed::Box;
use alloc::vec::Vec;

use offramp_core::{Context, Result, Stream};

use crate::MapList;
use crate::host_memory::WritablePages;
use crate::map::{Plan, SavedPlans};

/// After a construct with more items than this, the workspace frees its lists.
const KEPT_ITEMS: usize = 1 << 14;

/// All that one construct needs to run. A device keeps idle workspaces for reuse, so that a warm
/// construct allocates nothing.
#[derive(Default)]
pub(crate) struct Workspace {
    /// It is `None` if it has failed, or was given up while the workspace was idle. It is the first
    /// field so that its work ends before the buffers are freed.
    pub(crate) stream: Option<Box<dyn Stream>>,
    pub(crate) plan: Plan,
    pub(crate) saved_plans: SavedPlans,
    pub(crate) list: MapList,
    /// The host's copy of a region's likely results.
    pub(crate) read_ahead: Vec<u8>,
    /// The kernel's final argument list.
    pub(crate) arguments: Vec<u64>,
    pub(crate) writable: WritablePages,
}

// SAFETY: a plan's raw pointers are used only by the thread that has the workspace, and none points
// to anything that belongs to a thread.
unsafe impl Send for Workspace {}

impl Workspace {
    /// Prepares the workspace for the next construct.
    pub(crate) fn reset(&mut self) {
        if self.list.items.len() > KEPT_ITEMS {
            self.list.items = Vec::new();
            self.plan.shrink();
        }
        self.list.clear();
    }
}

/// A workspace's stream, or a new one if it has none.
pub(crate) fn stream_or_new<'a>(
    slot: &'a mut Option<Box<dyn Stream>>,
    context: &Context,
) -> Result<&'a mut dyn Stream> {
    match slot {
        Some(stream) => Ok(&mut **stream),
        None => Ok(&mut **slot.insert(context.stream()?)),
    }
}
