//! Vector operations on integers and bits.

use super::instruction::{Instruction, Operation, relation};
use super::lanes::{Flagged, Lane, each_lane, map};
use super::wave::Wave;

/// A count of bits, or -1 if it ran through all of them.
pub(super) fn or_none(count: u32, bits: u32) -> u32 {
    if count == bits { u32::MAX } else { count }
}

/// How many of a `bits`-wide value's leading bits equal its sign.
pub(super) fn count_sign_bits(value: i64, bits: u32) -> u32 {
    or_none((value ^ value >> 63).leading_zeros() - (64 - bits), bits)
}

pub(super) fn extract_unsigned(value: u64, offset: u32, width: u32) -> u64 {
    value >> offset & !u64::MAX.unbounded_shl(width)
}

pub(super) fn extract_signed(value: i64, offset: u32, width: u32) -> i64 {
    let spare = 64u32.saturating_sub(width);
    (value >> offset).unbounded_shl(spare).unbounded_shr(spare)
}

fn unsigned_24(value: u32) -> u64 {
    (value & 0xFF_FFFF).into()
}

fn signed_24(value: i32) -> i64 {
    (value << 8 >> 8).into()
}

fn median<T: Ord + Copy>(a: T, b: T, c: T) -> T {
    a.min(b).max(a.max(b).min(c))
}

fn flagged<T>((value, flag): (T, bool)) -> Flagged<T> {
    Flagged(value, flag)
}

fn permute_bytes(high: u32, low: u32, selectors: u32) -> u32 {
    let bytes = (u64::from(high) << 32 | u64::from(low)).to_le_bytes();
    u32::from_le_bytes(selectors.to_le_bytes().map(|selector| match usize::from(selector) {
        index @ 0..8 => bytes[index],
        index @ 8..12 => (bytes[2 * (index - 8) + 1] as i8 >> 7) as u8,
        12 => 0,
        _ => 0xFF,
    }))
}

pub(super) fn compare<T: Lane + PartialOrd>(wave: &mut Wave, instruction: &Instruction) {
    let accepted = instruction.immediate;
    map(wave, instruction, |_, a: T, b: T, ()| Flagged((), relation(a, b) & accepted != 0));
}

/// Adds the bits of a mask's half that belong to lower lanes.
fn count_lower_lanes<const HALF: u32>(wave: &mut Wave, instruction: &Instruction) {
    map(wave, instruction, |lane, mask: u32, sum: u32, ()| {
        sum.wrapping_add((mask & (!(u64::MAX << lane) >> (32 * HALF)) as u32).count_ones())
    });
}

/// The operations that the clamp bit makes saturate.
pub(super) fn saturating(name: &str) -> Option<Operation> {
    Some(match name {
        "v_add_u32" => each_lane!(|a: u32, b: u32| a.saturating_add(b)),
        "v_sub_u32" => each_lane!(|a: u32, b: u32| a.saturating_sub(b)),
        "v_subrev_u32" => each_lane!(|a: u32, b: u32| b.saturating_sub(a)),
        "v_add_i32" => each_lane!(|a: i32, b: i32| a.saturating_add(b)),
        "v_sub_i32" => each_lane!(|a: i32, b: i32| a.saturating_sub(b)),
        "v_add_u16" => each_lane!(|a: u16, b: u16| a.saturating_add(b)),
        "v_sub_u16" => each_lane!(|a: u16, b: u16| a.saturating_sub(b)),
        "v_add_i16" => each_lane!(|a: i16, b: i16| a.saturating_add(b)),
        "v_sub_i16" => each_lane!(|a: i16, b: i16| a.saturating_sub(b)),
        _ => return None,
    })
}

pub(super) fn operation(name: &str) -> Option<Operation> {
    arithmetic(name).or_else(|| bitwise(name)).or_else(|| short(name))
}

