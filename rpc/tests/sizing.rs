//! Port counts, layouts, and the deadlock that the counts rule out.

mod support;

use std::sync::{Condvar, Mutex};
use std::thread;

use offramp_rpc::client::Wave;
use offramp_rpc::{Demand, File, Generation, HeapBuffer, Layout, Server, SizingError, Teams};
use support::{Recorder, layout};

const H100: Demand = Demand { resident_waves: 132 * 64, lanes: 32, ports_per_wave: 1 };

#[test]
fn a_need_above_the_limit_is_an_error_with_both_numbers() {
    let error = Layout::new(Generation::Llvm22, H100).unwrap_err();
    assert_eq!(error, SizingError::ClientTooSmall { needed: 8448, limit: 4096 });
    assert!(["8448", "4096"].iter().all(|number| error.to_string().contains(number)));
    assert_eq!(Layout::new(Generation::Llvm23, H100).unwrap().ports(), 8448);
    let every_lane = Demand { ports_per_wave: 32, ..H100 };
    assert_eq!(Layout::new(Generation::Offramp, every_lane).unwrap().ports(), 8448 * 32);
    assert!(Layout::bounded(Generation::Offramp, Demand { lanes: 65, ..H100 }).is_err());
}

#[test]
fn launches_shrink_to_the_ports_unless_fixed() {
    let bounded = Layout::bounded(Generation::Llvm19, H100).unwrap();
    assert_eq!(bounded.fit_launch(Teams::AtMost(3200), 129), Ok(819));
    assert_eq!(bounded.fit_launch(Teams::Exactly(1024), 128), Ok(1024));
    let error = SizingError::LaunchTooLarge { needed: 4100, limit: 4096 };
    assert_eq!(bounded.fit_launch(Teams::Exactly(1025), 128), Err(error));
    let whole = Layout::bounded(Generation::Offramp, H100).unwrap();
    assert_eq!(whole.fit_launch(Teams::Exactly(1 << 40), 1024), Ok(1 << 40));
}

#[test]
fn clients_are_recognised_and_filled() {
    for (generation, symbol_size, words) in [
        (Generation::Llvm19, 8, &[3, 1000, 1012, 1024, 1072, 0][..]),
        (Generation::Llvm22, 552, &[3, 1000, 1012, 1024, 1072, 0]),
        (Generation::Llvm23, 2096, &[3, 1000, 1064, 1076, 1088, 1136, 0]),
        (Generation::Offramp, 56, &[32 << 32 | 3, 1000, 1128, 1256, 1384, 7528, 77]),
    ] {
        assert_eq!(Generation::recognise(generation.symbol(), symbol_size), Ok(generation));
        assert!(Generation::recognise(generation.symbol(), symbol_size + 8).is_err());
        let expected: Vec<u8> = words.iter().flat_map(|word: &u64| word.to_le_bytes()).collect();
        assert!(layout(generation, 3, 32).client_image(1000, 77).starts_with(&expected));
    }
}

/// Runs one wave at a time. Each time a wave waits, the next one not yet started takes over; once
/// all have started, the newest keeps the processor until it ends. The server is always prompt.
#[derive(Default)]
struct UnfairScheduler {
    turn: Mutex<Turn>,
    changed: Condvar,
}

#[derive(Default)]
struct Turn {
    /// `None` while the scheduler runs.
    wave: Option<u32>,
    finished: bool,
    stopped: bool,
}

impl UnfairScheduler {
    /// Runs `wave` until it waits or ends, and returns whether it ended.
    fn run(&self, wave: u32) -> bool {
        let mut turn = self.turn.lock().unwrap();
        turn.wave = Some(wave);
        self.changed.notify_all();
        self.changed.wait_while(turn, |turn| turn.wave.is_some()).unwrap().finished
    }

    fn await_turn(&self, wave: u32) {
        let waits = |turn: &mut Turn| turn.wave != Some(wave) && !turn.stopped;
        if self.changed.wait_while(self.turn.lock().unwrap(), waits).unwrap().stopped {
            std::panic::resume_unwind(Box::new("the device was stopped"));
        }
    }

    fn set(&self, turn: Turn) {
        *self.turn.lock().unwrap() = turn;
        self.changed.notify_all();
    }
}

struct ScheduledWave<'a>(&'a UnfairScheduler, u32);

impl Wave for ScheduledWave<'_> {
    fn lane(&self) -> u32 {
        0
    }

    fn converged(&self) -> u64 {
        1
    }

    fn ballot(&self, _: u64, vote: bool) -> u64 {
        vote.into()
    }

    fn broadcast(&self, _: u64, value: u32) -> u32 {
        value
    }

    fn home(&self, _: u32) -> u32 {
        0
    }

    fn pause(&self, _: u32) {
        self.0.set(Turn::default());
        self.0.await_turn(self.1);
    }
}

/// Whether `waves` resident waves, each writing a long stream, all finish.
fn all_finish(layout: Layout, waves: u32) -> bool {
    let buffer = &HeapBuffer::new(layout);
    let scheduler = &UnfairScheduler::default();
    let mut server = Server::on_heap(buffer.ports());
    let mut host = Recorder::default();
    thread::scope(|scope| {
        let threads = Vec::from_iter((0..waves).map(|wave| {
            scope.spawn(move || {
                scheduler.await_turn(wave);
                let mut caller = buffer.client().into_caller(ScheduledWave(scheduler, wave));
                caller.write(File::Stdout, &[wave as u8; 200]);
                scheduler.set(Turn { finished: true, ..Turn::default() });
            })
        }));
        let mut step = |wave| {
            server.poll(&mut host).unwrap();
            scheduler.run(wave)
        };
        assert!(!(0..waves).any(&mut step), "every wave is descheduled mid-call");
        let finished = (0..waves).rev().all(|wave| (0..200).any(|_| step(wave)));
        scheduler.set(Turn { stopped: true, ..Turn::default() });
        threads.into_iter().for_each(|thread| drop(thread.join()));
        assert_eq!(host.writes.len(), if finished { waves as usize } else { 0 });
        finished
    })
}

#[test]
fn an_unfair_scheduler_deadlocks_with_one_port_too_few_and_not_with_ours() {
    let demand = Demand { resident_waves: 8, lanes: 1, ports_per_wave: 1 };
    assert!(all_finish(Layout::new(Generation::Offramp, demand).unwrap(), 8));
    assert!(!all_finish(layout(Generation::Offramp, 7, 1), 8));
}
