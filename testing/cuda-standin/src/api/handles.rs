//! Handles are numbers that are never reused, so a stale one is always recognised.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::Out;
use crate::counts::Counter;
use crate::lock;
use crate::status::{Result, Status, abort};

pub(super) type Handle = usize;

static NEXT: AtomicUsize = AtomicUsize::new(0x4a4d_0000_0000);

/// The live objects of one kind.
pub(super) struct Table<T> {
    noun: &'static str,
    live: Option<&'static Counter>,
    objects: Mutex<BTreeMap<Handle, Arc<T>>>,
}

impl<T> Table<T> {
    pub(super) const fn new(noun: &'static str, live: Option<&'static Counter>) -> Self {
        Self { noun, live, objects: Mutex::new(BTreeMap::new()) }
    }

    pub(super) fn insert(&self, object: Arc<T>) -> Handle {
        let handle = NEXT.fetch_add(16, Relaxed);
        lock(&self.objects).insert(handle, object);
        self.live.map(|live| live.add(1));
        handle
    }

    pub(super) fn create(&self, out: Out<Handle>, object: Arc<T>) -> Result {
        out.put(self.insert(object))
    }

    pub(super) fn get(&self, handle: Handle) -> Result<Arc<T>> {
        let object = lock(&self.objects).get(&handle).cloned();
        self.found(handle, object)
    }

    pub(super) fn remove(&self, handle: Handle) -> Result<Arc<T>> {
        let object = lock(&self.objects).remove(&handle);
        let object = self.found(handle, object)?;
        self.live.inspect(|live| live.subtract(1));
        Ok(object)
    }

    /// The real driver refuses a null handle, and follows any other into freed memory.
    fn found(&self, handle: Handle, object: Option<Arc<T>>) -> Result<Arc<T>> {
        match (object, handle) {
            (Some(object), _) => Ok(object),
            (None, 0) => {
                Err(Status::INVALID_HANDLE.because(format_args!("the {} is null", self.noun)))
            }
            (None, _) => abort(format_args!("{handle:#x} is not a live {}", self.noun)),
        }
    }
}
