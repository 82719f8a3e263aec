//! One suite for every back end. It drives a [`Backend`] through `offramp-core`'s contexts and
//! streams, and compares every byte with what the same steps give on the host.
//!
//! ```
//! use offramp_conformance::{IMAGES, Options, run};
//!
//! let mut options = Options::default();
//! options.names.push("globals".into());
//! let backend = offramp_hal_host::Host::discover(&options.settings)?;
//! // SAFETY: these are the suite's own images.
//! let report = unsafe { run(&backend, IMAGES, &options) };
//! assert!(report.is_success(), "{report}");
//! # Ok::<(), offramp_core::Error>(())
//! ```

mod checks;
mod fixture;
mod memory;
mod report;
mod stream;

use std::panic::{self, AssertUnwindSafe};
use std::ptr;

use offramp_core::hal::{Backend, DeviceInfo};
use offramp_core::image::Image;
use offramp_core::{Context, ErrorKind, Settings};

use crate::checks::Check;
use crate::fixture::Fixture;
use crate::report::{CheckResult, Stop};
pub use crate::report::{Outcome, Report};

/// The suite's kernels for the CPU, NVIDIA GPUs and, if clang was there to build them, AMD GPUs.
pub const IMAGES: &[&[u8]] = include!(concat!(env!("OUT_DIR"), "/images.rs"));

/// What to run, and how.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The settings for the contexts that the suite makes.
    pub settings: Settings,
    /// Run only the checks whose names contain one of these. Empty runs all.
    pub names: Vec<String>,
    /// Print each check's line as it runs.
    pub echo: bool,
}

impl Options {
    /// Whether the check with this name is to run.
    #[doc(hidden)]
    pub fn selects(&self, name: &str) -> bool {
        self.names.is_empty() || self.names.iter().any(|part| name.contains(part))
    }
}

/// Checks every device of `backend`, using those of `images` that fit it. The other images serve to
/// check that it refuses foreign code.
///
/// A device that no image fits fails. Its driver must load the first image that fits, but may
/// refuse the rest as incompatible.
///
/// # Safety
/// The suite loads and runs the images. Each is one of [`IMAGES`], or a sound build of the kernels
/// that the crate's README lists.
pub unsafe fn run(backend: &dyn Backend, images: &[&[u8]], options: &Options) -> Report {
    let mut report = Report::new(options.echo);
    for (index, info) in backend.devices().iter().enumerate() {
        let device = format!("{}:{index}", backend.name());
        let fitting = fitting(info, images);
        let Some(first) = fitting.first() else {
            report.record(&device, || no_kernels(info));
            continue;
        };
        let mut pass = |variant: &str, settings: &Settings, image, groups: &[&[Check]]| {
            let context = open(backend, index, settings);
            for (name, check) in groups.concat() {
                let name = format!("{device} {name}{variant}");
                if options.selects(&name) {
                    report.record(&name, || {
                        outcome_of(|| {
                            match Fixture::new(backend, index, context.as_ref()?, image, images) {
                                Err(error)
                                    if error.kind() == ErrorKind::IncompatibleImage
                                        && !ptr::eq(image, first) =>
                                {
                                    Err(Stop::Skip("the driver is too old for this image"))
                                }
                                fixture => check(&fixture?),
                            }
                        })
                    });
                }
            }
        };
        let all = [checks::DEVICE, checks::COPIES, checks::ORDER, checks::KERNELS];
        pass("", &options.settings, first, &all);
        pass(", starved", &starved(&options.settings), first, &[checks::COPIES, checks::ORDER]);
        for (number, image) in (2..).zip(&fitting[1..]) {
            pass(&format!(", image {number}"), &options.settings, image, &[checks::KERNELS]);
        }
    }
    report
}

/// Checks that a kernel's bad access wakes everyone who waits for it with a
/// [`DeviceFault`](offramp_core::ErrorKind::DeviceFault).
///
/// The device may be of no use to this process afterwards, so call it last or in a child.
///
/// # Panics
/// If the back end has no device at `index`.
///
/// # Safety
/// As for [`run`].
pub unsafe fn run_fault(
    backend: &dyn Backend,
    index: usize,
    images: &[&[u8]],
    options: &Options,
) -> Outcome {
    let info = &backend.devices()[index];
    let Some(image) = fitting(info, images).into_iter().next() else { return no_kernels(info) };
    outcome_of(|| {
        let context = open(backend, index, &options.settings)?;
        checks::fault(&Fixture::new(backend, index, &context, &image, images)?)
    })
}

fn open(backend: &dyn Backend, index: usize, settings: &Settings) -> offramp_core::Result<Context> {
    Context::new(backend.open(index)?, settings)
}

fn fitting<'a>(info: &DeviceInfo, images: &[&'a [u8]]) -> Vec<Image<'a>> {
    let parsed = images.iter().filter_map(|bytes| Image::parse(bytes).ok());
    parsed.filter(|image| info.target.runs(image.target())).collect()
}

fn no_kernels(info: &DeviceInfo) -> Outcome {
    Outcome::Failed(format!(
        "no image of the kernels fits {}; for an AMD GPU, build the suite with clang 19 or later \
         and lld on PATH, and the processor in CONFORMANCE_AMD_ARCHS",
        info.target
    ))
}

/// Settings under which streams run out of staging memory, grow at once and sleep in every wait.
fn starved(settings: &Settings) -> Settings {
    let mut settings = settings.clone();
    settings.staging_limit = 128 << 10;
    settings.stream_depth = 1;
    settings.pool_limit = Some(0);
    settings.spin_microseconds = 0;
    settings
}

/// Runs a check. A panic counts as a failure.
fn outcome_of(check: impl FnOnce() -> CheckResult) -> Outcome {
    match panic::catch_unwind(AssertUnwindSafe(check)) {
        Ok(Ok(())) => Outcome::Passed,
        Ok(Err(Stop::Skip(why))) => Outcome::Skipped(why.into()),
        Ok(Err(Stop::Fail(why))) => Outcome::Failed(why),
        Err(_) => Outcome::Failed("it panicked".into()),
    }
}
