//! Integer, bit and predicate arithmetic.

use super::mnemonic::{Class, Mnemonic};
use super::{Alu, Type, Update, lanewise};

pub(super) fn arithmetic(mnemonic: &mut Mnemonic, ty: Type) -> Option<Alu> {
    Some(match mnemonic.name {
        "add" => lanewise(|[a, b, ..]| a.wrapping_add(b)),
        "sub" => lanewise(|[a, b, ..]| a.wrapping_sub(b)),
        "neg" => lanewise(|[a, ..]| a.wrapping_neg()),
        "abs" => lanewise(move |[a, ..]| (ty.extend(a) as i64).unsigned_abs()),
        "min" => lanewise(move |[a, b, ..]| if ty.rank(a) < ty.rank(b) { a } else { b }),
        "max" => lanewise(move |[a, b, ..]| if ty.rank(a) > ty.rank(b) { a } else { b }),
        "mul" => multiply(mnemonic, ty, false)?,
        "mad" => multiply(mnemonic, ty, true)?,
        // Hardware does not trap on a zero divisor.
        "div" => {
            lanewise(move |[a, b, ..]| ty.exact(a).checked_div(ty.exact(b)).unwrap_or(-1) as u64)
        }
        "rem" => {
            lanewise(move |[a, b, ..]| ty.exact(a).checked_rem(ty.exact(b)).unwrap_or(-1) as u64)
        }
        _ => return bitwise(mnemonic, ty),
    })
}

pub(super) fn multiply(mnemonic: &mut Mnemonic, ty: Type, adds: bool) -> Option<Alu> {
    let addend = if adds { u64::MAX } else { 0 };
    Some(match mnemonic.take_any(&["lo", "wide", "hi"])? {
        "lo" => lanewise(move |[a, b, c, _]| a.wrapping_mul(b).wrapping_add(c & addend)),
        "wide" => lanewise(move |[a, b, c, _]| {
            ty.extend(a).wrapping_mul(ty.extend(b)).wrapping_add(c & addend)
        }),
        _ => lanewise(move |[a, b, c, _]| {
            ((ty.exact(a).wrapping_mul(ty.exact(b)) >> ty.bits) as u64).wrapping_add(c & addend)
        }),
    })
}

fn bitwise(mnemonic: &mut Mnemonic, ty: Type) -> Option<Alu> {
    let spare = 64 - ty.bits;
    Some(match mnemonic.name {
        "and" => lanewise(|[a, b, ..]| a & b),
        "or" => lanewise(|[a, b, ..]| a | b),
        "xor" => lanewise(|[a, b, ..]| a ^ b),
        "not" => lanewise(|[a, ..]| !a),
        "cnot" => lanewise(move |[a, ..]| (ty.truncate(a) == 0).into()),
        "shl" => lanewise(|[a, by, ..]| a.unbounded_shl(by as u32)),
        "shr" if ty.class == Class::Signed => {
            lanewise(move |[a, by, ..]| (ty.extend(a) as i64).unbounded_shr(by as u32) as u64)
        }
        "shr" => lanewise(move |[a, by, ..]| ty.truncate(a).unbounded_shr(by as u32)),
        "popc" => lanewise(move |[a, ..]| ty.truncate(a).count_ones().into()),
        "clz" => lanewise(move |[a, ..]| (ty.truncate(a).leading_zeros() - spare).into()),
        "brev" => lanewise(move |[a, ..]| a.reverse_bits() >> spare),
        "bfind" if ty.class == Class::Unsigned => {
            let from_top = mnemonic.take("shiftamt");
            let position = move |bit| u64::from(if from_top { ty.bits - 1 - bit } else { bit });
            lanewise(move |[a, ..]| ty.truncate(a).checked_ilog2().map_or(u64::MAX, position))
        }
        "bfe" => lanewise(move |[a, start, len, _]| match (len & 0xff).min(64) as u32 {
            0 => 0,
            bits => Type { bits, ..ty }.extend((ty.exact(a) >> (start & 0xff).min(127)) as u64),
        }),
        "bfi" => lanewise(|[field, base, start, len]| {
            let [start, len] = [start as u8, len as u8].map(u32::from);
            let mask = (!u64::MAX.unbounded_shl(len)).unbounded_shl(start);
            base & !mask | field.unbounded_shl(start) & mask
        }),
        "shf" => {
            let leftwards = mnemonic.take_any(&["l", "r"])? == "l";
            let wraps = mnemonic.take_any(&["wrap", "clamp"])? == "wrap";
            lanewise(move |[low, high, by, _]| {
                let by = if wraps { by as u32 % 32 } else { (by as u32).min(32) };
                join(low, high) >> if leftwards { 32 - by } else { by }
            })
        }
        "prmt" => lanewise(|[low, high, selectors, _]| {
            let bytes = join(low, high).to_le_bytes();
            let pick = |index: u64| {
                let selector = selectors >> (4 * index);
                let byte = bytes[selector as usize & 7];
                if selector & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 }
            };
            u32::from_le_bytes([0, 1, 2, 3].map(pick)).into()
        }),
        _ => return None,
    })
}

