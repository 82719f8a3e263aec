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
use crate::packet::{Dependencies, Packet};
use crate::ring::Ring;
use crate::signal::AmdSignal;
use crate::system::GpuState;
use crate::tracker::{PendingWork, Tracker};

/// One HSA queue, which several streams may share.
pub(crate) struct AmdQueue {
    ring: Mutex<Ring>,
    /// The address of the HSA queue.
    address: usize,
    /// The program can add packets of its own through `interop`. This many are known to have
    /// finished.
    foreign_finished: AtomicU64,
    tracker: Arc<Tracker>,
    state: &'static GpuState,
}

/// The signals of one command.
struct Signals<'a> {
    /// Those that the command still has to wait for.
    after: Dependencies,
    /// The last of those.
    last: Option<&'a AmdSignal>,
    /// The one that the command completes.
    done: &'a AmdSignal,
}

impl<'a> Signals<'a> {
    /// Keeps those of `after` that have not completed yet.
    fn new(after: &[&'a dyn Signal], done: &'a AmdSignal) -> Result<Self> {
        let mut signals = Self { after: Dependencies::new(), last: None, done };
        for &signal in after {
            let signal = AmdSignal::of(signal)?;
            if signal.poll()? {
                continue;
            }
            match signals.after.push(signal.handle()) {
                Ok(()) => signals.last = Some(signal),
                // A barrier packet cannot name this many signals, so wait on the host. Streams
                // never pass so many.
                Err(_) => while !signal.sleep()? {},
            }
        }
        Ok(signals)
    }

    /// A barrier packet that waits for `after` and then completes `done`.
    fn barrier(&self) -> Packet {
        Packet::barrier(&self.after, Some(self.done.handle()))
    }
}

/// The unsafe methods here have the contract of [`Queue::submit`].
impl AmdQueue {
    pub(crate) fn new(device: &AmdDevice) -> Result<Self> {
        let mut ring =
            Ring::take_or_create(&device.tracker, &device.state.spare_rings, device.queue_size)?;
        if device.expects_timing {
            ring.enable_timing(&device.tracker)?;
        }
        Ok(Self {
            address: ring.queue.addr(),
            ring: Mutex::new(ring),
            foreign_finished: AtomicU64::new(0),
            tracker: Arc::clone(&device.tracker),
            state: device.state,
        })
    }

    /// Writes a kernel's arguments, and adds the packet that runs it.
    unsafe fn launch(&self, launch: &Launch<'_>, signals: Signals<'_>) -> Result<()> {
        let Signals { after, last, done } = signals;
        let AmdKernel { object, layout, .. } = AmdKernel::of(launch.kernel, self.tracker.gpu)?;
        let mut packet = layout.packet(launch)?;
        packet.kernel_object = *object;
        packet.completion_signal = done.handle();
        let size = layout.metadata.argument_bytes;
        packet.kernarg_address = done.argument_buffer(size)? as _;
        // SAFETY: the buffer has `size` bytes. It belongs to `done`, which the caller promises is
        // not pending, so no launch is still reading it.
        let bytes = unsafe { core::slice::from_raw_parts_mut(packet.kernarg_address.cast(), size) };
        layout.write_arguments(bytes, launch, &packet, self.address as u64);
        let dispatch = Packet::dispatch(packet);

        let mut ring = self.ring.lock();
        if done.is_timed() {
            ring.enable_timing(&self.tracker)?;
        }
        // There are two ways to wait for an earlier kernel. The barrier bit is cheaper than a
        // barrier packet, but it waits for everything in the ring, other streams' kernels included.
        // So use it only if all of that is work that this launch depends on anyway.
        let is_last = |signal: &AmdSignal| signal.position_matches(|it| ring.ends_with(it));
        let extends_chain = !ring.is_mixed && after.len() == 1 && last.is_some_and(is_last);
        ring.is_mixed = !extends_chain && !ring.is_idle();
        let packets: &[Packet] = if extends_chain {
            &[dispatch.after_all_earlier()]
        } else if after.is_empty() {
            &[dispatch]
        } else {
            &[Packet::barrier(&after, None), dispatch]
        };
        let kernel = Some(Arc::clone(&layout.name));
        done.mark_pending(PendingWork::Packet { position: ring.next_position(), kernel, after });
        // SAFETY: the launch's shape has been checked, and the caller keeps the kernel, its memory
        // and the signals alive until it has finished.
        unsafe { ring.push(&self.tracker, packets) }
    }

