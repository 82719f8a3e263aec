//! The plugin's state. Each copy of the library serves one back end, which its file name selects.
//!
//! Nothing is ever torn down, even when LLVM asks for that. LLVM 16 asks whenever any one library
//! is closed, while others may still be using the devices.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::{fmt, mem};

use offramp_core::image::Machine;
use offramp_core::platform::{self, Level};
use offramp_core::settings::Info;
use offramp_core::sync::Mutex;
use offramp_core::{ErrorKind, Result, Settings, error};
use offramp_omp::{Device, Program, Requirements, Runtime};
use offramp_omp_abi::discover;
use offramp_omp_abi::loader::library_at;

use crate::heap;
use crate::placement::Placements;
use crate::queue::QueuePool;

pub(crate) struct Plugin {
    pub(crate) runtime: Runtime,
    /// The queues and placements of each device, by the device's number in this plugin.
    per_device: Vec<(QueuePool, Placements)>,
    /// Every image that has been loaded, oldest first.
    pub(crate) programs: Mutex<Vec<Arc<Program>>>,
    /// The OpenMP number of this plugin's first device. Only LLVM 18 tells us that.
    pub(crate) first_number: OnceLock<usize>,
    /// The program requires `unified_shared_memory`.
    pub(crate) shares_memory: AtomicBool,
    /// `LIBOMPTARGET_INFO` asks for a line for each launch.
    pub(crate) shows_launches: AtomicBool,
}

static PLUGIN: OnceLock<Option<Plugin>> = OnceLock::new();

/// The plugin, which the first call starts. It is `None` if there is no device.
pub(crate) fn plugin() -> Option<&'static Plugin> {
    let start = || match Plugin::start() {
        Err(error) if error.kind() == ErrorKind::Unavailable => None,
        started => started.inspect_err(|error| log_error(error)).ok(),
    };
    PLUGIN.get_or_init(start).as_ref()
}

impl Plugin {
    fn start() -> Result<Self> {
        heap::make_fork_safe();
        // The platform records the process's CPUs when it is first used. That has to happen before
        // libomp binds this thread to one of them.
        let platform = platform::current();
        let mut settings = Settings::from_env_with(|warning| {
            if is_first_plugin() {
                platform.log(Level::Warning, warning);
            }
        });
        // LLVM itself reports mappings and copies, so the plugin reports only launches.
        let shows_launches =
            mem::replace(&mut settings.info, Info::empty()).contains(Info::LAUNCHES);
        let backend = discover(own_machine()?, &settings)?;
        let runtime = Runtime::new(settings, discover, Vec::new());
        runtime.adopt(backend);
        // Exit handlers run in reverse order. The driver has just added its own, so this one runs
        // before the driver's and after those that the program adds later.
        // SAFETY: the handler stays callable, because the library is never unloaded.
        unsafe { libc::atexit(run_destructors) };
        Ok(Self {
            programs: Mutex::default(),
            per_device: runtime.known_devices().map(|_| Default::default()).collect(),
            runtime,
            first_number: OnceLock::new(),
            shares_memory: false.into(),
            shows_launches: shows_launches.into(),
        })
    }

    /// Whether the caller is LLVM 18, which loads images and passes kernel arguments its own way.
    pub(crate) fn is_llvm_18(&self) -> bool {
        self.first_number.get().is_some()
    }

    /// The OpenMP number of a device. Before LLVM 18 it is only the number within this plugin.
    pub(crate) fn number_of(&self, device: &Device) -> usize {
        self.first_number.get().unwrap_or(&0) + device.number()
    }

    pub(crate) fn queues(&self, device: &Device) -> &QueuePool {
        &self.per_device[device.number()].0
    }

    pub(crate) fn placements(&self, device: &Device) -> &Placements {
        &self.per_device[device.number()].1
    }

    pub(crate) fn device(&self, id: c_int) -> Result<&Device> {
        let device = usize::try_from(id).ok().and_then(|id| self.runtime.device(id));
        device.ok_or_else(|| error!(InvalidArgument, "the plugin has no such device"))
    }

    pub(crate) fn require(&self, requirements: Requirements) {
        let shares_memory = requirements.contains(Requirements::UNIFIED_SHARED_MEMORY);
        self.shares_memory.fetch_or(shares_memory, Ordering::Relaxed);
        self.runtime.require(requirements);
    }
}

/// Runs the device destructors of images from clang 18. LLVM runs those of older images itself.
extern "C" fn run_destructors() {
    let Some(Some(plugin)) = PLUGIN.get() else { return };
    let programs = plugin.programs.lock().clone();
    let failures = programs.iter().rev().filter_map(|program| program.run_destructors().err());
    // `Unavailable` means that the driver has already shut down, which is not worth a message.
    failures.filter(|it| it.kind() != ErrorKind::Unavailable).for_each(|error| log_error(&error));
}

/// Whether this copy of the library was loaded first. LLVM loads a copy for each kind of device
/// into the global scope. They read the same settings, so only the first warns about those.
fn is_first_plugin() -> bool {
    let name = c"offramp_plugin_version".as_ptr();
    // SAFETY: the name ends in a NUL, and plugins are never unloaded.
    unsafe { library_at(libc::dlsym(libc::RTLD_DEFAULT, name)) == library_at(plugin as *const _) }
}

/// The kind of device that this copy of the library serves, according to its file name.
fn own_machine() -> Result<Machine> {
    // SAFETY: the plugin is never unloaded.
    let path = unsafe { library_at(plugin as *const _) }.unwrap_or_default().to_string_lossy();
    let file = path.rsplit('/').next().unwrap_or_default();
    match file.strip_prefix("libomptarget.rtl.").and_then(|rest| rest.split('.').next()) {
        Some(std::env::consts::ARCH) => Ok(Machine::HOST),
        Some("cuda") => Ok(Machine::Nvptx),
        Some("amdgpu") => Ok(Machine::Amdgcn),
        _ => Err(error!(
            InvalidSetting,
            "{path} does not name a device; call it libomptarget.rtl.NAME.so, where NAME is {}, \
             cuda or amdgpu",
            std::env::consts::ARCH
        )),
    }
}

pub(crate) fn log_error(message: &dyn fmt::Display) {
    platform::current().log(Level::Error, format_args!("{message}"));
}
