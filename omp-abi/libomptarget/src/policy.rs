//! Which device a number means, and whether a failure stops the program or moves work to the host.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::fmt;
use std::sync::{Mutex, OnceLock, PoisonError};

use offramp_core::platform::{self, Level};
use offramp_core::{Error, ErrorKind, error};
use offramp_omp::observe::{Activity, Site};
use offramp_omp::{Device, Fallback};
use offramp_omp_abi::libomp::libomp;

use crate::process::runtime;

/// In a construct it means the default device, and in a routine the host.
const MINUS_ONE: i64 = -1;
/// `omp_invalid_device`.
pub(crate) const INVALID_DEVICE: c_int = -2;

/// `OMP_TARGET_OFFLOAD`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OffloadPolicy {
    Disabled,
    Default,
    Mandatory,
}

fn offload() -> OffloadPolicy {
    static POLICY: OnceLock<OffloadPolicy> = OnceLock::new();
    POLICY.get().copied().unwrap_or_else(|| {
        let from_env =
            || std::env::var("OMP_TARGET_OFFLOAD").unwrap_or_default().to_ascii_lowercase();
        let policy = match libomp().map(|libomp| (libomp.target_offload)()) {
            Some(0) => OffloadPolicy::Disabled,
            Some(2) => OffloadPolicy::Mandatory,
            None if from_env().trim() == "disabled" => OffloadPolicy::Disabled,
            None if from_env().trim() == "mandatory" => OffloadPolicy::Mandatory,
            _ => OffloadPolicy::Default,
        };
        *POLICY.get_or_init(|| policy)
    })
}

/// How many devices there are, which is also the host's number.
#[inline]
pub(crate) fn device_count() -> usize {
    if offload() == OffloadPolicy::Disabled {
        return 0;
    }
    crate::exit::ensure_exit_hook();
    runtime().device_count()
}

/// Prints one message and ends the process, without the exit handlers that might offload again.
pub(crate) fn fatal(message: fmt::Arguments<'_>) -> ! {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    crate::exit::block_if_shut_down();
    let _held_for_good = ONE_AT_A_TIME.lock();
    // SAFETY: a null stream flushes them all.
    unsafe { libc::fflush(std::ptr::null_mut()) };
    platform::current().log(Level::Error, message);
    // SAFETY: ends the process.
    unsafe { libc::_exit(1) }
}

/// Prints a warning, unless one with the same cause has been printed.
pub(crate) fn warn_once(cause: &Error, message: fmt::Arguments<'_>) {
    const REMEMBERED: usize = 64;
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let mut said = SAID.lock().unwrap_or_else(PoisonError::into_inner);
    if said.len() < REMEMBERED && said.insert(cause.to_string()) {
        platform::current().log(Level::Warning, message);
    }
}

/// Names a construct for a message.
struct SiteText<'a>(&'a Site);

impl fmt::Display for SiteText<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.0.activity {
            Activity::Target => "the target region",
            Activity::Enter => "mapping data",
            Activity::Exit => "unmapping data",
            _ => "the update",
        };
        write!(f, "{what} at {}", self.0.source)
    }
}

/// The device of a construct, or `None` for the host.
#[inline]
pub(crate) fn construct_device(requested: i64, site: &Site) -> Option<&'static Device> {
    let count = device_count();
    let number = match (requested, libomp()) {
        (MINUS_ONE, Some(libomp)) => (libomp.default_device)().into(),
        (MINUS_ONE, None) => 0,
        _ => requested,
    };
    match usize::try_from(number).ok().filter(|&number| number < count) {
        Some(number) => runtime().device(number).filter(|device| !device.is_disabled()),
        None => {
            // With no device at all, the default device is the host too, and not by choice.
            if count == 0 || (number != MINUS_ONE && number != count as i64) {
                missing_device(number, count, site);
            }
            None
        }
    }
}

fn no_such_device(number: i64, count: usize) -> Error {
    error!(
        InvalidArgument,
        "there is no device {number}; the host is {count} and the devices are below that"
    )
}

/// Returns only if the construct may run on the host.
#[cold]
fn missing_device(number: i64, count: usize, site: &Site) {
    let policy = offload();
    if number == INVALID_DEVICE.into() || count > 0 {
        fatal(format_args!("{} failed: {}", SiteText(site), no_such_device(number, count)));
    }
    if policy == OffloadPolicy::Disabled {
        return;
    }
    let why = runtime().why_no_device().unwrap_or_else(|| {
        error!(Unavailable, "the program has no device image; build it with --offload-arch")
    });
    if policy == OffloadPolicy::Mandatory {
        fatal(format_args!(
            "{} failed, and OMP_TARGET_OFFLOAD is mandatory: {why}",
            SiteText(site)
        ));
    }
    if why.kind() != ErrorKind::Unavailable {
        warn_once(&why, format_args!("{} runs on the host: {why}", SiteText(site)));
    }
}

/// Returns only if the construct that failed may run on the host. `begun` says that the device may
/// have done some of its work.
#[cold]
pub(crate) fn construct_failed(device: &Device, site: &Site, error: &Error, has_launched: bool) {
    crate::exit::block_if_shut_down();
    let (site_text, number) = (SiteText(site), device.number());
    let may_fall_back = !has_launched && offload() != OffloadPolicy::Mandatory;
    let fallback = may_fall_back.then(|| device.try_host_fallback(error));
    if fallback == Some(Fallback::Allowed) {
        return warn_once(
            error,
            format_args!("{site_text} runs on the host, as device {number} failed: {error}"),
        );
    }
    device.report_table(site);
    let note = if fallback == Some(Fallback::RefusedForData) {
        ". The host cannot take over, as what is on the device would be lost"
    } else {
        ""
    };
    fatal(format_args!("{site_text} failed on device {number}: {error}{note}"))
}

/// Where a device memory routine is to work.
#[derive(Clone, Copy)]
pub(crate) enum Memory {
    Host,
    Device(&'static Device),
}

/// What a routine's device number means. `None`, after a message, if it means nothing.
pub(crate) fn routine_device(routine: &str, number: c_int) -> Option<Memory> {
    let (number, count) = (i64::from(number), device_count());
    if number == MINUS_ONE || number == count as i64 {
        return Some(Memory::Host);
    }
    let device = usize::try_from(number).ok().filter(|&number| number < count);
    match device.and_then(|number| runtime().device(number)) {
        // Its regions run on the host, so their memory has to be there too.
        Some(device) if device.is_disabled() => Some(Memory::Host),
        Some(device) => Some(Memory::Device(device)),
        None if number == INVALID_DEVICE.into() => {
            fatal(format_args!("{routine} was given omp_invalid_device"))
        }
        None => {
            routine_failed(routine, &no_such_device(number, count));
            None
        }
    }
}

/// Reports a routine's failure, which the program also learns of from the result.
#[cold]
pub(crate) fn routine_failed(routine: &str, error: &Error) {
    // Few programs look at the result of a copy, and after a fault none can go on correctly.
    if error.kind() == ErrorKind::DeviceFault {
        fatal(format_args!("{routine} failed: {error}"));
    }
    warn_once(error, format_args!("{routine} failed: {error}"));
}
