//! Implements queues with CUDA streams.
//!
//! A typical region is a small upload, a launch and a small download. Those are fastest as one
//! graph (see `graph.rs`), but `submit` gets them one at a time. So a queue holds such commands
//! back in a *batch*. It issues the batch when the download arrives, when a command does not fit
//! the pattern, or when someone flushes, polls or waits.

use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::ffi::c_void;
use core::ptr::{self, NonNull};

use offramp_core::hal::{Address, Command, Direction, Queue, Rows, Signal};
use offramp_core::sync::Mutex;
use offramp_core::{Error, ErrorKind, Result, error};

use crate::context::PrimaryContext;
use crate::device::{CudaDevice, downcast};
use crate::driver::{Driver, call};
use crate::event::{CudaEvent, EventRecorder, EventState, Recording};
use crate::graph::{Parameters, Replay, Sequence, Transfer};
use crate::module::CudaKernel;
use crate::sys::{self, Handle, KernelNode};

/// A copy below this size joins the batch. A larger one is issued at once.
const GRAPH_COPY_LIMIT: usize = 32 << 10;

/// The commands that a queue is holding back: at most an upload, an event, a launch and a download,
/// in that order. It also has the rest of the queue's changing state, which shares its lock.
#[derive(Default)]
struct PendingBatch {
    upload: Option<Transfer>,
    event: Option<Arc<EventState>>,
    kernel: Option<NonNull<CudaKernel>>,
    parameters: Parameters,
    download: Option<Transfer>,
    /// Whether a kernel that may print has been launched since the stream was last found idle.
    may_have_printed: bool,
    /// Whether the context's `ActiveQueues` counts this queue.
    is_active: bool,
    /// Why a batch could not be issued. `submit` had accepted its commands, so the error stays here
    /// until a `flush`, `poll` or `wait` has reported it to the queue's owner.
    unreported_error: Option<Error>,
    /// The address of each argument, since the driver takes pointers to arguments.
    pointers: Vec<*mut c_void>,
}

// SAFETY: `kernel` points to a `Sync` type, and `pointers` only into this batch's own `parameters`.
unsafe impl Send for PendingBatch {}

impl PendingBatch {
    fn is_empty(&self) -> bool {
        self.upload.is_none() && self.kernel.is_none()
    }

    /// Adds `command` if it can be the batch's next step, and returns whether it did.
    fn try_add(&mut self, command: &Command<'_>) -> Result<bool> {
        match *command {
            Command::Copy { direction: Direction::Upload, to, from, size }
                if size < GRAPH_COPY_LIMIT && self.is_empty() =>
            {
                self.upload = Some(Transfer { host: from, device: to, size });
            }
            Command::Launch(launch) if self.kernel.is_none() => {
                let kernel: &CudaKernel = downcast(launch.kernel)?;
                kernel.prepare_launch(launch)?;
                let Parameters { arguments, groups, threads, shared_bytes } = &mut self.parameters;
                arguments.clear();
                arguments.extend_from_slice(launch.arguments);
                *groups = launch.groups;
                *threads = launch.threads;
                *shared_bytes = launch.shared_bytes;
                self.kernel = Some(kernel.into());
                self.may_have_printed |= kernel.prints();
            }
            Command::Copy { direction: Direction::Download, to, from, size }
                if size < GRAPH_COPY_LIMIT && self.kernel.is_some() =>
            {
                self.download = Some(Transfer { host: to, device: from, size });
            }
            _ => return Ok(false),
        }
        Ok(true)
    }
}

/// A queue. Its state is in an `Arc`, so that an event in its batch can refer back to it.
pub(crate) struct CudaQueue(Arc<QueueState>);

pub(crate) struct QueueState {
    this: Weak<Self>,
    context: Arc<PrimaryContext>,
    stream: Handle,
    batch: Mutex<PendingBatch>,
    /// The event on which `wait` sleeps. Whether `cuStreamSynchronize` sleeps or spins depends on
    /// the context's flags, which are the program's to set. An event has a flag of its own.
    wake_event: Mutex<Option<CudaEvent>>,
}