fn join(low: u64, high: u64) -> u64 {
    high << 32 | Type::U32.truncate(low)
}

/// The result and the carry of an addition or subtraction whose third operand is a carry.
pub(super) fn with_carry(name: &str, ty: Type) -> Option<(Alu, Alu)> {
    let sign = match name {
        "add" | "addc" | "mad" | "madc" => 1,
        "sub" | "subc" => -1,
        _ => return None,
    };
    let exact = move |[a, b, carry, _]: [u64; 4]| {
        i128::from(ty.truncate(a)) + sign * (i128::from(ty.truncate(b)) + i128::from(carry & 1))
    };
    Some((
        lanewise(move |all| exact(all) as u64),
        lanewise(move |all| (exact(all) >> ty.bits) as u64),
    ))
}

pub(super) fn compare(mnemonic: &mut Mnemonic, ty: Type) -> Option<Alu> {
    mnemonic.take_with(|text| {
        Some(match text {
            "eq" => lanewise(move |[a, b, ..]| (ty.rank(a) == ty.rank(b)).into()),
            "ne" => lanewise(move |[a, b, ..]| (ty.rank(a) != ty.rank(b)).into()),
            "lt" | "lo" => lanewise(move |[a, b, ..]| (ty.rank(a) < ty.rank(b)).into()),
            "le" | "ls" => lanewise(move |[a, b, ..]| (ty.rank(a) <= ty.rank(b)).into()),
            "gt" | "hi" => lanewise(move |[a, b, ..]| (ty.rank(a) > ty.rank(b)).into()),
            "ge" | "hs" => lanewise(move |[a, b, ..]| (ty.rank(a) >= ty.rank(b)).into()),
            _ => return None,
        })
    })
}

pub(super) fn atomic(mnemonic: &mut Mnemonic, ty: Type) -> Option<Update> {
    mnemonic.take_with(|text| -> Option<Update> {
        Some(match text {
            "add" => Box::new(|old, b, _| old.wrapping_add(b)),
            "and" => Box::new(|old, b, _| old & b),
            "or" => Box::new(|old, b, _| old | b),
            "xor" => Box::new(|old, b, _| old ^ b),
            "exch" => Box::new(|_, b, _| b),
            "cas" => Box::new(move |old, b, new| if old == ty.truncate(b) { new } else { old }),
            "min" => Box::new(move |old, b, _| if ty.rank(old) < ty.rank(b) { old } else { b }),
            "max" => Box::new(move |old, b, _| if ty.rank(old) > ty.rank(b) { old } else { b }),
            "inc" => Box::new(move |old, top, _| if old >= ty.truncate(top) { 0 } else { old + 1 }),
            "dec" => Box::new(
                move |old, top, _| if old == 0 || old > ty.truncate(top) { top } else { old - 1 },
            ),
            _ => return None,
        })
    })
}
