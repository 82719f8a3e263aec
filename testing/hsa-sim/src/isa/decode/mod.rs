//! The encodings. Bits are numbered through both words, so the second starts at 32.

mod memory;
mod scalar;
mod vector;

use super::bus::{LDS_APERTURE, PRIVATE_APERTURE};
use super::instruction::{Instruction, Operand};

/// An instruction, or the name of one that is not implemented.
type Decoded = Result<Instruction, String>;

#[derive(Clone, Copy)]
struct Bits(u64);

impl Bits {
    fn field(self, first: u32, width: u32) -> u32 {
        (self.0 >> first & ((1 << width) - 1)) as u32
    }

    fn signed(self, first: u32, width: u32) -> i32 {
        (self.field(first, width) as i32) << (32 - width) >> (32 - width)
    }

    fn flag(self, bit: u32) -> bool {
        self.field(bit, 1) != 0
    }

    fn register(self, first: u32) -> u16 {
        self.field(first, 8) as u16
    }

    fn literal(self) -> Operand {
        Operand::Literal(self.field(32, 32))
    }

    fn operand(self, code: u32) -> Result<Operand, String> {
        const FLOATS: [f64; 9] =
            [0.5, -0.5, 1.0, -1.0, 2.0, -2.0, 4.0, -4.0, 0.159_154_943_091_895_32];
        Ok(match code {
            0..=127 => Operand::Scalar(code as u8),
            128..=192 => Operand::Constant((code - 128).into()),
            193..=208 => Operand::Constant(192u64.wrapping_sub(code.into())),
            235 => Operand::Constant(LDS_APERTURE),
            236 => Operand::Constant(LDS_APERTURE | 0xFFFF_FFFF),
            237 => Operand::Constant(PRIVATE_APERTURE),
            238 => Operand::Constant(PRIVATE_APERTURE | 0xFFFF_FFFF),
            240..=248 => Operand::Float(FLOATS[code as usize - 240]),
            251 => Operand::VccIsZero,
            252 => Operand::ExecIsZero,
            253 => Operand::Scc,
            255 => self.literal(),
            256.. => Operand::Vector(code as u16 - 256),
            _ => return Err(format!("with the operand {code}")),
        })
    }
}

pub(super) fn decode([first, second]: [u32; 2]) -> Decoded {
    let bits = Bits(u64::from(first) | u64::from(second) << 32);
    let mut instruction = match first >> 26 {
        0x00..=0x1F => vector::short(bits),
        0x20..=0x2F => scalar::decode(bits),
        0x30 => memory::scalar(bits),
        0x34 if bits.field(23, 3) == 7 => vector::packed(bits),
        0x34 => vector::long(bits),
        0x36 => memory::lds(bits),
        0x37 => memory::flat(bits),
        0x38 => memory::buffer(bits),
        encoding => Err(format!("of encoding {encoding:#x}")),
    }?;
    if instruction.sources.iter().any(|source| matches!(source.operand, Operand::Literal(_))) {
        instruction.size = 8;
    }
    Ok(instruction)
}
