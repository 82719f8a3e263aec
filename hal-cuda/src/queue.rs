//! CUDA streams as queues.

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

/// Copies below this are worth putting in a graph.
const GRAPH_COPY_LIMIT: usize = 32 << 10;

/// An upload, an event, a launch and a download, in that order, that may yet go as one graph.
#[derive(Default)]
struct PendingBatch {
    upload: Option<Transfer>,
    event: Option<Arc<EventState>>,
    kernel: Option<NonNull<CudaKernel>>,
    parameters: Parameters,
    download: Option<Transfer>,
    /// A kernel that may print has been launched since the stream was last found idle.
    may_have_printed: bool,
    /// The queue counts in the context's activity.
    is_active: bool,
    /// Commands that had been accepted were lost to this failure, and the owner has yet to hear.
    unreported_error: Option<Error>,
    /// The address of each argument, which is how the driver takes them.
    pointers: Vec<*mut c_void>,
}

// SAFETY: kernels are `Sync`, and the pointers are only into `parameters`.
unsafe impl Send for PendingBatch {}

impl PendingBatch {
    fn is_empty(&self) -> bool {
        self.upload.is_none() && self.kernel.is_none()
    }

    /// Takes `command` if it can be the next step of the sequence.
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

/// A queue that its held event can find.
pub(crate) struct CudaQueue(Arc<QueueState>);

pub(crate) struct QueueState {
    this: Weak<Self>,
    context: Arc<PrimaryContext>,
    stream: Handle,
    batch: Mutex<PendingBatch>,
    /// Wakes a sleeping waiter. The context's own way of waiting is not ours to set.
    wake_event: Mutex<Option<CudaEvent>>,
}

/// The private unsafe methods need work that is sound to run, and with a `driver` a current context.
impl QueueState {
    /// Issues whatever is held. A failure loses commands, so it stays until it has been reported.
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

    /// As [`issue_batch`](Self::issue_batch), for the owner of the queue.
    fn issue_batch_and_report(&self, batch: &mut PendingBatch) -> Result<()> {
        self.issue_batch(batch).inspect_err(|_| batch.unreported_error = None)
    }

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
        // SAFETY: `submit` was promised that kernels and memory outlive their commands.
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
                // The driver reads no argument of a kernel that has none, but checks the pointer.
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
        // SAFETY: the caller's promise.
        unsafe {
            match direction {
                Direction::Upload => {
                    call!(driver.cuMemcpyHtoDAsync_v2(to, from, size, self.stream))
                }
                Direction::Download => {
                    call!(driver.cuMemcpyDtoHAsync_v2(to, from, size, self.stream))
                }
                Direction::Within => {
                    call!(driver.cuMemcpyDtoDAsync_v2(to, from, size, self.stream))
                }
            }
        }
    }

    unsafe fn copy_rows(
        &self,
        driver: &Driver,
        direction: Direction,
        [to, from]: [Address; 2],
        size: usize,
        rows: Rows,
    ) -> Result<()> {
        let side = |on_host: bool, address: Address, pitch: usize| match on_host {
            true => {
                sys::Side2d { memory: sys::MEMORY_HOST, host: address, pitch, ..<_>::default() }
            }
            false => {
                sys::Side2d { memory: sys::MEMORY_DEVICE, device: address, pitch, ..<_>::default() }
            }
        };
        let copy = sys::Copy2d {
            from: side(direction == Direction::Upload, from, rows.from_pitch),
            to: side(direction == Direction::Download, to, rows.to_pitch),
            width: size,
            height: rows.count,
        };
        // SAFETY: the caller's promise.
        unsafe {
            match call!(driver.cuMemcpy2DAsync_v2(&copy, self.stream)) {
                // The driver may refuse pitches that it did not choose itself, and a last row
                // whose pitch reaches past the allocation.
                Err(error) if error.kind() == ErrorKind::InvalidArgument => (0..rows.count)
                    .try_for_each(|row| {
                        let to = to + (row * rows.to_pitch) as u64;
                        self.copy(
                            driver,
                            direction,
                            to,
                            from + (row * rows.from_pitch) as u64,
                            size,
                        )
                    }),
                result => result,
            }
        }
    }

    /// Hands the driver a command that is not to be held.
    unsafe fn issue_directly(&self, command: &Command<'_>) -> Result<()> {
        if matches!(command, Command::Marker) {
            return Ok(());
        }
        let driver = &*self.context.make_current()?;
        // SAFETY: the caller's promise.
        unsafe {
            match *command {
                Command::Copy { direction, to, from, size } => {
                    self.copy(driver, direction, to, from, size)
                }
                Command::CopyRows { direction, to, from, size, rows } => {
                    self.copy_rows(driver, direction, [to, from], size, rows)
                }
                Command::CopyFromPeer { to, peer, from, size } => {
                    let here = &self.context;
                    let there = &downcast::<CudaDevice>(peer)?.context;
                    here.enable_peer_access(there);
                    let stream = self.stream;
                    call!(driver.cuMemcpyPeerAsync(
                        to,
                        here.handle,
                        from,
                        there.handle,
                        size,
                        stream
                    ))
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
            // SAFETY: the stream and the event are alive.
            unsafe { call!(driver.cuStreamWaitEvent(queue.stream, event, 0)) }?;
        }
        let batch = &mut *queue.batch.lock();
        let done = done.map(|done| downcast::<CudaEvent>(done)).transpose()?;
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
                // SAFETY: the caller's promise.
                unsafe { queue.issue_directly(command) }?;
            }
        }
        if batch.download.is_some() || done.is_some() {
            queue.issue_batch(batch)?;
        }
        let Some(CudaEvent(event)) = done else { return Ok(()) };
        let driver = queue.context.make_current()?;
        *event.recording.lock() = Recording::Issued;
        // SAFETY: as for the wait.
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
        // SAFETY: the stream is alive, and supplies its own context.
        unsafe {
            let idle = driver.check_ready("cuStreamQuery", (driver.cuStreamQuery)(*stream))?;
            if idle && core::mem::take(&mut batch.is_active) {
                context.active_queues.end();
            }
            // The driver promises to write a kernel's output on a synchronization, not a query.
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
        // SAFETY: the stream and the event are alive, and their context is current.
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
        // SAFETY: the pointer is to a local of the right type.
        unsafe { call!(driver.cuStreamCreate(&mut stream, sys::STREAM_NON_BLOCKING)) }?;
        let context = Arc::clone(context);
        let batch = Mutex::default();
        let wake_event = Mutex::default();
        Ok(Self(Arc::new_cyclic(|this| QueueState {
            this: this.clone(),
            context,
            stream,
            batch,
            wake_event,
        })))
    }
}

impl EventRecorder for QueueState {
    fn record_now(&self) {
        // The event and the queue's owner each learn of a failure.
        let _ = self.issue_batch(&mut self.batch.lock());
    }
}

impl Drop for QueueState {
    fn drop(&mut self) {
        if self.batch.get_mut().is_active {
            self.context.active_queues.end();
        }
        // SAFETY: the handle is not used again; the driver lets queued work finish.
        self.context.best_effort(|driver| unsafe { (driver.cuStreamDestroy_v2)(self.stream) });
    }
}
