//! A shared buffer in ordinary memory, for trying the protocol without a GPU.

use std::vec::Vec;

use crate::atomic::{AtomicU32, AtomicU64};
use crate::client::Client;
use crate::{ClientImage, Layout, Ports};

/// A shared buffer and locks on the heap, for clients that are host threads.
pub struct HeapBuffer {
    layout: Layout,
    words: Vec<AtomicU64>,
    locks: Vec<AtomicU32>,
}

impl HeapBuffer {
    /// Allocates zeroed memory for `layout`.
    pub fn new(layout: Layout) -> Self {
        let words = (0..layout.buffer_bytes().div_ceil(8)).map(|_| AtomicU64::new(0)).collect();
        let locks = (0..layout.ports).map(|_| AtomicU32::new(0)).collect();
        Self { layout, words, locks }
    }

    /// The view of the buffer that a [`Server`](crate::Server) needs.
    pub fn ports(&self) -> Ports<'_> {
        // SAFETY: `words` is aligned and has the layout's size, the view borrows it, and nothing
        // else in this type reads or writes it.
        unsafe { Ports::from_raw(&self.layout, self.words.as_ptr().cast_mut().cast()) }
    }

    /// A client of the buffer.
    pub fn client(&self) -> Client<'_> {
        Client::new(self.ports(), &self.locks)
    }

    /// The bytes to copy over a client in this process, such as that of `offramp/rpc.h`.
    #[doc(hidden)]
    pub fn client_image(&self) -> ClientImage {
        self.layout.client_image(self.words.as_ptr() as u64, self.locks.as_ptr() as u64)
    }
}
