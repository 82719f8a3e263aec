//! The streams that LLVM's constructs borrow, from their first operation until they are waited for.

use std::ffi::c_int;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use offramp_core::hal::{Address, QueueModel};
use offramp_core::stream::Piece;
use offramp_core::sync::Mutex;
use offramp_core::{Allocation, Context, Result, Stream};
use offramp_omp::{Device, Region};
use offramp_omp_abi::export;

use crate::events::Mark;
use crate::state::{Plugin, status};

/// The start of `__tgt_async_info`. LLVM takes a null queue to mean that all work has finished.
#[repr(C)]
pub(crate) struct AsyncInfo {
    pub(crate) queue: Option<&'static AsyncQueue>,
}

/// A stream that lasts for good, so that an event can name it.
pub(crate) struct AsyncQueue {
    /// Only another construct's wait for an event ever contends for this.
    pub(crate) work: Mutex<Work>,
    /// How often its work has finished.
    pub(crate) times_finished: AtomicU64,
    /// The addresses that its unfinished kernels were given. Apart from `work`, which a wait holds.
    pub(crate) kernel_addresses: Mutex<Vec<Address>>,
}

/// A copy that has yet to reach the host's memory.
pub(crate) struct Download {
    pub(crate) piece: Piece,
    /// The kernels of other lanes that were still using its bytes when it was issued.
    pub(crate) unfinished_kernels: Vec<Mark>,
}

pub(crate) struct Work {
    pub(crate) stream: Box<dyn Stream>,
    pub(crate) last_download: Option<Download>,
    /// The latest kernel, which a fault is put down to.
    pub(crate) kernel: Option<&'static Region>,
    pub(crate) arguments: Vec<u64>,
    /// The launch environments of unfinished kernels, on the device and on the host.
    pub(crate) environments: Vec<(Allocation, Vec<u64>)>,
}

impl Work {
    /// Waits, or else only polls, and says whether everything has finished.
    pub(crate) fn advance(&mut self, waits: bool) -> Result<bool> {
        let idle =
            if waits { self.stream.synchronize().map(|()| true) } else { self.stream.poll() };
        let idle = idle.map_err(|error| match self.kernel {
            Some(kernel) => kernel.add_kernel_name(error),
            None => error,
        })?;
        if idle {
            (self.last_download, self.kernel) = (None, None);
        }
        Ok(idle)
    }
}

/// The lanes of one device.
#[derive(Default)]
pub(crate) struct QueuePool {
    idle: Mutex<Vec<&'static AsyncQueue>>,
    all: Mutex<Vec<&'static AsyncQueue>>,
    shared: AtomicBool,
}

impl QueuePool {
    fn take(&self, context: &Context) -> Result<&'static AsyncQueue> {
        if let Some(queue) = self.idle.lock().pop() {
            return Ok(queue);
        }
        let (stream, (arguments, environments)) = (context.stream()?, Default::default());
        let work = Work { stream, last_download: None, kernel: None, arguments, environments };
        let (times_finished, kernel_addresses) = Default::default();
        let queue = Box::leak(Box::new(AsyncQueue {
            work: Mutex::new(work),
            times_finished,
            kernel_addresses,
        }));
        let mut all = self.all.lock();
        all.push(queue);
        self.shared.store(all.len() > 1, Ordering::Relaxed);
        Ok(queue)
    }

    /// Whether two constructs have ever been under way at once.
    pub(crate) fn has_had_concurrent_use(&self) -> bool {
        self.shared.load(Ordering::Relaxed)
    }

    /// The unfinished kernels, outside `own`, that were given an address among `bytes`.
    pub(crate) fn kernels_using(&self, bytes: Range<Address>, own: &AsyncQueue) -> Vec<Mark> {
        let mark = |&queue: &&'static AsyncQueue| {
            let kernel_addresses = queue.kernel_addresses.lock();
            kernel_addresses
                .iter()
                .any(|address| bytes.contains(address))
                .then(|| Mark::end_of(queue))
        };
        self.all
            .lock()
            .iter()
            .filter(|queue| !std::ptr::eq(**queue, own))
            .filter_map(mark)
            .collect()
    }

    /// Takes back the lane in `info` if its work has finished. One that failed is not used again.
    fn return_if_idle(&self, context: &Context, info: &mut AsyncInfo, waits: bool) -> Result<()> {
        let Some(queue) = info.queue.take() else { return Ok(()) };
        let mut work = queue.work.lock();
        if !work.advance(waits)? {
            info.queue = Some(queue);
            return Ok(());
        }
        queue.kernel_addresses.lock().clear();
        queue.times_finished.fetch_add(1, Ordering::Release);
        // SAFETY: the work that used it has finished.
        work.environments.drain(..).for_each(|(memory, _)| unsafe { context.release(memory) });
        drop(work);
        self.idle.lock().push(queue);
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
        add: impl FnOnce(&AsyncQueue, &mut Work) -> Result<()>,
    ) -> Result<()> {
        let (context, queues) = (device.context()?, self.queues(device));
        let waits = info.is_none() || context.info().queues == QueueModel::Immediate;
        let mut own = AsyncInfo { queue: None };
        let info = info.unwrap_or(&mut own);
        let queue = *info.queue.insert(info.queue.map_or_else(|| queues.take(context), Ok)?);
        let added = add(queue, &mut queue.work.lock());
        if waits { added.and(queues.return_if_idle(context, info, true)) } else { added }
    }

    /// Waits for the construct's work.
    pub(crate) fn finish(&self, device: &Device, info: &mut AsyncInfo) -> Result<()> {
        self.queues(device).return_if_idle(device.context()?, info, true)
    }
}

export! {
    fn __tgt_rtl_synchronize(id: c_int, info: &mut AsyncInfo) -> c_int {
        status(id, |plugin, device| plugin.finish(device, info))
    }

    fn __tgt_rtl_query_async(id: c_int, info: &mut AsyncInfo) -> c_int {
        status(id, |plugin, device| plugin.queues(device).return_if_idle(device.context()?, info, false))
    }
}