fn arithmetic(name: &str) -> Option<Operation> {
    Some(match name {
        "v_add_u32" | "v_add_i32" => each_lane!(|a: u32, b: u32| a.wrapping_add(b)),
        "v_sub_u32" | "v_sub_i32" => each_lane!(|a: u32, b: u32| a.wrapping_sub(b)),
        "v_subrev_u32" => each_lane!(|a: u32, b: u32| b.wrapping_sub(a)),
        "v_add_co_u32" => each_lane!(|a: u32, b: u32| Flagged(a.wrapping_add(b), a > !b)),
        "v_sub_co_u32" => each_lane!(|a: u32, b: u32| Flagged(a.wrapping_sub(b), a < b)),
        "v_subrev_co_u32" => each_lane!(|a: u32, b: u32| Flagged(b.wrapping_sub(a), b < a)),
        "v_addc_co_u32" => each_lane!(|a: u32, b: u32, carry: bool| {
            let sum = a.wrapping_add(b).wrapping_add(carry.into());
            Flagged(sum, (a & b | (a | b) & !sum) >> 31 != 0)
        }),
        "v_subb_co_u32" => {
            each_lane!(|a: u32, b: u32, borrow: bool| flagged(a.borrowing_sub(b, borrow)))
        }
        "v_subbrev_co_u32" => {
            each_lane!(|a: u32, b: u32, borrow: bool| flagged(b.borrowing_sub(a, borrow)))
        }
        "v_add3_u32" => each_lane!(|a: u32, b: u32, c: u32| a.wrapping_add(b).wrapping_add(c)),
        "v_xad_u32" => each_lane!(|a: u32, b: u32, c: u32| (a ^ b).wrapping_add(c)),
        "v_sad_u32" => each_lane!(|a: u32, b: u32, c: u32| a.abs_diff(b).wrapping_add(c)),
        "v_lshl_add_u32" => each_lane!(|a: u32, b: u32, c: u32| a.wrapping_shl(b).wrapping_add(c)),
        "v_add_lshl_u32" => each_lane!(|a: u32, b: u32, c: u32| a.wrapping_add(b).wrapping_shl(c)),
        "v_lshl_add_u64" => each_lane!(|a: u64, b: u32, c: u64| (a << (b & 7)).wrapping_add(c)),
        "v_mul_lo_u32" => each_lane!(|a: u32, b: u32| a.wrapping_mul(b)),
        "v_mul_hi_u32" => each_lane!(|a: u32, b: u32| a.carrying_mul(b, 0).1),
        "v_mul_hi_i32" => each_lane!(|a: i32, b: i32| ((i64::from(a) * i64::from(b)) >> 32) as i32),
        "v_mul_u32_u24" => each_lane!(|a: u32, b: u32| (unsigned_24(a) * unsigned_24(b)) as u32),
        "v_mul_i32_i24" => each_lane!(|a: i32, b: i32| (signed_24(a) * signed_24(b)) as i32),
        "v_mul_hi_u32_u24" => {
            each_lane!(|a: u32, b: u32| ((unsigned_24(a) * unsigned_24(b)) >> 32) as u32)
        }
        "v_mul_hi_i32_i24" => {
            each_lane!(|a: i32, b: i32| ((signed_24(a) * signed_24(b)) >> 32) as i32)
        }
        "v_mad_u32_u24" => {
            each_lane!(
                |a: u32, b: u32, c: u32| c.wrapping_add((unsigned_24(a) * unsigned_24(b)) as u32)
            )
        }
        "v_mad_i32_i24" => {
            each_lane!(|a: i32, b: i32, c: i32| c.wrapping_add((signed_24(a) * signed_24(b)) as i32))
        }
        "v_mad_u64_u32" => {
            each_lane!(|a: u32, b: u32, c: u64| flagged(
                c.overflowing_add(u64::from(a) * u64::from(b))
            ))
        }
        "v_mad_i64_i32" => each_lane!(|a: i32, b: i32, c: i64| {
            let sum = i128::from(i64::from(a) * i64::from(b)) + i128::from(c);
            Flagged(sum as i64, sum < 0)
        }),
        "v_min_u32" => each_lane!(|a: u32, b: u32| a.min(b)),
        "v_max_u32" => each_lane!(|a: u32, b: u32| a.max(b)),
        "v_min_i32" => each_lane!(|a: i32, b: i32| a.min(b)),
        "v_max_i32" => each_lane!(|a: i32, b: i32| a.max(b)),
        "v_min3_u32" => each_lane!(|a: u32, b: u32, c: u32| a.min(b).min(c)),
        "v_max3_u32" => each_lane!(|a: u32, b: u32, c: u32| a.max(b).max(c)),
        "v_med3_u32" => each_lane!(|a: u32, b: u32, c: u32| median(a, b, c)),
        "v_min3_i32" => each_lane!(|a: i32, b: i32, c: i32| a.min(b).min(c)),
        "v_max3_i32" => each_lane!(|a: i32, b: i32, c: i32| a.max(b).max(c)),
        "v_med3_i32" => each_lane!(|a: i32, b: i32, c: i32| median(a, b, c)),
        "v_dot4_u32_u8" => each_lane!(|a: u32, b: u32, c: u32| {
            let bytes = a.to_le_bytes().into_iter().zip(b.to_le_bytes());
            c.wrapping_add(bytes.map(|(a, b)| u32::from(a) * u32::from(b)).sum())
        }),
        "v_dot4_i32_i8" | "v_dot4c_i32_i8" => each_lane!(|a: u32, b: u32, c: i32| {
            let bytes = a.to_le_bytes().into_iter().zip(b.to_le_bytes());
            c.wrapping_add(bytes.map(|(a, b)| i32::from(a as i8) * i32::from(b as i8)).sum())
        }),
        _ => return None,
    })
}

