//! The queues on which LLVM's constructs put their work. A construct borrows one from its first
//! operation until LLVM has waited for it.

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

/// A stream, with the record of its unfinished work. It is never freed, so that a [`Mark`] can
/// refer to it at any time.
pub(crate) struct AsyncQueue {
    /// This lock is contended only when another construct waits for an event of this queue.
    work: Mutex<Work>,
    /// How many times the queue has finished all of its work and gone back to the pool.
    times_finished: AtomicU64,
    /// The addresses that were passed to its unfinished kernels. They have a lock of their own,
    /// because `work` stays locked during a wait for the device.
    pub(crate) kernel_addresses: Mutex<Vec<Address>>,
}

/// A download that has been issued and may not have finished.
pub(crate) struct Download {
    pub(crate) piece: Piece,
    /// The kernels on other queues that were still using these bytes when it was issued.
    pub(crate) unfinished_kernels: Vec<Mark>,
}

/// A queue's stream, and what has to be kept until the stream's work has finished.
pub(crate) struct Work {
    pub(crate) stream: Box<dyn Stream>,
    pub(crate) last_download: Option<Download>,
    /// The latest kernel. The message for a fault names it.
    pub(crate) kernel: Option<&'static Region>,
    /// The argument list of a launch. It is kept only so that its memory is reused.
    pub(crate) arguments: Vec<u64>,
    /// The scratch memory of each unfinished kernel, and the host's copy of its header.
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
        // SAFETY: `self.scratch` keeps both sides of the copy until the work has finished.
        unsafe { self.stream.upload(&[piece]) }.map(|()| address)
    }

    /// Records an event, and submits the work before it so that another thread can wait for it.
    fn record(&mut self) -> Result<Event> {
        let event = self.stream.record()?;
        self.stream.flush().map(|()| event)
    }

    /// Returns whether all the work has finished. With `waits`, it first waits for that.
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

/// The queues of one device.
#[derive(Default)]
pub(crate) struct QueuePool {
    idle: Mutex<Vec<&'static AsyncQueue>>,
    all: Mutex<Vec<&'static AsyncQueue>>,
    /// `all` has more than one queue. This can be read without the lock.
    has_several: AtomicBool,
}

impl QueuePool {
    /// An idle queue, or else a new one.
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

    /// The unfinished kernels that were passed an address within `bytes`, on queues other than
    /// `own`.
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

    /// Returns the construct's queue to the pool if its work has finished. With `waits`, it first
    /// waits for that. A queue that has failed is never used again.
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
        // SAFETY: the queue is idle, so the kernels that used the scratch memory have finished.
        work.scratch.drain(..).for_each(|(memory, _)| unsafe { context.release(memory) });
        drop(work);
        self.idle.lock().push(queue);
        Ok(())
    }
}

/// A point in a queue's work.
///
/// LLVM records an event after every new mapping and seldom waits for it, and a driver's event is
/// costly. So while a device has only ever had one construct at a time, a mark has no event. One is
/// recorded only when somebody waits for the mark.
#[derive(Clone)]
pub(crate) struct Mark {
    pub(crate) queue: &'static AsyncQueue,
    /// The queue's count when the mark was made. Once that has changed, the point has been passed.
    times_finished: u64,
    event: Option<Event>,
}

impl Mark {
    /// Marks the end of the queue's work, with an event if `record_now`. After a download it waits
    /// for the work instead, and returns `None`.
    pub(crate) fn new(queue: &'static AsyncQueue, record_now: bool) -> Result<Option<Self>> {
        let mut work = queue.work.lock();
        if let Some(download) = work.last_download.take() {
            drop(work);
            return complete_copy_back(queue, download).map(|()| None);
        }
        let event = record_now.then(|| work.record()).transpose()?;
        Ok(Some(Self { event, ..Self::end_of(queue) }))
    }

    /// The end of the work that the queue has now.
    fn end_of(queue: &'static AsyncQueue) -> Self {
        Self { queue, times_finished: queue.times_finished.load(Ordering::Relaxed), event: None }
    }

    pub(crate) fn is_passed(&self) -> bool {
        self.queue.times_finished.load(Ordering::Acquire) != self.times_finished
    }

    /// An event that completes no earlier than the marked point.
    pub(crate) fn into_event(self) -> Result<Event> {
        if let Some(event) = self.event {
            return Ok(event);
        }
        let mut work = self.queue.work.lock();
        if self.is_passed() { Ok(Event::default()) } else { work.record() }
    }
}

/// Waits until a download has brought the final data to the host.
///
/// LLVM records an event after a download only when that download ends a mapping. Another construct
/// may then upload the data again, so the event has to mean that the host has it.
///
/// LLVM drops a reference as soon as a kernel is issued. So another thread's kernel may still have
/// been writing the data during the download. In that case it is downloaded again after that
/// kernel.
fn complete_copy_back(queue: &AsyncQueue, download: Download) -> Result<()> {
    let is_stale = !download.unfinished_kernels.is_empty();
    download.unfinished_kernels.into_iter().try_for_each(|kernel| kernel.into_event()?.wait())?;
    let mut work = queue.work.lock();
    if is_stale {
        // SAFETY: LLVM keeps both sides of the copy valid until it has waited for the queue.
        unsafe { work.stream.download(&[download.piece]) }?;
    }
    work.advance(true).map(drop)
}