/// The unsafe methods here have the contract of [`Queue::submit`]. Those that take a `driver` also
/// need the queue's context to be current.
impl QueueState {
    /// Issues the commands in the batch, if there are any. If that fails they are lost, so every
    /// later call fails too, until the queue's owner has been told.
    fn issue_batch(&self, batch: &mut PendingBatch) -> Result<()> {
        if let Some(error) = &batch.unreported_error {
            return Err(error.clone());
        }
        if batch.is_empty() {
            return Ok(());
        }
        let event = batch.event.take();
        let issued = self.issue_commands(batch, event.as_ref());
        batch.unreported_error = issued.clone().err();
        if let Some(event) = event {
            *event.recording.lock() =
                issued.clone().map_or_else(Recording::Failed, |()| Recording::Issued);
        }
        issued
    }

    /// Issues the batch on behalf of the queue's owner. An error counts as reported once this has
    /// returned it.
    fn issue_batch_and_report(&self, batch: &mut PendingBatch) -> Result<()> {
        self.issue_batch(batch).inspect_err(|_| batch.unreported_error = None)
    }

    /// Empties the batch into the stream: as one graph if there is one for it, or else call by
    /// call.
    fn issue_commands(
        &self,
        batch: &mut PendingBatch,
        event: Option<&Arc<EventState>>,
    ) -> Result<()> {
        let upload = batch.upload.take();
        let kernel = batch.kernel.take();
        let download = batch.download.take();
        let driver = &*self.context.make_current()?;
        let was_idle = kernel.is_some() && !core::mem::replace(&mut batch.is_active, true);
        if was_idle {
            self.context.active_queues.begin();
        }
        // SAFETY: the caller of `submit` keeps each command's kernel and memory alive until the
        // command has finished. The context is current.
        unsafe {
            let launch = kernel.map(|kernel| {
                let Parameters { arguments, groups, threads, shared_bytes } = &mut batch.parameters;
                batch.pointers.clear();
                batch.pointers.extend(arguments.iter_mut().map(|word| ptr::from_mut(word).cast()));
                let node = KernelNode {
                    function: kernel.as_ref().function,
                    groups: *groups,
                    threads: *threads,
                    shared_bytes: *shared_bytes,
                    parameters: batch.pointers.as_mut_ptr(),
                    extra: ptr::null_mut(),
                };
                // For a kernel with no arguments, pass null. The driver checks the pointer even
                // though it reads nothing, and an empty vector's pointer is dangling.
                let parameters = if arguments.is_empty() { node.extra } else { node.parameters };
                (kernel.as_ref(), KernelNode { parameters, ..node })
            });
            if let (Some((kernel, node)), Some(graphs)) = (&launch, &driver.graphs)
                && self.context.use_graphs
                && kernel.graph_cache.is_hot()
            {
                let handle = event.map(|event| event.handle);
                let sequence = Sequence { stream: self.stream, upload, event: handle, download };
                let replay =
                    Replay { sequence, event, parameters: &batch.parameters, node, was_idle };
                if kernel.graph_cache.replay(&self.context, graphs, &replay)? {
                    return Ok(());
                }
            }
            if let Some(Transfer { host, device, size }) = upload {
                self.copy(driver, Direction::Upload, device, host, size)?;
            }
            if let Some(event) = event {
                call!(driver.cuEventRecord(event.handle, self.stream))?;
            }
            if let Some((_, node)) = launch {
                let [x, y, z] = node.groups;
                let [tx, ty, tz] = node.threads;
                let KernelNode { function, shared_bytes, parameters, extra, .. } = node;
                call!(driver.cuLaunchKernel(
                    function,
                    x,
                    y,
                    z,
                    tx,
                    ty,
                    tz,
                    shared_bytes,
                    self.stream,
                    parameters,
                    extra,
                ))?;
            }
            if let Some(Transfer { host, device, size }) = download {
                self.copy(driver, Direction::Download, host, device, size)?;
            }
        }
        Ok(())
    }

