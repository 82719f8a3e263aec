//! Submits commands. Launches and markers become packets in a ring, and copies go to the GPU's copy
//! engines.
//!
//! Streams share rings and engines, and either may run its commands strictly in order. A command
//! that is waiting can therefore hold up other streams' commands behind it. That cannot deadlock: a
//! command waits only for commands that were submitted before it, so the oldest unfinished command
//! is always free to run.

use alloc::sync::Arc;
use core::ptr::null;
use core::sync::atomic::{AtomicU64, Ordering};

use offramp_core::hal::{Address, Command, Direction, Launch, Queue, Signal};
use offramp_core::sync::Mutex;
use offramp_core::{Result, error};

use crate::code::AmdKernel;
use crate::device::AmdDevice;
use crate::engines::CopyEngines;
use crate::packet::{Dependencies, Packet};
use crate::ring::Ring;
use crate::signal::AmdSignal;
use crate::system::GpuState;
use crate::tracker::{PendingWork, Tracker};

/// One HSA queue, which several streams may share.
pub(crate) struct AmdQueue {
    producer: Mutex<Producer>,
    /// The address of the HSA queue.
    address: usize,
    /// The program can add packets of its own through `interop`. This many are known to have
    /// finished.
    foreign_finished: AtomicU64,
    tracker: Arc<Tracker>,
    engines: &'static CopyEngines,
}

/// What a thread must have to itself while it adds packets.
struct Producer {
    ring: Ring,
    /// Whether each unfinished packet in the ring depends on the one before it. If so, waiting for
    /// the last packet is the same as waiting for all of them.
    is_one_chain: bool,
}

/// The signals that a command still has to wait for.
#[derive(Default)]
struct WaitList<'a> {
    handles: Dependencies,
    last: Option<&'a AmdSignal>,
}

impl<'a> WaitList<'a> {
    /// Keeps those of `signals` that have not completed yet.
    fn of_pending(signals: &[&'a dyn Signal]) -> Result<Self> {
        let mut pending = Self::default();
        for &signal in signals {
            let signal = AmdSignal::of(signal)?;
            if signal.poll()? {
                continue;
            }
            match pending.handles.push(signal.handle()) {
                Ok(()) => pending.last = Some(signal),
                // A barrier packet cannot name this many signals, so wait on the host. Streams
                // never pass so many.
                Err(_) => while !signal.sleep()? {},
            }
        }
        Ok(pending)
    }

    /// The one signal to wait for, if there is exactly one.
    fn only(&self) -> Option<&'a AmdSignal> {
        self.last.filter(|_| self.handles.len() == 1)
    }
}

/// The unsafe methods here have the contract of [`Queue::submit`].
impl AmdQueue {
    pub(crate) fn new(tracker: &Arc<Tracker>, state: &'static GpuState, size: u32) -> Result<Self> {
        let ring = Ring::new(Arc::clone(tracker), &state.spare_queues, size)?;
        Ok(Self {
            address: ring.address(),
            foreign_finished: AtomicU64::new(0),
            producer: Mutex::new(Producer { ring, is_one_chain: true }),
            tracker: Arc::clone(tracker),
            engines: &state.engines,
        })
    }

    /// Writes a kernel's arguments, and adds the packet that runs it after the signals in `after`.
    unsafe fn launch(
        &self,
        launch: &Launch<'_>,
        after: WaitList<'_>,
        done: &AmdSignal,
    ) -> Result<()> {
        let kernel = AmdKernel::of(launch.kernel, self.tracker.gpu)?;
        let shape = kernel.layout.shape(launch)?;
        let size = kernel.layout.argument_bytes;
        let arguments = done.argument_buffer(size)?;
        // SAFETY: the buffer has `size` bytes. It belongs to `done`, which the caller promises is
        // not pending, so no launch is still reading it.
        let bytes = unsafe { core::slice::from_raw_parts_mut(arguments as *mut u8, size) };
        kernel.layout.write_arguments(bytes, launch, &shape, self.address as u64);
        let dispatch = Packet::dispatch(kernel.object, &shape, arguments, done.handle());

        let mut producer = self.producer.lock();
        let Producer { ring, is_one_chain } = &mut *producer;
        // There are two ways to wait for an earlier kernel. The barrier bit is cheaper than a
        // barrier packet, but it waits for everything in the ring, other streams' kernels included.
        // So use it only if all of that is work that this launch depends on anyway.
        let is_last = |signal: &AmdSignal| signal.position_matches(|it| ring.ends_with(it));
        let extends_chain = *is_one_chain && after.only().is_some_and(is_last);
        *is_one_chain = extends_chain || ring.is_idle();
        let packets: &[Packet] = if extends_chain {
            &[dispatch.after_all_earlier()]
        } else if after.handles.is_empty() {
            &[dispatch]
        } else {
            &[Packet::barrier(&after.handles, None), dispatch]
        };
        let kernel = Some(Arc::clone(&kernel.layout.name));
        let position = ring.next_position();
        done.mark_pending(PendingWork::Packet { position, kernel, after: after.handles });
        // SAFETY: the launch's shape has been checked, and the caller keeps the kernel, its memory
        // and the signals alive until it has finished.
        unsafe { ring.push(packets) }
    }

