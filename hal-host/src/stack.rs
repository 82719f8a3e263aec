//! Measures the calling thread's stack, so that a worker can be given as much.

use std::mem::MaybeUninit;

use crate::memory;

/// The usual `ulimit -s`. It is assumed for a thread whose stack cannot be measured.
const DEFAULT_SIZE: usize = 8 << 20;

/// The size of this thread's stack in bytes.
pub(crate) fn size() -> usize {
    thread_local!(static SIZE: usize = usable_size());
    SIZE.with(|&size| size)
}

fn usable_size() -> usize {
    let is_main = offramp_core::platform::linux::thread_id() == std::process::id();
    let size = measure().unwrap_or(DEFAULT_SIZE);
    if is_main { size.min(max_reservable()) } else { size }
}

fn measure() -> Option<usize> {
    let mut attributes = MaybeUninit::uninit();
    let mut size = 0;
    // SAFETY: the attributes are read and destroyed only if the first call has filled them in.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) != 0 {
            return None;
        }
        libc::pthread_attr_getstacksize(attributes.as_ptr(), &mut size);
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
    }
    Some(size)
}

/// The most stack to ask for on behalf of the main thread.
///
/// The main thread's stack grows on demand, and may have no limit. A worker's stack is reserved all
/// at once, which Linux refuses beyond the machine's memory and beyond `ulimit -v`.
fn max_reservable() -> usize {
    let mut space = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: the call writes only `space`, which has the right type.
    unsafe { libc::getrlimit(libc::RLIMIT_AS, &mut space) };
    (memory::installed() / 2).min(space.rlim_cur / 8) as usize
}
