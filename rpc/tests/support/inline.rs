//! A wave that runs the server whenever it waits, so that a test needs no second thread.

use std::cell::RefCell;

use offramp_rpc::client::Wave;
use offramp_rpc::{HeapBuffer, Host, PortState, Server};

pub(crate) struct Inline<'a, H: Host> {
    server: RefCell<Server<'a, Vec<PortState<H::Bytes>>>>,
    pub(crate) host: RefCell<H>,
}

impl<'a, H: Host> Inline<'a, H> {
    pub(crate) fn new(buffer: &'a HeapBuffer, host: H) -> Self {
        Self { server: Server::on_heap(buffer.ports()).into(), host: host.into() }
    }
}

impl<H: Host> Wave for &Inline<'_, H> {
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

    fn home(&self, ports: u32) -> u32 {
        ports - 1
    }

    fn pause(&self, _: u32) {
        let steps = self.server.borrow_mut().poll(&mut *self.host.borrow_mut()).unwrap();
        assert!(steps > 0, "client and server wait for each other");
    }
}
