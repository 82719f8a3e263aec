//! The client's half of the port protocol.
//!
//! All ordering is done with fences, because the PTX back end drops the ordering of a
//! read-modify-write operation.

use super::{Client, Wave};
use crate::Packet;
use crate::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::atomic::fence;
use crate::wire::express::{LANES_SHIFT, PENDING, SIZE_SHIFT, TOP_BITS_SHIFT, argument_words};
use crate::wire::{SharedPacket, stream_rounds, word_from};

// The bits of a port's lock word.
const LOCKED: u32 = 1;
const OUTBOX_BIT: u32 = 2;

/// One lane's end of an open port.
pub struct Port<'a, W> {
    client: &'a Client<'a>,
    wave: &'a W,
    /// The lanes that share the port.
    mask: u64,
    index: usize,
    /// The bit that was last written to the outbox. The client owns the port while the inbox has
    /// the same bit.
    outbox_bit: u32,
    last_step: Step,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    None,
    Sent,
    Received,
}

impl<'a, W: Wave> Port<'a, W> {
    /// Sends a packet that starts with `words`. Its other words are unspecified.
    #[inline]
    pub fn send(&mut self, words: &[u64]) {
        self.send_with(|packet| packet.write(words));
    }

    /// Receives a packet.
    #[inline]
    pub fn receive(&mut self) -> Packet {
        let packet = self.receive_shared();
        core::array::from_fn(|index| packet.word(index))
    }

    /// Sends a stream. Lanes may send different lengths.
    pub fn send_stream(&mut self, bytes: &[u8]) {
        let mut round = 0;
        while self.any(round < stream_rounds(bytes.len())) {
            self.send_with(|packet| packet.write_stream(round, bytes));
            round += 1;
        }
    }

    /// Receives a stream and returns its length. What does not fit in `bytes` is dropped.
    pub fn receive_stream(&mut self, bytes: &mut [u8]) -> usize {
        let packet = self.receive_shared();
        let length = packet.word(0) as usize;
        let kept = length.min(bytes.len());
        packet.read_stream(0, &mut bytes[..kept]);
        let mut round = 1;
        while self.any(round < stream_rounds(length)) {
            self.receive_shared().read_stream(round, &mut bytes[..kept]);
            round += 1;
        }
        length
    }

    /// Whether `vote` is true in any lane that shares this port. The lanes use this to agree on
    /// their next step.
    #[inline]
    pub fn any(&self, vote: bool) -> bool {
        self.wave.ballot(self.mask, vote) != 0
    }

    /// Finds a free port and locks it for the lanes in `mask`, waiting if all ports are taken.
    #[inline]
    pub(super) fn lock(client: &'a Client<'a>, wave: &'a W, mask: u64) -> Self {
        let count = client.ports.count() as u32;
        let index = (wave.broadcast(mask, wave.home(count)) % count) as usize;
        let mut port = Self { client, wave, mask, index, outbox_bit: 0, last_step: Step::None };
        for attempts in 0u64.. {
            let before = if port.is_leader() {
                client.locks[port.index].fetch_or(LOCKED, Relaxed)
            } else {
                0
            };
            if !port.any(before & LOCKED != 0) {
                fence(Acquire);
                port.outbox_bit = port.any(before & OUTBOX_BIT != 0).into();
                break;
            }
            port.index = if port.index + 1 == count as usize { 0 } else { port.index + 1 };
            if attempts + 1 >= count.into() {
                wave.pause((attempts / u64::from(count)) as u32);
            }
        }
        port
    }

    /// Writes the lane mask and the opcode, which the server reads with the first packet.
    #[inline]
    pub(super) fn write_header(&self, opcode: u32) {
        if self.is_leader() {
            self.client.ports.lane_mask(self.index).store(self.mask, Relaxed);
            self.client.ports.opcode(self.index).store(opcode.into(), Relaxed);
        }
    }

    /// Unlocks the port. It first waits for the server to take the last packet, so that the next
    /// wave to lock the port can use it at once.
    #[inline]
    pub(super) fn close(self) {
        if self.last_step == Step::Sent {
            self.await_ownership();
        }
        self.release_writes();
        if self.is_leader() {
            // A plain store would be correct, but loom does not order one after another wave's
            // failed `fetch_or`.
            self.client.locks[self.index].swap(self.outbox_bit * OUTBOX_BIT, Relaxed);
        }
    }

    /// Makes an [`express`](crate::wire::express) call and returns the host function's result.
    #[inline]
    pub(super) fn call_express(&mut self, function: u64, argument: &[u8]) -> u64 {
        let ports = &self.client.ports;
        let lane = self.wave.lane() as usize;
        let word = |index| ports.express_word(self.index, index, lane);
        let mut head = PENDING | (argument.len() as u64) << SIZE_SHIFT | function;
        for index in 0..argument_words(argument.len()) {
            let value = word_from(&argument[index * 8..]);
            head |= value >> 63 << (TOP_BITS_SHIFT + index);
            word(1 + index).store(PENDING | value, Relaxed);
        }
        word(0).store(head, Relaxed);
        self.outbox_bit ^= 1;
        if self.is_leader() {
            let outbox = self.mask.count_ones() << LANES_SHIFT | self.outbox_bit;
            ports.outbox[self.index].store(outbox, Relaxed);
        }
        self.wait_for(|| {
            // The result has 64 bits and `PENDING` takes one, so its top bit comes in the head.
            let low = word(1).load(Relaxed);
            let top = word(0).load(Relaxed);
            ((low | top) & PENDING == 0).then_some(top << 63 | low)
        })
    }

    /// Waits for the server's next packet, and returns it in place, without reading it.
    #[inline]
    pub(super) fn receive_shared(&mut self) -> SharedPacket<'a> {
        if self.last_step == Step::Received {
            self.hand_over();
        }
        self.await_ownership();
        self.last_step = Step::Received;
        self.packet()
    }

    #[inline]
    fn send_with(&mut self, fill: impl FnOnce(SharedPacket)) {
        if self.last_step == Step::Sent {
            self.await_ownership();
        }
        fill(self.packet());
        self.hand_over();
        self.last_step = Step::Sent;
    }

    /// Passes the port to the server, by flipping the outbox's bit.
    #[inline]
    fn hand_over(&mut self) {
        self.release_writes();
        self.outbox_bit ^= 1;
        if self.is_leader() {
            self.client.ports.outbox[self.index].store(self.outbox_bit, Relaxed);
        }
    }

    /// Waits for the port's other lanes, and orders all their accesses before the leader's next
    /// store.
    #[inline]
    fn release_writes(&self) {
        self.any(false);
        fence(Release);
    }

    /// Waits until the server has handed the port back.
    #[inline]
    fn await_ownership(&self) {
        let inbox = &self.client.ports.inbox[self.index];
        self.wait_for(|| (inbox.load(Relaxed) == self.outbox_bit).then_some(()));
    }

    #[inline]
    fn wait_for<T>(&self, ready: impl Fn() -> Option<T>) -> T {
        let mut attempts = 0u32;
        loop {
            if let Some(value) = ready() {
                fence(Acquire);
                return value;
            }
            self.wave.pause(attempts);
            attempts = attempts.saturating_add(1);
        }
    }

    /// Whether this is the port's lowest lane, which writes the lock, the header and the outbox for
    /// all of them.
    #[inline]
    fn is_leader(&self) -> bool {
        self.wave.lane() == self.mask.trailing_zeros()
    }

    #[inline]
    fn packet(&self) -> SharedPacket<'a> {
        self.client.ports.packet(self.index, self.wave.lane() as usize)
    }
}
