//! Replaying a hot launch, with the small copies around it, as one CUDA graph.
//!
//! A graph reaches the GPU sooner than the same work issued call by call, but costs as much to
//! build as some thirty launches save. So one is built only for a sequence that keeps coming back.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicU32, Ordering};

use offramp_core::Result;
use offramp_core::hal::Address;
use offramp_core::sync::Mutex;

use crate::context::PrimaryContext;
use crate::copy_kernel::CopyKernel;
use crate::driver::GraphFunctions;
use crate::event::EventState;
use crate::sys::{self, Handle, KernelNode};

/// Sightings after which a kernel is hot, and then after which a sequence gets its graph.
const HOT: u32 = 16;
const CACHE_ENTRIES: usize = 8;
/// Bytes from which a sequence copies by kernel, and the replays after which it is worth having the
/// driver compile that kernel.
const COPY_KERNEL_MIN_BYTES: usize = 2 << 10;
const COPY_KERNEL_MIN_REPLAYS: u32 = 1024;

/// A copy between pinned and device memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Transfer {
    pub(crate) host: Address,
    pub(crate) device: Address,
    pub(crate) size: usize,
}

/// What one graph fixes. The kernel's arguments and shape can change between replays.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Sequence {
    /// Replays of one graph do not overlap, so streams do not share one.
    pub(crate) stream: Handle,
    pub(crate) upload: Option<Transfer>,
    /// Recorded between the upload and the kernel.
    pub(crate) event: Option<Handle>,
    pub(crate) download: Option<Transfer>,
}

impl Sequence {
    fn copies(&self) -> impl Iterator<Item = Transfer> {
        self.upload.into_iter().chain(self.download)
    }
}

/// A kernel's arguments and shape.
#[derive(Default, PartialEq, Eq)]
pub(crate) struct Parameters {
    pub(crate) arguments: Vec<u64>,
    pub(crate) groups: [u32; 3],
    pub(crate) threads: [u32; 3],
    pub(crate) shared_bytes: u32,
}

impl Parameters {
    fn copy_from(&mut self, other: &Self) {
        self.arguments.clone_from(&other.arguments);
        self.groups = other.groups;
        self.threads = other.threads;
        self.shared_bytes = other.shared_bytes;
    }
}

/// One launch that may go as a graph.
pub(crate) struct Replay<'a> {
    pub(crate) sequence: Sequence,
    pub(crate) event: Option<&'a Arc<EventState>>,
    pub(crate) parameters: &'a Parameters,
    /// The driver's description of `parameters`.
    pub(crate) node: &'a KernelNode,
    /// The stream has no earlier kernel under way.
    pub(crate) was_idle: bool,
}

/// The graphs of one kernel.
#[derive(Default)]
pub(crate) struct GraphCache {
    launches: AtomicU32,
    entries: [Mutex<GraphCacheEntry>; CACHE_ENTRIES],
}

#[derive(Default)]
struct GraphCacheEntry {
    sequence: Sequence,
    /// Rises when the sequence comes and falls when another does, which takes over at zero.
    score: u32,
    replays: u32,
    /// The context's count of removed memory when the slot was filled.
    removals: u64,
    graph: Option<Box<Graph>>,
}

impl GraphCache {
    /// Counts a launch, and says whether the kernel has had enough to try graphs.
    pub(crate) fn is_hot(&self) -> bool {
        self.launches.load(Ordering::Relaxed) >= HOT
            || self.launches.fetch_add(1, Ordering::Relaxed) >= HOT
    }

    /// Issues the sequence as a graph. False means that nothing was issued.
    ///
    /// # Safety
    /// The context is current, and the work is sound to run.
    pub(crate) unsafe fn replay(
        &self,
        context: &Arc<PrimaryContext>,
        graphs: &GraphFunctions,
        replay: &Replay<'_>,
    ) -> Result<bool> {
        let &Replay { ref sequence, parameters, node, .. } = replay;
        let addresses = [sequence.upload, sequence.download].map(|t| t.map_or(0, |t| t.device));
        let hash = (sequence.stream.0 as u64 ^ addresses[0] ^ addresses[1].rotate_left(17))
            .wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let Some(mut entry) = self.entries[(hash >> 32) as usize % CACHE_ENTRIES].try_lock() else {
            return Ok(false);
        };
        let removals = if addresses == [0, 0] { 0 } else { context.memory.removals() };
        if entry.removals != removals {
            *entry =
                GraphCacheEntry { sequence: *sequence, removals, ..GraphCacheEntry::default() };
        }
        if entry.sequence == *sequence {
            entry.score = (entry.score + 1).min(2 * HOT);
        } else {
            match entry.score.checked_sub(1) {
                Some(score) => entry.score = score,
                None => {
                    *entry = GraphCacheEntry {
                        sequence: *sequence,
                        removals,
                        ..GraphCacheEntry::default()
                    }
                }
            }
            return Ok(false);
        }
        entry.replays = entry.replays.saturating_add(1);
        let wants_copy_kernel =
            sequence.copies().map(|copy| copy.size).sum::<usize>() >= COPY_KERNEL_MIN_BYTES;
        let mut use_copy_kernel_now = wants_copy_kernel && entry.replays == COPY_KERNEL_MIN_REPLAYS;
        if use_copy_kernel_now && context.copy_kernel(false).is_none() {
            let load = || context.active_queues.run_exclusive(1, || context.copy_kernel(true));
            // Loading would wait for running kernels, so it is tried again with the next replay.
            use_copy_kernel_now = replay.was_idle.then(load).flatten().is_some();
            entry.replays -= u32::from(!use_copy_kernel_now);
        }
        if use_copy_kernel_now || (entry.graph.is_none() && entry.score == HOT) {
            let copy_kernel = wants_copy_kernel.then(|| context.copy_kernel(false)).flatten();
            // SAFETY: the caller's promise.
            entry.graph = unsafe { Graph::build(context, graphs, replay, copy_kernel) };
        }
        let Some(graph) = &mut entry.graph else { return Ok(false) };
        // SAFETY: the graph is alive, and the caller vouches for the work.
        unsafe {
            if graph.parameters != *parameters {
                let update = graphs.cuGraphExecKernelNodeSetParams;
                if update(graph.executable, graph.kernel_node, node) != sys::SUCCESS {
                    entry.graph = None;
                    return Ok(false);
                }
                graph.parameters.copy_from(parameters);
            }
            let launch = || (graphs.cuGraphLaunch)(graph.executable, sequence.stream);
            context.driver.retrying("cuGraphLaunch", launch).map(|()| true)
        }
    }
}

