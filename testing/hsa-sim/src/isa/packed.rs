//! Vector operations on two values in one operand, and on mixed precisions.

use super::float::{max, min};
use super::instruction::{Field, Instruction, Operand, Operation, Rest};
use super::lanes::{Format, Half, Lane, map, saturate};
use super::wave::Wave;

/// For the result's low and high half, one bit for each of the three sources.
#[derive(Clone, Copy, Default)]
pub(super) struct Packing {
    /// Take the source's high half.
    pub(super) select: [u8; 2],
    pub(super) negate: [u8; 2],
}

impl Packing {
    /// The operands of one half of the result, out of sources whose halves are `bits` wide.
    #[inline(always)]
    fn operands<T: Lane>(self, sources: [u64; 3], half: usize, bits: u32) -> [T; 3] {
        std::array::from_fn(|index| {
            let bit = |bits: u8| u32::from(bits >> index & 1);
            let value = sources[index] >> (bits * bit(self.select[half]));
            T::from_bits(value ^ u64::from(bit(self.negate[half])) << (bits - 1))
        })
    }
}

#[inline(always)]
fn on_halves<T: Lane>(wave: &mut Wave, instruction: &Instruction, operation: impl Fn([T; 3]) -> T) {
    let packing = instruction.packing;
    map(wave, instruction, |_, a: u32, b: u32, c: u32| {
        let half =
            |half| operation(packing.operands([a, b, c].map(u64::from), half, 16)).bits() as u32;
        half(0) | half(1) << 16
    });
}

#[inline(always)]
fn on_singles(wave: &mut Wave, instruction: &Instruction, operation: impl Fn([f32; 3]) -> f32) {
    let packing = instruction.packing;
    map(wave, instruction, |_, a: u64, b: u64, c: u64| {
        let half = |half| operation(packing.operands([a, b, c], half, 32)).bits();
        half(0) | half(1) << 32
    });
}

fn on_half_floats(wave: &mut Wave, instruction: &Instruction, operation: fn([f64; 3]) -> f64) {
    on_halves(wave, instruction, |operands: [Half; 3]| {
        let value = operation(operands.map(|half| half.0));
        Half(if instruction.clamp { saturate(value) } else { value })
    });
}

/// Here the high selector says that a source is a half, and the high negation is an absolute value.
fn mixed_fma(packing: Packing, sources: [u32; 3]) -> f32 {
    let [a, b, c] = std::array::from_fn(|index| {
        let bit = |bits: u8| bits >> index & 1 != 0;
        let half = Field::half(bit(packing.select[0])).extract(sources[index], false);
        let value = match bit(packing.select[1]) {
            true => Half::from_bits(half.into()).0 as f32,
            false => f32::from_bits(sources[index]),
        };
        let value = if bit(packing.negate[1]) { value.abs() } else { value };
        if bit(packing.negate[0]) { -value } else { value }
    });
    a.mul_add(b, c)
}

macro_rules! halves {
    ($type:ty, |$operands:pat_param| $body:expr) => {
        |wave, instruction| on_halves(wave, instruction, |$operands: [$type; 3]| $body)
    };
}

pub(super) fn operation(name: &str, instruction: &mut Instruction) -> Option<Operation> {
    // An inline constant fills the low half only.
    for (index, source) in instruction.sources.iter_mut().enumerate() {
        let is_half = match name.contains("mix") {
            true => instruction.packing.select[1] >> index & 1 != 0,
            false => name.ends_with("f16"),
        };
        if let Operand::Float(value) = source.operand {
            let format = if is_half { Format::F16 } else { Format::F32 };
            source.operand = Operand::Constant(format.float_bits(value));
        }
    }
    Some(match (name, instruction.clamp) {
        ("v_pk_add_u16" | "v_pk_add_i16", false) => halves!(u16, |[a, b, _]| a.wrapping_add(b)),
        ("v_pk_sub_u16" | "v_pk_sub_i16", false) => halves!(u16, |[a, b, _]| a.wrapping_sub(b)),
        ("v_pk_add_u16", true) => halves!(u16, |[a, b, _]| a.saturating_add(b)),
        ("v_pk_sub_u16", true) => halves!(u16, |[a, b, _]| a.saturating_sub(b)),
        ("v_pk_add_i16", true) => halves!(i16, |[a, b, _]| a.saturating_add(b)),
        ("v_pk_sub_i16", true) => halves!(i16, |[a, b, _]| a.saturating_sub(b)),
        ("v_pk_mul_lo_u16", false) => halves!(u16, |[a, b, _]| a.wrapping_mul(b)),
        ("v_pk_mad_u16" | "v_pk_mad_i16", false) => {
            halves!(u16, |[a, b, c]| a.wrapping_mul(b).wrapping_add(c))
        }
        ("v_pk_lshlrev_b16", _) => halves!(u16, |[by, a, _]| a << (by & 15)),
        ("v_pk_lshrrev_b16", _) => halves!(u16, |[by, a, _]| a >> (by & 15)),
        ("v_pk_ashrrev_i16", _) => halves!(i16, |[by, a, _]| a >> (by & 15)),
        ("v_pk_min_u16", _) => halves!(u16, |[a, b, _]| a.min(b)),
        ("v_pk_max_u16", _) => halves!(u16, |[a, b, _]| a.max(b)),
        ("v_pk_min_i16", _) => halves!(i16, |[a, b, _]| a.min(b)),
        ("v_pk_max_i16", _) => halves!(i16, |[a, b, _]| a.max(b)),
        ("v_pk_add_f16", _) => |wave, it| on_half_floats(wave, it, |[a, b, _]| a + b),
        ("v_pk_mul_f16", _) => |wave, it| on_half_floats(wave, it, |[a, b, _]| a * b),
        ("v_pk_fma_f16", _) => |wave, it| on_half_floats(wave, it, |[a, b, c]| a.mul_add(b, c)),
        ("v_pk_min_f16", _) => |wave, it| on_half_floats(wave, it, |[a, b, _]| min(a, b)),
        ("v_pk_max_f16", _) => |wave, it| on_half_floats(wave, it, |[a, b, _]| max(a, b)),
        ("v_pk_add_f32", false) => |wave, it| on_singles(wave, it, |[a, b, _]| a + b),
        ("v_pk_mul_f32", false) => |wave, it| on_singles(wave, it, |[a, b, _]| a * b),
        ("v_pk_fma_f32", false) => |wave, it| on_singles(wave, it, |[a, b, c]| a.mul_add(b, c)),
        ("v_pk_mov_b32", _) => |wave, instruction| {
            let [low, high] = [0, 1].map(|index| 32 * (instruction.packing.select[0] >> index & 1));
            map(wave, instruction, |_, a: u64, b: u64, ()| {
                a >> low & 0xFFFF_FFFF | b >> high << 32
            });
        },
        ("v_fma_mix_f32", _) => {
            |wave, it| map(wave, it, |_, a, b, c| mixed_fma(it.packing, [a, b, c]))
        }
        ("v_fma_mixlo_f16" | "v_fma_mixhi_f16", _) => {
            (instruction.field, instruction.rest) =
                (Field::half(name.contains("hi")), Rest::Preserve);
            |wave, it| map(wave, it, |_, a, b, c| Half(mixed_fma(it.packing, [a, b, c]).into()))
        }
        _ => return None,
    })
}
