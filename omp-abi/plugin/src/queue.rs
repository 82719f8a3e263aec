//! The streams that LLVM's constructs borrow, from their first operation until they are waited for.

use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use offramp_core::hal::{Address, QueueModel};
use offramp_core::stream::Piece;
use offramp_core::sync::Mutex;
use offramp_core::{Allocation, Context, Event, Result, Stream};
use offramp_omp::{Device, Region, Scratch};

/// The start of `__tgt_async_info`. LLVM takes a null queue to mean that all work has finished.
#[repr(C)]
pub(crate) struct AsyncInfo {
    pub(crate) queue: Option<&'static AsyncQueue>,
}

/// A stream that lasts for good, so that an event can name it.
pub(crate) struct AsyncQueue {
    /// Only another construct's wait for an event ever contends for this.
    work: Mutex<Work>,
    /// How often its work has finished.
    times_finished: AtomicU64,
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
    scratch: Vec<(Allocation, Vec<u64>)>,
}

impl Work {
    /// Allocates a launch's scratch memory, uploads its header, and returns the header's address.
    pub(crate) fn add_scratch(&mut self, context: &Context, scratch: Scratch) -> Result<Address> {
        const ALIGNMENT: usize = 256;
        let buffer_offset = scratch.header_size().next_multiple_of(ALIGNMENT);
        let memory = context.allocate(buffer_offset + scratch.buffer_size, ALIGNMENT)?;
        let address = memory.address();
        let mut words: Vec<u64> = scratch.header(address + buffer_offset as u64).collect();
        let piece = Piece::new(words.as_mut_ptr().cast(), address, size_of_val(&*words));
        self.scratch.push((memory, words));
        // SAFETY: the queue keeps both sides until its work has finished.
        unsafe { self.stream.upload(&[piece]) }.map(|()| address)
    }

    /// Waits, or else only polls, and says whether everything has finished.
    fn advance(&mut self, waits: bool) -> Result<bool> {
        let idle =
            if waits { self.stream.synchronize().map(|()| true) } else { self.stream.poll() };
        let idle = idle.map_err(|error| match self.kernel {
            Some(kernel) => kernel.add_kernel_name(error),
            None => error,
        })?;
        if idle {
            self.last_download = None;
            self.kernel = None;
        }
        Ok(idle)
    }
}

/// The lanes of one device.
#[derive(Default)]
pub(crate) struct QueuePool {
    idle: Mutex<Vec<&'static AsyncQueue>>,
    all: Mutex<Vec<&'static AsyncQueue>>,
    has_several: AtomicBool,
}

