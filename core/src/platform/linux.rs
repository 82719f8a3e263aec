//! The platform under Linux, and the threads that offramp starts there.

use alloc::boxed::Box;
use alloc::ffi::CString;
use alloc::format;
use core::ffi::{CStr, c_void};
use core::fmt;
use core::mem::MaybeUninit;
use core::ptr::{self, NonNull};
use core::sync::atomic::AtomicU32;
use core::time::Duration;
use std::io::{self, Write};
use std::thread;

use super::{Access, Level, Library, Platform, access, copy_threads};
use crate::{Result, error};

pub(super) struct Linux;

impl Linux {
    pub(super) fn new() -> Self {
        // Read the CPUs now, before OpenMP binds any thread.
        process_cpus();
        Self
    }
}

/// The kernel's id for the calling thread. glibc has a function for this only from 2.30.
#[doc(hidden)]
pub fn thread_id() -> u32 {
    // SAFETY: the call has no preconditions.
    unsafe { libc::syscall(libc::SYS_gettid) as u32 }
}

/// The CPUs that the process was given.
///
/// They are read once, as early as possible. OpenMP may later bind each of its threads to one core,
/// and a thread that we start would inherit that binding.
fn process_cpus() -> Option<&'static libc::cpu_set_t> {
    static CPUS: spin::Once<Option<libc::cpu_set_t>> = spin::Once::new();
    // SAFETY: all zeros is an empty set, and the call is told the set's size.
    let read = || unsafe {
        let mut cpus: libc::cpu_set_t = core::mem::zeroed();
        (libc::sched_getaffinity(libc::getpid(), size_of_val(&cpus), &mut cpus) == 0)
            .then_some(cpus)
    };
    CPUS.call_once(read).as_ref()
}

/// How many CPUs the process was given.
pub fn cpu_count() -> usize {
    // SAFETY: the set is initialised, and the call only counts its bits.
    process_cpus().map_or(1, |cpus| unsafe { libc::CPU_COUNT(cpus) } as usize)
}

/// Starts a detached thread that may run on all the process's CPUs and takes no asynchronous
/// signal. A panic in `job` aborts the process.
///
/// The thread is a plain pthread. A `std::thread` begins by taking the dynamic loader's lock, so it
/// could not start while a library's constructor or destructor waits for it.
pub fn spawn(
    name: &str,
    stack_size: Option<usize>,
    job: Box<dyn FnOnce() + Send>,
) -> io::Result<()> {
    type Start = (CString, Box<dyn FnOnce() + Send>);
    extern "C" fn run(start: *mut c_void) -> *mut c_void {
        // SAFETY: `spawn` made this box and gave it to this thread alone.
        let (name, job) = *unsafe { Box::from_raw(start.cast::<Start>()) };
        // SAFETY: the name ends in a NUL.
        unsafe { libc::prctl(libc::PR_SET_NAME, name.as_ptr()) };
        if let Some(cpus) = process_cpus() {
            // SAFETY: the call is told the set's size. A refusal only costs speed.
            unsafe { libc::sched_setaffinity(0, size_of_val(cpus), cpus) };
        }
        job();
        ptr::null_mut()
    }
    let start = Box::into_raw(Box::<Start>::new((CString::new(name).unwrap_or_default(), job)));
    let mut attributes = MaybeUninit::uninit();
    let attributes = attributes.as_mut_ptr();
    // The new thread inherits this thread's mask of signals.
    let _blocked = BlockedSignals::new();
    // SAFETY: the attributes are initialised before use. The box is freed only if no thread got it.
    unsafe {
        libc::pthread_attr_init(attributes);
        libc::pthread_attr_setdetachstate(attributes, libc::PTHREAD_CREATE_DETACHED);
        if let Some(size) = stack_size {
            libc::pthread_attr_setstacksize(attributes, size);
        }
        let status = libc::pthread_create(&mut 0, attributes, run, start.cast());
        libc::pthread_attr_destroy(attributes);
        if status != 0 {
            drop(Box::from_raw(start));
            return Err(io::Error::from_raw_os_error(status));
        }
    }
    Ok(())
}