fn bitwise(name: &str) -> Option<Operation> {
    Some(match name {
        "v_mov_b32" | "v_accvgpr_mov_b32" | "v_accvgpr_read_b32" | "v_accvgpr_write_b32" => {
            each_lane!(|a: u32| a)
        }
        "v_mov_b64" => each_lane!(|a: u64| a),
        "v_cndmask_b32" => each_lane!(|a: u32, b: u32, second: bool| if second { b } else { a }),
        "v_not_b32" => each_lane!(|a: u32| !a),
        "v_and_b32" => each_lane!(|a: u32, b: u32| a & b),
        "v_or_b32" => each_lane!(|a: u32, b: u32| a | b),
        "v_xor_b32" => each_lane!(|a: u32, b: u32| a ^ b),
        "v_xnor_b32" => each_lane!(|a: u32, b: u32| !(a ^ b)),
        "v_or3_b32" => each_lane!(|a: u32, b: u32, c: u32| a | b | c),
        "v_and_or_b32" => each_lane!(|a: u32, b: u32, c: u32| a & b | c),
        "v_lshl_or_b32" => each_lane!(|a: u32, b: u32, c: u32| a.wrapping_shl(b) | c),
        "v_lshlrev_b32" => each_lane!(|by: u32, a: u32| a.wrapping_shl(by)),
        "v_lshrrev_b32" => each_lane!(|by: u32, a: u32| a.wrapping_shr(by)),
        "v_ashrrev_i32" => each_lane!(|by: u32, a: i32| a.wrapping_shr(by)),
        "v_lshlrev_b64" => each_lane!(|by: u32, a: u64| a.wrapping_shl(by)),
        "v_lshrrev_b64" => each_lane!(|by: u32, a: u64| a.wrapping_shr(by)),
        "v_ashrrev_i64" => each_lane!(|by: u32, a: i64| a.wrapping_shr(by)),
        "v_bfe_u32" => {
            each_lane!(|a: u32, b: u32, c: u32| extract_unsigned(a.into(), b % 32, c % 32) as u32)
        }
        "v_bfe_i32" => {
            each_lane!(|a: i32, b: u32, c: u32| extract_signed(a.into(), b % 32, c % 32) as i32)
        }
        "v_bfi_b32" => each_lane!(|mask: u32, b: u32, c: u32| mask & b | !mask & c),
        "v_bfm_b32" => {
            each_lane!(|width: u32, by: u32| (!u32::MAX.wrapping_shl(width)).wrapping_shl(by))
        }
        "v_bfrev_b32" => each_lane!(|a: u32| a.reverse_bits()),
        "v_alignbit_b32" => {
            each_lane!(
                |a: u32, b: u32, by: u32| ((u64::from(a) << 32 | u64::from(b)) >> (by % 32)) as u32
            )
        }
        "v_alignbyte_b32" => {
            each_lane!(|a: u32, b: u32, by: u32| ((u64::from(a) << 32 | u64::from(b))
                >> (by % 4 * 8)) as u32)
        }
        "v_perm_b32" => each_lane!(|a: u32, b: u32, c: u32| permute_bytes(a, b, c)),
        "v_ffbh_u32" => each_lane!(|a: u32| or_none(a.leading_zeros(), 32)),
        "v_ffbl_b32" => each_lane!(|a: u32| or_none(a.trailing_zeros(), 32)),
        "v_ffbh_i32" => each_lane!(|a: i32| count_sign_bits(a.into(), 32)),
        "v_bcnt_u32_b32" => each_lane!(|a: u32, b: u32| b.wrapping_add(a.count_ones())),
        "v_mbcnt_lo_u32_b32" => count_lower_lanes::<0>,
        "v_mbcnt_hi_u32_b32" => count_lower_lanes::<1>,
        _ => return None,
    })
}

