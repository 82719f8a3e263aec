//! Threads for the stand-in drivers.
//!
//! A real driver's threads can start while another thread is in `dlopen` or `dlclose`. A
//! `std::thread` cannot, because it begins by taking the dynamic loader's lock.

use std::ffi::c_void;
use std::{io, ptr};

type Job = Box<dyn FnOnce() + Send>;

/// Runs `job` on a detached thread that takes no asynchronous signal.
pub fn spawn(job: impl FnOnce() + Send + 'static) -> io::Result<()> {
    extern "C" fn start(job: *mut c_void) -> *mut c_void {
        // SAFETY: `spawn` made this box and gave it to this thread alone.
        (unsafe { Box::from_raw(job.cast::<Job>()) })();
        ptr::null_mut()
    }
    let job = Box::into_raw(Box::<Job>::new(Box::new(job)));
    let mut thread = 0;
    // SAFETY: the box goes to the new thread, and all zeros is a valid set of signals.
    let status = unsafe {
        // The thread stands for hardware, which takes none of the program's signals.
        let (mut all, mut before) = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::sigdelset(&mut all, libc::SIGSEGV);
        libc::sigdelset(&mut all, libc::SIGBUS);
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, &mut before);
        let status = libc::pthread_create(&mut thread, ptr::null(), start, job.cast());
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        status
    };
    match status {
        // SAFETY: the thread was just made, and nothing joins it.
        0 => _ = unsafe { libc::pthread_detach(thread) },
        status => return Err(io::Error::from_raw_os_error(status)),
    }
    Ok(())
}
