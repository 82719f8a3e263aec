//! One OpenMP device: its mapping table, its loaded libraries and its memory.

pub mod check;
mod fault;
mod libraries;
mod memory;
mod replicas;

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use offramp_core::hal::{Backend, DeviceInfo, QueueModel};
use offramp_core::memory::RangeMap;
use offramp_core::stream::Timing;
use offramp_core::sync::{Mutex, MutexGuard};
use offramp_core::{Context, Error, ErrorKind, Result, error, platform};
use spin::Once;

use self::check::Checker;
pub(crate) use self::libraries::Kernel;
use self::libraries::Libraries;
use self::memory::UserAllocation;
pub(crate) use self::memory::release_memory;
use self::replicas::Replicas;
pub(crate) use self::replicas::User;
use crate::Requirements;
use crate::map::{Outcome, Rules, Stop, Table};
use crate::observe::{Event, Mapping, Overhead, Site};
use crate::shared::Shared;
use crate::workspace::Workspace;

/// At most this many idle workspaces keep their streams.
const IDLE_STREAMS: usize = 80;

/// Whether a construct that failed on a device may run on the host instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fallback {
    /// It may.
    Allowed,
    /// The error is a mistake in the program or a fault in a kernel, which the host would only
    /// hide.
    RefusedForError,
    /// The device has held or run something, so the host may be missing data.
    RefusedForData,
}

/// A device that OpenMP knows by number. It starts when it is first used.
pub struct Device {
    pub(crate) shared: Arc<Shared>,
    pub(crate) checker: Option<&'static dyn Checker>,
    backend: Arc<dyn Backend>,
    /// The device's index within its back end.
    index: usize,
    /// The device's OpenMP number.
    number: usize,
    pub(crate) table: Arc<Mutex<Table>>,
    pub(crate) replicas: Replicas,
    #[expect(clippy::vec_box, reason = "a workspace is large, and every construct moves one")]
    idle_workspaces: Mutex<Vec<Box<Workspace>>>,
    libraries: Mutex<Libraries>,
    /// The memory that the program has allocated with routines such as `omp_target_alloc`.
    user_memory: Mutex<RangeMap<UserAllocation>>,
    /// Held while the device starts and while it loads libraries.
    starting: Mutex<()>,
    /// The generation of the registered libraries up to which all have been loaded.
    loaded_generation: AtomicU64,
    /// The device has held or run something, so it may have data that the host lacks.
    used: AtomicBool,
    disabled: AtomicBool,
    /// The started device, or the reason why it could not start.
    context: Once<Result<Arc<Context>>>,
}

impl Device {
    pub(crate) fn new(
        shared: &Arc<Shared>,
        checker: Option<&'static dyn Checker>,
        backend: &Arc<dyn Backend>,
        index: usize,
        number: usize,
    ) -> Self {
        Self {
            shared: Arc::clone(shared),
            checker,
            backend: Arc::clone(backend),
            index,
            number,
            table: Arc::default(),
            replicas: Replicas::default(),
            idle_workspaces: Mutex::default(),
            libraries: Mutex::default(),
            user_memory: Mutex::default(),
            starting: Mutex::default(),
            loaded_generation: AtomicU64::new(0),
            used: AtomicBool::new(false),
            disabled: AtomicBool::new(false),
            context: Once::new(),
        }
    }

    /// The OpenMP device number.
    pub fn number(&self) -> usize {
        self.number
    }