fn short(name: &str) -> Option<Operation> {
    Some(match name {
        "v_add_u16" | "v_add_i16" => each_lane!(|a: u16, b: u16| a.wrapping_add(b)),
        "v_sub_u16" | "v_sub_i16" => each_lane!(|a: u16, b: u16| a.wrapping_sub(b)),
        "v_subrev_u16" => each_lane!(|a: u16, b: u16| b.wrapping_sub(a)),
        "v_mul_lo_u16" => each_lane!(|a: u16, b: u16| a.wrapping_mul(b)),
        "v_mad_u16" | "v_mad_i16" | "v_mad_legacy_u16" | "v_mad_legacy_i16" => {
            each_lane!(|a: u16, b: u16, c: u16| a.wrapping_mul(b).wrapping_add(c))
        }
        "v_mad_u32_u16" => {
            each_lane!(|a: u16, b: u16, c: u32| c.wrapping_add(u32::from(a) * u32::from(b)))
        }
        "v_mad_i32_i16" => {
            each_lane!(|a: i16, b: i16, c: i32| c.wrapping_add(i32::from(a) * i32::from(b)))
        }
        "v_lshlrev_b16" => each_lane!(|by: u16, a: u16| a << (by % 16)),
        "v_lshrrev_b16" => each_lane!(|by: u16, a: u16| a >> (by % 16)),
        "v_ashrrev_i16" => each_lane!(|by: u16, a: i16| a >> (by % 16)),
        "v_min_u16" => each_lane!(|a: u16, b: u16| a.min(b)),
        "v_max_u16" => each_lane!(|a: u16, b: u16| a.max(b)),
        "v_min_i16" => each_lane!(|a: i16, b: i16| a.min(b)),
        "v_max_i16" => each_lane!(|a: i16, b: i16| a.max(b)),
        "v_min3_u16" => each_lane!(|a: u16, b: u16, c: u16| a.min(b).min(c)),
        "v_max3_u16" => each_lane!(|a: u16, b: u16, c: u16| a.max(b).max(c)),
        "v_med3_u16" => each_lane!(|a: u16, b: u16, c: u16| median(a, b, c)),
        "v_min3_i16" => each_lane!(|a: i16, b: i16, c: i16| a.min(b).min(c)),
        "v_max3_i16" => each_lane!(|a: i16, b: i16, c: i16| a.max(b).max(c)),
        "v_med3_i16" => each_lane!(|a: i16, b: i16, c: i16| median(a, b, c)),
        "v_pack_b32_f16" => each_lane!(|a: u16, b: u16| u32::from(a) | u32::from(b) << 16),
        "v_cvt_pk_u16_u32" => each_lane!(|a: u32, b: u32| a.min(0xFFFF) | b.min(0xFFFF) << 16),
        "v_cvt_pk_i16_i32" => each_lane!(|a: i32, b: i32| {
            a.clamp(-0x8000, 0x7FFF) & 0xFFFF | b.clamp(-0x8000, 0x7FFF) << 16
        }),
        _ => return None,
    })
}
