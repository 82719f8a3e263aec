//! Floating-point arithmetic and conversions.
//!
//! Everything is computed in doubles. For floats' sums, products, quotients and roots that rounds
//! exactly as computing in floats would. `.approx` operations are more exact than hardware's.

use std::cmp::Ordering;

use super::mnemonic::{Class, Mnemonic};
use super::{Alu, Type, Update, lanewise};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Rounding {
    Nearest,
    TowardZero,
    Down,
    Up,
}

impl Rounding {
    fn parse(text: &str) -> Option<Self> {
        match text {
            "rn" => Some(Self::Nearest),
            "rz" => Some(Self::TowardZero),
            "rm" => Some(Self::Down),
            "rp" => Some(Self::Up),
            _ => None,
        }
    }

    fn to_whole(self, value: f64) -> f64 {
        match self {
            Self::Nearest => value.round_ties_even(),
            Self::TowardZero => value.trunc(),
            Self::Down => value.floor(),
            Self::Up => value.ceil(),
        }
    }

    /// What to add to the bits of `nearest`, which is short of the true result by `error`.
    fn step(self, nearest: f64, error: f64) -> i64 {
        let outward = if nearest.is_sign_negative() { -1 } else { 1 };
        match self {
            Self::Up if error > 0.0 => outward,
            Self::Down if error < 0.0 => -outward,
            Self::TowardZero if error * (outward as f64) < 0.0 => -1,
            _ => 0,
        }
    }
}

/// How an instruction reads and writes its floating-point values.
#[derive(Clone, Copy)]
struct Format {
    is_single: bool,
    rounding: Rounding,
    flushes: bool,
    saturates: bool,
}

impl Format {
    fn plain(ty: Type) -> Self {
        Self {
            is_single: ty.bits == 32,
            rounding: Rounding::Nearest,
            flushes: false,
            saturates: false,
        }
    }

    fn take(mnemonic: &mut Mnemonic, ty: Type) -> Self {
        Self {
            rounding: mnemonic.take_with(Rounding::parse).unwrap_or(Rounding::Nearest),
            flushes: mnemonic.take("ftz"),
            saturates: mnemonic.take("sat"),
            ..Self::plain(ty)
        }
    }

    #[inline]
    fn flush(self, value: f32) -> f32 {
        if self.flushes && value.is_subnormal() { 0f32.copysign(value) } else { value }
    }

    #[inline]
    fn read(self, bits: u64) -> f64 {
        if self.is_single {
            self.flush(f32::from_bits(bits as u32)).into()
        } else {
            f64::from_bits(bits)
        }
    }

    /// Rounds a result whose true value is `value + error()`.
    #[inline]
    fn write(self, value: f64, error: impl Fn() -> f64) -> u64 {
        let value = match value {
            _ if !self.saturates => value,
            0.0.. => value.min(1.0),
            _ => 0.0,
        };
        let (nearest, bits) = if self.is_single {
            let single = self.flush(value as f32);
            (single.into(), single.to_bits().into())
        } else {
            (value, value.to_bits())
        };
        if self.rounding == Rounding::Nearest {
            return bits;
        }
        bits.wrapping_add_signed(self.rounding.step(nearest, value - nearest + error()))
    }

    /// `error` takes the result and the operands. Only directed rounding calls it.
    fn rounded(
        self,
        compute: impl Fn(f64, f64, f64) -> f64 + Send + Sync + 'static,
        error: fn(f64, [f64; 3]) -> f64,
    ) -> Alu {
        lanewise(move |[a, b, c, _]| {
            let [a, b, c] = [self.read(a), self.read(b), self.read(c)];
            let result = compute(a, b, c);
            self.write(result, || error(result, [a, b, c]))
        })
    }

    fn simple(self, compute: fn(f64, f64) -> f64) -> Alu {
        self.rounded(move |a, b, _| compute(a, b), |_, _| 0.0)
    }
}

/// What `sum` lacks of `a + b`.
fn sum_error(sum: f64, a: f64, b: f64) -> f64 {
    let b_part = sum - a;
    (a - (sum - b_part)) + (b - b_part)
}

fn fused_error(result: f64, [a, b, c]: [f64; 3]) -> f64 {
    let product = a * b;
    let sum = product + c;
    (sum - result) + (sum_error(sum, product, c) + a.mul_add(b, -product))
}

