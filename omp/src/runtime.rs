//! The libraries of a process, and the devices that can run them.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicU64, Ordering};

use offramp_core::hal::Backend;
use offramp_core::platform::{self, Level};
use offramp_core::settings::Info;
use offramp_core::sync::Mutex;
use offramp_core::{Error, ErrorKind, Settings};
use spin::Once;

use crate::device::check::Checker;
use crate::discovery::Discovery;
use crate::observe::{Observer, Overhead, Site};
use crate::observers::Observers;
use crate::shared::Shared;
use crate::{Device, Discover, Library, Requirements};

const MAX_DEVICES: usize = 1024;

/// An OpenMP offload runtime.
///
/// Registering a library starts nothing. A driver starts when devices are first asked about, and
/// each device starts when it is first used.
pub struct Runtime {
    shared: Arc<Shared>,
    checker: Option<&'static dyn Checker>,
    /// Devices are only ever added, so a number keeps its meaning and can be looked up with no
    /// lock.
    devices: Box<[Once<Box<Device>>]>,
    discovery: Mutex<Discovery>,
    /// The generation of libraries for which devices have been looked for.
    discovered_generation: AtomicU64,
    /// What [`why_no_device`](Self::why_no_device) reports.
    problem: Mutex<Option<Error>>,
}

impl Runtime {
    /// Makes a runtime with no libraries yet.
    pub fn new(
        settings: Settings,
        discover: Discover,
        observers: Vec<&'static dyn Observer>,
    ) -> Self {
        let observers = Observers { others: observers, ..Observers::default() };
        observers.info.set(settings.info);
        Self {
            shared: Arc::new(Shared { settings, observers, ..Shared::default() }),
            checker: None,
            devices: (0..MAX_DEVICES).map(|_| Once::new()).collect(),
            discovery: Mutex::new(Discovery::new(discover)),
            discovered_generation: AtomicU64::new(0),
            problem: Mutex::default(),
        }
    }

    /// Has `checker` examine every construct. The runtime must not have numbered a device yet.
    #[doc(hidden)]
    #[must_use]
    pub fn with_checker(mut self, checker: &'static dyn Checker) -> Self {
        let shared = Arc::get_mut(&mut self.shared).expect("no device shares the state yet");
        self.checker = Some(checker);
        // A region in a chain ends before its kernel has, and so before it could be examined.
        shared.settings.chain_regions = false;
        self
    }

    /// Numbers all the devices of `backend` now. This is for a caller that registers no library,
    /// because it loads each [`Program`](crate::Program) itself.
    #[doc(hidden)]
    pub fn adopt(&self, backend: Box<dyn Backend>) {
        let backend: Arc<dyn Backend> = backend.into();
        let _one_at_a_time = self.discovery.lock();
        (0..backend.devices().len()).for_each(|index| self.add_device(&backend, index));
    }

    /// Gives a back end's device the next number, if one is left. `discovery` must be locked.
    fn add_device(&self, backend: &Arc<dyn Backend>, index: usize) {
        let number = self.shared.device_count.load(Ordering::Relaxed);
        let Some(slot) = self.devices.get(number) else { return };
        slot.call_once(|| {
            Box::new(Device::new(&self.shared, self.checker, backend, index, number))
        });
        self.shared.device_count.store(number + 1, Ordering::Release);
    }

    /// The settings in force.
    pub fn settings(&self) -> &Settings {
        &self.shared.settings
    }

    /// Changes what `LIBOMPTARGET_INFO` prints.
    pub fn set_info(&self, info: Info) {
        self.shared.observers.info.set(info);
    }

    /// Adds to what the program requires of every device.
    pub fn require(&self, requirements: Requirements) {
        self.shared.requirements.fetch_or(requirements.bits(), Ordering::Relaxed);
    }

    /// Adds a library. Each device loads it when that device is next used.
    pub fn register(&self, library: Library) {
        let mut libraries = self.shared.libraries.lock();
        let generation = self.shared.generation.fetch_add(1, Ordering::Release) + 1;
        libraries.push((generation, Arc::new(library)));
    }

    /// Runs a library's device destructors, and leaves it loaded. That is all that the end of a
    /// process needs, and it lets threads that are still offloading go on.
    pub fn run_destructors(&self, identity: usize) {
        self.known_devices().for_each(|device| device.run_destructors(identity));
    }

    /// Runs a library's device destructors and unloads it. If it is registered again, it starts
    /// afresh.
    pub fn unregister(&self, identity: usize) {
        let is_it = |(_, library): &mut (_, Arc<Library>)| library.identity == identity;
        let removed = self.shared.libraries.lock().extract_if(.., is_it).next();
        let Some((_, library)) = removed else { return };
        *library.images.lock() = None;
        self.known_devices().for_each(|device| device.unload(identity));
    }

    /// How many devices can run a registered library. This starts the drivers that it needs to ask.
    #[inline]
    pub fn device_count(&self) -> usize {
        if self.discovered_generation.load(Ordering::Acquire)
            != self.shared.generation.load(Ordering::Acquire)
        {
            self.discover();
        }
        self.shared.device_count.load(Ordering::Acquire)
    }

    /// The device with this number.
    #[inline]
    pub fn device(&self, number: usize) -> Option<&Device> {
        self.devices[..self.device_count()].get(number)?.get().map(|device| &**device)
    }

    /// Whether a registered library has an image for the CPU. This starts no driver.
    #[doc(hidden)]
    pub fn has_cpu_images(&self) -> bool {
        let (libraries, _) = self.shared.libraries_since(0);
        libraries.iter().flat_map(|it| &it.targets().readable).any(|it| it.machine.is_cpu())
    }

    /// The devices found so far. Unlike [`device`](Self::device), this starts no driver.
    pub fn known_devices(&self) -> impl Iterator<Item = &Device> {
        self.devices.iter().map_while(|slot| slot.get().map(|device| &**device))
    }

    /// Why there is no device. [`Unavailable`](ErrorKind::Unavailable) means only that the machine
    /// has none. Any other kind is a problem that the user can fix.
    pub fn why_no_device(&self) -> Option<Error> {
        self.problem.lock().clone()
    }

    /// Numbers the devices that can run the libraries registered since the last call.
    #[cold]
    fn discover(&self) {
        let start_drivers = || self.number_new_devices();
        self.shared.observers.spending(&Site::default(), Overhead::StartUp, start_drivers);
    }

    fn number_new_devices(&self) {
        let mut discovery = self.discovery.lock();
        let seen = self.discovered_generation.load(Ordering::Relaxed);
        let (libraries, generation) = self.shared.libraries_since(seen);
        let had_none = self.known_devices().next().is_none();
        let add = |backend: &_, index| self.add_device(backend, index);
        let problem = discovery.number_devices(&libraries, &self.shared.settings, add);
        // A library that no device can run is reported when one of its regions is reached. But if
        // it runs on a fallback, such as the host device in place of a GPU, this is the only chance
        // to warn.
        let first_devices = had_none && self.known_devices().next().is_some();
        match problem {
            Some(why) if first_devices && why.kind() != ErrorKind::Unavailable => {
                platform::current().log(Level::Warning, format_args!("{why}"));
            }
            Some(why) => *self.problem.lock() = Some(why),
            None => {}
        }
        self.discovered_generation.store(generation, Ordering::Release);
    }
}
