//! Follows the program's `malloc` and `free`, to learn where a block ends and when mapped memory is
//! freed.
//!
//! Exporting those functions would cost every run something. So only a run that is checked has the
//! loaded files' calls of them pointed here. This library's own are left alone, and so are the
//! functions' addresses, which a program may compare.

use std::collections::BTreeSet;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Once, PoisonError, RwLock};
use std::{mem, ptr};

use offramp_core::platform;
use offramp_core::sync::Mutex;

use super::host;
use crate::relocations::{self, Relocation};
use crate::{caller, names};

/// How many of the latest blocks are remembered.
const SLOTS: usize = 1 << 16;

/// The address and the requested size of recent blocks, each in the slot that its address gives.
static BLOCKS: [[AtomicUsize; 2]; SLOTS] = [const { [const { AtomicUsize::new(0) }; 2] }; SLOTS];
/// The host address and the device of each mapping whose memory has not been freed.
static WATCHED: RwLock<BTreeSet<(usize, usize)>> = RwLock::new(BTreeSet::new());
static FREED: Mutex<Vec<Freed>> = Mutex::new(Vec::new());
static ANY_FREED: AtomicBool = AtomicBool::new(false);
/// Cleared in a forked child, which may have inherited a lock that is held.
static IS_WATCHING: AtomicBool = AtomicBool::new(false);
/// The allocator is glibc's, whose blocks have their size in the word before them.
static IS_GLIBC: AtomicBool = AtomicBool::new(false);

/// A mapping whose host memory has been freed.
pub(super) struct Freed {
    pub(super) host: usize,
    device: usize,
    /// The address of its block, if it was on the heap.
    pub(super) block: Option<usize>,
    /// Where in the program it was freed.
    pub(super) call: &'static str,
}

/// The sizes of a block on the heap.
pub(super) struct HeapBlock {
    pub(super) requested: usize,
    /// Beyond this many bytes lies the allocator's own data.
    pub(super) usable: usize,
}

fn slot(address: usize) -> &'static [AtomicUsize; 2] {
    &BLOCKS[address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - SLOTS.ilog2())]
}

pub(super) fn is_block(address: usize) -> bool {
    address != 0 && slot(address)[0].load(Relaxed) == address
}

/// The block that begins at `address`, if it is remembered.
pub(super) fn block_at(address: usize) -> Option<HeapBlock> {
    const HAS_OWN_PAGES: usize = 2;
    let requested = slot(address)[1].load(Relaxed);
    let is_known = is_block(address) && IS_GLIBC.load(Relaxed);
    let header = is_known.then(|| host::read_word(address - 8))?? as usize;
    let (overhead, most_spare) =
        if header & HAS_OWN_PAGES == 0 { (8, 64) } else { (16, 128 << 10) };
    let usable = (header & !7).checked_sub(overhead)?;
    // The two disagree if the block was freed by a call that did not come here.
    (usable.checked_sub(requested)? < most_spare).then_some(HeapBlock { requested, usable })
}

pub(super) fn set_watched(host: usize, device: usize, is_watched: bool) {
    if IS_WATCHING.load(Relaxed) {
        let mut watched = WATCHED.write().unwrap_or_else(PoisonError::into_inner);
        _ = if is_watched {
            watched.insert((host, device))
        } else {
            watched.remove(&(host, device))
        };
    }
}

/// The watched mappings of a device that have been freed since the last call.
pub(super) fn take_freed(device: usize) -> Vec<Freed> {
    if !ANY_FREED.load(Relaxed) || !IS_WATCHING.load(Relaxed) {
        return Vec::new();
    }
    let mut freed = FREED.lock();
    let taken = freed.extract_if(.., |it| it.device == device).collect();
    ANY_FREED.store(!freed.is_empty(), Relaxed);
    taken
}

fn note_allocated(block: *mut c_void, size: usize) -> *mut c_void {
    let [address, requested] = slot(block as usize);
    requested.store(size, Relaxed);
    address.store(block as usize, Relaxed);
    block
}

fn note_freed(start: usize, size: usize, is_heap: bool) {
    _ = slot(start)[0].compare_exchange(start, 0, Relaxed, Relaxed);
    let inside = (start, 0)..(start.saturating_add(size), 0);
    let has_any = |it: &BTreeSet<_>| it.range(inside.clone()).next().is_some();
    if !IS_WATCHING.load(Relaxed) || !WATCHED.read().is_ok_and(|it| has_any(&it)) {
        return;
    }
    // A return address may belong to the next line. The byte before it is in the call.
    let call = names::intern(&names::describe_code(caller::return_address().saturating_sub(1)));
    let block = is_heap.then_some(start);
    let mut watched = WATCHED.write().unwrap_or_else(PoisonError::into_inner);
    let mut freed = FREED.lock();
    let gone = watched.extract_if(inside, |_| true);
    freed.extend(gone.map(|(host, device)| Freed { host, device, block, call }));
    ANY_FREED.store(true, Relaxed);
}

/// Each of these has the contract of the C function of its name, and passes its arguments on to it.
mod hooks {
    use super::*;

    pub(super) unsafe extern "C" fn malloc(size: usize) -> *mut c_void {
        // SAFETY: see the module.
        note_allocated(unsafe { libc::malloc(size) }, size)
    }

    pub(super) unsafe extern "C" fn calloc(count: usize, size: usize) -> *mut c_void {
        // SAFETY: see the module.
        note_allocated(unsafe { libc::calloc(count, size) }, count.wrapping_mul(size))
    }

