//! Allocates device memory. Small blocks come from the global allocator, and large ones from huge
//! pages.

use std::alloc::{self, Layout};
use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};

use offramp_core::hal::{ALLOCATION_ALIGNMENT, Address};

/// Addresses that are this far apart share a set of the first-level cache.
const CACHE_WAY: usize = 4 << 10;
/// A multiple of every page size. Where huge pages are larger than this, fewer blocks get them.
const HUGE_PAGE: usize = 2 << 20;
/// Blocks from this size up get huge pages. A smaller block is often a slab of the pool that stays
/// mostly untouched, and a huge page would make all of it resident.
const MMAP_THRESHOLD: usize = 2 * HUGE_PAGE;

fn page_size() -> usize {
    // SAFETY: a query with no precondition.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The machine's memory in bytes.
pub(crate) fn installed() -> u64 {
    // SAFETY: a query with no precondition.
    let pages = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) };
    u64::try_from(pages).map_or(u64::MAX, |pages| pages * page_size() as u64)
}

pub(crate) fn allocate(size: usize) -> Option<Address> {
    if size >= MMAP_THRESHOLD {
        return map(size);
    }
    // SAFETY: `layout` never has a size of zero.
    let block = unsafe { alloc::alloc(layout(size)) };
    (!block.is_null()).then_some(block as Address)
}

/// The layout of a block that is smaller than [`MMAP_THRESHOLD`].
fn layout(size: usize) -> Layout {
    Layout::from_size_align(size.max(1), ALLOCATION_ALIGNMENT).expect("the size is small")
}

/// # Safety
/// The block came from [`allocate`] with this size, and nothing uses it.
pub(crate) unsafe fn free(address: Address, size: usize) {
    let address = address as usize;
    // SAFETY: the caller promises that the block is unused and has this size, which tells how it
    // was allocated. `map` starts a block's pages at the huge page boundary before it.
    unsafe {
        if size >= MMAP_THRESHOLD {
            unmap(address - address % HUGE_PAGE, (address + size).next_multiple_of(page_size()));
        } else {
            alloc::dealloc(address as *mut u8, layout(size));
        }
    }
}

/// A small offset that differs from one block to the next. If all arrays started on a huge page
/// boundary, a loop over several of them would keep hitting the same cache sets.
fn next_cache_offset() -> usize {
    static COUNTER: AtomicUsize = AtomicUsize::new(0);
    COUNTER.fetch_add(1, Ordering::Relaxed) % 16 * (CACHE_WAY + ALLOCATION_ALIGNMENT)
}

/// Maps a block whose pages start on a huge page boundary.
fn map(size: usize) -> Option<Address> {
    let offset = next_cache_offset();
    let used = size.checked_add(offset)?.checked_next_multiple_of(page_size())?;
    let length = used.checked_add(HUGE_PAGE)?;
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: the mapping is new, so nothing else uses it. Only its unneeded ends are unmapped.
    unsafe {
        let mapping = libc::mmap(ptr::null_mut(), length, access, flags, -1, 0);
        if mapping == libc::MAP_FAILED {
            return None;
        }
        let start = (mapping as usize).next_multiple_of(HUGE_PAGE);
        unmap(mapping as usize, start);
        unmap(start + used, mapping as usize + length);
        // If Linux refuses huge pages, that only costs speed.
        libc::madvise(start as *mut c_void, used, libc::MADV_HUGEPAGE);
        Some((start + offset) as Address)
    }
}

/// # Safety
/// We mapped these pages, and nothing uses them.
unsafe fn unmap(start: usize, end: usize) {
    if start < end {
        // SAFETY: the caller promises that the pages are ours and unused.
        unsafe { libc::munmap(start as *mut c_void, end - start) };
    }
}
