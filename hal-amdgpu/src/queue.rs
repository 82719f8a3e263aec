//! Commands: launches and markers become packets, and copies go to the copy engines.
//!
//! Streams share rings and engines, and both may run strictly in order, so a command that waits
//! holds up those behind it. That cannot deadlock: a command only waits for commands that were
//! submitted before it took its own place, so the oldest unfinished one is always free to run.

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

pub(crate) struct AmdQueue {
    producer: Mutex<Producer>,
    address: usize,
    /// How many of the program's own packets are known to have finished.
    foreign_finished: AtomicU64,
    tracker: Arc<Tracker>,
    engines: &'static CopyEngines,
}

struct Producer {
    ring: Ring,
    /// Each unfinished packet depends on the one before, so to wait for the last is to wait for all.
    is_one_chain: bool,
}

/// The signals that a command still has to wait for.
#[derive(Default)]
struct WaitList<'a> {
    handles: Dependencies,
    last: Option<&'a AmdSignal>,
}

impl<'a> WaitList<'a> {
    fn of_pending(signals: &[&'a dyn Signal]) -> Result<Self> {
        let mut pending = Self::default();
        for &signal in signals {
            let signal = AmdSignal::of(signal)?;
            if signal.poll()? {
                continue;
            }
            match pending.handles.push(signal.handle()) {
                Ok(()) => pending.last = Some(signal),
                // Streams never ask for more than a barrier packet holds.
                Err(_) => while !signal.sleep()? {},
            }
        }
        Ok(pending)
    }

    fn only(&self) -> Option<&'a AmdSignal> {
        self.last.filter(|_| self.handles.len() == 1)
    }
}

/// The private unsafe methods share the contract of [`Queue::submit`].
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

    unsafe fn launch(
        &self,
        launch: &Launch<'_>,
        after: WaitList<'_>,
        done: &AmdSignal,
    ) -> Result<()> {
        let kernel = AmdKernel::of(launch.kernel, self.tracker.gpu)?;
        let shape = kernel.layout.shape(launch)?;
        let size = kernel.layout.argument_bytes();
        let arguments = done.argument_buffer(size)?;
        // SAFETY: the buffer is that large, and free because its signal is not pending.
        let bytes = unsafe { core::slice::from_raw_parts_mut(arguments as *mut u8, size) };
        kernel.layout.write_arguments(bytes, launch, &shape, self.address as u64);
        let dispatch = Packet::dispatch(kernel.object, &shape, arguments, done.handle());

        let mut producer = self.producer.lock();
        let Producer { ring, is_one_chain } = &mut *producer;
        // The barrier bit is cheaper than a barrier packet, but also waits for other streams'
        // kernels. It is used when there are none.
        let extends_chain = *is_one_chain
            && after
                .only()
                .is_some_and(|signal| signal.position_matches(|position| ring.ends_with(position)));
        *is_one_chain = extends_chain || ring.is_idle();
        let packets: &[Packet] = if extends_chain {
            &[dispatch.after_all_earlier()]
        } else if after.handles.is_empty() {
            &[dispatch]
        } else {
            &[Packet::barrier(&after.handles, None), dispatch]
        };
        let kernel = Some(Arc::clone(kernel.layout.name()));
        done.mark_pending(PendingWork::Packet {
            position: ring.next_position(),
            kernel,
            after: after.handles,
        });
        // SAFETY: the caller's promise.
        unsafe { ring.push(packets) }
    }

    unsafe fn submit_marker(&self, after: WaitList<'_>, done: &AmdSignal) -> Result<()> {
        if after.handles.is_empty() {
            done.mark_complete();
            return Ok(());
        }
        let barrier = Packet::barrier(&after.handles, Some(done.handle()));
        // SAFETY: the caller's promise.
        unsafe { self.push_barrier(barrier, after.handles, done) }
    }

    unsafe fn push_barrier(
        &self,
        barrier: Packet,
        after: Dependencies,
        done: &AmdSignal,
    ) -> Result<()> {
        let mut producer = self.producer.lock();
        let Producer { ring, is_one_chain } = &mut *producer;
        *is_one_chain = ring.is_idle();
        done.mark_pending(PendingWork::Packet {
            position: ring.next_position(),
            kernel: None,
            after,
        });
        // SAFETY: the caller's promise.
        unsafe { ring.push(&[barrier]) }
    }

    unsafe fn copy(
        &self,
        direction: Direction,
        [to, from]: [Address; 2],
        size: usize,
        after: WaitList<'_>,
        done: &AmdSignal,
    ) -> Result<()> {
        // The runtime would accept it and never complete the signal.
        if size == 0 {
            // SAFETY: the caller's promise.
            return unsafe { self.submit_marker(after, done) };
        }
        let count = after.handles.len() as u32;
        let list = if count == 0 { null() } else { after.handles.as_ptr() };
        let to = to as _;
        let from = from as _;
        let signal = done.handle();
        let Tracker { hsa, gpu, .. } = *self.tracker;
        // The agents choose the engine.
        let (to_agent, from_agent) = match direction {
            Direction::Upload => (gpu.agent, gpu.host.agent),
            Direction::Download => (gpu.host.agent, gpu.agent),
            Direction::Within => (gpu.agent, gpu.agent),
        };
        self.engines.submit_when_room(&self.tracker, direction, || {
            done.mark_pending(PendingWork::Copy { size });
            // SAFETY: the caller's promise.
            let submitted = unsafe {
                call!(
                    hsa,
                    hsa_amd_memory_async_copy(
                        to, to_agent, from, from_agent, size, count, list, signal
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

// SAFETY: each command waits for its `after` signals, and the GPU completes `done` when it has finished.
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
        // SAFETY: the caller's promise.
        unsafe {
            match *command {
                Command::Marker => self.submit_marker(after, done),
                Command::Launch(launch) => self.launch(launch, after, done),
                Command::Copy { direction, to, from, size } => {
                    self.copy(direction, [to, from], size, after, done)
                }
                Command::CopyFromPeer { to, peer, from, size } => {
                    AmdDevice::grant_peer_access(peer, from, self.tracker.gpu.agent)?;
                    // Naming the peer would use its engines, and one GPU's fault would then stall
                    // the other's copies with nothing to report it.
                    self.copy(Direction::Within, [to, from], size, after, done)
                }
                _ => Err(error!(Unsupported, "an AMD GPU does not take this command")),
            }
        }
    }

    /// The barrier also waits for other streams' packets, so it is used only if the program has
    /// added some of its own.
    fn wait(&self) -> Result<()> {
        self.tracker.check()?;
        let added = self.producer.lock().ring.foreign_packets();
        if added <= self.foreign_finished.load(Ordering::Acquire) {
            return Ok(());
        }
        let done = AmdSignal::new(&self.tracker)?;
        let after = Dependencies::new();
        let barrier = Packet::barrier(&after, Some(done.handle())).after_all_earlier();
        // SAFETY: the packet names only `done`, which is not reused while it is pending.
        unsafe { self.push_barrier(barrier, after, &done) }?;
        while !done.sleep()? {}
        self.foreign_finished.fetch_max(added, Ordering::Release);
        Ok(())
    }

    fn native(&self) -> usize {
        self.address
    }
}
