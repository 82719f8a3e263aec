//! The one back end that this copy of the library serves.
//!
//! Nothing is ever torn down: LLVM 16 asks for that whenever any one library is closed.

use std::ffi::{CStr, c_int, c_void};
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

use crate::heap;
use crate::placement::Placements;
use crate::queue::QueuePool;

pub(crate) struct Plugin {
    pub(crate) runtime: Runtime,
    /// By device.
    per_device: Vec<(QueuePool, Placements)>,
    /// Every image that has been loaded, oldest first.
    pub(crate) programs: Mutex<Vec<Arc<Program>>>,
    /// LLVM's number for our first device. Only release 18 gives it.
    pub(crate) first_number: OnceLock<usize>,
    /// The program requires `unified_shared_memory`.
    pub(crate) shares_memory: AtomicBool,
    pub(crate) shows_launches: AtomicBool,
}

static PLUGIN: OnceLock<Option<Plugin>> = OnceLock::new();

/// The plugin, unless it has no device.
pub(crate) fn plugin() -> Option<&'static Plugin> {
    let start = || match Plugin::start() {
        Err(error) if error.kind() == ErrorKind::Unavailable => None,
        started => started.inspect_err(|error| log_error(format_args!("{error}"))).ok(),
    };
    PLUGIN.get_or_init(start).as_ref()
}

impl Plugin {
    fn start() -> Result<Self> {
        heap::make_fork_safe();
        // The platform notes the process's CPUs now, before libomp binds this thread to one.
        let platform = platform::current();
        let mut settings = Settings::from_env_with(|warning| {
            if is_first_plugin() {
                platform.log(Level::Warning, warning);
            }
        });
        // LLVM reports the mappings and copies itself.
        let shows_launches =
            mem::replace(&mut settings.info, Info::empty()).contains(Info::LAUNCHES);
        let backend = discover(own_machine()?, &settings)?;
        let runtime = Runtime::new(settings, discover, Vec::new());
        runtime.adopt(backend);
        // Handlers run last to first, so this follows the program's and precedes the driver's.
        // SAFETY: the library is never unloaded.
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

    /// The OpenMP number of a device, as far as LLVM has told.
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

    pub(crate) fn set_info(&self, info: Info) {
        self.shows_launches.store(info.contains(Info::LAUNCHES), Ordering::Relaxed);
    }
}

/// Runs the destructors that LLVM leaves to the plugin, which are those of clang 18.
extern "C" fn run_destructors() {
    let Some(Some(plugin)) = PLUGIN.get() else { return };
    let programs = plugin.programs.lock().clone();
    let failures = programs.iter().rev().filter_map(|program| program.run_destructors().err());
    // The driver may have gone first.
    for error in failures.filter(|error| error.kind() != ErrorKind::Unavailable) {
        log_error(format_args!("{error}"));
    }
}

/// The path under which the library that holds `address` was opened.
fn library_at(address: *const c_void) -> Option<&'static CStr> {
    // SAFETY: all zeros is a valid answer. The name in a real one lasts as long as the library,
    // and plugins are never unloaded.
    unsafe {
        let mut found: libc::Dl_info = mem::zeroed();
        (libc::dladdr(address, &mut found) != 0).then(|| CStr::from_ptr(found.dli_fname))
    }
}

/// LLVM opens a copy of this library for each kind of device, into the global scope. Only the
/// first speaks of what they have in common.
fn is_first_plugin() -> bool {
    // SAFETY: the name ends in a NUL.
    let first = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"offramp_plugin_version".as_ptr()) };
    library_at(first) == library_at(is_first_plugin as *const _)
}

/// The kind of device in the name under which this library was opened.
fn own_machine() -> Result<Machine> {
    const NAMES: [(&str, Machine); 3] =
        [("x86_64", Machine::X86_64), ("cuda", Machine::Nvptx), ("amdgpu", Machine::Amdgcn)];
    let path = library_at(own_machine as *const _).unwrap_or_default().to_string_lossy();
    let file = path.rsplit('/').next().unwrap_or_default();
    let word = file.strip_prefix("libomptarget.rtl.").and_then(|rest| rest.split('.').next());
    let named = NAMES.into_iter().find(|&(name, _)| Some(name) == word);
    named.map(|(_, machine)| machine).ok_or_else(|| {
        error!(
            InvalidSetting,
            "{path} does not name a device; call it libomptarget.rtl.NAME.so, where NAME is x86_64, \
             cuda or amdgpu"
        )
    })
}

pub(crate) fn log_error(message: fmt::Arguments<'_>) {
    platform::current().log(Level::Error, message);
}