pub(super) fn arithmetic(mnemonic: &mut Mnemonic, ty: Type) -> Option<Alu> {
    mnemonic.ignore(&["approx", "full"]);
    let format = Format::take(mnemonic, ty);
    let sign = 1 << (ty.bits - 1);
    Some(match mnemonic.name {
        "add" => format.rounded(|a, b, _| a + b, |sum, [a, b, _]| sum_error(sum, a, b)),
        "sub" => format.rounded(|a, b, _| a - b, |sum, [a, b, _]| sum_error(sum, a, -b)),
        "mul" => format.rounded(|a, b, _| a * b, |product, [a, b, _]| a.mul_add(b, -product)),
        // Through a double, this alone could round twice.
        "fma" | "mad" if format.is_single && format.rounding == Rounding::Nearest => {
            format.rounded(|a, b, c| (a as f32).mul_add(b as f32, c as f32).into(), |_, _| 0.0)
        }
        "fma" | "mad" => format.rounded(f64::mul_add, fused_error),
        "div" => format.rounded(|a, b, _| a / b, |ratio, [a, b, _]| ratio.mul_add(-b, a) / b),
        "rcp" => format.rounded(|a, _, _| a.recip(), |ratio, [a, ..]| ratio.mul_add(-a, 1.0) / a),
        "sqrt" => format
            .rounded(|a, _, _| a.sqrt(), |root, [a, ..]| root.mul_add(-root, a) / (2.0 * root)),
        "rsqrt" => format.simple(|a, _| a.sqrt().recip()),
        "sin" => format.simple(|a, _| a.sin()),
        "cos" => format.simple(|a, _| a.cos()),
        "tanh" => format.simple(|a, _| a.tanh()),
        "ex2" => format.simple(|a, _| a.exp2()),
        "lg2" => format.simple(|a, _| a.log2()),
        "min" => format.simple(f64::min),
        "max" => format.simple(f64::max),
        "neg" => lanewise(move |[a, ..]| a ^ sign),
        "abs" => lanewise(move |[a, ..]| a & !sign),
        "copysign" => lanewise(move |[a, b, ..]| a & sign | b & !sign),
        _ => return None,
    })
}

pub(super) fn compare(mnemonic: &mut Mnemonic, ty: Type) -> Option<Alu> {
    let format = Format::take(mnemonic, ty);
    let [less, equal, greater, unordered] = mnemonic.take_with(|text| {
        let relation = text.strip_suffix('u').unwrap_or(text);
        let [less, equal, greater] = match relation {
            "eq" => [0, 1, 0],
            "ne" => [1, 0, 1],
            "lt" => [1, 0, 0],
            "le" => [1, 1, 0],
            "gt" => [0, 0, 1],
            "ge" => [0, 1, 1],
            "num" => [1, 1, 1],
            "nan" => return Some([0, 0, 0, 1]),
            _ => return None,
        };
        Some([less, equal, greater, u64::from(relation != text)])
    })?;
    Some(lanewise(move |[a, b, ..]| match format.read(a).partial_cmp(&format.read(b)) {
        Some(Ordering::Less) => less,
        Some(Ordering::Equal) => equal,
        Some(Ordering::Greater) => greater,
        None => unordered,
    }))
}

pub(super) fn convert(mnemonic: &mut Mnemonic, to: Type, from: Type) -> Option<Alu> {
    let whole = mnemonic.take_with(|text| Rounding::parse(text.strip_suffix('i')?));
    let output = Format::take(mnemonic, to);
    let input = Format { flushes: output.flushes, ..Format::plain(from) };
    let read = move |bits| whole.map_or(input.read(bits), |whole| whole.to_whole(input.read(bits)));
    Some(match (to.class, from.class) {
        (Class::Float, Class::Float) => lanewise(move |[a, ..]| output.write(read(a), || 0.0)),
        (_, Class::Float) => lanewise(move |[a, ..]| to.saturate(read(a) as i128)),
        (Class::Float, _) => lanewise(move |[a, ..]| {
            let exact = from.exact(a);
            let nearest = if output.is_single { (exact as f32).into() } else { exact as f64 };
            output.write(nearest, || (exact - nearest as i128) as f64)
        }),
        _ if output.saturates => lanewise(move |[a, ..]| to.saturate(from.exact(a))),
        _ => lanewise(move |[a, ..]| to.extend(from.extend(a))),
    })
}

pub(super) fn atomic_add(ty: Type) -> Update {
    let format = Format::plain(ty);
    Box::new(move |old, b, _| format.write(format.read(old) + format.read(b), || 0.0))
}
