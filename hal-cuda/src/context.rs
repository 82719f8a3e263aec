//! A GPU's primary context, which the program and its other libraries use too.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::Deref;
use core::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use offramp_core::hal::{Address, DeviceInfo};
use offramp_core::sync::Mutex;
use offramp_core::{Error, Result, Settings};

use crate::activity::Activity;
use crate::copier::Copier;
use crate::driver::{Driver, Relaxed, call};
use crate::sys::{self, Handle};

/// For each device, the handle of its primary context, or zero until it has been opened.
pub(crate) type Opened = Arc<[AtomicUsize]>;

/// A reference to a primary context, held by everything that was made in it.
pub(crate) struct Context {
    pub(crate) driver: Arc<Driver>,
    pub(crate) device: sys::Device,
    pub(crate) handle: Handle,
    pub(crate) info: DeviceInfo,
    /// The most threads of a group in each dimension.
    pub(crate) max_threads: [u32; 3],
    pub(crate) use_graphs: bool,
    pub(crate) memory: Ledger,
    pub(crate) activity: Activity,
    /// The program had started the context before offramp did.
    pub(crate) was_active: bool,
    opened: Opened,
    /// The contexts to which direct access has been asked for.
    peers: Mutex<Vec<Handle>>,
    /// Tried once.
    copier: Mutex<Option<Result<Copier>>>,
}

impl Context {
    pub(crate) fn retain(
        driver: &Arc<Driver>,
        device: sys::Device,
        info: DeviceInfo,
        opened: &Opened,
        settings: &Settings,
    ) -> Result<Self> {
        let max_threads = driver.dimensions(device, sys::MAX_BLOCK_DIM)?;
        let (_relaxed, mut handle) = (driver.relax(), Handle::default());
        let (mut flags, mut active) = (0, 0);
        // SAFETY: the pointers are to locals of the right types.
        unsafe { call!(driver.cuDevicePrimaryCtxGetState(device, &mut flags, &mut active)) }?;
        // SAFETY: the pointer is to a local of the right type.
        unsafe { call!(driver.cuDevicePrimaryCtxRetain(&mut handle, device)) }
            .map_err(|error| blame_compute_mode(driver, device, error))?;
        Ok(Self {
            driver: Arc::clone(driver),
            device,
            handle,
            info,
            max_threads,
            use_graphs: settings.cuda_graphs,
            memory: Ledger::default(),
            activity: Activity::default(),
            was_active: active != 0,
            opened: Arc::clone(opened),
            peers: Mutex::default(),
            copier: Mutex::default(),
        })
    }

    /// Readies the thread for any call in this context.
    pub(crate) fn enter(&self) -> Result<Entered<'_>> {
        let mut entered = self.make_current()?;
        entered.relaxed = Some(self.driver.relax());
        Ok(entered)
    }

    /// Readies the thread for calls that a stream capture never forbids, such as queueing work.
    ///
    /// The context stays current afterwards, unless it displaced one that is not offramp's. So a
    /// thread that keeps to one GPU never switches.
    #[inline]
    pub(crate) fn make_current(&self) -> Result<Entered<'_>> {
        let (driver, mut current) = (&*self.driver, Handle::default());
        let mut displaced = None;
        // SAFETY: the pointer is to a local of the right type, and the context is retained.
        unsafe {
            call!(driver.cuCtxGetCurrent(&mut current))?;
            if current != self.handle {
                call!(driver.cuCtxSetCurrent(self.handle))?;
                let ours = self.opened.iter().any(|it| it.load(Ordering::Relaxed) == current.0);
                displaced = (!ours && current != Handle::default()).then_some(current);
            }
        }
        Ok(Entered { driver, displaced, relaxed: None })
    }

    /// The copying kernel, if it is loaded or `load` says to try.
    pub(crate) fn copier(&self, load: bool) -> Option<Copier> {
        let mut copier = self.copier.lock();
        if load && copier.is_none() {
            *copier = Some(self.enter().and_then(|driver| Copier::load(&driver)));
        }
        copier.as_ref()?.as_ref().ok().copied()
    }

    /// Makes calls about whose failure there is nothing to do, such as destroying an object.
    pub(crate) fn attempt<T>(&self, calls: impl FnOnce(&Driver) -> T) {
        if let Ok(driver) = self.enter() {
            calls(&driver);
        }
    }

    /// Asks, once, for direct access to `peer`. Without it the driver copies through the host.
    pub(crate) fn befriend(&self, peer: &Self) {
        let mut peers = self.peers.lock();
        if peer.handle != self.handle && !peers.contains(&peer.handle) {
            peers.push(peer.handle);
            // SAFETY: both contexts are retained.
            self.attempt(|driver| unsafe { (driver.cuCtxEnablePeerAccess)(peer.handle, 0) });
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if let Some(Copier { module, .. }) = self.copier(false) {
            // SAFETY: the graphs that used it held the context, so they are gone.
            self.attempt(|driver| unsafe { (driver.cuModuleUnload)(module) });
        }
        let _relaxed = self.driver.relax();
        // SAFETY: pairs with the retain, and nothing made in the context is left.
        unsafe { (self.driver.cuDevicePrimaryCtxRelease_v2)(self.device) };
    }
}

/// The status alone may say no more than "unknown error".
fn blame_compute_mode(driver: &Driver, device: sys::Device, error: Error) -> Error {
    error.context(match driver.attribute(device, sys::COMPUTE_MODE) {
        Ok(sys::MODE_PROHIBITED) => "the GPU's compute mode is Prohibited (see nvidia-smi -c)",
        Ok(sys::MODE_EXCLUSIVE_PROCESS) => {
            "the GPU takes one process at a time (see nvidia-smi -c), and another may have it"
        }
        _ => "cannot start the GPU",
    })
}

/// The driver, on a thread that has a context current. Dropping it gives the thread back.
pub(crate) struct Entered<'a> {
    driver: &'a Driver,
    displaced: Option<Handle>,
    relaxed: Option<Relaxed<'a>>,
}

impl Deref for Entered<'_> {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        self.driver
    }
}

impl Drop for Entered<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(displaced) = self.displaced {
            // SAFETY: the driver gave this handle as the thread's own.
            unsafe { (self.driver.cuCtxSetCurrent)(displaced) };
        }
    }
}

/// The memory whose end the back end will see: its allocations, and its modules' variables.
///
/// An address that was freed and allocated again is another allocation to a graph. So a graph
/// copies only such memory, and is dropped when any of it goes.
#[derive(Default)]
pub(crate) struct Ledger {
    sizes: Mutex<BTreeMap<Address, usize>>,
    removals: AtomicU64,
}

impl Ledger {
    pub(crate) fn add(&self, start: Address, size: usize) {
        self.sizes.lock().insert(start, size);
    }

    pub(crate) fn remove(&self, start: Address) {
        self.sizes.lock().remove(&start);
        self.removals.fetch_add(1, Ordering::Release);
    }

    pub(crate) fn removals(&self) -> u64 {
        self.removals.load(Ordering::Acquire)
    }

    pub(crate) fn holds(&self, address: Address) -> bool {
        let sizes = self.sizes.lock();
        let below = sizes.range(..=address).next_back();
        below.is_some_and(|(start, &size)| address - start < size as u64)
    }
}
