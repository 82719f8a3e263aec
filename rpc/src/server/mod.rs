//! The server, which finds the ports that have work and moves each one step on.
//!
//! The server never waits for the device. A call is a state machine that takes one step each time
//! its port is handed over, so a wave that stops mid-call holds up nothing but its own port.

mod call;
mod callback;
mod express;
mod scan;
mod services;

use core::mem;

use crate::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::wire::{self, Op};
use crate::{Cause, Fault, Generation, Host, Ports};
use call::{Call, Progress};
pub use callback::{LlvmCallback, Loan, UNHANDLED_OPCODE};
use scan::BATCH;

/// How many of the most recently used ports are checked again after each batch of a scan.
const RECENT_PORTS: usize = 4;
const DEFAULT_MEMORY_LIMIT: usize = 1 << 30;

/// What the server remembers about one port. `B` is the host's [`Bytes`](crate::Bytes).
#[derive(Default)]
pub struct PortState<B>(State<B>);

#[derive(Default)]
enum State<B> {
    #[default]
    Idle,
    InCall(Call<B>),
    /// A call failed with no way to tell the client. The two sides no longer agree on the next
    /// step, so the port is not answered again.
    Broken,
}

/// Serves the calls that arrive in one buffer. `S` holds a [`PortState`] for each port.
pub struct Server<'a, S> {
    ports: Ports<'a>,
    states: S,
    /// The ports that were served last. A wave reuses its port, so the next step most likely comes
    /// on one of these, and should not have to wait for a whole scan.
    recent: [usize; RECENT_PORTS],
    memory_limit: usize,
    memory_held: usize,
    callback: Option<(LlvmCallback, &'a Loan)>,
}

#[cfg(feature = "std")]
impl<'a, B: Default> Server<'a, std::vec::Vec<PortState<B>>> {
    /// A server whose port states are on the heap.
    pub fn on_heap(ports: Ports<'a>) -> Self {
        Self::new(ports, (0..ports.count()).map(|_| PortState::default()).collect())
    }
}