    unsafe fn copy(
        &self,
        driver: &Driver,
        direction: Direction,
        to: Address,
        from: Address,
        size: usize,
    ) -> Result<()> {
        let stream = self.stream;
        // SAFETY: the caller keeps both ranges valid until the copy has finished.
        unsafe {
            match direction {
                Direction::Upload => call!(driver.cuMemcpyHtoDAsync_v2(to, from, size, stream)),
                Direction::Download => call!(driver.cuMemcpyDtoHAsync_v2(to, from, size, stream)),
                Direction::Within => call!(driver.cuMemcpyDtoDAsync_v2(to, from, size, stream)),
            }
        }
    }

    /// Issues a strided copy as one 2D copy if the driver takes it, and otherwise row by row.
    unsafe fn copy_rows(
        &self,
        driver: &Driver,
        direction: Direction,
        [to, from]: [Address; 2],
        size: usize,
        rows: Rows,
    ) -> Result<()> {
        let side = |on_host: bool, address: Address, pitch: usize| {
            let side = sys::Side2d { pitch, ..<_>::default() };
            match on_host {
                true => sys::Side2d { memory: sys::MEMORY_HOST, host: address, ..side },
                false => sys::Side2d { memory: sys::MEMORY_DEVICE, device: address, ..side },
            }
        };
        let copy = sys::Copy2d {
            from: side(direction == Direction::Upload, from, rows.from_pitch),
            to: side(direction == Direction::Download, to, rows.to_pitch),
            width: size,
            height: rows.count,
        };
        // SAFETY: the caller keeps every row valid on both sides until the copy has finished.
        unsafe {
            match call!(driver.cuMemcpy2DAsync_v2(&copy, self.stream)) {
                // The driver may refuse pitches that it did not choose itself, and a last row
                // whose pitch reaches past the allocation.
                Err(error) if error.kind() == ErrorKind::InvalidArgument => (0..rows.count)
                    .try_for_each(|row| {
                        let to = to + (row * rows.to_pitch) as u64;
                        let from = from + (row * rows.from_pitch) as u64;
                        self.copy(driver, direction, to, from, size)
                    }),
                result => result,
            }
        }
    }

    /// Issues a command that cannot join a batch. The batch has been issued already.
    unsafe fn issue_directly(&self, command: &Command<'_>) -> Result<()> {
        if matches!(command, Command::Marker) {
            return Ok(());
        }
        let driver = &*self.context.make_current()?;
        // SAFETY: the caller keeps the command's memory valid until the command has finished, and
        // the context is current.
        unsafe {
            match *command {
                Command::Copy { direction, to, from, size } => {
                    self.copy(driver, direction, to, from, size)
                }
                Command::CopyRows { direction, to, from, size, rows } => {
                    self.copy_rows(driver, direction, [to, from], size, rows)
                }
                Command::CopyFromPeer { to, peer, from, size } => {
                    let source = &downcast::<CudaDevice>(peer)?.context;
                    self.context.enable_peer_access(source);
                    let here = self.context.handle;
                    let there = source.handle;
                    call!(driver.cuMemcpyPeerAsync(to, here, from, there, size, self.stream))
                }
                Command::Fill { to, value, size } => {
                    call!(driver.cuMemsetD8Async(to, value, size, self.stream))
                }
                _ => Err(error!(Unsupported, "the CUDA back end does not know this command")),
            }
        }
    }
}

