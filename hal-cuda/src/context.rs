//! A GPU's primary context, which the program and its other libraries use too.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::Deref;
use core::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use offramp_core::hal::{Address, DeviceInfo};
use offramp_core::memory::RangeMap;
use offramp_core::sync::Mutex;
use offramp_core::{Error, Result, Settings};

use crate::active_queues::ActiveQueues;
use crate::copy_kernel::CopyKernel;
use crate::driver::{Driver, RelaxedCapture, call};
use crate::sys::{self, Handle};

/// For each device, the handle of its primary context, or zero until it has been opened.
pub(crate) type OpenedContexts = Arc<[AtomicUsize]>;

/// A reference to a primary context, held by everything that was made in it.
pub(crate) struct PrimaryContext {
    pub(crate) driver: Arc<Driver>,
    pub(crate) device: sys::Device,
    pub(crate) handle: Handle,
    pub(crate) info: DeviceInfo,
    /// The most threads of a group in each dimension.
    pub(crate) max_threads: [u32; 3],
    pub(crate) use_graphs: bool,
    pub(crate) memory: OwnedMemory,
    pub(crate) active_queues: ActiveQueues,
    /// The program had started the context before offramp did.
    pub(crate) was_active: bool,
    opened: OpenedContexts,
    /// The contexts to which direct access has been asked for.
    peers: Mutex<Vec<Handle>>,
    /// Tried once.
    copy_kernel: Mutex<Option<Result<CopyKernel>>>,
}

impl PrimaryContext {
    pub(crate) fn retain(
        driver: &Arc<Driver>,
        device: sys::Device,
        info: DeviceInfo,
        opened: &OpenedContexts,
        settings: &Settings,
    ) -> Result<Self> {
        let max_threads = driver.dimensions(device, sys::MAX_BLOCK_DIM)?;
        let _relaxed = driver.relax_capture_mode();
        let mut handle = Handle::default();
        let mut flags = 0;
        let mut active = 0;
        // SAFETY: the pointers are to locals of the right types.
        unsafe { call!(driver.cuDevicePrimaryCtxGetState(device, &mut flags, &mut active)) }?;
        // SAFETY: the pointer is to a local of the right type.
        unsafe { call!(driver.cuDevicePrimaryCtxRetain(&mut handle, device)) }
            .map_err(|error| add_compute_mode_hint(driver, device, error))?;
        Ok(Self {
            driver: Arc::clone(driver),
            device,
            handle,
            info,
            max_threads,
            use_graphs: settings.cuda_graphs,
            memory: OwnedMemory::default(),
            active_queues: ActiveQueues::default(),
            was_active: active != 0,
            opened: Arc::clone(opened),
            peers: Mutex::default(),
            copy_kernel: Mutex::default(),
        })
    }