impl QueuePool {
    fn take(&self, context: &Context) -> Result<&'static AsyncQueue> {
        if let Some(queue) = self.idle.lock().pop() {
            return Ok(queue);
        }
        let work = Work {
            stream: context.stream()?,
            last_download: None,
            kernel: None,
            arguments: Vec::new(),
            scratch: Vec::new(),
        };
        let queue = Box::leak(Box::new(AsyncQueue {
            work: Mutex::new(work),
            times_finished: AtomicU64::new(0),
            kernel_addresses: Mutex::default(),
        }));
        let mut all = self.all.lock();
        all.push(queue);
        self.has_several.store(all.len() > 1, Ordering::Relaxed);
        Ok(queue)
    }

    /// Whether two constructs have ever been under way at once.
    pub(crate) fn has_had_concurrent_use(&self) -> bool {
        self.has_several.load(Ordering::Relaxed)
    }

    /// The unfinished kernels, outside `own`, that were given an address among `bytes`.
    pub(crate) fn kernels_using(&self, bytes: Range<Address>, own: &AsyncQueue) -> Vec<Mark> {
        let mark = |&queue: &&'static AsyncQueue| {
            let addresses = queue.kernel_addresses.lock();
            addresses.iter().any(|it| bytes.contains(it)).then(|| Mark::end_of(queue))
        };
        let all = self.all.lock();
        all.iter().filter(|queue| !ptr::eq(**queue, own)).filter_map(mark).collect()
    }

    /// Calls `add` to put work on the construct's queue, and gives the construct one if it has
    /// none. Without an `info` the call is synchronous, so this also waits for the work.
    #[inline]
    pub(crate) fn issue(
        &self,
        device: &Device,
        info: Option<&mut AsyncInfo>,
        add: impl FnOnce(&AsyncQueue, &mut Work) -> Result<()>,
    ) -> Result<()> {
        let context = device.context()?;
        let waits = info.is_none() || context.info().queues == QueueModel::Immediate;
        let mut own = AsyncInfo { queue: None };
        let info = info.unwrap_or(&mut own);
        let queue = *info.queue.insert(info.queue.map_or_else(|| self.take(context), Ok)?);
        let added = add(queue, &mut queue.work.lock());
        if waits { added.and(self.return_if_idle(context, info, true)) } else { added }
    }

    /// Takes back the lane in `info` if its work has finished. One that failed is not used again.
    pub(crate) fn return_if_idle(
        &self,
        context: &Context,
        info: &mut AsyncInfo,
        waits: bool,
    ) -> Result<()> {
        let Some(queue) = info.queue.take() else { return Ok(()) };
        let mut work = queue.work.lock();
        if !work.advance(waits)? {
            info.queue = Some(queue);
            return Ok(());
        }
        queue.kernel_addresses.lock().clear();
        queue.times_finished.fetch_add(1, Ordering::Release);
        // SAFETY: the work that used it has finished.
        work.scratch.drain(..).for_each(|(memory, _)| unsafe { context.release(memory) });
        drop(work);
        self.idle.lock().push(queue);
        Ok(())
    }
}

/// A point in a lane's work. LLVM marks one after every new mapping and seldom needs it, so while
/// a device serves one construct at a time, the driver is asked for an event only by who waits.
#[derive(Clone)]
pub(crate) struct Mark {
    pub(crate) queue: &'static AsyncQueue,
    times_finished: u64,
    event: Option<Event>,
}

impl Mark {
    pub(crate) fn new(queue: &'static AsyncQueue, record_now: bool) -> Result<Option<Self>> {
        let mut work = queue.work.lock();
        if let Some(download) = work.last_download.take() {
            drop(work);
            return complete_copy_back(queue, download).map(|()| None);
        }
        let event = record_now.then(|| work.stream.record()).transpose()?;
        if record_now {
            work.stream.flush()?;
        }
        Ok(Some(Self { event, ..Self::end_of(queue) }))
    }

    /// The end of the lane's present work.
    fn end_of(queue: &'static AsyncQueue) -> Self {
        Self { queue, times_finished: queue.times_finished.load(Ordering::Relaxed), event: None }
    }

    pub(crate) fn is_passed(&self) -> bool {
        self.queue.times_finished.load(Ordering::Acquire) != self.times_finished
    }

    /// An event that completes no earlier than the point.
    pub(crate) fn into_event(self) -> Result<Event> {
        if let Some(event) = self.event {
            return Ok(event);
        }
        let mut work = self.queue.work.lock();
        if self.is_passed() {
            return Ok(Event::default());
        }
        let event = work.stream.record()?;
        work.stream.flush().map(|()| event)
    }
}

/// LLVM marks an event after a download only when that ends a mapping. The event promises that the
/// host has the data, for another construct may then upload it again, so this waits.
///
/// LLVM gives up a reference as soon as a kernel is issued, so another thread's kernel may still have
/// been at work on the data. Then it is copied once more, after that kernel.
fn complete_copy_back(
    queue: &AsyncQueue,
    Download { piece, unfinished_kernels }: Download,
) -> Result<()> {
    let is_stale = !unfinished_kernels.is_empty();
    unfinished_kernels.into_iter().try_for_each(|kernel| kernel.into_event()?.wait())?;
    let mut work = queue.work.lock();
    if is_stale {
        // SAFETY: LLVM keeps both sides until it has waited for the lane.
        unsafe { work.stream.download(&[piece]) }?;
    }
    work.advance(true).map(drop)
}
