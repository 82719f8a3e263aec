//! The platform under Linux.

use alloc::boxed::Box;
use alloc::ffi::CString;
use alloc::format;
use core::ffi::{CStr, c_void};
use core::fmt;
use core::ptr::{self, NonNull};
use core::sync::atomic::AtomicU32;
use core::time::Duration;
use std::io::Write;
use std::thread;
use std::time::Instant;

use super::crew::Crew;
use super::{Level, Library, Platform};
use crate::{Result, error};

pub(super) struct Linux {
    started: Instant,
    /// The CPUs that the process was given. Read early, since OpenMP later binds each thread to
    /// one core and a new thread would inherit that.
    cpus: Option<libc::cpu_set_t>,
    crew: Crew,
}

impl Linux {
    pub(super) fn new() -> Self {
        // SAFETY: all zeros is an empty set, and the call is told its size.
        let cpus = unsafe {
            let mut cpus: libc::cpu_set_t = core::mem::zeroed();
            (libc::sched_getaffinity(libc::getpid(), size_of_val(&cpus), &mut cpus) == 0)
                .then_some(cpus)
        };
        Self { started: Instant::now(), cpus, crew: Crew::default() }
    }

    fn cpu_count(&self) -> usize {
        // SAFETY: counts the bits of an initialised set.
        self.cpus.map_or(1, |cpus| unsafe { libc::CPU_COUNT(&cpus) } as usize)
    }
}

fn futex(word: &AtomicU32, operation: i32, value: u32) {
    let (operation, no_timeout) = (operation | libc::FUTEX_PRIVATE_FLAG, ptr::null::<()>());
    // SAFETY: waiting and waking only read the word, which outlives the call.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, value, no_timeout) };
}

/// Blocks this thread's asynchronous signals until it is dropped.
struct BlockedSignals {
    before: libc::sigset_t,
}

impl BlockedSignals {
    fn new() -> Self {
        use libc::{SIGBUS, SIGFPE, SIGILL, SIGPIPE, SIGSEGV, SIGSYS, SIGTRAP, SIGXFSZ};
        // SAFETY: all zeros is a valid set, and each call takes the sets that it is given.
        unsafe {
            let (mut blocked, mut before) = core::mem::zeroed();
            libc::sigfillset(&mut blocked);
            // A thread causes these itself. Blocked, a fault would bypass the program's handler.
            for own in [SIGBUS, SIGFPE, SIGILL, SIGPIPE, SIGSEGV, SIGSYS, SIGTRAP, SIGXFSZ] {
                libc::sigdelset(&mut blocked, own);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut before);
            Self { before }
        }
    }
}

impl Drop for BlockedSignals {
    fn drop(&mut self) {
        // SAFETY: the set is the one that this thread had.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.before, ptr::null_mut()) };
    }
}

impl Platform for Linux {
    fn now(&self) -> Duration {
        self.started.elapsed()
    }

    fn yield_now(&self) {
        thread::yield_now();
    }

    fn sleep(&self, time: Duration) {
        thread::sleep(time);
    }

    fn wait(&self, word: &AtomicU32, expected: u32) {
        futex(word, libc::FUTEX_WAIT, expected);
    }

    fn wake(&self, word: &AtomicU32) {
        futex(word, libc::FUTEX_WAKE, 1);
    }

    fn parallel(&self, threads: usize, job: &(dyn Fn() + Sync)) {
        self.crew.run(threads.min(self.cpu_count()).saturating_sub(1), job);
    }

    fn access(&self, address: usize) -> super::Access {
        super::access::of(address)
    }

    fn prepare_for_writing(&self, start: *mut u8, size: usize) {
        const PAGE: usize = 4096;
        let before = start as usize % PAGE;
        let (start, size) = (start.wrapping_sub(before).cast(), size + before);
        // SAFETY: this only does what writing to each page would, and fails where that would fault.
        unsafe { libc::madvise(start, size, libc::MADV_POPULATE_WRITE) };
    }

    fn without_signals(&self, job: &mut dyn FnMut()) {
        let _blocked = BlockedSignals::new();
        job();
    }

