//! Letting a `nowait` construct's task leave its thread while the device works.
//!
//! The task leaves a handle behind. libomp then calls `__tgt_target_nowait_query` in place of the
//! task's body until the handle is gone, and only then counts the task as done.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use offramp_core::sync::Patience;
use offramp_core::{Result, platform};
use offramp_omp::{Construct, Device};

use crate::libomp::libomp;
use crate::process::runtime;
use crate::{exit, policy};

/// Work that ends within this is cheaper to wait for than to have libomp queue the task again.
const WORTH_WAITING: Duration = Duration::from_micros(24);

static LIBOMP_SEES_US: AtomicBool = AtomicBool::new(false);

/// Handles that have been, or are about to be, left with libomp.
static SUSPENDED: AtomicUsize = AtomicUsize::new(0);

/// Gives suspended tasks a while to finish. libomp's helpers stop polling them when it shuts down,
/// and it would then wait for them for ever.
pub(crate) fn drain() {
    let mut patience = Patience::new(Duration::from_secs(10));
    while SUSPENDED.load(Ordering::SeqCst) > 0 && patience.spin() {}
}

/// libomp looks the query function up once, when it starts. If this library came later, by
/// `dlopen`, libomp would crash on a handle; `nowait` constructs then block their task instead.
pub(crate) fn check_libomp_sees_us() {
    // SAFETY: the handle of the program itself, and a name that ends in a NUL. A library that is
    // being opened is not yet in that handle's scope.
    let found = unsafe {
        let program = libc::dlopen(ptr::null(), libc::RTLD_LAZY);
        libc::dlsym(program, c"__tgt_target_nowait_query".as_ptr())
    };
    LIBOMP_SEES_US.store(!found.is_null(), Ordering::Relaxed);
}

struct Pending {
    device: &'static Device,
    construct: Construct<'static>,
    patience: Patience,
}

/// The running task's place for a handle.
pub(crate) struct Slot(*mut *mut c_void);

impl Slot {
    pub(crate) fn leave(self, device: &'static Device, construct: Construct<'static>) {
        let spin = Duration::from_micros(runtime().settings().spin_microseconds.into());
        let pending = Box::new(Pending { device, construct, patience: Patience::new(spin) });
        // SAFETY: the slot is in the task that this thread is running.
        unsafe { *self.0 = Box::into_raw(pending).cast() };
    }
}

/// Finishes the construct, unless that would take a while and its task can be suspended.
pub(crate) fn finish_soon(construct: &mut Construct<'_>) -> Result<Option<Slot>> {
    let mut patience = Patience::new(WORTH_WAITING);
    while !construct.poll()? {
        if !patience.spin() {
            let libomp = libomp().filter(|_| LIBOMP_SEES_US.load(Ordering::Relaxed));
            match libomp.and_then(|libomp| libomp.free_handle_slot()) {
                Some(slot) => {
                    // Counted first: either the exit waits for this task, or the task sees the exit.
                    SUSPENDED.fetch_add(1, Ordering::SeqCst);
                    if !exit::has_begun() {
                        return Ok(Some(Slot(slot)));
                    }
                    SUSPENDED.fetch_sub(1, Ordering::SeqCst);
                    break;
                }
                None => break,
            }
        }
    }
    construct.finish().map(|()| None)
}

export! {
    fn __tgt_target_nowait_query(slot: *mut *mut c_void) {
        const NAP: Duration = Duration::from_micros(20);
        // SAFETY: libomp passes back the slot that `leave` filled, on one thread at a time.
        let Some(pending) = (unsafe { slot.as_ref().and_then(|it| it.cast::<Pending>().as_mut()) }) else {
            policy::fatal(format_args!("__tgt_target_nowait_query was given no handle"));
        };
        let finished = match pending.construct.poll() {
            Ok(false) if !exit::has_begun() => {
                // libomp asks again at once, so a long kernel would burn a core.
                if !pending.patience.spin() {
                    platform::current().sleep(NAP);
                }
                return;
            }
            Ok(_) => pending.construct.finish(),
            Err(error) => Err(error),
        };
        if let Err(error) = finished {
            policy::construct_failed(pending.device, pending.construct.site(), &error, true);
        }
        // SAFETY: as above; the slot is emptied, so nothing uses the handle again.
        drop(unsafe { Box::from_raw(slot.replace(ptr::null_mut()).cast::<Pending>()) });
        SUSPENDED.fetch_sub(1, Ordering::SeqCst);
    }
}
