//! The copy engines: three for each GPU, served by one thread.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::config::CONFIG;
use crate::counts;
use crate::memory::Region;
use crate::signal::{Origin, Signals, Watcher};
use crate::state::{self, Guard, State, Worker};
use crate::topology::Agent;

/// How long a lazy copy waits for someone to need it.
const LONGEST_LAZINESS: Duration = Duration::from_secs(1);

/// The packets in each of the queues on which ROCr runs its copy kernels.
const BLIT_PACKETS: usize = 64;

/// One of those queues.
#[derive(Clone, Copy, PartialEq, Eq)]
enum BlitQueue {
    Uploads,
    /// The loader uses it too.
    Utility,
}

/// One end of a copy, as the caller names it.
#[derive(Clone, Copy)]
pub(crate) struct End {
    pub(crate) address: u64,
    pub(crate) agent: Agent,
}

struct Transfer {
    /// The destination, then the source.
    ends: [(Region, u64); 2],
    size: u64,
    /// Those not yet seen at 0.
    dependencies: Vec<u64>,
    completion: u64,
    held_until: Option<Instant>,
    /// HSA promises no order, yet a real engine keeps one, so some copies block those behind them.
    blocks_engine: bool,
    /// None on an SDMA engine, whose ring holds thousands.
    queue: Option<BlitQueue>,
    fails: bool,
    is_profiled: bool,
}

#[derive(Default)]
pub(crate) struct Engines {
    /// To the device, to the host, and between devices.
    waiting: [VecDeque<Transfer>; 3],
    /// The bases of the regions that are being copied now.
    running: Option<[u64; 2]>,
    /// Copies that are submitted from now on get times.
    pub(crate) are_profiled: bool,
}

impl Engines {
    pub(crate) fn use_memory(&self, base: u64) -> bool {
        let waiting = self.waiting.iter().flatten().map(Transfer::bases);
        waiting.chain(self.running).any(|bases| bases.contains(&base))
    }

    fn packets_in(&self, queue: BlitQueue) -> usize {
        let copies = self.waiting.iter().flatten().filter(|copy| copy.queue == Some(queue));
        copies.map(|copy| packets_for(&copy.dependencies)).sum()
    }

    pub(crate) fn pending(&self) -> usize {
        self.waiting.iter().map(VecDeque::len).sum::<usize>() + usize::from(self.running.is_some())
    }
}

impl Transfer {
    fn bases(&self) -> [u64; 2] {
        self.ends.each_ref().map(|(region, _)| region.base)
    }

    fn dependencies_are_met(&mut self, signals: &mut Signals, gpu: usize) -> bool {
        self.dependencies.retain(|&handle| {
            let origin = signals.observe(handle, Watcher::Copy { gpu }).map(|it| it.origin);
            if origin == Some(Origin::Packet { released: false }) {
                violation!("a copy depends on a kernel that had no system-scope release fence");
            }
            origin.is_none()
        });
        self.dependencies.is_empty()
    }
}

/// A dispatch, behind barriers of five signals each.
fn packets_for(dependencies: &[u64]) -> usize {
    1 + dependencies.len().div_ceil(5)
}

/// Blocks until `queue` holds at most `packets`. ROCr does, and never looks for a fault.
fn wait_for_queue(mut state: Guard, gpu: usize, queue: BlitQueue, packets: usize) -> Guard {
    while state.engines[gpu].packets_in(queue) > packets {
        if state.signals.after_fault {
            violation!("ROCr would wait for ever for its copy queue, which a fault has stopped");
        }
        drop(state);
        std::thread::sleep(Duration::from_micros(200));
        state = state::lock();
    }
    state
}

/// The loader copies an image on the utility queue, behind whatever is there.
pub(crate) fn wait_as_loader(state: Guard, gpu: usize) -> Guard {
    wait_for_queue(state, gpu, BlitQueue::Utility, 0)
}