fn futex(word: &AtomicU32, operation: i32, value: u32) {
    let operation = operation | libc::FUTEX_PRIVATE_FLAG;
    let no_timeout = ptr::null::<()>();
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
            // A thread causes these signals itself. If they were blocked, a fault would kill the
            // process without running the program's handler.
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

// SAFETY: libraries come from the dynamic loader, the kernel answers for access, and `parallel`
// waits for every thread that took the job.
unsafe impl Platform for Linux {
    /// All processes on a machine share this clock, so their timelines line up.
    fn now(&self) -> Duration {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: `time` is a valid place for the result.
        unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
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
        copy_threads::run(threads.min(cpu_count()).saturating_sub(1), job);
    }

    fn access(&self, address: usize) -> Access {
        access::of(address)
    }

    fn prepare_for_writing(&self, start: *mut u8, size: usize) {
        // SAFETY: a query with no precondition.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let before = start as usize % page;
        let start = start.wrapping_sub(before).cast();
        let size = size + before;
        // SAFETY: this only does what writing to each page would, and fails where that would fault.
        unsafe { libc::madvise(start, size, libc::MADV_POPULATE_WRITE) };
    }

    fn without_signals(&self, job: &mut dyn FnMut()) {
        let _blocked = BlockedSignals::new();
        job();
    }

    fn spawn(&self, name: &str, job: Box<dyn FnOnce() + Send>) -> Result<()> {
        spawn(name, None, job)
            .map_err(|cause| error!(Unavailable, "cannot start the thread {name}: {cause}"))
    }

    unsafe fn open_library(&self, name: &CStr) -> Result<Box<dyn Library>> {
        // SAFETY: the caller vouches for the library's constructors. `name` ends in a NUL, and so
        // does the text from `dlerror`.
        unsafe {
            let handle = libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
            if let Some(handle) = NonNull::new(handle) {
                return Ok(Box::new(Loaded(handle)));
            }
            let why =
                NonNull::new(libc::dlerror()).map_or(name, |why| CStr::from_ptr(why.as_ptr()));
            Err(error!(Unavailable, "{}", why.to_string_lossy()))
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
        // Use one write, so that lines from several threads or MPI ranks do not mix.
        let _ = io::stderr().write_all(format!("offramp: {label}: {message}\n").as_bytes());
    }
}

/// Calls `pick` for each library that the process has loaded, and returns its first answer.
#[doc(hidden)]
pub fn find_loaded<T, F: FnMut(&libc::dl_phdr_info) -> Option<T>>(pick: F) -> Option<T> {
    unsafe extern "C" fn visit<T, F: FnMut(&libc::dl_phdr_info) -> Option<T>>(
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
    // SAFETY: `search` has the type that `visit` casts it to, and outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit::<T, F>), (&raw mut search).cast()) };
    search.1
}

struct Loaded(NonNull<c_void>);

// SAFETY: the dynamic loader's handles may be used from any thread.
unsafe impl Send for Loaded {}
// SAFETY: `dlsym` may be called on one handle from several threads at once.
unsafe impl Sync for Loaded {}

// SAFETY: the addresses are the dynamic loader's, and the library is never closed.
unsafe impl Library for Loaded {
    fn symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the handle is never closed and `name` ends in a NUL.
        NonNull::new(unsafe { libc::dlsym(self.0.as_ptr(), name.as_ptr()) })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_thread_gets_its_name_and_a_stack_that_can_be_had() {
        let (sender, receiver) = mpsc::channel();
        let report = move || _ = sender.send(std::fs::read_to_string("/proc/thread-self/comm"));
        spawn("named", Some(1 << 20), Box::new(report)).unwrap();
        assert_eq!(receiver.recv().unwrap().unwrap(), "named\n");
        assert!(spawn("huge", Some(1 << 60), Box::new(|| ())).is_err());
    }
}
