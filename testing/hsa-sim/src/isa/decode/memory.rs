//! SMEM, DS, FLAT (with its global and scratch segments) and MUBUF.

use super::{Bits, Decoded};
use crate::config::{CONFIG, Processor};
use crate::isa::access::{Access, Addressing, Transfer};
use crate::isa::instruction::{Action, Instruction, Operand};
use crate::isa::wave::ACCUMULATORS;
use crate::isa::{cross_lane, mnemonics, scalar};

const NONE: Operand = Operand::Constant(0);

fn instruction(action: Action) -> Instruction {
    Instruction { action, ..Instruction::new(8) }
}

/// A data register, which the bit `accumulate` moves to the accumulation registers.
fn data_register(bits: Bits, first: u32, accumulate: u32) -> u16 {
    bits.register(first) + if bits.flag(accumulate) { ACCUMULATORS } else { 0 }
}

pub(super) fn scalar(bits: Bits) -> Decoded {
    let name = mnemonics::find("smem", bits.field(18, 8))?;
    let destination = bits.field(6, 7) as u16;
    if !name.starts_with("s_load_") {
        let mut instruction = Instruction { destination, ..Instruction::new(8) };
        instruction.action = scalar::action(name, &mut instruction).ok_or(name)?;
        return Ok(instruction);
    }
    let (has_immediate, has_register) = (bits.flag(17), bits.flag(14));
    let offset = match (has_register, has_immediate) {
        (true, _) => Operand::Scalar(bits.field(57, 7) as u8),
        (false, false) => Operand::Scalar(bits.field(32, 7) as u8),
        (false, true) => NONE,
    };
    Ok(instruction(Action::Memory(Access {
        addressing: Addressing::Scalar { base: 2 * bits.field(0, 6) as u8, offset },
        transfer: Transfer::parse(&name["s_".len()..]).ok_or(name)?,
        offset: if has_immediate { bits.signed(32, 21) } else { 0 },
        second: None,
        data: 0,
        compare: 0,
        destination: Some(destination),
    })))
}

pub(super) fn lds(bits: Bits) -> Decoded {
    let name = mnemonics::find("ds", bits.field(17, 8))?;
    let address = bits.register(32);
    let [first, second, destination] = [40, 48, 56].map(|at| data_register(bits, at, 25));
    let offset = bits.field(0, 16) as i32;
    if let Some(action) = cross_lane::action(name) {
        let sources = [address, first, second].map(|register| Operand::Vector(register).into());
        return Ok(Instruction { sources, destination, immediate: offset, ..instruction(action) });
    }
    let transfer = Transfer::parse(&name["ds_".len()..]).ok_or(name)?;
    let returns = name.contains("_rtn") || name.starts_with("ds_read");
    let mut access = Access {
        addressing: Addressing::Lds { address },
        transfer,
        offset,
        second: None,
        data: if name.starts_with("ds_cmpst") { second } else { first },
        compare: first,
        destination: returns.then_some(destination),
    };
    if name.starts_with("ds_read2") || name.starts_with("ds_write2") {
        let unit = transfer.bytes() as i32 * if name.contains("st64") { 64 } else { 1 };
        (access.offset, access.second) =
            ((offset & 0xFF) * unit, Some(((offset >> 8) * unit, second)));
    }
    Ok(instruction(Action::Memory(access)))
}

/// An access whose atomics keep their operands side by side, and return only if asked.
fn vector_access(
    addressing: Addressing,
    transfer: Transfer,
    offset: i32,
    [data, destination]: [u16; 2],
    returns: bool,
) -> Instruction {
    let returns = returns || !matches!(transfer, Transfer::Atomic { .. });
    instruction(Action::Memory(Access {
        addressing,
        transfer,
        offset,
        second: None,
        data,
        compare: data + transfer.bytes() as u16 / 4,
        destination: returns.then_some(destination),
    }))
}

pub(super) fn flat(bits: Bits) -> Decoded {
    const NO_BASE: u8 = 0x7F;
    let name = mnemonics::find("flat", bits.field(18, 7))?;
    let (address, base) = (bits.register(32), bits.field(48, 7) as u8);
    let (segment, addressing, offset) = match (bits.field(14, 2), base) {
        (0, _) => ("flat", Addressing::Flat { address }, bits.field(0, 12) as i32),
        (1, _) => {
            let has_vector = match CONFIG.processor {
                Processor::Gfx90a => base == NO_BASE,
                Processor::Gfx942 => bits.flag(13),
            };
            let base = if base == NO_BASE { NONE } else { Operand::Scalar(base) };
            let offset = has_vector.then_some(address);
            ("scratch", Addressing::Private { base, offset }, bits.signed(0, 13))
        }
        (_, NO_BASE) => ("global", Addressing::Flat { address }, bits.signed(0, 13)),
        _ => ("global", Addressing::Global { base, offset: address }, bits.signed(0, 13)),
    };
    let transfer = Transfer::parse(name).ok_or_else(|| format!("{segment}_{name}"))?;
    let registers = [40, 56].map(|at| data_register(bits, at, 55));
    Ok(vector_access(addressing, transfer, offset, registers, bits.flag(16)))
}

pub(super) fn buffer(bits: Bits) -> Decoded {
    let name = mnemonics::find("mubuf", bits.field(18, 7))?;
    if name.starts_with("buffer_wb") || name.starts_with("buffer_inv") {
        return Ok(instruction(Action::Fence));
    }
    let (indexed, to_lds) = (bits.flag(13), bits.flag(16));
    let transfer = Transfer::parse(&name["buffer_".len()..]).filter(|_| !indexed && !to_lds);
    let addressing = Addressing::Buffer {
        resource: 4 * bits.field(48, 5) as u8,
        base: bits.operand(bits.field(56, 8))?,
        offset: bits.flag(12).then_some(bits.register(32)),
    };
    let registers = [data_register(bits, 40, 55); 2];
    Ok(vector_access(
        addressing,
        transfer.ok_or(name)?,
        bits.field(0, 12) as i32,
        registers,
        bits.flag(14),
    ))
}