struct Graph {
    context: Arc<PrimaryContext>,
    /// Kept because `kernel_node` belongs to it.
    definition: Handle,
    executable: Handle,
    kernel_node: Handle,
    parameters: Parameters,
    /// Kept so that its handle stays that of the same event.
    _event: Option<Arc<EventState>>,
}

impl Graph {
    /// `None` if the driver refuses or the memory is not ours, which only costs speed.
    ///
    /// # Safety
    /// As [`GraphCache::replay`].
    unsafe fn build(
        context: &Arc<PrimaryContext>,
        graphs: &GraphFunctions,
        replay: &Replay<'_>,
        copy_kernel: Option<CopyKernel>,
    ) -> Option<Box<Self>> {
        let &Replay { ref sequence, node: kernel, .. } = replay;
        let mut addresses = sequence.copies().flat_map(|copy| [copy.host, copy.device]);
        if !addresses.all(|at| context.memory.contains(at)) {
            return None;
        }
        let _guard = context.enter().ok()?;
        let ok = |status: sys::Status| (status == sys::SUCCESS).then_some(());
        let none = Handle::default();
        let mut graph = Box::new(Self {
            context: Arc::clone(context),
            definition: none,
            executable: none,
            kernel_node: none,
            parameters: Parameters::default(),
            _event: replay.event.cloned(),
        });
        // SAFETY: every pointer is to a live value of the right type, and each node's one
        // dependency, if it has any, is the node before it.
        unsafe {
            ok((graphs.cuGraphCreate)(&mut graph.definition, 0))?;
            let definition = graph.definition;
            let add_kernel = |after: Handle, kernel: &KernelNode| {
                let mut node = none;
                let count = usize::from(after != none);
                let add = graphs.cuGraphAddKernelNode;
                ok(add(&mut node, definition, &after, count, kernel)).map(|()| node)
            };
            let add_copy = |after: Handle, from: sys::Side3d, to: sys::Side3d, size: usize| {
                let [source, target] = [&from, &to].map(|side| side.host | side.device);
                let by_kernel = |copy_kernel: CopyKernel| {
                    copy_kernel.with_node(target, source, size, |kernel| add_kernel(after, kernel))
                };
                copy_kernel.and_then(by_kernel).unwrap_or_else(|| {
                    let mut node = none;
                    let count = usize::from(after != none);
                    let copy = sys::Copy3d { from, to, extent: [size, 1, 1] };
                    let add = graphs.cuGraphAddMemcpyNode;
                    ok(add(&mut node, definition, &after, count, &copy, context.handle))
                        .map(|()| node)
                })
            };
            let mut first = match sequence.upload.map(sides) {
                Some((host, device, size)) => add_copy(none, host, device, size)?,
                None => none,
            };
            if let Some(event) = sequence.event {
                let upload = first;
                let add = graphs.cuGraphAddEventRecordNode;
                ok(add(&mut first, definition, &upload, 1, event))?;
            }
            graph.kernel_node = add_kernel(first, kernel)?;
            if let Some((host, device, size)) = sequence.download.map(sides) {
                add_copy(graph.kernel_node, device, host, size)?;
            }
            ok((graphs.cuGraphInstantiateWithFlags)(&mut graph.executable, definition, 0))?;
        }
        Some(graph)
    }
}

/// The host's side, the device's side and the size.
fn sides(Transfer { host, device, size }: Transfer) -> (sys::Side3d, sys::Side3d, usize) {
    let flat = || sys::Side3d { pitch: size, height: 1, ..Default::default() };
    (
        sys::Side3d { memory: sys::MEMORY_HOST, host, ..flat() },
        sys::Side3d { memory: sys::MEMORY_DEVICE, device, ..flat() },
        size,
    )
}

impl Drop for Graph {
    fn drop(&mut self) {
        self.context.best_effort(|driver| {
            let Some(graphs) = &driver.graphs else { return };
            for (destroy, handle) in [
                (graphs.cuGraphExecDestroy, self.executable),
                (graphs.cuGraphDestroy, self.definition),
            ] {
                if handle != Handle::default() {
                    // SAFETY: the handle is not used again; a replay in flight still finishes.
                    unsafe { destroy(handle) };
                }
            }
        });
    }
}
