//! Gives the plugin a heap of its own, so that it does not change what `malloc` gives the program.
//!
//! LLVM wrongly leaves an array that has a mapper mapped after its region. A program that frees the
//! array and builds it again then works only if `malloc` returns the same address, because any
//! other data at that address counts as present. If the plugin allocated from the same heap, it
//! would change which address `malloc` returns.

#[global_allocator]
static HEAP: dlmalloc::GlobalDlmalloc = dlmalloc::GlobalDlmalloc;

/// Makes sure that a forked child never inherits the heap's lock while it is held.
pub(crate) fn make_fork_safe() {
    // SAFETY: this is called once, as the plugin starts. The fork handlers stay valid, because the
    // plugin is never unloaded.
    unsafe { dlmalloc::enable_alloc_after_fork() };
}
