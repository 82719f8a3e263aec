//! The port protocol under the interleavings and stale reads of the C++ memory model.
//!
//! Run with `RUSTFLAGS="--cfg loom" cargo test -p offramp-rpc --test loom`.
#![cfg(loom)]

use loom::sync::atomic::{AtomicU32, AtomicU64};
use loom::sync::{Arc, Mutex};
use loom::thread;
use offramp_rpc::client::{Caller, Client, Wave};
use offramp_rpc::{Cause, Demand, Fault, File, Generation, Host, Layout, Ports, Server};
use offramp_rpc::{Item, Reply, Request, Shape};

#[derive(Default)]
struct Memory {
    mailboxes: [AtomicU32; 2],
    words: [AtomicU64; 14],
    locks: [AtomicU32; 1],
}

impl Memory {
    fn ports(&self) -> Ports<'_> {
        let demand = Demand { resident_waves: 1, lanes: 1, ports_per_wave: 1 };
        let layout = Layout::new(Generation::Offramp, demand).unwrap();
        Ports::for_loom(&layout, &self.mailboxes, &self.words)
    }

    fn client(&self) -> Client<'_> {
        Client::new(self.ports(), &self.locks)
    }
}

/// A wave of one lane that runs a closure whenever it waits.
struct Yielding<'a>(&'a dyn Fn());

impl Wave for Yielding<'_> {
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

    fn pause(&self, attempts: u32) {
        self.0();
        // After a yield, loom never shows a thread a stale value that it has already seen. So the
        // first pause does not yield.
        if attempts > 0 {
            thread::yield_now();
        }
    }
}

const CONSTANT: u32 = 0x4100_0000;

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

    fn shape(&self, _: u32) -> Option<Shape> {
        Some(Shape { request: &[Item::Packet], reply_stream: false, reply_packet: true })
    }

    fn handle(&mut self, _: u32, _: Request, reply: &mut Reply) -> Result<(), Cause> {
        reply.packet[7] = 7;
        Ok(())
    }
}

fn model(test: fn(Arc<Memory>)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || test(Arc::default()));
}

/// Runs `client` against a server on another thread, which takes `steps` steps.
fn serve(memory: Arc<Memory>, steps: usize, client: fn(&mut Caller<Yielding>)) {
    let shared = memory.clone();
    let wave = thread::spawn(move || client(&mut shared.client().into_caller(Yielding(&|| {}))));
    let mut server = Server::on_heap(memory.ports());
    let mut served = 0;
    while served < steps {
        served += server.poll(&mut Summing).unwrap();
        thread::yield_now();
    }
    wave.join().unwrap();
}

#[test]
fn each_step_sees_the_other_sides_packet() {
    model(|memory| serve(memory, 2, |caller| assert_eq!(caller.write(File::Stdout, &[1, 2]), 3)));
}

#[test]
fn express_words_are_never_stale() {
    model(|memory| {
        serve(memory, 2, |caller| {
            assert_eq!(caller.host_call(10, &[1; 9]), 19);
            assert_eq!(caller.host_call(20, &[2; 9]), 38);
        });
    });
}

#[test]
fn an_ordinary_call_can_follow_an_express_one() {
    model(|memory| {
        serve(memory, 2, |caller| {
            assert_eq!(caller.host_call(10, &[1]), 11);
            assert_eq!(caller.allocate(2), 102);
        });
    });
}

/// loom lets two spinning threads starve a third, so here a wave that waits does the serving. Each
/// call takes one step, so the server has no state to keep.
#[test]
fn two_waves_share_a_port_in_turn() {
    model(|memory| {
        let serving = Arc::new(Mutex::new(()));
        let waves = [1, 2].map(|number| {
            let memory = memory.clone();
            let serving = serving.clone();
            thread::spawn(move || {
                let poll = || {
                    let _alone = serving.lock().unwrap();
                    Server::on_heap(memory.ports()).poll(&mut Summing).unwrap();
                };
                let mut caller = memory.client().into_caller(Yielding(&poll));
                assert_eq!(caller.allocate(number), number + 100);
            })
        });
        waves.into_iter().for_each(|wave| wave.join().unwrap());
    });
}

#[test]
fn a_reply_is_whole_once_the_inbox_flips() {
    model(|memory| {
        serve(memory, 1, |caller| {
            let reply = caller.call(CONSTANT, |port| {
                port.send(&[]);
                // Without this, loom never tries the order in which the reply comes before the
                // client's first poll of the inbox.
                thread::yield_now();
                port.receive()
            });
            assert_eq!(reply, [0, 0, 0, 0, 0, 0, 0, 7]);
        });
    });
}
