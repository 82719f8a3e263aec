//! The crate alone, with threads in place of a GPU: each prints and calls a custom handler.

use std::thread;

use offramp_rpc::client::{Arg, Thread};
use offramp_rpc::{Demand, File, Generation, HeapBuffer, Item, Layout, Server, Shape, StdioHost};

const THREADS: u32 = 4;
const SQUARE: u32 = 0x4100_0000;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let demand = Demand { resident_waves: THREADS, lanes: 1, ports_per_wave: 1 };
    let buffer = HeapBuffer::new(Layout::new(Generation::Offramp, demand)?);

    let mut host = StdioHost::new(|fault| eprintln!("{fault}"));
    let shape = Shape { request: &[Item::Packet], reply_stream: false, reply_packet: true };
    host.register(SQUARE, shape, |request, reply| {
        reply.packet[0] = request.packet(0)[0].wrapping_pow(2);
        Ok(())
    });

    let client = buffer.client();
    let kernel = move |id: u32| {
        let mut caller = client.into_caller(Thread { home: id });
        let square = caller.call(SQUARE, |port| {
            port.send(&[id.into()]);
            port.receive()[0]
        });
        let args = [Arg::Int(id as i32), Arg::Long(square as i64)];
        caller.printf(File::Stdout, c"%d squared is %ld\n", args);
    };

    let mut server = Server::on_heap(buffer.ports());
    thread::scope(|scope| {
        let waves = Vec::from_iter((0..THREADS).map(|id| scope.spawn(move || kernel(id))));
        while !waves.iter().all(|wave| wave.is_finished()) {
            server.poll(&mut host)?;
        }
        Ok(())
    })
}
