//! Implements queues with CUDA streams.
//!
//! A typical region is a small upload, a launch and a small download. Those are fastest as one
//! graph (see `graph.rs`), but `submit` gets them one at a time. So a queue holds such commands
//! back in a *batch*. It issues the batch when the download arrives, when a command does not fit
//! the pattern, or when someone flushes, polls or waits.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ffi::c_void;
use core::ptr::{self, NonNull};

use offramp_core::hal::{Command, Direction, Launch, Queue, Signal};
use offramp_core::sync::Mutex;
use offramp_core::{Error, Result, error};

use crate::context::PrimaryContext;
use crate::device::{CudaDevice, downcast};
use crate::driver::{call, get};
use crate::event::{CudaEvent, EventRecorder, EventState, Recording};
use crate::graph::{Parameters, Replay, Sequence};
use crate::module::CudaKernel;
use crate::sys::{self, Handle, KernelNode, Shape};
use crate::timer::{Timed, Timer};
use crate::transfer::Transfer;
use crate::upload::Upload;

/// A copy below this size joins the batch. A larger one is issued at once.
const GRAPH_COPY_LIMIT: usize = 32 << 10;

/// The commands that a queue is holding back: at most an upload, an event, a launch and a download,
/// in that order. It also has the rest of the queue's changing state, which shares its lock.
#[derive(Default)]
struct PendingBatch {
    upload: Option<Upload>,
    event: Option<Arc<EventState>>,
    kernel: Option<NonNull<CudaKernel>>,
    parameters: Parameters,
    download: Option<Transfer>,
    /// Whether a kernel that may print has been launched since the stream was last found idle.
    may_have_printed: bool,
    /// Whether the last command that was issued is a kernel.
    ends_with_kernel: bool,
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
            Command::Copy { direction, to, from, size } if size < GRAPH_COPY_LIMIT => {
                let copy = Some(Transfer { direction, to, from, size });
                match direction {
                    Direction::Upload if self.is_empty() => self.upload = copy.map(Upload::Copy),
                    Direction::Download if self.kernel.is_some() => self.download = copy,
                    _ => return Ok(false),
                }
            }
            Command::Scatter(scatter) if self.is_empty() => {
                self.upload = Some(Upload::Copies(scatter));
            }
            Command::Launch(launch) if self.kernel.is_none() => {
                let kernel: &CudaKernel = downcast(launch.kernel)?;
                kernel.prepare_launch(launch)?;
                let Launch { arguments, groups, threads, shared_bytes, .. } = *launch;
                self.parameters.set(arguments, Shape { groups, threads, shared_bytes });
                self.kernel = Some(kernel.into());
                self.may_have_printed |= kernel.prints;
            }
            _ => return Ok(false),
        }
        Ok(true)
    }
}

/// A queue. Its state is in an `Arc`, so that an event in its batch can refer back to it.
pub(crate) struct CudaQueue(Arc<QueueState>);

