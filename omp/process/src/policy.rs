//! Which device a number means, and whether a failure stops the program or falls back to the host.

use std::ffi::c_int;
use std::{env, fmt};

use offramp_core::{Error, ErrorKind, Result, error};
use offramp_omp::observe::{Activity, Site};
use offramp_omp::{Device, Fallback};

use crate::front_end::{FrontEnd, OffloadPolicy};
use crate::state::Process;

/// The device number that a construct without a `device` clause passes.
const DEFAULT_DEVICE: i64 = -1;
/// `omp_initial_device`, which is another number for the host.
const INITIAL_DEVICE: i64 = -1;
/// `omp_invalid_device`.
pub const INVALID_DEVICE: c_int = -2;
/// After this many different warnings, no more are printed.
const MOST_WARNINGS: usize = 64;

/// The memory that a routine such as `omp_target_alloc` works on.
#[derive(Clone, Copy)]
pub enum Memory {
    /// The host's.
    Host,
    /// That of a device.
    Device(&'static Device),
}

/// Displays a construct's kind and source line, for a message.
fn describe(site: &Site) -> impl fmt::Display {
    let what = match site.activity {
        Activity::Target => "the target region",
        Activity::Enter => "mapping data",
        Activity::Exit => "unmapping data",
        _ => "the update",
    };
    fmt::from_fn(move |f| write!(f, "{what} at {}", site.source))
}

fn policy_from_env() -> OffloadPolicy {
    match env::var("OMP_TARGET_OFFLOAD").unwrap_or_default().to_ascii_lowercase().trim() {
        "disabled" => OffloadPolicy::Disabled,
        "mandatory" => OffloadPolicy::Mandatory,
        _ => OffloadPolicy::Default,
    }
}

fn no_such_device(number: i64, count: usize) -> Error {
    error!(
        InvalidArgument,
        "there is no device {number}; the host is {count} and the devices are below that"
    )
}

impl<F: FrontEnd> Process<F> {
    pub(crate) fn offload_policy(&self) -> OffloadPolicy {
        self.policy.get().copied().unwrap_or_else(|| {
            // The front end is asked outside the cell. It may wait for the dynamic loader, while a
            // thread inside the loader waits for the cell.
            let policy = self.front_end.offload_policy().unwrap_or_else(policy_from_env);
            *self.policy.get_or_init(|| policy)
        })
    }

    /// How many devices there are. That is also the host's device number.
    #[inline]
    pub fn device_count(&'static self) -> usize {
        if self.offload_policy() == OffloadPolicy::Disabled {
            return 0;
        }
        self.ensure_exit_hook();
        self.runtime().device_count()
    }

    /// If the settings give this process a rank on its node, spreads the ranks over the devices.
    pub(crate) fn bind_default_device_to_rank(&'static self) {
        if let Some(rank) = self.runtime().settings().local_rank
            && let Some(device) = (rank as usize).checked_rem(self.device_count())
        {
            self.front_end.set_default_device(device);
        }
    }

    /// Stops the program with one message.
    pub fn fatal(&self, message: fmt::Arguments<'_>) -> ! {
        self.gate.block_if_shut_down();
        match self.checker.get().and_then(|it| it.summary(Some(&message.to_string()))) {
            Some(summary) => self.front_end.stop(format_args!("{message}\n{summary}")),
            None => self.front_end.stop(message),
        }
    }

    /// Prints a warning, unless one with the same cause has been printed.
    fn warn_once(&self, cause: &Error, message: fmt::Arguments<'_>) {
        let mut warned = self.warned.lock();
        if warned.len() < MOST_WARNINGS && warned.insert(cause.to_string()) {
            self.front_end.warn(message);
        }
    }

