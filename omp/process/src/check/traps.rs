//! Sees a kernel on the host device reach past the end of a mapping.
//!
//! While the kernel runs, the first whole page of the mapping's guard is a *trap*: it cannot be
//! accessed. The first access is noted, and then the page is opened so that the kernel goes on.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{mem, ptr};

use offramp_core::platform::{self, Access};
use offramp_core::sync::Mutex;

use super::finding::{Finding, Origin, Place};

/// Each trap splits one of the process's memory mappings, of which Linux allows only so many.
const MOST_TRAPS: usize = 1024;

pub(super) trait CrashReporter: Sync {
    /// The process is about to die of a fault.
    fn on_crash(&self);
}

struct Trap {
    origin: Origin,
    /// The device address of the mapping.
    start: usize,
    region: Place,
    /// The first address that was accessed.
    hit: Option<usize>,
    /// The region had hit a trap further down by then, and may only have run on from there.
    is_doubtful: bool,
}

impl Trap {
    fn finding(&self) -> Option<Finding> {
        let offset = self.hit.filter(|_| !self.is_doubtful)? - self.start;
        Some(Finding::stray_read(self.region, self.origin, offset))
    }
}

struct Traps {
    by_page: BTreeMap<usize, Trap>,
    /// The handler that ours has replaced.
    previous: Option<libc::sigaction>,
    on_crash: Option<&'static dyn CrashReporter>,
}

static TRAPS: Mutex<Traps> =
    Mutex::new(Traps { by_page: BTreeMap::new(), previous: None, on_crash: None });

fn page_size() -> usize {
    // SAFETY: a query with no precondition.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

fn protect(page: usize, access: c_int) -> bool {
    // SAFETY: the page lies in a guard, which only the checker uses.
    unsafe { libc::mprotect(page as _, page_size(), access) == 0 }
}

/// The page of a guard that is its trap, if it has a whole one.
fn page_in(guard: &Range<usize>) -> Option<usize> {
    Some(guard.start.next_multiple_of(page_size())).filter(|page| page + page_size() <= guard.end)
}

/// Makes sure that faults come here, since the program may have set a handler of its own. Returns
/// false if they cannot.
pub(super) fn prepare(on_crash: &'static dyn CrashReporter) -> bool {
    let mut traps = TRAPS.lock();
    traps.on_crash = Some(on_crash);
    // SAFETY: all zeros is valid for both structures, and the handler has the type for SA_SIGINFO.
    unsafe {
        let (mut blocked, mut old): (libc::sigset_t, libc::sigaction) = mem::zeroed();
        libc::pthread_sigmask(libc::SIG_BLOCK, ptr::null(), &mut blocked);
        let mut ours: libc::sigaction = mem::zeroed();
        ours.sa_sigaction = on_fault as *const () as usize;
        ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        if libc::sigismember(&blocked, libc::SIGSEGV) != 0
            || libc::sigaction(libc::SIGSEGV, ptr::null(), &mut old) != 0
        {
            return false;
        }
        // A handler that has replaced ours may pass faults on to it, so ours must not do the same.
        if traps.previous.is_some() {
            return old.sa_sigaction == ours.sa_sigaction;
        }
        traps.previous = Some(old);
        libc::sigaction(libc::SIGSEGV, &ours, ptr::null_mut()) == 0
    }
}

/// Sets a trap for `region` in the guard that follows a mapping.
pub(super) fn set(guard: Range<usize>, origin: Origin, region: Place) {
    let Some(page) = page_in(&guard) else { return };
    let traps = &mut TRAPS.lock().by_page;
    if traps.len() < MOST_TRAPS && !traps.contains_key(&page) && protect(page, libc::PROT_NONE) {
        traps.insert(
            page,
            Trap {
                origin,
                start: guard.start - origin.size,
                region,
                hit: None,
                is_doubtful: false,
            },
        );
    }
}

/// Removes a guard's trap, if it has one. Returns the finding for a read, if it was hit.
pub(super) fn remove(guard: Range<usize>) -> Option<Finding> {
    let page = page_in(&guard)?;
    let mut traps = TRAPS.lock();
    let trap = traps.by_page.remove(&page)?;
    protect(page, libc::PROT_READ | libc::PROT_WRITE);
    trap.finding()
}

/// The findings for the traps that have been hit and not yet removed.
pub(super) fn hits() -> Vec<Finding> {
    TRAPS.lock().by_page.values().filter_map(Trap::finding).collect()
}

/// No code that holds the lock can fault, so this handler may take it.
extern "C" fn on_fault(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    static RETRIED: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: the kernel passes a valid record. A positive code means a fault, which has an
    // address.
    let address = unsafe { ((*info).si_code > 0).then(|| (*info).si_addr() as usize) };
    let mut traps = TRAPS.lock();
    if let Some(address) = address {
        let page = address - address % page_size();
        let mut up_to_page = traps.by_page.range_mut(..=page);
        if let Some((_, trap)) = up_to_page.next_back().filter(|it| *it.0 == page) {
            if trap.hit.is_none() {
                trap.hit = Some(address);
                trap.is_doubtful =
                    up_to_page.any(|(_, it)| it.hit.is_some() && it.region == trap.region);
            }
            if protect(page, libc::PROT_READ | libc::PROT_WRITE) {
                return;
            }
        } else if platform::current().access(address) == Access::Write
            && RETRIED.swap(address, Relaxed) != address
        {
            // Another thread has removed the trap since the fault.
            return;
        }
    }
    let (Some(previous), on_crash) = (traps.previous, traps.on_crash) else { return };
    drop(traps);
    type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
    // SAFETY: a handler that takes only the signal's number ignores the other arguments.
    unsafe {
        if ![libc::SIG_DFL, libc::SIG_IGN].contains(&previous.sa_sigaction) {
            return mem::transmute::<usize, Handler>(previous.sa_sigaction)(signal, info, context);
        }
        // The report needs the heap, whose lock this thread may hold. The alarm ends such a wait.
        libc::alarm(10);
        on_crash.inspect(|it| it.on_crash());
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}