pub(crate) fn submit(
    mut state: Guard,
    [to, from]: [End; 2],
    size: u64,
    dependencies: &[u64],
    completion: u64,
) {
    let (gpu, engine) = match (to.agent.gpu(), from.agent.gpu()) {
        (Some(gpu), None) => (gpu, 0),
        (Some(to), Some(from)) if to != from || size >= 1 << 20 => (from, 2),
        (_, from) => (from.unwrap_or(0), 1),
    };
    let queue = match engine {
        2 if to.agent == from.agent => Some(BlitQueue::Utility),
        _ if CONFIG.sdma => None,
        0 => Some(BlitQueue::Uploads),
        _ => Some(BlitQueue::Utility),
    };
    if let Some(queue) = queue {
        let room = BLIT_PACKETS.saturating_sub(packets_for(dependencies));
        state = wait_for_queue(state, gpu, queue, room);
    }
    let state = &mut *state;

    let ends = [(to, "a copy's destination"), (from, "a copy's source")].map(|(end, what)| {
        let region = state.memory.span(end.address, size, what);
        let mut gpus = [to.agent, from.agent].into_iter().filter_map(Agent::gpu).peekable();
        if gpus.peek().is_none() && !region.is_on_host() {
            violation!("{what} is device memory, but both agents are CPUs");
        }
        if let Some(gpu) = gpus.find(|&gpu| !region.gpus.contains(gpu)) {
            violation!("{what}: GPU {gpu} has no access grant for {:#x}", end.address);
        }
        (region.clone(), end.address)
    });
    let [target, source] = ends.each_ref().map(|(region, at)| region.backing_of(*at) as u64);
    if target.abs_diff(source) < size {
        violation!("a copy's source and destination overlap");
    }

    for &handle in dependencies {
        state.signals.watch(handle, Watcher::Copy { gpu });
    }
    if !state.signals.after_fault && state.signals.get(completion).has_dependent_copy() {
        violation!("a copy depends on a copy that was submitted later, which can deadlock");
    }
    let worker = Worker::CopyEngines(gpu);
    state.signals.promise(completion, worker);
    counts::COPIED_BYTES.add(size);
    let is_profiled = state.engines[gpu].are_profiled;
    state.engines[gpu].waiting[engine].push_back(Transfer {
        ends,
        size,
        dependencies: dependencies.to_vec(),
        completion,
        held_until: CONFIG
            .lazy_copies
            .then(|| Instant::now() + LONGEST_LAZINESS)
            .or_else(|| state.random.hold()),
        blocks_engine: !state.random.one_in(2),
        queue,
        fails: Some(counts::COPIES.add(1)) == CONFIG.failing_copy,
        is_profiled,
    });
    worker.wake();
}

/// Picks a copy that may run now, or else says when a held one is due.
fn take_ready(state: &mut State, gpu: usize) -> Result<Transfer, Option<Instant>> {
    let State { engines, signals, random, .. } = state;
    let (mut ready, mut due) = (Vec::new(), Vec::new());
    for (engine, waiting) in engines[gpu].waiting.iter_mut().enumerate() {
        for (position, copy) in waiting.iter_mut().enumerate() {
            copy.held_until
                .take_if(|at| *at <= Instant::now() || signals.is_awaited(copy.completion));
            due.extend(copy.held_until);
            if copy.held_until.is_none() && copy.dependencies_are_met(signals, gpu) {
                ready.push((engine, position));
            }
            if copy.blocks_engine {
                break;
            }
        }
    }
    if ready.is_empty() {
        return Err(due.into_iter().min());
    }
    let (engine, position) = ready[random.below(ready.len())];
    engines[gpu].waiting[engine].remove(position).ok_or(None)
}

pub(crate) fn run_engines(gpu: usize) {
    let worker = Worker::CopyEngines(gpu);
    let mut state = state::lock();
    loop {
        let copy = match take_ready(&mut state, gpu) {
            Ok(copy) => copy,
            Err(due) => {
                state = worker.sleep(state, due);
                continue;
            }
        };
        if copy.fails {
            state.signals.fail(copy.completion, worker);
            continue;
        }
        if !copy.ends.iter().all(|(region, _)| state.memory.is_live(region)) {
            violation!("memory was released while a copy still uses it");
        }
        if copy.is_profiled {
            state.signals.start_timing(copy.completion);
        }
        state.engines[gpu].running = Some(copy.bases());
        drop(state);
        let [target, source] = copy.ends.each_ref().map(|(region, at)| region.backing_of(*at));
        // SAFETY: `submit` checked both ranges, and their regions cannot be released meanwhile.
        unsafe { target.copy_from_nonoverlapping(source, copy.size as usize) };
        state = state::lock();
        state.engines[gpu].running = None;
        state.signals.complete(copy.completion, worker, Origin::Copy);
    }
}
