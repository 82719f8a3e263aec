//! Waves whose lanes are threads, scheduled independently as on NVIDIA GPUs.

mod support;

use std::collections::HashMap;
use std::sync::{Barrier, Mutex};
use std::thread;

use offramp_rpc::client::{Arg, Wave};
use offramp_rpc::{Demand, File, FileOp, Generation, HeapBuffer, Layout};
use support::{Recorder, digest, serve};

const LANES: u32 = 6;

/// A barrier for each set of lanes, and the values that they bring to it.
struct Warp {
    barriers: HashMap<u64, Barrier>,
    values: Mutex<[u32; LANES as usize]>,
}

struct Lane<'a> {
    warp: &'a Warp,
    lane: u32,
    branch: u64,
}

impl Lane<'_> {
    fn gather(&self, mask: u64, value: u32) -> [u32; LANES as usize] {
        self.warp.values.lock().unwrap()[self.lane as usize] = value;
        self.warp.barriers[&mask].wait();
        let values = *self.warp.values.lock().unwrap();
        self.warp.barriers[&mask].wait();
        values
    }
}

impl Wave for Lane<'_> {
    fn lane(&self) -> u32 {
        self.lane
    }

    fn converged(&self) -> u64 {
        self.branch
    }

    fn ballot(&self, mask: u64, vote: bool) -> u64 {
        let votes = self.gather(mask, vote.into());
        votes.iter().rev().fold(0, |all, &vote| all << 1 | u64::from(vote & 1)) & mask
    }

    fn broadcast(&self, mask: u64, value: u32) -> u32 {
        self.gather(mask, value)[mask.trailing_zeros() as usize]
    }

    fn home(&self, _: u32) -> u32 {
        0
    }

    fn pause(&self, _: u32) {
        thread::yield_now();
    }
}

/// Runs a wave that has split into `branches`, each lane with data of its own length.
fn run_wave(branches: &[u64], ports_per_wave: u32) {
    let demand = Demand { resident_waves: 1, lanes: LANES, ports_per_wave };
    let buffer = &HeapBuffer::new(Layout::new(Generation::Offramp, demand).unwrap());
    let barriers = (1..1u64 << LANES).map(|mask| (mask, Barrier::new(mask.count_ones() as usize)));
    let warp = &Warp { barriers: barriers.collect(), values: Mutex::default() };
    let run_lane = move |lane: u32| {
        let branch = *branches.iter().find(|&&mask| mask >> lane & 1 != 0).unwrap();
        let mut caller = buffer.client().into_caller(Lane { warp, lane, branch });
        let bytes = vec![0x80 + lane as u8; lane as usize * 40];
        for length in [lane as usize * 4, bytes.len(), lane as usize] {
            let argument = &bytes[..length];
            assert_eq!(caller.host_call(lane.into(), argument), digest(lane.into(), argument));
        }
        let mut back = vec![0; bytes.len()];
        assert_eq!(caller.read(File::Stdin, &mut back), bytes.len());
        assert!(back.iter().all(|&byte| byte == bytes.len() as u8));
        let format = [c"%d", c"%d%s", c"%d%s%s"][lane as usize % 3];
        caller.printf(
            File::Stdout,
            format,
            [Arg::Int(lane as i32), Arg::Str(c"a"), Arg::Str(c"b")],
        );
        // Converged lanes with different opcodes must part.
        match lane % 2 {
            0 => assert_eq!(caller.control(File::Stdin, FileOp::Tell), -1),
            _ => assert_eq!(caller.allocate(1), 0),
        }
    };
    let mut host = Recorder::default();
    serve(buffer, &mut host, || {
        thread::scope(|scope| {
            (0..LANES).for_each(|lane| drop(scope.spawn(move || run_lane(lane))))
        });
    });
    host.writes.sort();
    assert_eq!(host.writes.concat(), b"01a2ab34a5ab");
    assert_eq!(host.calls, 3 * LANES as usize);
}

#[test]
fn converged_lanes_share_a_port() {
    run_wave(&[0b11_1111], 1);
}

#[test]
fn divergent_lanes_take_turns_at_one_port_or_have_one_each() {
    for ports_per_wave in [1, 3] {
        run_wave(&[0b10_1001, 0b01_0110], ports_per_wave);
        run_wave(&[1, 2, 4, 8, 16, 32], ports_per_wave);
    }
}