    /// Makes `done` complete once the signals in `after` have.
    unsafe fn submit_marker(&self, signals: Signals<'_>) -> Result<()> {
        if signals.after.is_empty() {
            signals.done.mark_complete();
            return Ok(());
        }
        // SAFETY: the packet names only these signals, which the caller keeps alive.
        unsafe { self.submit_barrier(signals.barrier(), signals) }
    }

    /// Adds a barrier packet that was made from `signals`.
    unsafe fn submit_barrier(&self, barrier: Packet, signals: Signals<'_>) -> Result<()> {
        let mut ring = self.ring.lock();
        ring.is_mixed = !ring.is_idle();
        let Signals { after, done, .. } = signals;
        let position = ring.next_position();
        done.mark_pending(PendingWork::Packet { position, kernel: None, after });
        // SAFETY: the caller keeps the packet's signals alive until it has finished.
        unsafe { ring.push(&self.tracker, &[barrier]) }
    }

    /// Hands a copy to the copy engines.
    unsafe fn copy(
        &self,
        direction: Direction,
        [to, from]: [Address; 2],
        size: usize,
        signals: Signals<'_>,
    ) -> Result<()> {
        // ROCr would accept an empty copy, but never complete its signal.
        if size == 0 {
            // SAFETY: the caller keeps the signals alive until the command has finished.
            return unsafe { self.submit_marker(signals) };
        }
        let Signals { after, done, .. } = signals;
        let count = after.len() as u32;
        let list = if count == 0 { null() } else { after.as_ptr() };
        let signal = done.handle();
        let Tracker { hsa, gpu, .. } = *self.tracker;
        // ROCr chooses the copy engine from these two agents.
        let (to_agent, from_agent) = match direction {
            Direction::Upload => (gpu.agent, gpu.host.agent),
            Direction::Download => (gpu.host.agent, gpu.agent),
            Direction::Within => (gpu.agent, gpu.agent),
        };
        self.state.engines.submit_when_room(&self.tracker, direction, || {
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
        let signals = Signals::new(after, done)?;
        // SAFETY: each of these methods has the same contract as `submit`.
        unsafe {
            match *command {
                Command::Marker => self.submit_marker(signals),
                Command::Launch(launch) => self.launch(launch, signals),
                Command::Copy { direction, to, from, size } => {
                    self.copy(direction, [to, from], size, signals)
                }
                Command::CopyFromPeer { to, peer, from, size } => {
                    AmdDevice::grant_peer_access(peer, from, self.tracker.gpu.agent)?;
                    // Name only this GPU as the copy's agent. Naming the peer would use the peer's
                    // engines. A fault on one GPU would then stall the other's copies, and nothing
                    // would report that.
                    self.copy(Direction::Within, [to, from], size, signals)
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
        let added = self.ring.lock().foreign_packets(&self.tracker);
        if added <= self.foreign_finished.load(Ordering::Acquire) {
            return Ok(());
        }
        let done = AmdSignal::new(&self.tracker)?;
        let signals = Signals::new(&[], &done)?;
        // SAFETY: the packet names only `done`, which is never reused or destroyed while it is
        // pending.
        unsafe { self.submit_barrier(signals.barrier().after_all_earlier(), signals) }?;
        while !done.sleep()? {}
        self.foreign_finished.fetch_max(added, Ordering::Release);
        Ok(())
    }

    fn native(&self) -> usize {
        self.address
    }
}

impl Drop for AmdQueue {
    fn drop(&mut self) {
        self.state.spare_rings.lock().push(self.ring.get_mut().clone());
    }
}