    /// The device on which a construct runs, or `None` for the host. This stops the program if the
    /// device does not exist and the construct may not fall back.
    #[inline]
    pub fn construct_device(&'static self, requested: i64, site: &Site) -> Option<&'static Device> {
        let count = self.device_count();
        let number =
            if requested == DEFAULT_DEVICE { self.front_end.default_device() } else { requested };
        if (0..count as i64).contains(&number) {
            return self.runtime().device(number as usize).filter(|device| !device.is_disabled());
        }
        // With no devices, device 0 is the host. The program has not chosen that, so it counts as a
        // missing device.
        let chose_host = count > 0 && (number == INITIAL_DEVICE || number == count as i64);
        if !chose_host {
            self.device_is_missing(number, count, site);
        }
        None
    }

    /// Reports that a construct's device does not exist. It returns only if the construct may run
    /// on the host.
    #[cold]
    fn device_is_missing(&'static self, number: i64, count: usize, site: &Site) {
        let construct = describe(site);
        if number == i64::from(INVALID_DEVICE) || count > 0 {
            self.fatal(format_args!("{construct} failed: {}", no_such_device(number, count)));
        }
        let policy = self.offload_policy();
        if policy == OffloadPolicy::Disabled {
            return;
        }
        let why = self.runtime().why_no_device().unwrap_or_else(|| {
            error!(Unavailable, "the program has no device image; build it with --offload-arch")
        });
        if policy == OffloadPolicy::Mandatory {
            self.fatal(format_args!(
                "{construct} failed, and OMP_TARGET_OFFLOAD is mandatory: {why}"
            ));
        }
        // A machine that simply has no GPU is no reason for a warning.
        if why.kind() != ErrorKind::Unavailable {
            self.warn_once(&why, format_args!("{construct} runs on the host: {why}"));
        }
    }

    /// Reports that a construct failed. It returns only if the construct may run on the host, which
    /// it never may once the device `has_launched` some of its work.
    #[cold]
    pub fn construct_failed(
        &self,
        device: &Device,
        site: &Site,
        error: &Error,
        has_launched: bool,
    ) {
        self.gate.block_if_shut_down();
        let construct = describe(site);
        let number = device.number();
        let may_fall_back = !has_launched && self.offload_policy() != OffloadPolicy::Mandatory;
        let note = match may_fall_back.then(|| device.try_host_fallback(error)) {
            Some(Fallback::Allowed) => {
                let cause = format_args!("device {number} failed: {error}");
                return self
                    .warn_once(error, format_args!("{construct} runs on the host, as {cause}"));
            }
            Some(Fallback::RefusedForData) => {
                ". The host cannot take over, as what is on the device would be lost"
            }
            _ => "",
        };
        device.report_table(site);
        self.checker.get().inspect(|checker| checker.on_failure(site, error));
        self.fatal(format_args!("{construct} failed on device {number}: {error}{note}"))
    }

    /// The memory that a routine's device number means. If there is no such device, this prints a
    /// warning and returns `None`.
    pub fn routine_device(&'static self, routine: &str, number: c_int) -> Option<Memory> {
        let number = i64::from(number);
        let count = self.device_count();
        if number == INITIAL_DEVICE || number == count as i64 {
            return Some(Memory::Host);
        }
        let device = usize::try_from(number).ok().filter(|&number| number < count);
        match device.and_then(|number| self.runtime().device(number)) {
            // A disabled device's regions run on the host, so their memory has to be there too.
            Some(device) if device.is_disabled() => Some(Memory::Host),
            Some(device) => Some(Memory::Device(device)),
            None if number == i64::from(INVALID_DEVICE) => {
                self.fatal(format_args!("{routine} was given omp_invalid_device"))
            }
            None => {
                self.routine_failed(routine, &no_such_device(number, count));
                None
            }
        }
    }

    /// The value of a routine's result. An error is [reported](Self::routine_failed) instead.
    pub fn check_routine<T>(&self, routine: &str, result: Result<T>) -> Option<T> {
        result.inspect_err(|error| self.routine_failed(routine, error)).ok()
    }

    /// Warns that a routine failed. The program also learns that from the routine's result.
    #[cold]
    pub fn routine_failed(&self, routine: &str, error: &Error) {
        // Few programs check the result of a copy, and none can go on correctly after a fault.
        if error.kind() == ErrorKind::DeviceFault {
            self.fatal(format_args!("{routine} failed: {error}"));
        }
        self.warn_once(error, format_args!("{routine} failed: {error}"));
    }
}
