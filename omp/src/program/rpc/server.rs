//! The thread that answers an image's calls while its kernels run.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ffi::c_void;
use core::sync::atomic::{AtomicU64, Ordering};
use core::time::Duration;

use offramp_core::platform::{self, Level};
use offramp_core::sync::{Backoff, Mutex};
use offramp_core::{ErrorKind, Result, Stream, Watch, error};
use offramp_rpc::{
    Fault, File, FileOp, Generation, Handlers, Host, LlvmCallback, Loan, PortState, Ports,
    StdioHost, UNHANDLED_OPCODE,
};

use super::Buffer;
use crate::program::abi::Loading;
use crate::program::heap::{Heaps, ServedHeap, default_size_for_llvm};

/// A kernel that makes a bad call makes it on every thread, so only the first few are reported.
const MAX_WARNINGS: u32 = 8;
/// The default size of the heap for an image that has only offramp's own client. offramp's C header
/// has no `malloc`, so few such images use their heap.
const SMALL_HEAP: usize = 8 << 20;

/// How long a callback may wait for a packet after a kernel has ended. The packets of a call follow
/// each other at once, but a callback may also do work of its own after its last answer.
const CALLBACK_PATIENCE: Duration = Duration::from_secs(5);

/// The handlers that the RPC server of every image in this process has, beside the built-in ones.
pub fn rpc_handlers() -> &'static Handlers {
    static HANDLERS: Handlers = Handlers::new();
    &HANDLERS
}

/// The callbacks that the program has added, oldest first.
static CALLBACKS: Mutex<Vec<LlvmCallback>> = Mutex::new(Vec::new());

/// Has each call from a client of LLVM 23 offered to `callback`, unless an older callback takes it.
/// Calls that no callback takes are served as usual.
///
/// # Safety
/// `callback` is sound to call with any such call, on any thread, for as long as kernels run.
pub unsafe fn add_rpc_callback(callback: LlvmCallback) {
    let mut callbacks = CALLBACKS.lock();
    if !callbacks.iter().any(|&known| core::ptr::fn_addr_eq(known, callback)) {
        callbacks.push(callback);
    }
}

/// Offers a call to each callback in turn.
///
/// # Safety
/// The arguments are those of an [`LlvmCallback`].
unsafe extern "C" fn run_callbacks(port: *mut c_void, lanes: u32) -> u32 {
    // The list is not locked during a callback, which may wait for the device or add another.
    let callbacks = (0..).map_while(|index| CALLBACKS.lock().get(index).copied());
    // SAFETY: the caller of `add_rpc_callback` vouched for each callback.
    let mut statuses = callbacks.map(|callback| unsafe { callback(port, lanes) });
    statuses.find(|&status| status != UNHANDLED_OPCODE).unwrap_or(UNHANDLED_OPCODE)
}

/// What the server's thread shares with the threads that launch kernels.
struct Shared {
    watch: Arc<Watch>,
    /// How many *sweeps* the thread has made. A sweep looks at every port once.
    sweeps: AtomicU64,
    /// The thread holds this lock while it is awake.
    worker: Mutex<Option<Worker>>,
    /// The worker refers to this, so it is dropped later.
    loan: Loan,
}

/// The handle of a server's thread, which runs until it is [stopped](Self::stop).
pub(super) struct Server {
    shared: Arc<Shared>,
    /// The ports whose calls are offered to the program's callbacks.
    callback_ports: Option<Ports<'static>>,
    heaps: Arc<Heaps>,
    spin: Duration,
}

impl Server {
    /// Starts a thread that serves the ports in `buffers` whenever the image's kernels are running.
    ///
    /// # Safety
    /// The buffers stay valid until [`stop`](Self::stop) has returned true, and the host functions
    /// that kernels name are sound to call.
    pub(super) unsafe fn start(buffers: &[Buffer], loading: &Loading<'_>) -> Result<Self> {
        let has_llvm_client = buffers.iter().any(Buffer::is_for_llvm);
        let size = if has_llvm_client { default_size_for_llvm(&loading.info) } else { SMALL_HEAP };
        let heap = ServedHeap::new(loading, size)?;
        let heaps = Heaps::of(&loading.memory.context);
        let shared = Arc::new(Shared {
            watch: Arc::clone(&loading.watch),
            sweeps: 0.into(),
            worker: Mutex::new(None),
            loan: Loan::default(),
        });
        // SAFETY: the caller keeps the buffers until the thread has stopped using them.
        let ports = |it: &Buffer| unsafe { Ports::from_raw(&it.layout, it.address as *mut u8) };
        let has_callbacks = |it: &&Buffer| it.layout.generation() == Generation::Llvm23;
        let callback_ports = buffers.iter().find(has_callbacks).map(ports);
        // SAFETY: the caller trusts the host calls, and the callbacks have been vouched for. The
        // servers become part of `shared`, which drops them before its loan.
        let (servers, host) = unsafe {
            let loan = &*core::ptr::from_ref(&shared.loan);
            let host = StdioHost::new(warning_logger()).with_host_calls();
            let mut servers: Vec<_> =
                buffers.iter().map(ports).map(offramp_rpc::Server::on_heap).collect();
            servers.iter_mut().for_each(|server| server.set_llvm_callback(run_callbacks, loan));
            (servers, host)
        };
        let host = host.with_heap(heap).with_handlers(rpc_handlers());
        let spin = Duration::from_micros(loading.settings.spin_microseconds.into());
        *shared.worker.lock() = Some(Worker { servers, host });
        let for_thread = Arc::clone(&shared);
        let body = move || {
            while for_thread.watch.wait_for_work() {
                if let Some(worker) = &mut *for_thread.worker.lock() {
                    worker.run(&for_thread, spin);
                }
            }
        };
        platform::current().spawn("offramp-rpc", Box::new(body))?;
        Ok(Self { shared, callback_ports, heaps, spin })
    }

