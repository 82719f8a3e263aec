//! The state machine of one call, from its first packet to its last.
//!
//! A *round* is one packet for each calling lane. Each time the server owns the port, it reads a
//! round of the request, writes a round of the reply, or does both. Then it hands the port back.

use super::services::{self, PrintfCall};
use crate::atomic::Ordering::Relaxed;
use crate::transcript::{LastRow, Reply, Transcript};
use crate::wire::{Op, PACKET_BYTES, SharedPacket, lanes_of, stream_rounds};
use crate::{Bytes, Cause, Fault, Host, Item, Ports, Shape};

pub(super) enum Progress {
    Continues,
    Finished,
}

/// A call in progress on one port. `B` is the host's [`Bytes`].
pub(super) struct Call<B> {
    port: usize,
    opcode: u32,
    /// The built-in operation, or `None` for an opcode that the host defines.
    op: Option<Op>,
    shape: Shape,
    /// The calling lanes. The mask is read only once, since a faulty kernel could change it.
    mask: u64,
    items_received: usize,
    /// The request is whole, and the service has run.
    replying: bool,
    /// How many rounds of the current item are done.
    round: usize,
    /// How many rounds the current item takes, which its longest lane decides.
    round_count: usize,
    request: Transcript<B>,
    /// For each lane, the reply's stream followed by its packet.
    reply: Transcript<B>,
}

impl<B: Bytes> Call<B> {
    /// Starts a call from the port's header.
    pub(super) fn begin(
        ports: &Ports,
        port: usize,
        opcode: u32,
        host: &impl Host,
    ) -> Result<Self, Cause> {
        let mask = ports.lane_mask(port).load(Relaxed);
        if mask.checked_ilog2().is_none_or(|highest| highest as usize >= ports.lanes) {
            return Err(Cause::BadHeader);
        }
        let op = Op::decode(ports.generation, opcode);
        let shape = op.map(services::shape).or_else(|| host.shape(opcode));
        Ok(Self {
            port,
            opcode,
            op,
            shape: shape.filter(|shape| !shape.request.is_empty()).ok_or(Cause::UnknownOpcode)?,
            mask,
            items_received: 0,
            replying: false,
            round: 0,
            round_count: 0,
            request: Transcript::default(),
            reply: Transcript::default(),
        })
    }

    pub(super) fn memory_held(&self) -> usize {
        self.request.len() + self.reply.len()
    }

    pub(super) fn fault(&self, cause: Cause) -> Fault {
        Fault { port: self.port as u32, opcode: self.opcode, cause }
    }

    /// Takes one step, holding at most `byte_limit` bytes afterwards.
    pub(super) fn advance(
        &mut self,
        ports: &Ports,
        byte_limit: usize,
        host: &mut impl Host,
    ) -> Result<Progress, Cause> {
        if !self.replying {
            self.request.byte_limit = byte_limit;
            if !self.receive(ports)? || self.ask_for_more(ports) {
                return Ok(Progress::Continues);
            }
            self.reply.byte_limit = byte_limit.saturating_sub(self.request.len());
            self.execute(host)?;
        }
        Ok(self.send(ports))
    }

    /// Each calling lane's packet, with the lane's position among the callers (its rank).
    fn packets<'a>(
        &self,
        ports: &'a Ports,
    ) -> impl Iterator<Item = (usize, SharedPacket<'a>)> + use<'a, B> {
        let port = self.port;
        lanes_of(self.mask).map(move |lane| ports.packet(port, lane)).enumerate()
    }

    fn lanes(&self) -> usize {
        self.mask.count_ones() as usize
    }

    /// Reads a round, and returns whether it completed an item.
    fn receive(&mut self, ports: &Ports) -> Result<bool, Cause> {
        // Only `printf` sends more items than its shape lists: one stream for each `%s`.
        let item = self.shape.request.get(self.items_received).unwrap_or(&Item::Stream);
        if self.round == 0 {
            self.request.push_row(self.lanes())?;
            self.round_count = 1;
        }
        for (rank, packet) in self.packets(ports) {
            match (item, self.round) {
                (Item::Packet, _) => {
                    packet.read_bytes(self.request.extend(rank, PACKET_BYTES as u64)?);
                }
                (Item::Stream, 0) => {
                    let stream = self.request.extend(rank, packet.word(0))?;
                    self.round_count = self.round_count.max(stream_rounds(stream.len()));
                    packet.read_stream(0, stream);
                }
                (Item::Stream, round) => packet.read_stream(round, self.request.last_item(rank)),
            }
        }
        self.round = (self.round + 1) % self.round_count;
        self.items_received += usize::from(self.round == 0);
        Ok(self.round == 0)
    }

    /// Returns whether the request has another item. For `printf`, it also tells each lane what to
    /// send in that item.
    fn ask_for_more(&self, ports: &Ports) -> bool {
        let mut more = self.items_received < self.shape.request.len();
        if let Some(printf) = self.op.and_then(PrintfCall::of) {
            for (rank, packet) in self.packets(ports) {
                let wanted = printf.ask_for_next(self.request.lane(rank), self.items_received);
                more |= wanted.is_some();
                packet.write(&wanted.unwrap_or_default());
            }
        }
        more
    }

    /// Runs the service for each lane, and stores the replies.
    fn execute(&mut self, host: &mut impl Host) -> Result<(), Cause> {
        self.reply.push_row(self.lanes())?;
        self.replying = true;
        self.round_count = 0;
        for rank in 0..self.lanes() {
            let request = self.request.lane(rank);
            let mut reply = Reply { packet: [0; _], streams: &mut self.reply, rank };
            let refusal = match self.op {
                Some(op) => services::serve(op, request, &mut reply, host)?,
                None => host.handle(self.opcode, request, &mut reply).map(|()| None)?,
            };
            if self.shape.reply_stream {
                self.round_count = self.round_count.max(stream_rounds(reply.stream().len()));
            } else {
                reply.truncate(0);
            }
            reply.append(reply.packet.map(u64::to_le_bytes).as_flattened())?;
            if let Some(cause) = refusal {
                host.report(self.fault(cause));
            }
        }
        Ok(())
    }

    /// Writes the next round of the reply.
    fn send(&mut self, ports: &Ports) -> Progress {
        for (rank, packet) in self.packets(ports) {
            let bytes = self.reply.last_item(rank);
            let (stream, last_packet) = bytes.split_at(bytes.len() - PACKET_BYTES);
            if self.round < self.round_count {
                packet.write_stream(self.round, stream);
            } else if self.shape.reply_packet {
                packet.write_bytes(last_packet);
            }
        }
        self.round += 1;
        let steps = self.round_count + usize::from(self.shape.reply_packet);
        if self.round < steps { Progress::Continues } else { Progress::Finished }
    }
}
