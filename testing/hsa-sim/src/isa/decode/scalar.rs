//! SOP1, SOP2, SOPC, SOPK and SOPP.

use super::{Bits, Decoded};
use crate::isa::instruction::{Instruction, Operand};
use crate::isa::{mnemonics, scalar};

pub(super) fn decode(bits: Bits) -> Decoded {
    let (encoding, opcode) = match bits.field(23, 7) {
        0x7F => ("sopp", bits.field(16, 7)),
        0x7E => ("sopc", bits.field(16, 7)),
        0x7D => ("sop1", bits.field(8, 8)),
        0x60.. => ("sopk", bits.field(23, 5)),
        opcode => ("sop2", opcode),
    };
    let name = mnemonics::find(encoding, opcode)?;
    let register = Operand::Scalar(bits.field(16, 7) as u8);
    let constant = |value: i32| Operand::Constant(value as u64);
    let [first, second] = [0, 8].map(|at| bits.operand(bits.field(at, 8)));
    let signed = bits.signed(0, 16);
    let [first, second] = match (encoding, name) {
        (_, "s_set_gpr_idx_on") => [first?, constant(bits.field(8, 4) as i32)],
        (_, "s_setreg_b32") => [register; 2],
        (_, "s_setreg_imm32_b32") => [bits.literal(); 2],
        ("sopk", _) if name.ends_with("u32") => [register, constant(signed & 0xFFFF)],
        ("sopk", _) if name.starts_with("s_cmpk") => [register, constant(signed)],
        ("sopk" | "sopp", _) => [constant(signed), register],
        ("sop1", _) => [first?, register],
        _ => [first?, second?],
    };

    let mut instruction = Instruction::new(4);
    instruction.sources[..2].copy_from_slice(&[first.into(), second.into()]);
    instruction.destination = bits.field(16, 7) as u16;
    instruction.immediate = signed;
    instruction.action = scalar::action(name, &mut instruction).ok_or(name)?;
    Ok(instruction)
}