    /// Makes `done` complete once the signals in `after` have.
    unsafe fn submit_marker(&self, after: WaitList<'_>, done: &AmdSignal) -> Result<()> {
        if after.handles.is_empty() {
            done.mark_complete();
            return Ok(());
        }
        let barrier = Packet::barrier(&after.handles, Some(done.handle()));
        // SAFETY: the packet names only `after` and `done`, which the caller keeps alive.
        unsafe { self.submit_barrier(barrier, after.handles, done) }
    }

    /// Adds a barrier packet that waits for `after` and then completes `done`.
    unsafe fn submit_barrier(
        &self,
        barrier: Packet,
        after: Dependencies,
        done: &AmdSignal,
    ) -> Result<()> {
        let mut producer = self.producer.lock();
        let Producer { ring, is_one_chain } = &mut *producer;
        *is_one_chain = ring.is_idle();
        let position = ring.next_position();
        done.mark_pending(PendingWork::Packet { position, kernel: None, after });
        // SAFETY: the caller keeps the packet's signals alive until it has finished.
        unsafe { ring.push(&[barrier]) }
    }

    /// Hands a copy to the copy engines. It starts once the signals in `after` have completed.
    unsafe fn copy(
        &self,
        direction: Direction,
        [to, from]: [Address; 2],
        size: usize,
        after: WaitList<'_>,
        done: &AmdSignal,
    ) -> Result<()> {
        // ROCr would accept an empty copy, but never complete its signal.
        if size == 0 {
            // SAFETY: the caller keeps the signals alive until `done` has completed.
            return unsafe { self.submit_marker(after, done) };
        }
        let count = after.handles.len() as u32;
        let list = if count == 0 { null() } else { after.handles.as_ptr() };
        let signal = done.handle();
        let Tracker { hsa, gpu, .. } = *self.tracker;
        // ROCr chooses the copy engine from these two agents.
        let (to_agent, from_agent) = match direction {
            Direction::Upload => (gpu.agent, gpu.host.agent),
            Direction::Download => (gpu.host.agent, gpu.agent),
            Direction::Within => (gpu.agent, gpu.agent),
        };
        self.engines.submit_when_room(&self.tracker, direction, || {
            done.mark_pending(PendingWork::Copy { size });
            // SAFETY: `list` points to `count` signals. The caller keeps them and both ranges valid
            // until the copy has finished, and has pinned any host memory.
            let submitted = unsafe {
                call!(
                    hsa,
                    hsa_amd_memory_async_copy(
                        to as _, to_agent, from as _, from_agent, size, count, list, signal
                    )
                )
            };
            submitted.map(|()| done.copy_handle()).map_err(|cause| {
                done.cancel();
                cause.context(format_args!("cannot copy {size} bytes"))
            })
        })
    }
}

// SAFETY: each command waits for its `after` signals, and the GPU completes `done` only when the
// command has finished.
unsafe impl Queue for AmdQueue {
    unsafe fn submit(
        &self,
        command: &Command<'_>,
        after: &[&dyn Signal],
        done: Option<&dyn Signal>,
    ) -> Result<()> {
        self.tracker.check()?;
        let done = done
            .ok_or_else(|| error!(InvalidArgument, "a command on a shared queue needs a signal"))
            .and_then(AmdSignal::of)?;
        let after = WaitList::of_pending(after)?;
        // SAFETY: each of these methods has the same contract as `submit`.
        unsafe {
            match *command {
                Command::Marker => self.submit_marker(after, done),
                Command::Launch(launch) => self.launch(launch, after, done),
                Command::Copy { direction, to, from, size } => {
                    self.copy(direction, [to, from], size, after, done)
                }
                Command::CopyFromPeer { to, peer, from, size } => {
                    AmdDevice::grant_peer_access(peer, from, self.tracker.gpu.agent)?;
                    // Name only this GPU as the copy's agent. Naming the peer would use the peer's
                    // engines. A fault on one GPU would then stall the other's copies, and nothing
                    // would report that.
                    self.copy(Direction::Within, [to, from], size, after, done)
                }
                _ => Err(error!(Unsupported, "an AMD GPU does not take this command")),
            }
        }
    }

    /// Waits for the packets that the program has added through `interop`.
    ///
    /// That takes a barrier packet, which waits for other streams' packets too. So it is skipped if
    /// the program has added nothing since the last wait.
    fn wait(&self) -> Result<()> {
        self.tracker.check()?;
        let added = self.producer.lock().ring.foreign_packets();
        if added <= self.foreign_finished.load(Ordering::Acquire) {
            return Ok(());
        }
        let done = AmdSignal::new(&self.tracker)?;
        let after = Dependencies::new();
        let barrier = Packet::barrier(&after, Some(done.handle())).after_all_earlier();
        // SAFETY: the packet names only `done`, which is never reused or destroyed while it is
        // pending.
        unsafe { self.submit_barrier(barrier, after, &done) }?;
        while !done.sleep()? {}
        self.foreign_finished.fetch_max(added, Ordering::Release);
        Ok(())
    }

    fn native(&self) -> usize {
        self.address
    }
}