    /// Readies the thread for any call in this context.
    pub(crate) fn enter(&self) -> Result<ContextGuard<'_>> {
        let mut guard = self.make_current()?;
        guard.relaxed = Some(self.driver.relax_capture_mode());
        Ok(guard)
    }

    /// Readies the thread for calls that a stream capture never forbids, such as queueing work.
    ///
    /// The context stays current afterwards, unless it displaced one that is not offramp's. So a
    /// thread that keeps to one GPU never switches.
    #[inline]
    pub(crate) fn make_current(&self) -> Result<ContextGuard<'_>> {
        let driver = &*self.driver;
        let mut current = Handle::default();
        let mut to_restore = None;
        // SAFETY: the pointer is to a local of the right type, and the context is retained.
        unsafe {
            call!(driver.cuCtxGetCurrent(&mut current))?;
            if current != self.handle {
                call!(driver.cuCtxSetCurrent(self.handle))?;
                let ours = self.opened.iter().any(|it| it.load(Ordering::Relaxed) == current.0);
                to_restore = (!ours && current != Handle::default()).then_some(current);
            }
        }
        Ok(ContextGuard { driver, to_restore, relaxed: None })
    }

    /// The copying kernel, if it is loaded or `load` says to try.
    pub(crate) fn copy_kernel(&self, load: bool) -> Option<CopyKernel> {
        let mut copy_kernel = self.copy_kernel.lock();
        if load && copy_kernel.is_none() {
            *copy_kernel = Some(self.enter().and_then(|driver| CopyKernel::load(&driver)));
        }
        copy_kernel.as_ref()?.as_ref().ok().copied()
    }

    /// Makes calls about whose failure there is nothing to do, such as destroying an object.
    pub(crate) fn best_effort<T>(&self, calls: impl FnOnce(&Driver) -> T) {
        if let Ok(driver) = self.enter() {
            calls(&driver);
        }
    }

    /// Asks, once, for direct access to `peer`. Without it the driver copies through the host.
    pub(crate) fn enable_peer_access(&self, peer: &Self) {
        let mut peers = self.peers.lock();
        if peer.handle != self.handle && !peers.contains(&peer.handle) {
            peers.push(peer.handle);
            // SAFETY: both contexts are retained.
            self.best_effort(|driver| unsafe { (driver.cuCtxEnablePeerAccess)(peer.handle, 0) });
        }
    }
}

impl Drop for PrimaryContext {
    fn drop(&mut self) {
        if let Some(CopyKernel { module, .. }) = self.copy_kernel(false) {
            // SAFETY: the graphs that used it held the context, so they are gone.
            self.best_effort(|driver| unsafe { (driver.cuModuleUnload)(module) });
        }
        let _relaxed = self.driver.relax_capture_mode();
        // SAFETY: pairs with the retain, and nothing made in the context is left.
        unsafe { (self.driver.cuDevicePrimaryCtxRelease_v2)(self.device) };
    }
}

/// The status alone may say no more than "unknown error".
fn add_compute_mode_hint(driver: &Driver, device: sys::Device, error: Error) -> Error {
    error.context(match driver.attribute(device, sys::COMPUTE_MODE) {
        Ok(sys::MODE_PROHIBITED) => "the GPU's compute mode is Prohibited (see nvidia-smi -c)",
        Ok(sys::MODE_EXCLUSIVE_PROCESS) => {
            "the GPU takes one process at a time (see nvidia-smi -c), and another may have it"
        }
        _ => "cannot start the GPU",
    })
}

/// The driver, on a thread that has a context current. Dropping it gives the thread back.
pub(crate) struct ContextGuard<'a> {
    driver: &'a Driver,
    to_restore: Option<Handle>,
    relaxed: Option<RelaxedCapture<'a>>,
}

impl Deref for ContextGuard<'_> {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        self.driver
    }
}

impl Drop for ContextGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(to_restore) = self.to_restore {
            // SAFETY: the driver gave this handle as the thread's own.
            unsafe { (self.driver.cuCtxSetCurrent)(to_restore) };
        }
    }
}

/// The memory whose end the back end will see: its allocations, and its modules' variables.
///
/// An address that was freed and allocated again is another allocation to a graph. So a graph
/// copies only such memory, and is dropped when any of it goes.
#[derive(Default)]
pub(crate) struct OwnedMemory {
    ranges: Mutex<RangeMap<()>>,
    removals: AtomicU64,
}

impl OwnedMemory {
    pub(crate) fn add(&self, start: Address, size: usize) {
        self.ranges.lock().insert(start..start + size as u64, ());
    }

    pub(crate) fn remove(&self, start: Address) {
        self.ranges.lock().remove(start);
        self.removals.fetch_add(1, Ordering::Release);
    }

    pub(crate) fn removals(&self) -> u64 {
        self.removals.load(Ordering::Acquire)
    }

    pub(crate) fn contains(&self, address: Address) -> bool {
        self.ranges.lock().holding(address).is_some()
    }
}
