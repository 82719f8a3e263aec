//! The plugin's own heap, apart from the program's.
//!
//! LLVM leaves an array that has a mapper mapped after its region. A program that frees the array
//! and builds it again works only while `malloc` returns the same address: any other data that lands
//! on those bytes counts as present. Records that the plugin made and freed in the same heap would
//! move the holes that `malloc` chooses from.

#[global_allocator]
static HEAP: dlmalloc::GlobalDlmalloc = dlmalloc::GlobalDlmalloc;

/// Keeps another thread from holding the heap's lock when the process forks.
pub(crate) fn make_fork_safe() {
    // SAFETY: the plugin starts once, and is never unloaded.
    unsafe { dlmalloc::enable_alloc_after_fork() };
}
