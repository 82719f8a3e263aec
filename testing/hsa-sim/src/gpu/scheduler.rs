//! An unfair scheduler. A group that gets a place on a compute unit keeps it until it ends, and
//! only those groups' waves take turns. A kernel that needs more of them at once hangs.

use std::sync::Arc;
use std::time::Duration;

use super::dispatch::Dispatch;
use super::translation::Translation;
use crate::config::CONFIG;
use crate::counts;
use crate::isa::{self, Bus, Launch, Stop, Wave};
use crate::memory::Memory;
use crate::random::Random;
use crate::topology::{LDS_BYTES, WAVES_PER_CU};

/// A turn lasts up to this many instructions.
const LONGEST_TURN: usize = 2048;
/// After this many rounds in which every wave only slept, the thread sleeps too.
const DROWSY_ROUNDS: u32 = 8;

pub(super) enum Outcome {
    Completed,
    /// `at` is an offset in the code segment.
    Trapped {
        at: u64,
    },
    Faulted {
        at: u64,
        address: u64,
    },
}

/// What a compute unit has free, or what a group takes of it.
#[derive(Clone, Copy)]
struct Room {
    waves: u32,
    lds: u32,
}

impl Room {
    fn for_group(dispatch: &Dispatch) -> Self {
        Self { waves: dispatch.group_items().div_ceil(64) as u32, lds: dispatch.packet.lds_bytes() }
    }
}

/// A kernel with groups that have yet to start.
struct Backlog {
    dispatch: Arc<Dispatch>,
    next_group: [u32; 3],
}

struct Group {
    dispatch: Arc<Dispatch>,
    compute_unit: usize,
    lds: Vec<u64>,
    running: Vec<Wave>,
    at_barrier: Vec<Wave>,
}

pub(super) struct Scheduler {
    free: Vec<Room>,
    backlog: Vec<Backlog>,
    resident: Vec<Group>,
    spare_waves: Vec<Wave>,
    memory: Translation,
    random: Random,
    drowsy_rounds: u32,
}

