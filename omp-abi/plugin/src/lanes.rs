//! The streams that LLVM's constructs borrow, from their first operation until they are waited for.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use offramp_core::hal::QueueModel;
use offramp_core::sync::Mutex;
use offramp_core::{Allocation, Context, Result, Stream};
use offramp_omp::Device;
use offramp_omp_abi::export;

use crate::launch::Kernel;
use crate::plugin::{Plugin, status};

/// The start of `__tgt_async_info`. LLVM takes a null queue to mean that all work has finished.
#[repr(C)]
pub(crate) struct AsyncInfo {
    pub(crate) queue: Option<&'static Lane>,
}

/// A stream that lasts for good, so that an event can name it.
pub(crate) struct Lane {
    /// Only another construct's wait for an event ever contends for this.
    pub(crate) work: Mutex<Work>,
    /// How often its work has finished.
    pub(crate) laps: AtomicU64,
}

pub(crate) struct Work {
    pub(crate) stream: Box<dyn Stream>,
    /// A download has yet to reach the host's memory.
    pub(crate) owes_download: bool,
    /// The latest kernel, which a fault is put down to.
    pub(crate) kernel: Option<&'static Kernel>,
    pub(crate) arguments: Vec<u64>,
    /// The launch environments of unfinished kernels, on the device and on the host.
    pub(crate) environments: Vec<(Allocation, Box<[u64; 2]>)>,
}

impl Work {
    /// Waits, or else only polls, and says whether everything has finished.
    pub(crate) fn advance(&mut self, waits: bool) -> Result<bool> {
        let idle =
            if waits { self.stream.synchronize().map(|()| true) } else { self.stream.poll() };
        let idle = idle.map_err(|error| match self.kernel {
            Some(kernel) => error.context(format_args!("kernel {}", kernel.name)),
            None => error,
        })?;
        if idle {
            (self.owes_download, self.kernel) = (false, None);
        }
        Ok(idle)
    }
}

/// The lanes of one device.
#[derive(Default)]
pub(crate) struct Lanes {
    idle: Mutex<Vec<&'static Lane>>,
    made: AtomicUsize,
}

impl Lanes {
    fn take(&self, context: &Context) -> Result<&'static Lane> {
        if let Some(lane) = self.idle.lock().pop() {
            return Ok(lane);
        }
        let (stream, (arguments, environments)) = (context.stream()?, Default::default());
        let work = Work { stream, owes_download: false, kernel: None, arguments, environments };
        self.made.fetch_add(1, Ordering::Relaxed);
        Ok(Box::leak(Box::new(Lane { work: Mutex::new(work), laps: AtomicU64::new(0) })))
    }

    /// Whether two constructs have ever been under way at once.
    pub(crate) fn are_shared(&self) -> bool {
        self.made.load(Ordering::Relaxed) > 1
    }

    /// Takes back the lane in `info` if its work has finished. One that failed is not used again.
    fn settle(&self, context: &Context, info: &mut AsyncInfo, waits: bool) -> Result<()> {
        let Some(lane) = info.queue.take() else { return Ok(()) };
        let mut work = lane.work.lock();
        if !work.advance(waits)? {
            info.queue = Some(lane);
            return Ok(());
        }
        lane.laps.fetch_add(1, Ordering::Release);
        // SAFETY: the work that used it has finished.
        work.environments.drain(..).for_each(|(memory, _)| unsafe { context.release(memory) });
        drop(work);
        self.idle.lock().push(lane);
        Ok(())
    }
}

impl Plugin {
    /// Adds work to the construct's lane. With no `info`, it is done before this returns.
    #[inline]
    pub(crate) fn issue(
        &self,
        device: &Device,
        info: Option<&mut AsyncInfo>,
        add: impl FnOnce(&mut Work) -> Result<()>,
    ) -> Result<()> {
        let (context, lanes) = (device.context()?, self.lanes(device));
        let waits = info.is_none() || context.info().queues == QueueModel::Immediate;
        let mut own = AsyncInfo { queue: None };
        let info = info.unwrap_or(&mut own);
        let lane = *info.queue.insert(info.queue.map_or_else(|| lanes.take(context), Ok)?);
        let added = add(&mut lane.work.lock());
        if waits { added.and(lanes.settle(context, info, true)) } else { added }
    }

    /// Waits for the construct's work.
    pub(crate) fn finish(&self, device: &Device, info: &mut AsyncInfo) -> Result<()> {
        self.lanes(device).settle(device.context()?, info, true)
    }
}

export! {
    fn __tgt_rtl_synchronize(id: c_int, info: &mut AsyncInfo) -> c_int {
        status(id, |plugin, device| plugin.finish(device, info))
    }

    fn __tgt_rtl_query_async(id: c_int, info: &mut AsyncInfo) -> c_int {
        status(id, |plugin, device| plugin.lanes(device).settle(device.context()?, info, false))
    }
}