// SAFETY: a CUDA stream runs commands in order, and the driver says when they have finished.
unsafe impl Queue for CudaQueue {
    unsafe fn submit(
        &self,
        command: &Command<'_>,
        after: &[&dyn Signal],
        done: Option<&dyn Signal>,
    ) -> Result<()> {
        let queue = &*self.0;
        for &signal in after {
            let event = downcast::<CudaEvent>(signal)?.recorded_handle()?;
            queue.issue_batch(&mut queue.batch.lock())?;
            let driver = queue.context.make_current()?;
            // SAFETY: `self` keeps the stream alive, and the caller the event.
            unsafe { call!(driver.cuStreamWaitEvent(queue.stream, event, 0)) }?;
        }
        let batch = &mut *queue.batch.lock();
        let done = done.map(|done| downcast::<CudaEvent>(done)).transpose()?;
        // An event right after the upload joins the batch, so that it does not rule out a graph.
        if let (Command::Marker, Some(CudaEvent(event))) = (command, done)
            && batch.upload.is_some()
            && batch.event.is_none()
            && batch.kernel.is_none()
        {
            *event.recording.lock() = Recording::Deferred(queue.this.clone());
            batch.event = Some(Arc::clone(event));
            return Ok(());
        }
        if batch.unreported_error.is_some() || !batch.try_add(command)? {
            queue.issue_batch(batch)?;
            if !batch.try_add(command)? {
                // SAFETY: our caller makes the same promise about the command.
                unsafe { queue.issue_directly(command) }?;
            }
        }
        // A download completes the batch. `done` must be recorded after it, so it cannot wait
        // either.
        if batch.download.is_some() || done.is_some() {
            queue.issue_batch(batch)?;
        }
        let Some(CudaEvent(event)) = done else { return Ok(()) };
        let driver = queue.context.make_current()?;
        *event.recording.lock() = Recording::Issued;
        // SAFETY: `self` keeps the stream alive, the caller keeps the event, and the context is
        // current.
        unsafe { call!(driver.cuEventRecord(event.handle, queue.stream)) }
    }

    fn flush(&self) -> Result<()> {
        self.0.issue_batch_and_report(&mut self.0.batch.lock())
    }

    fn poll(&self) -> Result<bool> {
        let QueueState { context, stream, batch, .. } = &*self.0;
        let driver = &context.driver;
        let batch = &mut *batch.lock();
        self.0.issue_batch_and_report(batch)?;
        let _relaxed = driver.relax_capture_mode();
        // SAFETY: `self` keeps the stream alive. These calls need no current context.
        unsafe {
            let idle = driver.check_ready("cuStreamQuery", (driver.cuStreamQuery)(*stream))?;
            if idle && core::mem::take(&mut batch.is_active) {
                context.active_queues.end();
            }
            // CUDA promises to flush a kernel's `printf` output on a synchronization, but not on a
            // query.
            if idle && core::mem::take(&mut batch.may_have_printed) {
                call!(driver.cuStreamSynchronize(*stream))?;
            }
            Ok(idle)
        }
    }

    fn wait(&self) -> Result<()> {
        self.flush()?;
        let QueueState { context, stream, wake_event, .. } = &*self.0;
        let driver = context.enter()?;
        let mut wake_event = wake_event.lock();
        let flags = sys::EVENT_BLOCKING_SYNC | sys::EVENT_DISABLE_TIMING;
        let CudaEvent(wake_event) = match &*wake_event {
            Some(wake_event) => wake_event,
            None => wake_event.insert(CudaEvent::new(context, flags)?),
        };
        // SAFETY: `self` keeps the stream and the event alive, and their context is current.
        unsafe {
            call!(driver.cuEventRecord(wake_event.handle, *stream))?;
            call!(driver.cuEventSynchronize(wake_event.handle))
        }
    }

    fn native(&self) -> usize {
        self.0.stream.0
    }
}

impl CudaQueue {
    pub(crate) fn new(context: &Arc<PrimaryContext>) -> Result<Self> {
        let driver = context.enter()?;
        let mut stream = Handle::default();
        // SAFETY: the driver writes only `stream`, which has the right type.
        unsafe { call!(driver.cuStreamCreate(&mut stream, sys::STREAM_NON_BLOCKING)) }?;
        Ok(Self(Arc::new_cyclic(|this| QueueState {
            this: this.clone(),
            context: Arc::clone(context),
            stream,
            batch: Mutex::default(),
            wake_event: Mutex::default(),
        })))
    }
}

impl EventRecorder for QueueState {
    fn record_now(&self) {
        // A failure is not lost: it is stored in the event, and kept for the queue's owner.
        let _ = self.issue_batch(&mut self.batch.lock());
    }
}

impl Drop for QueueState {
    fn drop(&mut self) {
        if self.batch.get_mut().is_active {
            self.context.active_queues.end();
        }
        // SAFETY: the handle is not used again, and the driver lets the stream's work finish.
        self.context.best_effort(|driver| unsafe { (driver.cuStreamDestroy_v2)(self.stream) });
    }
}
