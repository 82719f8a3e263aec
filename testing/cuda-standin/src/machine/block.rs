//! A thread block: its warps, shared memory and barriers.

use super::Launch;
use super::access::{Globals, Scratch, Surroundings};
use super::warp::Warp;
use crate::memory::POISON;
use crate::ptx::WARP_SIZE;
use crate::status::{Result, Status};

/// How often each warp runs before the next block gets its turn.
const ROUNDS_PER_TURN: usize = 32;

pub(super) struct Block<'l> {
    launch: &'l Launch,
    index: u64,
    warps: Vec<Warp<'l>>,
    shared: [Scratch; 2],
}

impl<'l> Block<'l> {
    pub(super) fn new(launch: &'l Launch) -> Self {
        let warps =
            (0..launch.block_threads() as usize).step_by(WARP_SIZE).map(Warp::new).collect();
        let mut shared = <[Scratch; 2]>::default();
        shared[0].resize(launch.program.shared_size);
        shared[1].resize(launch.dynamic_shared as usize);
        Self { launch, index: 0, warps, shared }
    }

    /// Becomes block number `index` of the grid, at its start.
    pub(super) fn start(&mut self, index: u64) {
        self.index = index;
        self.shared.iter_mut().for_each(|memory| memory.bytes().fill(POISON));
        self.warps.iter_mut().for_each(|warp| warp.start(self.launch));
    }

    pub(super) fn is_finished(&self) -> bool {
        self.warps.iter().all(Warp::is_finished)
    }

    pub(super) fn take_turn(&mut self, globals: &mut Globals<'l>) -> Result {
        for _ in 0..ROUNDS_PER_TURN {
            let (launch, block_index, shared) = (self.launch, self.index, &self.shared);
            let mut surroundings = Surroundings { launch, block_index, shared, globals };
            for warp in &mut self.warps {
                warp.take_turn(&mut surroundings)?;
            }
            if self.is_finished() {
                break;
            }
            self.open_barriers();
            if !self.warps.iter().any(Warp::can_run) {
                let complaint = format_args!("block {block_index} waits at a barrier for ever");
                return Err(Status::LAUNCH_FAILED.because(complaint));
            }
        }
        Ok(())
    }

    /// As on hardware, barriers count whole warps, and expect none that has exited.
    fn open_barriers(&mut self) {
        let live = self.warps.iter().filter(|warp| !warp.is_finished()).count();
        for index in 0..self.warps.len() {
            let Some(barrier) = self.warps[index].barrier() else { continue };
            let has_arrived = |warp: &Warp| warp.barrier().is_some_and(|own| own.id == barrier.id);
            let expected =
                barrier.threads.map_or(live, |threads| threads.div_ceil(WARP_SIZE).min(live));
            let arrived = self.warps.iter().filter(|warp| has_arrived(warp));
            if arrived.clone().count() >= expected {
                let tallies = arrived.map(|warp| warp.tally(barrier.id));
                let total = tallies.fold((0, 0), |sum, warp| (sum.0 + warp.0, sum.1 + warp.1));
                let arrived = self.warps.iter_mut().filter(|warp| has_arrived(warp));
                arrived.for_each(|warp| warp.pass_barrier(barrier.id, total));
            }
        }
    }
}
