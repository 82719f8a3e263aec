//! Vector operations on floating-point numbers.
//!
//! Reciprocals, roots and transcendentals are as exact as the host's, where hardware is allowed an
//! error of about one unit. Denormals are always kept.

use std::f64::consts::TAU;

use super::instruction::Operation;
use super::lanes::{Flagged, Half, Lane, each_lane};

unsafe extern "C" {
    safe fn ldexp(value: f64, exponent: i32) -> f64;
    safe fn frexp(value: f64, exponent: &mut i32) -> f64;
}

/// The first 1216 bits of 2/π.
const TWO_OVER_PI: [u64; 19] = [
    0xA2F9836E4E441529,
    0xFC2757D1F534DDC0,
    0xDB6295993C439041,
    0xFE5163ABDEBBC561,
    0xB7246E3A424DD2E0,
    0x06492EEA09D1921C,
    0xFE1DEB1CB129A73E,
    0xE88235F52EBB4484,
    0xE99C7026B45F7E41,
    0x3991D639835339F4,
    0x9C845F8BBDF9283B,
    0x1FF897FFDE05980F,
    0xEF2F118B5A0A6D1F,
    0x6D367ECF27CB09B7,
    0x4F463F669E5FEA2D,
    0x7527BAC7EBE5F17B,
    0x3D0739F78A5292EA,
    0x6BFB5FB11F8D5D08,
    0x56033046FC7B6BAB,
];

/// The mantissa and the exponent. What is not finite stays as it is, with exponent 0.
fn split(value: f64) -> (f64, i32) {
    let mut exponent = 0;
    (if value.is_finite() { frexp(value, &mut exponent) } else { value }, exponent)
}

/// Ignores a NaN, and takes -0 as less than 0.
pub(super) fn min(a: f64, b: f64) -> f64 {
    if a == b { f64::from_bits(a.to_bits() | b.to_bits()) } else { a.min(b) }
}

pub(super) fn max(a: f64, b: f64) -> f64 {
    -min(-a, -b)
}

fn median(a: f64, b: f64, c: f64) -> f64 {
    if a.is_nan() || b.is_nan() || c.is_nan() {
        return min(min(a, b), c);
    }
    max(min(a, b), min(max(a, b), c))
}

/// The part above the floor, kept under 1 whatever the rounding.
fn fraction(value: f64, largest: f64) -> f64 {
    let fraction = value - value.floor();
    if fraction > largest { largest } else { fraction }
}

/// 53 bits of 2/π, placed for the range reduction of `value`.
fn trig_preop(value: f64, segment: u32) -> f64 {
    let exponent = (value.to_bits() >> 52 & 0x7FF) as usize;
    let shift = segment as usize % 32 * 53 + exponent.saturating_sub(1077);
    let word = |index: usize| u128::from(TWO_OVER_PI.get(index).copied().unwrap_or(0));
    let window = word(shift / 64) << 64 | word(shift / 64 + 1);
    let scale = if exponent >= 1968 { 128 } else { 0 } - 53 - shift as i32;
    ldexp((window << (shift % 64) >> 75) as f64, scale)
}

/// Tests the class of a float with the given numbers of bits against a mask of classes.
fn is_in_class(bits: u64, exponent_bits: u32, mantissa_bits: u32, classes: u32) -> Flagged<()> {
    let mantissa = bits & ((1 << mantissa_bits) - 1);
    let top = (1 << exponent_bits) - 1;
    let negative = bits >> (exponent_bits + mantissa_bits) & 1 != 0;
    let signed = |rank: u64| if negative { 5 - rank } else { 6 + rank };
    let class = match (bits >> mantissa_bits & top, mantissa) {
        (0, 0) => signed(0),
        (0, _) => signed(1),
        (exponent, _) if exponent < top => signed(2),
        (_, 0) => signed(3),
        _ => mantissa >> (mantissa_bits - 1),
    };
    Flagged((), classes >> class & 1 != 0)
}

pub(super) fn class_test(opcode: u32) -> Option<Operation> {
    Some(match opcode / 2 {
        8 => each_lane!(|a: f32, classes: u32| is_in_class(a.bits(), 8, 23, classes)),
        9 => each_lane!(|a: f64, classes: u32| is_in_class(a.bits(), 11, 52, classes)),
        10 => each_lane!(|a: u16, classes: u32| is_in_class(a.bits(), 5, 10, classes)),
        _ => return None,
    })
}

/// Conversion to and from doubles, which hold every narrower float exactly.
trait Float: Lane {
    const LARGEST_FRACTION: f64;
    fn wide(self) -> f64;
    fn narrow(value: f64) -> Self;
}

macro_rules! floats {
    ($($type:ty: $digits:literal, |$value:ident| $wide:expr, $narrow:expr;)*) => {$(
        impl Float for $type {
            const LARGEST_FRACTION: f64 = 1.0 - 1.0 / (1u64 << $digits) as f64;
            #[inline(always)]
            fn wide(self) -> f64 { let $value = self; $wide }
            #[inline(always)]
            fn narrow($value: f64) -> Self { $narrow }
        }
    )*};
}

floats! {
    Half: 11, |value| value.0, Half(value);
    f32: 24, |value| value.into(), value as f32;
    f64: 53, |value| value, value;
}

/// An operation computed in doubles, then rounded to `T`.
macro_rules! widened {
    (|$($operand:ident),*| $body:expr) => {
        each_lane!(|$($operand: T),*| {
            $(let $operand = $operand.wide();)*
            T::narrow($body)
        })
    };
}

