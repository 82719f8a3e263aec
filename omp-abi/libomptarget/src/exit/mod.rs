//! The order of things at the end of the process. Exit handlers run last to first.
//!
//! A driver registers its own shutdown when it starts. Ours start on first use, so they would shut
//! down before the destructors of the program's older objects, which may still offload. Their
//! handlers are therefore held back to where they would be had they started with the program.

mod gate;

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use offramp_core::sync::Mutex;

pub(crate) use self::gate::{ActiveCall, block_if_shut_down, is_inside};
use crate::{nowait, tools};

type Handler = unsafe extern "C" fn(usize);
type Register = unsafe extern "C" fn(Handler, usize, *const c_void) -> c_int;

unsafe extern "C" {
    fn __cxa_finalize(owner: *const c_void);
}

static DRIVER_HANDLERS: Mutex<Vec<(Handler, usize)>> = Mutex::new(Vec::new());
static HAS_PLACE: AtomicBool = AtomicBool::new(false);

thread_local! {
    static STARTING_A_DRIVER: Cell<bool> = const { Cell::new(false) };
}

/// Stands in front of the C library's function when the program is linked to this library, and
/// passes on every call but a starting driver's. It has no symbol version, so it matches theirs.
#[unsafe(no_mangle)]
unsafe extern "C" fn __cxa_atexit(handler: Handler, data: usize, owner: *const c_void) -> c_int {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    if STARTING_A_DRIVER.get() {
        DRIVER_HANDLERS.lock().push((handler, data));
        return 0;
    }
    // SAFETY: the name ends in a NUL, and the function that has it is of this type.
    unsafe {
        if NEXT.load(Ordering::Relaxed) == 0 {
            let next = libc::dlsym(libc::RTLD_NEXT, c"__cxa_atexit".as_ptr());
            NEXT.store(next as usize, Ordering::Relaxed);
        }
        let next = std::mem::transmute::<usize, Option<Register>>(NEXT.load(Ordering::Relaxed));
        next.map_or(-1, |next| next(handler, data, owner))
    }
}

/// Called before the program's own constructors, so that what it registers runs after their
/// destructors.
pub(crate) fn register_driver_shutdown() {
    extern "C" fn shut_drivers_down() {
        HAS_PLACE.store(false, Ordering::Relaxed);
        let handlers = std::mem::take(&mut *DRIVER_HANDLERS.lock());
        gate::close();
        // A thread that is still at work may be inside a driver, or be let in again.
        if handlers.is_empty() || gate::is_wanted() {
            return;
        }
        // SAFETY: each was registered to be called so, and drivers are never unloaded.
        handlers.into_iter().rev().for_each(|(handler, data)| unsafe { handler(data) });
    }
    // SAFETY: the function stays loaded.
    HAS_PLACE.store(unsafe { libc::atexit(shut_drivers_down) } == 0, Ordering::Relaxed);
}

/// Runs `start`, holding back the exit handlers that it registers.
pub(crate) fn defer_exit_handlers<T>(start: impl FnOnce() -> T) -> T {
    STARTING_A_DRIVER.set(HAS_PLACE.load(Ordering::Relaxed));
    let started = start();
    STARTING_A_DRIVER.set(false);
    started
}

/// For a driver whose handlers could not be held back: other threads leave before those run.
pub(crate) fn close_before_driver_shutdown() {
    extern "C" fn empty_the_runtime() {
        EXITING.store(true, Ordering::SeqCst);
        nowait::drain();
        gate::close();
    }
    // SAFETY: the function stays loaded.
    unsafe { libc::atexit(empty_the_runtime) };
}

/// The exit has unregistered the last library, and libomp's destructor may be the next to run.
pub(crate) fn on_last_unregister() {
    gate::close();
}

static EXITING: AtomicBool = AtomicBool::new(false);
static WATCHING: AtomicBool = AtomicBool::new(false);

/// Tells a library that goes with the process from one that is closed.
pub(crate) fn has_begun() -> bool {
    EXITING.load(Ordering::SeqCst)
}

/// A library has registered, and is about to add the handler that unregisters it.
pub(crate) fn on_register() {
    WATCHING.store(false, Ordering::Relaxed);
}

/// Comes before each use of a device. After a registration, it moves the handler that notes the
/// exit behind those of all libraries so far.
#[inline]
pub(crate) fn ensure_exit_hook() {
    static MOVING: AtomicBool = AtomicBool::new(false);
    extern "C" fn note_exit(_: usize) {
        if !MOVING.load(Ordering::SeqCst) {
            EXITING.store(true, Ordering::SeqCst);
            nowait::drain();
            tools::exiting();
        }
    }
    if WATCHING.load(Ordering::Relaxed) {
        return;
    }
    if gate::is_closed() || MOVING.swap(true, Ordering::SeqCst) {
        return;
    }
    WATCHING.store(true, Ordering::Relaxed);
    let owner: *const c_void = ptr::from_ref(&MOVING).cast();
    // SAFETY: the owner is ours alone, so finalizing it only takes the earlier handler off the list.
    unsafe {
        __cxa_finalize(owner);
        __cxa_atexit(note_exit, 0, owner);
    }
    MOVING.store(false, Ordering::SeqCst);
}
