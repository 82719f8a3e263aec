//! A warp's registers and stacks, and the operations that change them.

use std::sync::LazyLock;
use std::sync::atomic::{Ordering, fence};
use std::time::Instant;

use super::access::{Scratch, Surroundings};
use super::group::{Frame, Group};
use super::{builtin, coordinates};
use crate::ptx::{
    Address, Callee, Control, Lanes, Op, Register, Row, Slot, Space, Special, Value, WARP_SIZE,
    each,
};
use crate::settings::{MAX_STACK, multiprocessors};
use crate::status::{Result, Status};

const MAX_CALL_DEPTH: usize = 4096;

pub(super) struct Threads {
    /// Lane 0's index in the block.
    pub(super) first: usize,
    /// What each lane has brought to a shuffle or a vote.
    pub(super) offered: Row,
    /// Lanes in different functions use the same rows, each in its own column.
    registers: Vec<Row>,
    stacks: [Scratch; WARP_SIZE],
    result: Row,
}

fn row<'a>(registers: &'a [Row], frame: &Frame<'a>, value: Value) -> &'a Row {
    match value {
        Value::Register(register) => &registers[frame.registers + register],
        Value::Constant(index) => &frame.function.constants[index],
    }
}

impl Threads {
    pub(super) fn new(first: usize) -> Self {
        let [offered, result] = Default::default();
        Self { first, offered, registers: Vec::new(), stacks: Default::default(), result }
    }

    pub(super) fn make_room(&mut self, frame: &Frame, lanes: Lanes) {
        let rows = self.registers.len().max(frame.registers + frame.function.registers);
        self.registers.resize(rows, Row::default());
        if frame.function.frame_size != 0 {
            each(lanes).for_each(|lane| self.stacks[lane].resize(frame.stack_end()));
        }
    }

    #[inline]
    pub(super) fn row<'a>(&'a self, frame: &Frame<'a>, value: Value) -> &'a Row {
        row(&self.registers, frame, value)
    }

    #[inline]
    pub(super) fn set(
        &mut self,
        frame: &Frame,
        to: Register,
        lanes: Lanes,
        value: impl Fn(usize) -> u64,
    ) {
        let row = &mut self.registers[frame.registers + to];
        each(lanes).for_each(|lane| row[lane] = value(lane));
    }

    pub(super) fn offer(&mut self, frame: &Frame, value: Value, lanes: Lanes) {
        let values = row(&self.registers, frame, value);
        each(lanes).for_each(|lane| self.offered[lane] = values[lane]);
    }

    #[inline]
    pub(super) fn lanes_where(&self, frame: &Frame, predicate: Register, wanted: bool) -> Lanes {
        let row = &self.registers[frame.registers + predicate];
        let set = (0..WARP_SIZE).fold(0, |set, lane| set | (row[lane] as Lanes & 1) << lane);
        if wanted { set } else { !set }
    }

    #[inline]
    fn address(&self, frame: &Frame, address: &Address, lane: usize) -> u64 {
        let origin = if address.space == Space::Frame { frame.stack as u64 } else { 0 };
        self.row(frame, address.base)[lane].wrapping_add(address.offset).wrapping_add(origin)
    }

    /// Runs an operation that keeps the lanes together.
    #[inline]
    pub(super) fn execute(
        &mut self,
        op: &Op,
        frame: &Frame,
        lanes: Lanes,
        around: &mut Surroundings,
    ) -> Result {
        match *op {
            Op::Compute { to, operands: [a, b, c, d], ref alu } => {
                let row = |value| row(&self.registers, frame, value);
                alu(&mut self.result, [row(a), row(b), row(c), row(d)], lanes);
                let to = &mut self.registers[frame.registers + to];
                match lanes {
                    Lanes::MAX => *to = self.result,
                    _ => each(lanes).for_each(|lane| to[lane] = self.result[lane]),
                }
            }
            Op::Read { to, special } => self.read(to, special, frame, lanes, around),
            Op::Load { ref to, ref address, ty } => {
                let len = (ty.size() * to.len()) as u64;
                for lane in each(lanes) {
                    let at = self.address(frame, address, lane);
                    let place = around.place(&self.stacks[lane], address.space, at, len)?;
                    for (index, register) in to.iter().enumerate() {
                        let value = place.element(index, ty.size()).load(ty.size());
                        self.registers[frame.registers + register][lane] = ty.extend(value);
                    }
                }
            }
            Op::Store { ref values, ref address, ty } => {
                let len = (ty.size() * values.len()) as u64;
                for lane in each(lanes) {
                    let at = self.address(frame, address, lane);
                    let place = around.place(&self.stacks[lane], address.space, at, len)?;
                    for (index, &value) in values.iter().enumerate() {
                        place
                            .element(index, ty.size())
                            .store(ty.size(), self.row(frame, value)[lane]);
                    }
                }
            }
            Op::Atomic { to, ref address, ty, operands, ref update } => {
                for lane in each(lanes) {
                    let at = self.address(frame, address, lane);
                    let place =
                        around.place(&self.stacks[lane], address.space, at, ty.size() as u64)?;
                    let [b, c] = operands.map(|value| self.row(frame, value)[lane]);
                    self.registers[frame.registers + to][lane] =
                        place.update(ty.size(), |old| update(old, b, c));
                }
            }
            Op::Fence => fence(Ordering::SeqCst),
            // Only reached when its guard excludes every lane.
            Op::Control(_) => {}
        }
        Ok(())
    }

