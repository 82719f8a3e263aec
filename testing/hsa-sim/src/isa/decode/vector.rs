//! VOP1, VOP2, VOPC with their SDWA and DPP forms, VOP3 and VOP3P.

use super::{Bits, Decoded};
use crate::isa::cross_lane::{self, Dpp};
use crate::isa::instruction::{Action, Field, Instruction, Operand, Operation, Rest, Source};
use crate::isa::lanes::Half;
use crate::isa::packed::Packing;
use crate::isa::wave::{ACCUMULATORS, VCC};
use crate::isa::{float, integer, mnemonics, packed};

const SDWA: u32 = 249;
const DPP: u32 = 250;
const SCALES: [f32; 4] = [1.0, 2.0, 4.0, 0.5];

/// The short encodings' opcodes, as VOP3 numbers them. Comparisons come first.
const VOP2: u32 = 256;
const VOP1: u32 = 320;
const VOP3: u32 = 448;

fn mnemonic(opcode: u32) -> Result<&'static str, String> {
    match opcode {
        ..VOP2 => Ok("v_cmp"),
        VOP2..VOP1 => mnemonics::find("vop2", opcode - VOP2),
        VOP1..VOP3 => mnemonics::find("vop1", opcode - VOP1),
        _ => mnemonics::find("vop3", opcode),
    }
}

pub(super) fn short(bits: Bits) -> Decoded {
    let opcode = match bits.field(25, 6) {
        0x3E => bits.field(17, 8),
        0x3F => VOP1 + bits.field(9, 8),
        opcode => VOP2 + opcode,
    };
    let name = mnemonic(opcode)?;
    let mut instruction = Instruction::new(4);
    instruction.destination = bits.register(17);
    instruction.sources[1] = Operand::Vector(bits.register(9)).into();
    instruction.sources[2] = Operand::Scalar(VCC).into();
    match bits.field(0, 9) {
        SDWA => sub_dword(bits, opcode, &mut instruction)?,
        DPP => data_parallel(bits, &mut instruction),
        code => instruction.sources[0] = bits.operand(code)?.into(),
    }
    if name.contains("mk_") {
        instruction.sources[2] =
            std::mem::replace(&mut instruction.sources[1], bits.literal().into());
    } else if name.contains("ak_") {
        instruction.sources[2] = bits.literal().into();
    }
    finish(name, opcode, instruction)
}

fn sub_dword(bits: Bits, opcode: u32, instruction: &mut Instruction) -> Result<(), String> {
    let field = |first| match bits.field(first, 3) as u8 {
        byte @ 0..4 => Field { shift: 8 * byte, bits: 8 },
        half @ (4 | 5) => Field::half(half == 5),
        _ => Field::WHOLE,
    };
    let source = |register, first: u32| -> Result<Source, String> {
        Ok(Source {
            operand: bits
                .operand(bits.field(register, 8) + if bits.flag(first + 7) { 0 } else { 256 })?,
            field: field(first),
            sign_extend: bits.flag(first + 3),
            negate: bits.flag(first + 4),
            absolute: bits.flag(first + 5),
        })
    };
    instruction.size = 8;
    instruction.sources[0] = source(32, 48)?;
    instruction.sources[1] = source(9, 56)?;
    if opcode >= VOP2 {
        instruction.field = field(40);
        instruction.rest =
            [Rest::Zero, Rest::SignExtend, Rest::Preserve][bits.field(43, 2) as usize % 3];
        instruction.clamp = bits.flag(45);
        instruction.scale = SCALES[bits.field(46, 2) as usize];
    } else if bits.flag(47) {
        instruction.flags_destination = bits.field(40, 7) as u8;
    }
    Ok(())
}

fn data_parallel(bits: Bits, instruction: &mut Instruction) {
    instruction.size = 8;
    instruction.sources[0] = Operand::Vector(bits.register(32)).into();
    for (source, first) in instruction.sources.iter_mut().zip([52, 54]) {
        (source.negate, source.absolute) = (bits.flag(first), bits.flag(first + 1));
    }
    instruction.dpp = Some(Dpp {
        control: bits.field(40, 9) as usize,
        missing_is_zero: bits.flag(51),
        banks: bits.field(56, 4),
        rows: bits.field(60, 4),
    });
}

