//! A table of user-defined opcodes that several servers share.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::{Cause, Reply, Request, Shape};

type Handler = Arc<dyn Fn(Request, &mut Reply) -> Result<(), Cause> + Send + Sync>;

/// Handlers for user-defined opcodes. Several [`StdioHost`](crate::StdioHost)s can share one table,
/// and handlers can be added while they serve.
#[derive(Default)]
pub struct Handlers(Mutex<BTreeMap<u32, (Shape, Handler)>>);

impl Handlers {
    /// An empty table.
    #[doc(hidden)]
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    /// Adds a handler, as [`StdioHost::register`](crate::StdioHost::register) does. Each server
    /// calls `handler` on its own thread, so calls can overlap.
    pub fn register(
        &self,
        opcode: u32,
        shape: Shape,
        handler: impl Fn(Request, &mut Reply) -> Result<(), Cause> + Send + Sync + 'static,
    ) {
        self.table().insert(opcode, (shape, Arc::new(handler)));
    }

    pub(crate) fn get(&self, opcode: u32) -> Option<(Shape, Handler)> {
        self.table().get(&opcode).cloned()
    }

    fn table(&self) -> MutexGuard<'_, BTreeMap<u32, (Shape, Handler)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