/// The operations that mean the same at every width, by their names without it.
fn at_any_width<T: Float>(stem: &str) -> Option<Operation> {
    Some(match stem {
        "v_add" => widened!(|a, b| a + b),
        "v_sub" => widened!(|a, b| a - b),
        "v_subrev" => widened!(|a, b| b - a),
        "v_mul" => widened!(|a, b| a * b),
        "v_min" => widened!(|a, b| min(a, b)),
        "v_max" => widened!(|a, b| max(a, b)),
        "v_min3" => widened!(|a, b, c| min(min(a, b), c)),
        "v_max3" => widened!(|a, b, c| max(max(a, b), c)),
        "v_med3" => widened!(|a, b, c| median(a, b, c)),
        "v_fma" | "v_fmac" | "v_fma_legacy" => widened!(|a, b, c| a.mul_add(b, c)),
        "v_mad" | "v_mac" | "v_madmk" | "v_madak" => {
            widened!(|a, b, c| T::from_bits(T::narrow(a * b).bits()).wide() + c)
        }
        "v_trunc" => widened!(|a| a.trunc()),
        "v_ceil" => widened!(|a| a.ceil()),
        "v_floor" => widened!(|a| a.floor()),
        "v_rndne" => widened!(|a| a.round_ties_even()),
        "v_fract" => widened!(|a| fraction(a, T::LARGEST_FRACTION)),
        "v_rcp" | "v_rcp_iflag" => widened!(|a| a.recip()),
        "v_sqrt" => widened!(|a| a.sqrt()),
        "v_rsq" => widened!(|a| a.sqrt().recip()),
        "v_exp" => widened!(|a| a.exp2()),
        "v_log" => widened!(|a| a.log2()),
        "v_sin" => widened!(|turns| (turns.fract() * TAU).sin()),
        "v_cos" => widened!(|turns| (turns.fract() * TAU).cos()),
        "v_frexp_mant" => widened!(|a| split(a).0),
        "v_frexp_exp_i32" => each_lane!(|a: T| split(a.wide()).1),
        "v_ldexp" => each_lane!(|a: T, exponent: i32| T::narrow(ldexp(a.wide(), exponent))),
        // These three only ever appear together, as a correctly rounded division. The last step
        // has both operands, so it divides, and the scaling against overflow is not needed.
        "v_div_scale" => each_lane!(|a: T| Flagged(a, false)),
        "v_div_fmas" => widened!(|a, b, c| a * b + c),
        "v_div_fixup" | "v_div_fixup_legacy" => {
            widened!(|_estimate, divisor, dividend| dividend / divisor)
        }
        _ => return None,
    })
}

pub(super) fn operation(name: &str) -> Option<Operation> {
    particular(name).or_else(|| match name.rsplit_once('_')? {
        (stem, "f16") => at_any_width::<Half>(stem),
        (stem, "f32") => at_any_width::<f32>(stem),
        (stem, "f64") => at_any_width::<f64>(stem),
        _ => None,
    })
}

fn particular(name: &str) -> Option<Operation> {
    Some(match name {
        // Through a double it would be rounded twice.
        "v_fma_f32" | "v_fmac_f32" | "v_fmamk_f32" | "v_fmaak_f32" => {
            each_lane!(|a: f32, b: f32, c: f32| a.mul_add(b, c))
        }
        "v_mul_legacy_f32" => {
            each_lane!(|a: f32, b: f32| if a == 0.0 || b == 0.0 { 0.0 } else { a * b })
        }
        "v_ldexp_f16" => each_lane!(|a: Half, exponent: i16| Half(ldexp(a.0, exponent.into()))),
        "v_frexp_exp_i16_f16" => each_lane!(|a: Half| split(a.0).1 as i16),
        "v_trig_preop_f64" => each_lane!(|a: f64, segment: u32| trig_preop(a, segment)),
        "v_cvt_f32_f64" => each_lane!(|a: f64| a as f32),
        "v_cvt_f64_f32" => each_lane!(|a: f32| f64::from(a)),
        "v_cvt_f16_f32" => each_lane!(|a: f32| Half(a.into())),
        "v_cvt_f32_f16" => each_lane!(|a: Half| a.0 as f32),
        "v_cvt_i32_f64" => each_lane!(|a: f64| a as i32),
        "v_cvt_u32_f64" => each_lane!(|a: f64| a as u32),
        "v_cvt_i32_f32" => each_lane!(|a: f32| a as i32),
        "v_cvt_u32_f32" => each_lane!(|a: f32| a as u32),
        "v_cvt_i16_f16" => each_lane!(|a: Half| a.0 as i16),
        "v_cvt_u16_f16" => each_lane!(|a: Half| a.0 as u16),
        "v_cvt_flr_i32_f32" => each_lane!(|a: f32| a.floor() as i32),
        "v_cvt_rpi_i32_f32" => each_lane!(|a: f32| (a + 0.5).floor() as i32),
        "v_cvt_f64_i32" => each_lane!(|a: i32| f64::from(a)),
        "v_cvt_f64_u32" => each_lane!(|a: u32| f64::from(a)),
        "v_cvt_f32_i32" => each_lane!(|a: i32| a as f32),
        "v_cvt_f32_u32" => each_lane!(|a: u32| a as f32),
        "v_cvt_f16_i16" => each_lane!(|a: i16| Half(a.into())),
        "v_cvt_f16_u16" => each_lane!(|a: u16| Half(a.into())),
        "v_cvt_f32_ubyte0" => each_lane!(|a: u32| f32::from(a as u8)),
        "v_cvt_f32_ubyte1" => each_lane!(|a: u32| f32::from((a >> 8) as u8)),
        "v_cvt_f32_ubyte2" => each_lane!(|a: u32| f32::from((a >> 16) as u8)),
        "v_cvt_f32_ubyte3" => each_lane!(|a: u32| f32::from((a >> 24) as u8)),
        _ => return None,
    })
}