fn with_three_sources(bits: Bits) -> Decoded {
    let mut instruction = Instruction::new(8);
    for (source, first) in instruction.sources.iter_mut().zip([32, 41, 50]) {
        *source = bits.operand(bits.field(first, 9))?.into();
    }
    instruction.destination = bits.register(0);
    instruction.clamp = bits.flag(15);
    Ok(instruction)
}

pub(super) fn long(bits: Bits) -> Decoded {
    let opcode = bits.field(16, 10);
    let name = mnemonic(opcode)?;
    let mut instruction = with_three_sources(bits)?;
    // These have a scalar destination where the others have absolute values and half selectors.
    let carries =
        ["_co_", "div_scale", "mad_u64", "mad_i64"].iter().any(|part| name.contains(part));
    instruction.flags_destination = bits.field(if carries { 8 } else { 0 }, 7) as u8;
    instruction.scale = SCALES[bits.field(59, 2) as usize];
    for (index, source) in (0..).zip(&mut instruction.sources) {
        source.negate = bits.flag(61 + index);
        source.absolute = !carries && bits.flag(8 + index);
        if !carries && bits.flag(11 + index) {
            source.field = Field::half(true);
        }
    }
    let writes_half = name.ends_with("16") && !name.contains("32") && !name.contains("legacy");
    if opcode >= VOP3 && writes_half {
        (instruction.field, instruction.rest) = (Field::half(bits.flag(14)), Rest::Preserve);
    }
    finish(name, opcode, instruction)
}

pub(super) fn packed(bits: Bits) -> Decoded {
    let name = mnemonics::find("vop3p", bits.field(16, 7))?;
    let mut instruction = with_three_sources(bits)?;
    if name.starts_with("v_accvgpr") || name.starts_with("v_dot4") {
        return finish(name, VOP3, instruction);
    }
    instruction.packing = Packing {
        select: [bits.field(11, 3), bits.field(59, 2) | bits.field(14, 1) << 2].map(|it| it as u8),
        negate: [bits.field(61, 3), bits.field(8, 3)].map(|it| it as u8),
    };
    instruction.action = Action::Vector(packed::operation(name, &mut instruction).ok_or(name)?);
    Ok(instruction)
}

/// Adds the operands that the mnemonic implies, and its meaning.
fn finish(name: &str, opcode: u32, mut instruction: Instruction) -> Decoded {
    if name.contains("mac_") || name.contains("dot4c") {
        instruction.sources[2].operand = Operand::Vector(instruction.destination);
    }
    if let ("v_accvgpr_read_b32" | "v_accvgpr_mov_b32", Operand::Vector(register)) =
        (name, &mut instruction.sources[0].operand)
    {
        *register += ACCUMULATORS;
    }
    if matches!(name, "v_accvgpr_write_b32" | "v_accvgpr_mov_b32") {
        instruction.destination += ACCUMULATORS;
    }
    instruction.action = match name {
        "v_nop" => Action::Nothing,
        "v_cmp" => {
            let operation = comparison(opcode, &mut instruction);
            Action::Vector(operation.ok_or_else(|| format!("vopc opcode {opcode}"))?)
        }
        _ => {
            let integer = if instruction.clamp { integer::saturating } else { integer::operation };
            let operation = float::operation(name).or_else(|| integer(name));
            let clamp = if instruction.clamp { " with clamp" } else { "" };
            let action = operation.map(Action::Vector).or_else(|| cross_lane::action(name));
            action.ok_or_else(|| format!("{name}{clamp}"))?
        }
    };
    Ok(instruction)
}

/// Comparisons come in blocks of 32: for one float type, or for a signed and an unsigned integer
/// type. The second half of a block also writes EXEC.
fn comparison(opcode: u32, instruction: &mut Instruction) -> Option<Operation> {
    use integer::compare;
    let is_class_test = opcode < 32;
    instruction.flags_set_exec = opcode & if is_class_test { 1 } else { 16 } != 0;
    instruction.immediate = opcode as i32 % 16;
    Some(match (opcode / 32, opcode & 8 != 0) {
        (0, _) => float::class_test(opcode)?,
        (1, _) => compare::<Half>,
        (2, _) => compare::<f32>,
        (3, _) => compare::<f64>,
        (5, false) => compare::<i16>,
        (5, true) => compare::<u16>,
        (6, false) => compare::<i32>,
        (6, true) => compare::<u32>,
        (7, false) => compare::<i64>,
        (7, true) => compare::<u64>,
        _ => return None,
    })
}