    pub(super) unsafe extern "C" fn aligned_alloc(align: usize, size: usize) -> *mut c_void {
        // SAFETY: see the module.
        note_allocated(unsafe { libc::aligned_alloc(align, size) }, size)
    }

    pub(super) unsafe extern "C" fn posix_memalign(
        block: *mut *mut c_void,
        align: usize,
        size: usize,
    ) -> c_int {
        // SAFETY: see the module. After a success, `block` has been written.
        unsafe {
            let status = libc::posix_memalign(block, align, size);
            if status == 0 {
                note_allocated(*block, size);
            }
            status
        }
    }

    pub(super) unsafe extern "C" fn realloc(old: *mut c_void, size: usize) -> *mut c_void {
        // SAFETY: see the module. `old` is null or a live block.
        let (old_size, new) = unsafe { (libc::malloc_usable_size(old), libc::realloc(old, size)) };
        if new != old && (!new.is_null() || size == 0) {
            note_freed(old as usize, old_size, true);
        }
        note_allocated(new, size)
    }

    pub(super) unsafe extern "C" fn free(block: *mut c_void) {
        // SAFETY: see the module. `block` is null or a live block.
        unsafe {
            note_freed(block as usize, libc::malloc_usable_size(block), true);
            libc::free(block);
        }
    }

    pub(super) unsafe extern "C" fn munmap(start: *mut c_void, size: usize) -> c_int {
        note_freed(start as usize, size, false);
        // SAFETY: see the module.
        unsafe { libc::munmap(start, size) }
    }
}

fn hook_for(name: &[u8]) -> Option<*const ()> {
    Some(match name {
        b"malloc" => hooks::malloc as _,
        b"calloc" => hooks::calloc as _,
        b"aligned_alloc" => hooks::aligned_alloc as _,
        b"posix_memalign" => hooks::posix_memalign as _,
        b"realloc" => hooks::realloc as _,
        b"free" => hooks::free as _,
        b"munmap" => hooks::munmap as _,
        _ => return None,
    })
}

/// The address at which the file with this code is loaded.
fn file_of(code: *const ()) -> *mut c_void {
    // SAFETY: all zeros is a valid `Dl_info`, and the call only writes to it.
    unsafe {
        let mut found: libc::Dl_info = mem::zeroed();
        libc::dladdr(code.cast(), &mut found);
        found.dli_fbase
    }
}

/// Starts to follow the calls of the library that is registering, which has the address `identity`.
/// The first time, it does so for all loaded files. Later that would be unsafe, since a driver's
/// thread may be in the middle of loading one.
pub(super) fn follow(identity: usize) {
    extern "C" fn stop_watching() {
        IS_WATCHING.store(false, Relaxed);
    }
    static FIRST: Once = Once::new();
    let mut is_first = false;
    FIRST.call_once(|| {
        is_first = true;
        // A replaced allocator need not say how large its blocks are.
        let allocator = file_of(libc::free as _);
        let has_sizes = allocator == file_of(libc::malloc_usable_size as _);
        IS_GLIBC.store(allocator == file_of(libc::gnu_get_libc_version as _), Relaxed);
        IS_WATCHING.store(has_sizes && platform::current().on_fork(stop_watching).is_ok(), Relaxed);
    });
    if !IS_WATCHING.load(Relaxed) {
        return;
    }
    relocations::for_each_file(&mut |file| {
        let has = |address| file.segment(libc::PT_LOAD).any(|it| it.contains(&address));
        if has(ptr::from_ref(&IS_WATCHING) as usize) || !is_first && !has(identity) {
            return;
        }
        // SAFETY: a query with no precondition.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let protected = file.segment(libc::PT_GNU_RELRO).next().unwrap_or_default();
        let protected = protected.start / page * page..protected.end / page * page;
        for Relocation { name, call_slot } in file.relocations() {
            let Some((slot, hook)) = call_slot.zip(hook_for(name)) else { continue };
            // SAFETY: the page is one that the loader made read-only once it had filled it in.
            let protect = |access| unsafe {
                !protected.contains(&slot)
                    || libc::mprotect((slot / page * page) as _, page, access) == 0
            };
            if protect(libc::PROT_READ | libc::PROT_WRITE) {
                // SAFETY: the slot is an aligned, writable word through which the file calls a
                // function that the hook behaves as.
                unsafe { AtomicUsize::from_ptr(slot as _).store(hook as usize, Relaxed) };
                protect(libc::PROT_READ);
            }
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_has_its_sizes_until_it_is_freed_with_its_mappings() {
        const DEVICE: usize = 999;
        follow(0);
        for size in [100, 64 << 20] {
            // SAFETY: the block is freed once.
            let block = unsafe { hooks::malloc(size) };
            let HeapBlock { requested, usable } = block_at(block as usize).unwrap();
            // SAFETY: the block is live.
            assert_eq!((requested, usable), (size, unsafe { libc::malloc_usable_size(block) }));
            set_watched(block as usize + 40, DEVICE, true);
            assert!(take_freed(DEVICE).is_empty());
            // SAFETY: the block is live.
            unsafe { hooks::free(block) };
            let freed = Vec::from_iter(take_freed(DEVICE).iter().map(|it| it.host));
            assert_eq!((freed, is_block(block as usize)), (vec![block as usize + 40], false));
        }
    }
}