    fn spawn(&self, name: &str, job: Box<dyn FnOnce() + Send>) -> Result<()> {
        type Job = Box<dyn FnOnce() + Send>;
        extern "C" fn start(job: *mut c_void) -> *mut c_void {
            // SAFETY: the box below, which is this thread's alone.
            (unsafe { Box::from_raw(job.cast::<Job>()) })();
            ptr::null_mut()
        }
        let (cpus, label) = (self.cpus, CString::new(name).unwrap_or_default());
        let body = move || {
            // SAFETY: the name ends in a NUL.
            unsafe { libc::prctl(libc::PR_SET_NAME, label.as_ptr()) };
            if let Some(cpus) = cpus {
                // SAFETY: the call is told the set's size. A refusal only costs speed.
                unsafe { libc::sched_setaffinity(0, size_of_val(&cpus), &cpus) };
            }
            job();
        };
        // A thread of `std`'s begins by taking the dynamic loader's lock, so it could not help a
        // library's constructor or destructor.
        let (job, mut thread) = (Box::into_raw(Box::<Job>::new(Box::new(body))), 0);
        // The new thread inherits the mask.
        let _blocked = BlockedSignals::new();
        // SAFETY: the box goes to the new thread, and is taken back only if there is none.
        unsafe {
            match libc::pthread_create(&mut thread, ptr::null(), start, job.cast()) {
                0 => _ = libc::pthread_detach(thread),
                status => {
                    drop(Box::from_raw(job));
                    let cause = std::io::Error::from_raw_os_error(status);
                    return Err(error!(Unavailable, "cannot start the thread {name}: {cause}"));
                }
            }
        }
        Ok(())
    }

    fn open_library(&self, name: &CStr) -> Result<Box<dyn Library>> {
        // SAFETY: `name` ends in a NUL, and so does the text that follows a failure.
        unsafe {
            match NonNull::new(libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL)) {
                Some(handle) => Ok(Box::new(Loaded(handle))),
                None => {
                    let why = NonNull::new(libc::dlerror()).map(|why| CStr::from_ptr(why.as_ptr()));
                    Err(error!(Unavailable, "{}", why.unwrap_or(name).to_string_lossy()))
                }
            }
        }
    }

    fn loaded_library(&self, prefix: &str) -> Option<Box<dyn Library>> {
        let path = find_loaded(|library| {
            // SAFETY: the loader gives each library a name that ends in a NUL.
            let path = unsafe { CStr::from_ptr(library.dlpi_name) };
            let file = path.to_bytes().rsplit(|&byte| byte == b'/').next()?;
            file.starts_with(prefix.as_bytes()).then(|| CString::from(path))
        })?;
        // SAFETY: `path` ends in a NUL, and no code is loaded.
        let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        Some(Box::new(Loaded(NonNull::new(handle)?)))
    }

    fn library_loads(&self) -> u64 {
        find_loaded(|library| Some(library.dlpi_adds)).unwrap_or_default()
    }

    fn on_fork(&self, handler: extern "C" fn()) -> Result<()> {
        // SAFETY: the handler is a safe function.
        match unsafe { libc::pthread_atfork(None, None, Some(handler)) } {
            0 => Ok(()),
            _ => Err(error!(OutOfMemory, "there is no memory left to register a fork handler")),
        }
    }

    fn log(&self, level: Level, message: fmt::Arguments<'_>) {
        let label = match level {
            Level::Error => "error",
            Level::Warning => "warning",
            Level::Info => "info",
        };
        // One write, so that lines from several threads or ranks stay whole.
        let _ = std::io::stderr().write_all(format!("offramp: {label}: {message}\n").as_bytes());
    }
}

/// The first answer that `pick` gives for one of the process's libraries.
fn find_loaded<T, F: Fn(&libc::dl_phdr_info) -> Option<T>>(pick: F) -> Option<T> {
    unsafe extern "C" fn visit<T, F: Fn(&libc::dl_phdr_info) -> Option<T>>(
        library: *mut libc::dl_phdr_info,
        _size: usize,
        search: *mut c_void,
    ) -> i32 {
        // SAFETY: the loader's record is valid during the call, and `search` is the pair below.
        let (library, (pick, found)) =
            unsafe { (&*library, &mut *search.cast::<(F, Option<T>)>()) };
        *found = pick(library);
        found.is_some().into()
    }
    let mut search = (pick, None::<T>);
    // SAFETY: the visitor and its data belong together.
    unsafe { libc::dl_iterate_phdr(Some(visit::<T, F>), (&raw mut search).cast()) };
    search.1
}

struct Loaded(NonNull<c_void>);

// SAFETY: the dynamic loader's handles may be used from any thread.
unsafe impl Send for Loaded {}
// SAFETY: as above.
unsafe impl Sync for Loaded {}

impl Library for Loaded {
    fn symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the handle is never closed and `name` ends in a NUL.
        NonNull::new(unsafe { libc::dlsym(self.0.as_ptr(), name.as_ptr()) })
    }
}