impl<'a, S> Server<'a, S> {
    /// A server for `ports`. A buffer must have only one.
    ///
    /// # Panics
    /// If there are fewer `states` than ports.
    pub fn new<B>(ports: Ports<'a>, mut states: S) -> Self
    where
        S: AsMut<[PortState<B>]>,
    {
        assert!(states.as_mut().len() >= ports.count(), "each port needs a state");
        Self {
            ports,
            states,
            recent: [0; _],
            memory_limit: DEFAULT_MEMORY_LIMIT,
            memory_held: 0,
            callback: None,
        }
    }

    /// Limits the bytes that all calls in progress hold together. The default is 1 GiB.
    pub fn set_memory_limit(&mut self, bytes: usize) {
        self.memory_limit = bytes;
    }

    /// Offers each call to `callback` before serving it, if the client is LLVM 23's. No other port
    /// is served while the callback runs, and `loan` then shows other threads which port it has.
    ///
    /// # Safety
    /// `callback` is sound to call with any of the client's calls, on the thread that polls.
    pub unsafe fn set_llvm_callback(&mut self, callback: LlvmCallback, loan: &'a Loan) {
        self.callback = (self.ports.generation == Generation::Llvm23).then_some((callback, loan));
    }

    /// Looks at every port at least once, and returns the number of steps served.
    ///
    /// LLVM's clients do not wait for `free` to be served. So after a kernel ends, poll until this
    /// returns 0.
    ///
    /// # Errors
    /// If a call can be neither completed nor failed. Its wave will wait for ever, so stop the
    /// device or the process. The fault is returned once, and other ports are still served.
    pub fn poll<H: Host>(&mut self, host: &mut H) -> Result<usize, Fault>
    where
        S: AsMut<[PortState<H::Bytes>]>,
    {
        let Ports { inbox, outbox, .. } = self.ports;
        let mut steps = 0;
        let batches = inbox.chunks(BATCH).zip(outbox.chunks(BATCH));
        for (batch, (inboxes, outboxes)) in batches.enumerate() {
            if scan::any_pending(inboxes, outboxes) {
                for port in (batch * BATCH..).take(inboxes.len()) {
                    steps += self.serve_if_pending(port, host)?;
                }
            }
            if inbox.len() > BATCH {
                for port in self.recent {
                    steps += self.serve_if_pending(port, host)?;
                }
            }
        }
        Ok(steps)
    }

    /// Forgets every call in progress and resets the buffer. Use it after a kernel has died.
    /// Returns how many calls were dropped.
    ///
    /// No kernel may be running. Before the next launch, zero the client's locks and copy
    /// [`client_image`](crate::Layout::client_image) again.
    pub fn abandon<B>(&mut self) -> usize
    where
        S: AsMut<[PortState<B>]>,
    {
        let Ports { inbox, outbox, express, .. } = self.ports;
        inbox.iter().chain(outbox).for_each(|word| word.store(0, Relaxed));
        express.iter().for_each(|word| word.store(0, Relaxed));
        self.memory_held = 0;
        let states = self.states.as_mut().iter_mut().map(|state| mem::take(&mut state.0));
        states.filter(|state| !matches!(state, State::Idle)).count()
    }

    /// Serves a step on `port` if it has one, and returns the number served.
    #[inline(always)]
    fn serve_if_pending<H: Host>(&mut self, port: usize, host: &mut H) -> Result<usize, Fault>
    where
        S: AsMut<[PortState<H::Bytes>]>,
    {
        let outbox = self.ports.outbox[port].load(Acquire);
        if (outbox ^ self.ports.inbox[port].load(Relaxed)) & 1 == 0 {
            return Ok(0);
        }
        let served = self.step(port, outbox, host).inspect_err(|_| {
            self.states.as_mut()[port].0 = State::Broken;
        })?;
        if served && !self.recent.contains(&port) {
            self.recent.rotate_right(1);
            self.recent[0] = port;
        }
        Ok(served.into())
    }

    /// Serves one step on a port that the client has handed over, and hands the port back. Returns
    /// `false` if the port is broken, or if an express call has not fully arrived.
    #[inline(never)]
    fn step<H: Host>(&mut self, port: usize, outbox: u32, host: &mut H) -> Result<bool, Fault>
    where
        S: AsMut<[PortState<H::Bytes>]>,
    {
        let ports = &self.ports;
        let state = &mut self.states.as_mut()[port].0;
        let fault = |opcode: u32, cause: Cause| Fault { port: port as u32, opcode, cause };
        if let State::Idle = state {
            if ports.generation == Generation::Offramp && outbox >> wire::express::LANES_SHIFT != 0
            {
                return express::serve(ports, port, outbox, host)
                    .map_err(|cause| fault(Op::HostCall.encode(ports.generation), cause));
            }
            let opcode = match ports.opcode(port).load(Relaxed) {
                word if ports.generation == Generation::Llvm19 => u32::from(word as u16),
                word => word as u32,
            };
            if let Some((callback, loan)) = self.callback
                // SAFETY: the caller of `set_llvm_callback` vouched for it, and the port is ours.
                && unsafe { callback::offer(ports, port, callback, loan) }.map_err(|why| fault(opcode, why))?
            {
                return Ok(true);
            }
            let call = Call::begin(ports, port, opcode, host).map_err(|why| fault(opcode, why))?;
            *state = State::InCall(call);
        }
        let State::InCall(call) = state else { return Ok(false) };

        self.memory_held -= call.memory_held();
        let byte_limit = self.memory_limit.saturating_sub(self.memory_held);
        match call.advance(ports, byte_limit, host).map_err(|cause| call.fault(cause))? {
            Progress::Continues => self.memory_held += call.memory_held(),
            Progress::Finished => *state = State::Idle,
        }
        ports.inbox[port].store(outbox & 1, Release);
        Ok(true)
    }
}