    /// The name of the device's back end.
    #[doc(hidden)]
    pub fn backend_name(&self) -> &'static str {
        self.backend.name()
    }

    /// The device's properties, which are known without starting it.
    pub fn info(&self) -> &DeviceInfo {
        &self.backend.devices()[self.index]
    }

    /// The device's pools and streams. This starts the device and loads new libraries, if need be.
    #[inline]
    pub fn context(&self) -> Result<&Arc<Context>> {
        let generation = self.shared.generation.load(Ordering::Acquire);
        match self.context.get() {
            Some(Ok(context)) if self.loaded_generation.load(Ordering::Acquire) == generation => {
                Ok(context)
            }
            _ => self.start_and_load(),
        }
    }

    /// The slow path of [`context`](Self::context).
    #[cold]
    fn start_and_load(&self) -> Result<&Arc<Context>> {
        if self.shared.requires(Requirements::UNIFIED_SHARED_MEMORY) && !self.info().unified_memory
        {
            return Err(error!(
                Unsupported,
                "the program requires unified_shared_memory, which {} does not have here; it needs \
                 HMM or ATS on NVIDIA and HSA_XNACK=1 on AMD, or else map the data and drop the \
                 requirement",
                self.info().name
            ));
        }
        let began = platform::current().now();
        let starting = self.starting.lock();
        let context = self.context.call_once(|| self.start()).as_ref().map_err(Error::clone)?;
        let (new, generation) =
            self.shared.libraries_since(self.loaded_generation.load(Ordering::Relaxed));
        new.iter().for_each(|library| self.load(context, library, generation));
        self.loaded_generation.store(generation, Ordering::Release);
        drop(starting);
        let timing = Timing::new(began..platform::current().now());
        self.notify(&Site::default(), &Event::Spent(Overhead::StartUp, timing));
        Ok(context)
    }

    fn start(&self) -> Result<Arc<Context>> {
        let explain = |it: Error| it.context(format_args!("cannot start {}", self.info().name));
        let device = self.backend.open(self.index).map_err(explain)?;
        let context = Context::new(device, &self.shared.settings).map_err(explain)?;
        // A device that is short of memory may still be able to run the program.
        match context.prepare_copies() {
            Err(error) if error.kind() != ErrorKind::OutOfMemory => return Err(explain(error)),
            _ => {}
        }
        self.notify(&Site::default(), &Event::Started(self.info()));
        Ok(Arc::new(context))
    }

    /// Takes an idle workspace, or makes one, and gives it the mapping rules that apply now.
    #[inline]
    pub(crate) fn take_workspace(&self, context: &Context) -> Result<Box<Workspace>> {
        let idle = self.idle_workspaces.lock().pop();
        let mut workspace = idle.map_or_else(|| self.new_workspace(context), Ok)?;
        workspace.plan.rules = Rules {
            zero_copy: self.is_zero_copy(),
            tracks_presence: self.info().prefers_zero_copy
                && !self.shared.requires(Requirements::UNIFIED_SHARED_MEMORY),
            is_host: context.info().queues == QueueModel::Immediate,
            attach_always: self.shared.settings.attach_always,
            pack: context.pools_memory(),
            guards: None,
            observed: self.shared.observers.any(),
        };
        Ok(workspace)
    }

    #[cold]
    fn new_workspace(&self, context: &Context) -> Result<Box<Workspace>> {
        let mut workspace = Workspace { stream: Some(context.stream()?), ..Workspace::default() };
        workspace.plan.register(&mut self.table.lock());
        workspace.list.table = Some(Arc::clone(&self.table));
        workspace.list.unit_steps = self.shared.settings.strided_outer_unit_steps;
        Ok(Box::new(workspace))
    }

    /// Takes back the workspace of a construct that has ended.
    pub(crate) fn return_to_pool(&self, workspace: Box<Workspace>) {
        let mut idle_workspaces = self.idle_workspaces.lock();
        // The list is a stack, so the deeper a workspace lies, the later it will be used again. The
        // one that now sinks past the limit gives up its stream, once the lock is released.
        let oldest = idle_workspaces.len().checked_sub(IDLE_STREAMS);
        let spare = oldest.and_then(|oldest| idle_workspaces[oldest].stream.take());
        idle_workspaces.push(workspace);
        drop(idle_workspaces);
        drop(spare);
    }

    /// Records that the device may have data that the host lacks, which rules out falling back.
    pub(crate) fn mark_used(&self) {
        // Writing every time would make threads contend for the cache line.
        if !self.used.load(Ordering::Relaxed) {
            self.used.store(true, Ordering::Relaxed);
        }
    }

    /// The context, if the device has started. Unlike [`context`](Self::context), this starts
    /// nothing.
    #[doc(hidden)]
    pub fn started_context(&self) -> Option<&Arc<Context>> {
        self.context.get()?.as_ref().ok()
    }

    fn is_zero_copy(&self) -> bool {
        self.shared.requires(Requirements::UNIFIED_SHARED_MEMORY) || self.info().prefers_zero_copy
    }

    /// Runs `step` with the table locked, and returns its result along with the lock.
    ///
    /// If the step finds an entry that another construct has claimed, this unlocks the table, waits
    /// for the claim and runs the step again.
    #[inline]
    pub(crate) fn with_table<T>(
        &self,
        mut step: impl FnMut(&mut Table) -> Outcome<T>,
    ) -> Result<(T, MutexGuard<'_, Table>)> {
        loop {
            let mut table = self.table.lock();
            match step(&mut table) {
                Ok(value) => return Ok((value, table)),
                Err(Stop::Fail(error)) => return Err(error),
                Err(Stop::Wait(claim, pass)) => {
                    drop(table);
                    claim.wait(pass)?;
                }
            }
        }
    }

    fn notify(&self, site: &Site, event: &Event<'_>) {
        self.shared.observers.notify(&Site { device: self.number, ..*site }, event);
    }

    /// The rows of the mapping table, by host address.
    pub fn mappings(&self) -> Vec<Mapping> {
        self.table.lock().mappings()
    }

    /// Sends the whole mapping table to the observers, if one of them wants it.
    #[doc(hidden)]
    pub fn report_table(&self, site: &Site) {
        if self.shared.observers.want_table() {
            self.notify(site, &Event::Table(&self.mappings()));
        }
    }

    /// Decides whether a construct that failed with `error`, before any of its code ran, may run on
    /// the host instead.
    ///
    /// If it may, the device is [disabled](Self::is_disabled) from then on, so that a variable's
    /// value cannot come to live in two places. The exception is an error that concerns only one
    /// library's image: other libraries go on using the device.
    #[doc(hidden)]
    pub fn try_host_fallback(&self, error: &Error) -> Fallback {
        let one_image = match error.kind() {
            ErrorKind::InvalidArgument | ErrorKind::DeviceFault => {
                return Fallback::RefusedForError;
            }
            ErrorKind::InvalidImage | ErrorKind::IncompatibleImage => true,
            _ => false,
        };
        // The program's own CUDA code may have made device pointers, which are of no use on the
        // host.
        let is_shared = self.started_context().is_some_and(|it| it.device().has_other_users());
        let table = self.table.lock();
        if table.has_mapped_data() || self.used.load(Ordering::Relaxed) || is_shared {
            return Fallback::RefusedForData;
        }
        self.disabled.fetch_or(!one_image, Ordering::Relaxed);
        Fallback::Allowed
    }

    /// Whether all the device's constructs now fall back to the host.
    #[doc(hidden)]
    pub fn is_disabled(&self) -> bool {
        self.disabled.load(Ordering::Relaxed)
    }
}