    fn read(
        &mut self,
        to: Register,
        special: Special,
        frame: &Frame,
        lanes: Lanes,
        around: &Surroundings,
    ) {
        static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
        let (launch, first) = (around.launch, self.first);
        let uniform = match special {
            Special::Thread(axis) => {
                return self.set(frame, to, lanes, |lane| {
                    coordinates((first + lane) as u64, launch.block)[axis]
                });
            }
            Special::OfLane(value) => return self.set(frame, to, lanes, |lane| value(lane as u64)),
            Special::BlockSize(axis) => launch.block[axis].into(),
            Special::Block(axis) => coordinates(around.block_index, launch.grid)[axis],
            Special::GridSize(axis) => launch.grid[axis].into(),
            Special::Warp => (first / WARP_SIZE) as u64,
            Special::Multiprocessor => around.block_index % u64::from(multiprocessors()),
            Special::ActiveLanes => lanes.into(),
            Special::Clock => EPOCH.elapsed().as_nanos() as u64,
            Special::DynamicSharedSize => launch.dynamic_shared.into(),
            Special::Frame => frame.stack as u64,
        };
        self.set(frame, to, lanes, |_| uniform);
    }

    /// Enters the function at `address`, or runs it if it is the driver's.
    pub(super) fn call<'l>(
        &mut self,
        group: &mut Group<'l>,
        address: u64,
        arguments: &[Slot],
        result: Option<Slot>,
        around: &mut Surroundings<'_, 'l>,
    ) -> Result {
        let caller = group.frame;
        let function = match around.launch.program.callee_at(address) {
            Some(Callee::Defined(function)) => function,
            Some(Callee::External(name)) => {
                let in_stack = |slot: &Slot| {
                    caller.stack + slot.offset..caller.stack + slot.offset + slot.size.min(8)
                };
                for lane in each(group.lanes) {
                    let stack = &mut self.stacks[lane];
                    let word = |slot| {
                        stack.bytes()[in_stack(slot)]
                            .iter()
                            .rfold(0, |high, &low| high << 8 | u64::from(low))
                    };
                    let words: Vec<u64> = arguments.iter().map(word).collect();
                    let value = builtin::call(name, &words, stack, around)?;
                    if let Some(range) = result.as_ref().map(in_stack) {
                        stack.bytes()[range.clone()]
                            .copy_from_slice(&value.to_le_bytes()[..range.len()]);
                    }
                }
                group.frame.pc += 1;
                return Ok(());
            }
            None => {
                return Err(
                    Status::INVALID_PC.because(format_args!("{address:#x} is not a function"))
                );
            }
        };
        let registers = caller.registers + caller.function.registers;
        let callee = Frame { function, pc: 0, registers, stack: caller.stack_end() };
        if callee.stack_end() > MAX_STACK || group.callers.len() == MAX_CALL_DEPTH {
            return Err(Status::ILLEGAL_ADDRESS
                .because(format_args!("the stack overflows in {}", function.name)));
        }
        self.make_room(&callee, group.lanes);
        for (&argument, &parameter) in arguments.iter().zip(&function.parameters) {
            self.pass(group.lanes, (&caller, argument), (&callee, parameter));
        }
        group.callers.push(caller);
        group.frame = callee;
        Ok(())
    }

    /// Returns from the running function, or ends the threads if that is the kernel.
    pub(super) fn leave(&mut self, group: &mut Group) {
        let Some(caller) = group.callers.pop() else {
            group.lanes = 0;
            return;
        };
        if let Some(&Control::Call { result: Some(to), .. }) = caller.control()
            && let Some(from) = group.frame.function.result
        {
            self.pass(group.lanes, (&group.frame, from), (&caller, to));
        }
        group.frame = Frame { pc: caller.pc + 1, ..caller };
    }

    /// Copies a parameter from one frame to another.
    fn pass(&mut self, lanes: Lanes, (source, from): (&Frame, Slot), (target, to): (&Frame, Slot)) {
        let start = source.stack + from.offset;
        for lane in each(lanes) {
            self.stacks[lane]
                .bytes()
                .copy_within(start..start + from.size.min(to.size), target.stack + to.offset);
        }
    }
}
