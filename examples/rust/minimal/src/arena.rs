//! A heap of fixed size.

use core::alloc::{GlobalAlloc, Layout};
use core::cell::UnsafeCell;
use core::ptr;
use core::sync::atomic::{AtomicUsize, Ordering};

/// Hands out each of its bytes once. A program that runs for long needs one that reuses them.
pub(crate) struct Arena<const SIZE: usize> {
    bytes: UnsafeCell<[u8; SIZE]>,
    used: AtomicUsize,
}

// SAFETY: the counter gives each byte to one caller.
unsafe impl<const SIZE: usize> Sync for Arena<SIZE> {}

impl<const SIZE: usize> Arena<SIZE> {
    pub(crate) const fn new() -> Self {
        Self { bytes: UnsafeCell::new([0; SIZE]), used: AtomicUsize::new(0) }
    }
}

// SAFETY: blocks are aligned, lie within `bytes`, and never overlap.
unsafe impl<const SIZE: usize> GlobalAlloc for Arena<SIZE> {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let base = self.bytes.get().cast::<u8>();
        let start =
            |used: usize| (base.addr() + used).next_multiple_of(layout.align()) - base.addr();
        let end = |used| start(used).checked_add(layout.size()).filter(|&end| end <= SIZE);
        let taken = self.used.try_update(Ordering::Relaxed, Ordering::Relaxed, end);
        taken.map_or(ptr::null_mut(), |used| base.wrapping_add(start(used)))
    }

    unsafe fn dealloc(&self, _: *mut u8, _: Layout) {}
}