    /// Calls `issue`, which adds a kernel to `stream`, and has that kernel's calls served. With
    /// `waits`, this returns only once the kernel has finished and its last call has been served.
    pub(super) fn serve(
        &self,
        stream: &mut dyn Stream,
        waits: bool,
        issue: impl FnOnce(&mut dyn Stream) -> Result<()>,
    ) -> Result<()> {
        let watch = &self.shared.watch;
        // A kernel that has died may hold its ports forever, so the image can make no more calls.
        watch.check().inspect_err(|_| watch.close())?;
        if watch.is_closed() {
            return Err(error!(DeviceFault, "an earlier kernel died while it could call the host"));
        }
        let served = watch.follow(stream, |stream| {
            issue(stream)?;
            if waits { stream.synchronize().and_then(|()| self.wait_for_sweep()) } else { Ok(()) }
        });
        if served.as_ref().is_err_and(|error| error.kind() == ErrorKind::DeviceFault) {
            watch.close();
        }
        if waits && served.is_ok() {
            self.heaps.shrink();
        }
        served
    }

    /// Waits until the thread has looked at every port since this was called.
    fn wait_for_sweep(&self) -> Result<()> {
        let Shared { sweeps, watch, .. } = &*self.shared;
        // The sweep that is under way may have passed a port already, so wait for the next one too.
        // The count is read by writing it. After a plain load, a processor with weak memory order
        // could let that next sweep miss what this thread has seen the kernel write.
        let enough = sweeps.fetch_add(0, Ordering::AcqRel) + 2;
        let is_done = || sweeps.load(Ordering::Acquire) >= enough || watch.is_closed();
        if self.wait_unless_stuck(CALLBACK_PATIENCE, is_done) {
            return Ok(());
        }
        Err(error!(
            DeviceFault,
            "the program's RPC callback has waited {} s for a packet from a kernel that has ended; \
             make the callback receive exactly the packets that the device sends",
            CALLBACK_PATIENCE.as_secs()
        ))
    }

    /// Waits until `is_done`, and returns true. Returns false instead once a callback has been
    /// waiting for one packet for longer than `patience`.
    fn wait_unless_stuck(&self, patience: Duration, is_done: impl Fn() -> bool) -> bool {
        let mut backoff = Backoff::new(self.spin);
        let mut waiting = None;
        while !is_done() {
            backoff.pause();
            let Some(ports) = &self.callback_ports else { continue };
            let now = platform::current().now();
            waiting = match (self.shared.loan.waiting_step(ports), waiting) {
                (Some(step), Some((same, since))) if step == same => Some((step, since)),
                (step, _) => step.map(|step| (step, now)),
            };
            if waiting.is_some_and(|(_, since)| now.saturating_sub(since) > patience) {
                return false;
            }
        }
        true
    }

    /// Stops the thread, and closes the files that kernels have opened. Returns false if the thread
    /// is left in a callback that waits for a dead kernel, and so still reads the ports.
    pub(super) fn stop(&self) -> bool {
        self.shared.watch.close();
        // The thread is not joined: during `dlclose` it may be waiting for the dynamic loader's
        // lock, which this thread holds.
        let drop_worker = || self.shared.worker.try_lock().map(|mut it| *it = None).is_some();
        self.wait_unless_stuck(CALLBACK_PATIENCE, drop_worker)
    }
}

/// The state of the server's thread.
///
/// That thread must not call the driver. The call could block behind another thread's wait for a
/// kernel, while that kernel waits for the server.
struct Worker {
    servers: Vec<offramp_rpc::Server<'static, Vec<PortState<Vec<u8>>>>>,
    host: StdioHost,
}

impl Worker {
    /// Serves calls until no kernel is running and no call is left.
    fn run(&mut self, shared: &Shared, spin: Duration) {
        let mut backoff = Backoff::new(spin);
        loop {
            // This is asked before the sweep, so that a whole sweep follows the end of the last
            // kernel.
            let busy = shared.watch.is_busy();
            let steps = self.sweep();
            shared.sweeps.fetch_add(1, Ordering::AcqRel);
            match steps {
                0 if busy => backoff.pause(),
                0 => return,
                _ => backoff = Backoff::new(spin),
            }
        }
    }

    /// Looks at every port once, and returns how many steps of calls it has served.
    fn sweep(&mut self) -> usize {
        let Self { servers, host } = self;
        servers.iter_mut().map(|it| it.poll(host).unwrap_or_else(|why| fatal(host, why))).sum()
    }
}

/// Ends the process after a call that can never be answered. Nothing else would stop the kernel
/// that is waiting for it.
fn fatal(host: &mut StdioHost, fault: Fault) -> ! {
    let _ = host.control(File::Handle(0), FileOp::Flush);
    platform::current().log(Level::Error, format_args!("{fault}"));
    let _ = host.exit(1);
    unreachable!("the stdio host's exit ends the process")
}

/// A function that logs the first [`MAX_WARNINGS`] calls that the server refuses.
fn warning_logger() -> impl FnMut(Fault) + Send {
    let mut left = MAX_WARNINGS;
    move |fault| {
        let Some(after) = left.checked_sub(1) else { return };
        left = after;
        let more = if left == 0 { "; later refusals are not reported" } else { "" };
        platform::current().log(Level::Warning, format_args!("{fault}{more}"));
    }
}
