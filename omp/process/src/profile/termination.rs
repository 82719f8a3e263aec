//! Has the report written when SIGTERM or SIGINT is about to end the process.
//!
//! Little is allowed in a signal handler, so a thread writes the report. The handler waits for that
//! thread, so that the program does not go on meanwhile, and then lets the signal take its course.

use std::ffi::c_int;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};
use std::time::Duration;
use std::{mem, process, ptr};

use offramp_core::platform;

const SIGNALS: [(c_int, &str); 2] = [(libc::SIGTERM, "SIGTERM"), (libc::SIGINT, "SIGINT")];
/// The interrupted thread may hold a lock that the report needs, such as one of `malloc`'s. The
/// process then ends without a report after this many pauses.
const MOST_PAUSES: u32 = 3000;
const PAUSE: Duration = Duration::from_millis(1);

/// What is told of the end.
pub(super) trait Terminable: Sync {
    /// Called in the signal handler, whose thread will never resume.
    fn abandon_thread(&self);

    /// Called on another thread, with the signal's name.
    fn terminate(&self, signal: &'static str);
}

struct Watcher {
    target: &'static dyn Terminable,
    /// The process that has the thread. A forked child has only the handler.
    process: u32,
    /// The signal that has arrived, or zero.
    signal: AtomicU32,
    is_done: AtomicU32,
}

static WATCHER: AtomicPtr<Watcher> = AtomicPtr::new(ptr::null_mut());

/// Sets the action for `signal` if one is given, and returns the action from before.
fn exchange_action(signal: c_int, new: Option<libc::sighandler_t>) -> libc::sighandler_t {
    // SAFETY: all zeros is a valid action, and the callers pass the default or our own handler.
    unsafe {
        let (mut action, mut old): (libc::sigaction, libc::sigaction) = mem::zeroed();
        action.sa_sigaction = new.unwrap_or_default();
        libc::sigaction(signal, if new.is_some() { &action } else { ptr::null() }, &mut old);
        old.sa_sigaction
    }
}

extern "C" fn handle(signal: c_int) {
    // A handler that the program has set since may pass the signal on to this one.
    if exchange_action(signal, None) != handle as *const () as libc::sighandler_t {
        return;
    }
    // SAFETY: a watcher is never freed.
    let watcher = unsafe { WATCHER.load(Ordering::Acquire).as_ref() };
    if let Some(watcher) = watcher.filter(|it| it.process == process::id()) {
        watcher.target.abandon_thread();
        watcher.signal.store(signal.cast_unsigned(), Ordering::Release);
        platform::current().wake(&watcher.signal);
        let pauses = (0..MOST_PAUSES).take_while(|_| watcher.is_done.load(Ordering::Acquire) == 0);
        pauses.for_each(|_| platform::current().sleep(PAUSE));
    }
    exchange_action(signal, Some(libc::SIG_DFL));
    // SAFETY: the call has no preconditions. The signal is delivered when this handler returns.
    unsafe { libc::raise(signal) };
}

/// Tells `target` if one of the signals arrives. A signal that the program handles or ignores, now
/// or later, is left to it.
pub(super) fn watch(target: &'static dyn Terminable) {
    // Linux never ends the first process of a container by a signal that it does not handle.
    let process = process::id();
    if process == 1 {
        return;
    }
    let watcher = Watcher { target, process, signal: 0.into(), is_done: 0.into() };
    let watcher = &*Box::leak(Box::new(watcher));
    let serve = move || {
        let arrived = || watcher.signal.load(Ordering::Acquire).cast_signed();
        while arrived() == 0 {
            platform::current().wait(&watcher.signal, 0);
        }
        if let Some((_, name)) = SIGNALS.iter().find(|it| it.0 == arrived()) {
            target.terminate(name);
        }
        watcher.is_done.store(1, Ordering::Release);
    };
    if platform::current().spawn("offramp-profile", Box::new(serve)).is_err() {
        return;
    }
    WATCHER.store(ptr::from_ref(watcher).cast_mut(), Ordering::Release);
    for (signal, _) in SIGNALS {
        if exchange_action(signal, None) == libc::SIG_DFL {
            exchange_action(signal, Some(handle as *const () as libc::sighandler_t));
        }
    }
}
