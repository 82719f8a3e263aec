//! Finding the devices that can run a program's images. A driver is started only once an image asks
//! for its kind of device.

use alloc::boxed::Box;
use alloc::collections::BTreeSet;
use alloc::sync::Arc;

use offramp_core::hal::{Backend, check};
use offramp_core::image::{Machine, Target};
use offramp_core::{Error, ErrorKind, Result, Settings};

use crate::Library;

/// Finds the back end for a kind of machine, or fails with
/// [`Unavailable`](ErrorKind::Unavailable) if there is none.
pub type Discover = fn(Machine, &Settings) -> Result<Box<dyn Backend>>;

/// The kinds of device, in the order in which they are numbered. GPUs come first.
const ORDER: [Machine; 3] = [Machine::Amdgcn, Machine::Nvptx, Machine::HOST];

/// The back ends that have been started, and which of their devices have a number.
pub(crate) struct Discovery {
    discover: Discover,
    /// For each kind in [`ORDER`], its back end or the reason for having none, once that has been
    /// tried.
    backends: [Option<Result<Arc<dyn Backend>>>; ORDER.len()],
    /// The devices that have a number, each as its kind and its index in the back end.
    numbered: BTreeSet<(usize, usize)>,
}

impl Discovery {
    pub(crate) fn new(discover: Discover) -> Self {
        Self { discover, backends: [None, None, None], numbered: BTreeSet::new() }
    }

    fn backend(&mut self, kind: usize, settings: &Settings) -> &Result<Arc<dyn Backend>> {
        self.backends[kind]
            .get_or_insert_with(|| (self.discover)(ORDER[kind], settings).map(Arc::from))
    }

    /// Calls `add` for each device that has no number yet and can run one of `libraries`. Returns
    /// the reason if one of them fits no device, or has to pass over a GPU.
    pub(crate) fn number_devices(
        &mut self,
        libraries: &[Arc<Library>],
        settings: &Settings,
        mut add: impl FnMut(&Arc<dyn Backend>, usize),
    ) -> Option<Error> {
        let all = || libraries.iter().flat_map(|library| &library.targets().readable);
        for (kind, machine) in ORDER.into_iter().enumerate() {
            if all().any(|target| target.machine == machine)
                && let Ok(backend) = self.backend(kind, settings).clone()
            {
                for (index, info) in backend.devices().iter().enumerate() {
                    let fits = all().any(|target| info.target.runs(target));
                    if fits && self.numbered.insert((kind, index)) {
                        add(&backend, index);
                    }
                }
            }
        }
        let problems = libraries.iter().map(|library| library.targets()).filter_map(|targets| {
            targets.problem.clone().or_else(|| self.diagnose(&targets.readable, settings))
        });
        // Prefer a problem that the user can fix to the mere absence of a device.
        problems.min_by_key(|problem| problem.kind() == ErrorKind::Unavailable)
    }

    /// The reason why code for `targets` cannot run on the device that it was meant for, if there
    /// is one.
    fn diagnose(&mut self, targets: &[Target], settings: &Settings) -> Option<Error> {
        let mut absent = None;
        let mut fitted = false;
        for (kind, machine) in ORDER.into_iter().enumerate() {
            let Some(target) = targets.iter().find(|target| target.machine == machine) else {
                continue;
            };
            match self.backend(kind, settings) {
                Err(error) if error.kind() == ErrorKind::Unavailable => {
                    let why =
                        || error.clone().context(format_args!("there is no device for {target}"));
                    absent.get_or_insert_with(why);
                }
                Err(error) => return Some(error.clone()),
                Ok(backend) => {
                    let devices = backend.devices();
                    if devices.iter().any(|info| targets.iter().any(|t| info.target.runs(t))) {
                        fitted = true;
                    } else if let Some(info) = devices.first().filter(|_| !fitted) {
                        return Some(check::no_image_fits(info, targets));
                    }
                }
            }
        }
        if fitted || targets.is_empty() {
            return None;
        }
        // Nothing can run anyway, so it is worth starting the other vendor's driver to name a GPU
        // that is there.
        let other_gpu = (0..ORDER.len() - 1).find_map(|kind| {
            let info = self.backend(kind, settings).as_ref().ok()?.devices().first()?;
            Some(check::no_image_fits(info, targets))
        });
        other_gpu.or(absent)
    }
}