pub(crate) struct QueueState {
    context: Arc<PrimaryContext>,
    stream: Handle,
    batch: Mutex<PendingBatch>,
    /// The event on which `wait` sleeps. Whether `cuStreamSynchronize` sleeps or spins depends on
    /// the context's flags, which are the program's to set. An event has a flag of its own.
    wake_event: Mutex<Option<CudaEvent>>,
}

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
        let issued = self.issue_commands(batch, self.context.use_graphs);
        batch.unreported_error = issued.clone().err();
        if let Some(event) = batch.event.take() {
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

    /// Moves the batch's commands to the stream: as one graph if there is one for them, or else
    /// call by call. The event is recorded too, but stays in the batch for the caller to update.
    fn issue_commands(&self, batch: &mut PendingBatch, use_graphs: bool) -> Result<()> {
        let Self { ref context, stream, .. } = *self;
        let upload = batch.upload.take();
        let event = batch.event.as_ref();
        let kernel = batch.kernel.take();
        let download = batch.download.take();
        batch.ends_with_kernel = kernel.is_some() && download.is_none();
        let driver = &*context.make_current()?;
        let was_idle = kernel.is_some() && !core::mem::replace(&mut batch.is_active, true);
        if was_idle {
            context.active_queues.begin();
        }
        let upload = upload
            .map(|it| if kernel.is_some() { it.before_launch(context, was_idle) } else { it });
        // SAFETY: the caller of `submit` keeps each command's kernel and memory alive until the
        // command has finished. The context is current.
        unsafe {
            let launch = kernel.map(|kernel| kernel.as_ref()).map(|kernel| {
                let Parameters { arguments, shape } = &mut batch.parameters;
                batch.pointers.clear();
                batch.pointers.extend(arguments.iter_mut().map(|word| ptr::from_mut(word).cast()));
                (kernel, KernelNode::new(kernel.function, *shape, &mut batch.pointers))
            });
            if let (Some((kernel, node)), Some(graphs)) = (&launch, &driver.graphs)
                && use_graphs
                // Behind a running kernel, a launch gains nothing from reaching the GPU sooner.
                && (was_idle || upload.is_some() || download.is_some())
                && kernel.graph_cache.is_hot()
            {
                let sequence =
                    Sequence { stream, upload, event: event.map(|it| it.handle), download };
                let parameters = &batch.parameters;
                let replay =
                    Replay { context, graphs, sequence, event, parameters, node, was_idle };
                if kernel.graph_cache.replay(&replay)? {
                    return Ok(());
                }
            }
            if let Some(upload) = upload {
                upload.issue(driver, stream)?;
            }
            if let Some(event) = event {
                call!(driver.cuEventRecord(event.handle, stream))?;
            }
            if let Some((_, node)) = &launch {
                driver.launch(node, stream)?;
            }
            download.map_or(Ok(()), |download| download.issue(driver, stream))
        }
    }

    /// Issues the batch, and then `command` by itself between the timer's events and `end`.
    ///
    /// # Safety
    /// The command and its signal, which has `timer` and `end`, meet the contract of
    /// [`Queue::submit`].
    #[cold]
    unsafe fn issue_timed(
        &self,
        batch: &mut PendingBatch,
        command: &Command<'_>,
        timer: &Timer,
        end: Handle,
    ) -> Result<()> {
        self.issue_batch(batch)?;
        let timed = match (command, core::mem::take(&mut batch.ends_with_kernel)) {
            (Command::Launch(_), true) => Timed::KernelAfterKernel,
            (Command::Launch(_), false) => Timed::KernelAfterCopy,
            _ => Timed::Copy,
        };
        let issue = || match batch.try_add(command)? {
            // A graph would add its own time to the command's.
            true => self.issue_commands(batch, false),
            // SAFETY: our caller makes the same promise about the command.
            false => unsafe { self.issue_directly(command) },
        };
        // SAFETY: `self` keeps the stream alive, and its owner keeps the signal.
        unsafe { timer.around(self.stream, end, timed, issue) }
    }

    /// Issues a command that cannot join a batch. The batch has been issued already.
    ///
    /// # Safety
    /// The command meets the contract of [`Queue::submit`].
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
                    Transfer { direction, to, from, size }.issue(driver, self.stream)
                }
                Command::CopyRows { direction, to, from, size, rows } => {
                    Transfer { direction, to, from, size }.issue_rows(rows, driver, self.stream)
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
        if let Some(CudaEvent(event)) = done
            && let Some(timer) = &event.timer
        {
            // SAFETY: our caller makes the same promise about the command and its signal.
            return unsafe { queue.issue_timed(batch, command, timer, event.handle) };
        }
        // An event right after the upload joins the batch, so that it does not rule out a graph.
        if let (Command::Marker, Some(CudaEvent(event))) = (command, done)
            && batch.upload.is_some()
            && batch.event.is_none()
            && batch.kernel.is_none()
        {
            *event.recording.lock() = Recording::Deferred(Arc::<QueueState>::downgrade(&self.0));
            batch.event = Some(Arc::clone(event));
            return Ok(());
        }
        if batch.unreported_error.is_some() || !batch.try_add(command)? {
            queue.issue_batch(batch)?;
            if !batch.try_add(command)? {
                batch.ends_with_kernel &= matches!(command, Command::Marker);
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
            None => wake_event.insert(CudaEvent::new(context, flags, None)?),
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
        // SAFETY: the driver writes only the result.
        let stream = unsafe { get!(driver.cuStreamCreate(_, sys::STREAM_NON_BLOCKING)) }?;
        let context = Arc::clone(context);
        let batch = Mutex::default();
        Ok(Self(Arc::new(QueueState { context, stream, batch, wake_event: Mutex::default() })))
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