impl Scheduler {
    pub(super) fn new(gpu: usize) -> Self {
        Self {
            free: vec![Room { waves: WAVES_PER_CU, lds: LDS_BYTES }; CONFIG.compute_units as usize],
            backlog: Vec::new(),
            resident: Vec::new(),
            spare_waves: Vec::new(),
            memory: Translation::new(gpu),
            random: Random::new(1 + gpu as u64),
            drowsy_rounds: 0,
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.backlog.is_empty() && self.resident.is_empty()
    }

    pub(super) fn launch(&mut self, dispatch: Arc<Dispatch>) {
        self.backlog.push(Backlog { dispatch, next_group: [0; 3] });
    }

    pub(super) fn synchronize_host_memory(&mut self, memory: &Memory) {
        self.memory.synchronize(memory);
    }

    /// Abandons every kernel that `keep` refuses.
    pub(super) fn retain(&mut self, keep: impl Fn(&Dispatch) -> bool) {
        self.backlog.retain(|backlog| keep(&backlog.dispatch));
        while let Some(position) = self.resident.iter().position(|group| !keep(&group.dispatch)) {
            self.evict(position);
        }
    }

    /// Runs until a kernel ends, or until `interrupted`, which is asked after each round.
    pub(super) fn run(
        &mut self,
        interrupted: impl Fn() -> bool,
    ) -> Option<(Arc<Dispatch>, Outcome)> {
        loop {
            self.admit();
            let mut busy = false;
            for _ in 0..self.resident.len() {
                let position = match self.random.below(self.resident.len() + 1).checked_sub(1) {
                    Some(position) => position,
                    None => {
                        self.resident.rotate_left(1);
                        self.resident.len() - 1
                    }
                };
                match self.run_group(position) {
                    Ok(worked) => busy |= worked,
                    Err(outcome) => return Some((self.evict(position), outcome)),
                }
                if self.resident[position].running.is_empty() {
                    let dispatch = self.evict(position);
                    let waiting = self.backlog.iter().map(|backlog| &backlog.dispatch);
                    let mut others = waiting.chain(self.resident.iter().map(|it| &it.dispatch));
                    if !others.any(|other| Arc::ptr_eq(other, &dispatch)) {
                        return Some((dispatch, Outcome::Completed));
                    }
                }
            }
            self.drowsy_rounds = if busy { 0 } else { self.drowsy_rounds + 1 };
            if self.drowsy_rounds == DROWSY_ROUNDS {
                self.drowsy_rounds = 0;
                std::thread::sleep(Duration::from_micros(20));
            }
            if interrupted() {
                return None;
            }
        }
    }

    fn evict(&mut self, position: usize) -> Arc<Dispatch> {
        let group = self.resident.swap_remove(position);
        let (room, free) = (Room::for_group(&group.dispatch), &mut self.free[group.compute_unit]);
        *free = Room { waves: free.waves + room.waves, lds: free.lds + room.lds };
        group.dispatch
    }

    /// Starts groups, of any kernel but in order within each, until one does not fit.
    fn admit(&mut self) {
        while !self.backlog.is_empty() {
            let chosen = self.random.below(self.backlog.len());
            let Backlog { dispatch, next_group } = &mut self.backlog[chosen];
            let room = Room::for_group(dispatch);
            let fits = |free: &Room| free.waves >= room.waves && free.lds >= room.lds;
            let Some(compute_unit) = self.free.iter().position(fits) else { return };
            let free = &mut self.free[compute_unit];
            *free = Room { waves: free.waves - room.waves, lds: free.lds - room.lds };

            let (dispatch, id) = (Arc::clone(dispatch), *next_group);
            if !step(next_group, dispatch.group_counts()) {
                self.backlog.remove(chosen);
            }
            let running = self.start_waves(&dispatch, id, compute_unit);
            let lds = vec![0xCDCD_CDCD_CDCD_CDCD; room.lds.div_ceil(16) as usize * 2];
            self.resident.push(Group {
                dispatch,
                compute_unit,
                lds,
                running,
                at_barrier: Vec::new(),
            });
        }
    }

    fn start_waves(
        &mut self,
        dispatch: &Dispatch,
        group: [u32; 3],
        compute_unit: usize,
    ) -> Vec<Wave> {
        let packet = &dispatch.packet;
        let (grid, full) = (packet.grid(), packet.group_size());
        let launch = Launch {
            kernel: &dispatch.kernel,
            kernarg: packet.kernarg(),
            packet_index: dispatch.index,
            private_bytes: packet.private_bytes(),
            group,
            group_size: std::array::from_fn(|axis| {
                full[axis].min(grid[axis] - group[axis] * full[axis])
            }),
            compute_unit: compute_unit as u32,
        };
        (0..launch.group_size.iter().product::<u32>().div_ceil(64))
            .map(|index| {
                let mut wave = self.spare_waves.pop().unwrap_or_else(Wave::new);
                wave.start(&launch, index);
                wave
            })
            .collect()
    }

    /// Gives each wave of a group one turn. Returns whether any did more than sleep.
    fn run_group(&mut self, position: usize) -> Result<bool, Outcome> {
        self.memory.refresh();
        let Group { dispatch, lds, running, at_barrier, .. } = &mut self.resident[position];
        let program = &dispatch.kernel.program;
        let mut bus = Bus { lds, packet: &dispatch.packet.0, global: &mut self.memory };
        let mut worked = false;
        let first = self.random.below(running.len());
        running.rotate_left(first);
        for index in (0..running.len()).rev() {
            let wave = &mut running[index];
            let turn = LONGEST_TURN - self.random.below(LONGEST_TURN);
            let (stop, executed) = isa::run(wave, program, &mut bus, turn);
            counts::INSTRUCTIONS.add(executed as u64);
            worked |= !matches!(stop, Stop::Sleep);
            let at = program.offset_of(wave.pc);
            match stop {
                Stop::TurnOver | Stop::Sleep => {}
                Stop::Barrier => at_barrier.push(running.swap_remove(index)),
                Stop::End => self.spare_waves.push(running.swap_remove(index)),
                Stop::Trap => return Err(Outcome::Trapped { at }),
                Stop::Fault { address } => return Err(Outcome::Faulted { at, address }),
            }
        }
        if running.is_empty() {
            std::mem::swap(running, at_barrier);
        }
        Ok(worked)
    }
}

/// Moves to the next group, x fastest. Returns false after the last.
fn step(id: &mut [u32; 3], counts: [u32; 3]) -> bool {
    id.iter_mut().zip(counts).any(|(coordinate, count)| {
        *coordinate = (*coordinate + 1) % count;
        *coordinate != 0
    })
}
