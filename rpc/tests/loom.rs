//! The port protocol under the interleavings and stale reads of the C++ memory model.
//!
//! Run with `RUSTFLAGS="--cfg loom" cargo test --release -p offramp-rpc --test loom`.
#![cfg(loom)]

use loom::sync::atomic::{AtomicU32, AtomicU64};
use loom::{sync::Arc, thread};
use offramp_rpc::client::{Caller, Client, Wave};
use offramp_rpc::{Cause, Demand, Fault, File, Generation, Host, Layout, Ports, Server};

struct Memory {
    mailboxes: [AtomicU32; 2],
    words: [AtomicU64; 14],
    locks: [AtomicU32; 1],
}

impl Memory {
    fn ports(&self) -> Ports<'_> {
        let demand = Demand { resident_waves: 1, lanes: 1, ports_per_wave: 1 };
        let layout = Layout::new(Generation::Offramp, demand).unwrap();
        Ports::modelled(&layout, &self.mailboxes, &self.words)
    }
}

struct Yielding;

impl Wave for Yielding {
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
        thread::yield_now();
    }
}

struct Summing;

impl Host for Summing {
    type Bytes = Vec<u8>;

    fn report(&mut self, fault: Fault) {
        panic!("{fault}");
    }

    fn write(&mut self, _: File, bytes: &[u8]) -> Result<usize, Cause> {
        Ok(bytes.iter().map(|&byte| usize::from(byte)).sum())
    }

    fn call(&mut self, function: u64, argument: &[u8]) -> Result<u64, Cause> {
        Ok(function + self.write(File::Stdout, argument)? as u64)
    }

    fn allocate(&mut self, bytes: u64) -> Result<u64, Cause> {
        Ok(bytes + 100)
    }
}

/// Checks `clients` on one port, whose calls take the server `steps` steps in all.
fn check(steps: usize, clients: &'static [fn(&mut Caller<Yielding>)]) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.max_branches = 100_000;
    model.check(move || {
        let memory = Arc::new(Memory {
            mailboxes: Default::default(),
            words: Default::default(),
            locks: Default::default(),
        });
        let threads = Vec::from_iter(clients.iter().map(|client| {
            let memory = memory.clone();
            thread::spawn(move || {
                client(&mut Client::new(memory.ports(), &memory.locks).into_caller(Yielding));
            })
        }));
        let (mut server, mut served) = (Server::on_heap(memory.ports()), 0);
        while served < steps {
            served += server.poll(&mut Summing).unwrap();
            thread::yield_now();
        }
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn each_step_sees_the_other_sides_packet() {
    check(2, &[|caller| assert_eq!(caller.write(File::Stdout, &[1, 2]), 3)]);
}

#[test]
fn express_words_are_never_stale() {
    check(
        2,
        &[|caller| {
            assert_eq!(caller.host_call(10, &[1; 9]), 19);
            assert_eq!(caller.host_call(20, &[2; 9]), 38);
        }],
    );
}

#[test]
fn an_ordinary_call_can_follow_an_express_one() {
    check(
        2,
        &[|caller| {
            assert_eq!(caller.host_call(10, &[1]), 11);
            assert_eq!(caller.allocate(2), 102);
        }],
    );
}

#[test]
fn two_waves_share_a_port_in_turn() {
    check(
        2,
        &[
            |caller| assert_eq!(caller.allocate(1), 101),
            |caller| assert_eq!(caller.host_call(10, &[2]), 12),
        ],
    );
}
