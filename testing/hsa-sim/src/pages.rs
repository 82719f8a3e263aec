//! Pages from the operating system, and the addresses that only a GPU may touch.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::OnceLock;

use crate::report;

pub(crate) const PAGE: u64 = 4096;

fn map(size: u64, protection: c_int) -> Option<u64> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: a new anonymous mapping disturbs no existing memory.
    let start = unsafe { libc::mmap(null_mut(), size as usize, protection, flags, -1, 0) };
    (start != libc::MAP_FAILED).then_some(start as u64)
}

/// Zeroed memory that costs nothing until touched.
pub(crate) struct Pages {
    pub(crate) start: u64,
    pub(crate) size: u64,
}

impl Pages {
    pub(crate) fn new(size: u64) -> Option<Self> {
        map(size, libc::PROT_READ | libc::PROT_WRITE).map(|start| Self { start, size })
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: `self` owns this mapping and is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start as *mut u8, self.size as usize) }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: `self` owns this mapping.
        unsafe { libc::munmap(self.start as *mut c_void, self.size as usize) };
    }
}

/// Whether the process has memory at all of these addresses.
pub(crate) fn is_mapped(address: u64, size: u64) -> bool {
    let start = address & !(PAGE - 1);
    let Some(end) = address.checked_add(size) else { return false };
    // SAFETY: an asynchronous `msync` changes nothing, and fails on a hole.
    unsafe { libc::msync(start as *mut c_void, (end - start) as usize, libc::MS_ASYNC) == 0 }
}

static FORBIDDEN: OnceLock<(Range<u64>, libc::sigaction)> = OnceLock::new();

/// Reserves the addresses of device memory. The host faults on them, and is told why.
pub(crate) fn reserve_device_addresses() -> Range<u64> {
    let Some(range) = (30..=40)
        .rev()
        .find_map(|bits| map(1 << bits, libc::PROT_NONE).map(|start| start..start + (1 << bits)))
    else {
        violation!("cannot reserve addresses for device memory: raise `ulimit -v`")
    };
    // SAFETY: zeroes are a valid `sigaction`, and `on_fault` has the `SA_SIGINFO` signature.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGSEGV, null_mut(), &mut action);
        FORBIDDEN.get_or_init(|| (range.clone(), action));
        action.sa_sigaction = on_fault as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGSEGV, &action, null_mut());
    }
    range
}

extern "C" fn on_fault(signal: c_int, info: &libc::siginfo_t, _context: *mut c_void) {
    let Some((range, previous)) = FORBIDDEN.get() else { return };
    // SAFETY: a SIGSEGV carries an address.
    if range.contains(&(unsafe { info.si_addr() } as u64)) {
        report::write("hsa-sim: the host touched device memory or a lock's device address\n");
        std::process::abort();
    }
    // SAFETY: this restores the program's own handler, which gets the fault when it recurs.
    unsafe {
        libc::sigaction(signal, previous, null_mut());
        if info.si_code <= 0 {
            libc::raise(signal);
        }
    }
}
