//! The loop over a wave's lanes that every vector operation shares.
//!
//! Operands are first staged as plain rows, whatever their modifiers. The loop itself then has no
//! branch, so the compiler vectorises it. Last, the results are committed under EXEC.

use half::f16;

use super::instruction::{Field, Instruction, Operand, Rest, Source};
use super::wave::{EXEC, LANES, Results, Row, SPARE_ROWS, Wave, lanes_of};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Format {
    Absent,
    /// One bit for each lane, in a scalar pair.
    Flag,
    B16,
    F16,
    B32,
    F32,
    B64,
    I64,
    F64,
}

impl Format {
    pub(super) const fn is_wide(self) -> bool {
        matches!(self, Self::B64 | Self::I64 | Self::F64)
    }

    pub(super) fn float_bits(self, value: f64) -> u64 {
        match self {
            Self::B16 | Self::F16 => Half(value).bits(),
            _ if self.is_wide() => value.to_bits(),
            _ => (value as f32).bits(),
        }
    }
}

/// A value in one lane.
pub(super) trait Lane: Copy {
    const FORMAT: Format;
    fn from_bits(bits: u64) -> Self;
    fn bits(self) -> u64;
}

/// A 16-bit float, computed with as a double and rounded once.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) struct Half(pub(super) f64);

macro_rules! lane_types {
    ($($type:ty: $format:ident, |$bits:pat_param| $from:expr, |$value:pat_param| $into:expr;)*) => {$(
        impl Lane for $type {
            const FORMAT: Format = Format::$format;
            #[inline(always)]
            fn from_bits($bits: u64) -> Self { $from }
            #[inline(always)]
            fn bits(self) -> u64 { let $value = self; $into }
        }
    )*};
}

lane_types! {
    (): Absent, |_| (), |()| 0;
    bool: Flag, |bits| bits != 0, |value| value.into();
    u16: B16, |bits| bits as u16, |value| value.into();
    i16: B16, |bits| bits as i16, |value| (value as u16).into();
    u32: B32, |bits| bits as u32, |value| value.into();
    i32: B32, |bits| bits as i32, |value| (value as u32).into();
    u64: B64, |bits| bits, |value| value;
    i64: I64, |bits| bits as i64, |value| value as u64;
    f32: F32, |bits| f32::from_bits(bits as u32), |value| value.to_bits().into();
    f64: F64, |bits| f64::from_bits(bits), |value| value.to_bits();
    Half: F16, |bits| Half(f16::from_bits(bits as u16).to_f64()), |value| f16::from_f64(value.0).to_bits().into();
}

/// A lane's result together with its flag, such as a carry. `Flagged((), _)` is a flag alone.
pub(super) struct Flagged<T>(pub(super) T, pub(super) bool);

pub(super) trait Output {
    const VALUE: Format;
    const FLAGGED: bool;
    fn split(self) -> (u64, bool);
}

impl<T: Lane> Output for T {
    const VALUE: Format = T::FORMAT;
    const FLAGGED: bool = false;
    #[inline(always)]
    fn split(self) -> (u64, bool) {
        (self.bits(), false)
    }
}

impl<T: Lane> Output for Flagged<T> {
    const VALUE: Format = T::FORMAT;
    const FLAGGED: bool = true;
    #[inline(always)]
    fn split(self) -> (u64, bool) {
        (self.0.bits(), self.1)
    }
}

/// Defines a vector operation by a closure over one lane's operands.
macro_rules! each_lane {
    (|$a:ident: $ta:ty| $body:expr) => {
        each_lane!(|$a: $ta, _b: (), _c: ()| $body)
    };
    (|$a:ident: $ta:ty, $b:ident: $tb:ty| $body:expr) => {
        each_lane!(|$a: $ta, $b: $tb, _c: ()| $body)
    };
    (|$a:ident: $ta:ty, $b:ident: $tb:ty, $c:ident: $tc:ty| $body:expr) => {
        |wave, instruction| {
            $crate::isa::lanes::map(wave, instruction, |_, $a: $ta, $b: $tb, $c: $tc| $body)
        }
    };
}
pub(super) use each_lane;

/// Applies `operation` to each lane's number and operands.
#[inline(always)]
pub(super) fn map<A: Lane, B: Lane, C: Lane, R: Output>(
    wave: &mut Wave,
    instruction: &Instruction,
    operation: impl Fn(usize, A, B, C) -> R,
) {
    // Serial code runs in the first lane alone, so the lanes past the last active one are skipped.
    let span = LANES - wave.exec().leading_zeros() as usize;
    let mut staged = |position, format| match format {
        Format::Absent => 0,
        _ => stage(wave, &instruction.sources[position], position, format, span),
    };
    let first_rows = [staged(0, A::FORMAT), staged(1, B::FORMAT), staged(2, C::FORMAT)];
    let file = &mut *wave.vectors;
    let [a, b, c] = first_rows.map(|row| [&file.rows[row], &file.rows[row + 1]]);
    compute(a, b, c, &mut file.results, span, operation);
    if R::VALUE != Format::Absent {
        commit(wave, instruction, R::VALUE, span);
    }
    if R::FLAGGED {
        commit_flags(wave, instruction);
    }
}

#[inline(always)]
fn compute<A: Lane, B: Lane, C: Lane, R: Output>(
    a: [&Row; 2],
    b: [&Row; 2],
    c: [&Row; 2],
    results: &mut Results,
    span: usize,
    operation: impl Fn(usize, A, B, C) -> R,
) {
    #[inline(always)]
    fn read<T: Lane>([low, high]: [&Row; 2], lane: usize) -> T {
        let high = if T::FORMAT.is_wide() { high[lane] } else { 0 };
        T::from_bits(u64::from(low[lane]) | u64::from(high) << 32)
    }
    for lane in 0..span.min(LANES) {
        let (bits, flag) = operation(lane, read(a, lane), read(b, lane), read(c, lane)).split();
        if R::VALUE != Format::Absent {
            results.rows[0][lane] = bits as u32;
        }
        if R::VALUE.is_wide() {
            results.rows[1][lane] = (bits >> 32) as u32;
        }
        if R::FLAGGED {
            results.flags[lane] = flag.into();
        }
    }
}

/// Four lanes' worth of a mask, as words of all ones or all zeroes.
static SPREAD: [[u32; 4]; 16] = {
    let mut table = [[0; 4]; 16];
    let mut index = 0;
    while index < 64 {
        table[index / 4][index % 4] = 0u32.wrapping_sub((index as u32 / 4) >> (index % 4) & 1);
        index += 1;
    }
    table
};

fn spread(mask: u64, quad: usize) -> [u32; 4] {
    SPREAD[(mask >> (4 * quad)) as usize % 16]
}

/// Returns the first of the rows that hold the operand's value in each lane.
#[inline(never)]
fn stage(wave: &mut Wave, source: &Source, position: usize, format: Format, span: usize) -> usize {
    let spare = SPARE_ROWS + 2 * position;
    let modified = source.field != Field::WHOLE || source.absolute || source.negate;
    if let Operand::Vector(register) = source.operand {
        let register = usize::from(register);
        if !modified {
            return register;
        }
        wave.vectors.rows.copy_within(register..=register + usize::from(format.is_wide()), spare);
    } else {
        let bits = wave.uniform_bits(source.operand, format);
        let rows = &mut wave.vectors.rows;
        if format == Format::Flag {
            let quads = rows[spare].as_chunks_mut().0.iter_mut().take(span.div_ceil(4));
            quads.enumerate().for_each(|(index, quad)| *quad = spread(bits, index));
        } else {
            rows[spare][..span].fill(bits as u32);
        }
        if format.is_wide() {
            rows[spare + 1][..span].fill((bits >> 32) as u32);
        }
    }
    if modified {
        let sign = if matches!(format, Format::B16 | Format::F16) { 1 << 15 } else { 1 << 31 };
        let [clear, flip] = [source.absolute, source.negate].map(|on| if on { sign } else { 0 });
        for word in &mut wave.vectors.rows[spare + usize::from(format.is_wide())][..span] {
            *word = source.field.extract(*word, source.sign_extend) & !clear ^ flip;
        }
    }
    spare
}

#[inline(never)]
fn commit(wave: &mut Wave, instruction: &Instruction, format: Format, span: usize) {
    let exec = wave.exec();
    if instruction.clamp || instruction.scale != 1.0 {
        apply_output_modifiers(&mut wave.vectors.results, instruction, format, exec);
    }
    let file = &mut *wave.vectors;
    let destination = &mut file.rows[usize::from(instruction.destination)..];
    if instruction.field != Field::WHOLE {
        return commit_field(&mut destination[0], &file.results.rows[0], instruction, exec);
    }
    let count = 1 + usize::from(format.is_wide());
    for (old, new) in destination.iter_mut().zip(&file.results.rows[..count]) {
        if exec == u64::MAX {
            *old = *new;
            continue;
        }
        let quads = old.as_chunks_mut::<4>().0.iter_mut().zip(new.as_chunks::<4>().0);
        for (index, (old, new)) in quads.take(span.div_ceil(4)).enumerate() {
            let active = spread(exec, index);
            *old = std::array::from_fn(|lane| old[lane] & !active[lane] | new[lane] & active[lane]);
        }
    }
}

fn commit_field(old: &mut Row, new: &Row, instruction: &Instruction, exec: u64) {
    let field = instruction.field;
    for lane in lanes_of(exec) {
        old[lane] = match instruction.rest {
            Rest::Zero => field.insert(0, new[lane]),
            Rest::SignExtend => Field { shift: 0, ..field }.extract(new[lane], true) << field.shift,
            Rest::Preserve => field.insert(old[lane], new[lane]),
        };
    }
}

/// Scales and clamps floats. An integer operation with a clamp saturates by itself.
fn apply_output_modifiers(
    results: &mut Results,
    instruction: &Instruction,
    format: Format,
    exec: u64,
) {
    let [low, high] = &mut results.rows;
    for lane in lanes_of(exec) {
        let bits = u64::from(low[lane]) | u64::from(high[lane]) << 32;
        let value = match format {
            Format::F16 => Half::from_bits(bits).0,
            Format::F32 => f32::from_bits(low[lane]).into(),
            Format::F64 => f64::from_bits(bits),
            _ => return,
        } * f64::from(instruction.scale);
        let bits = format.float_bits(if instruction.clamp { saturate(value) } else { value });
        (low[lane], high[lane]) = (bits as u32, (bits >> 32) as u32);
    }
}

/// Clamps to 0..=1, with NaN as 0.
pub(super) fn saturate(value: f64) -> f64 {
    if value > 0.0 { value.min(1.0) } else { 0.0 }
}

#[inline(never)]
fn commit_flags(wave: &mut Wave, instruction: &Instruction) {
    // The product gathers the low bit of each of eight bytes in its top byte.
    let gather = |bytes: [u8; 8]| {
        (u64::from_le_bytes(bytes).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8
    };
    let eights = wave.vectors.results.flags.as_chunks().0;
    let mask = u64::from_le_bytes(std::array::from_fn(|index| gather(eights[index]))) & wave.exec();
    wave.set_pair(instruction.flags_destination, mask);
    if instruction.flags_set_exec {
        wave.set_pair(EXEC, mask);
    }
}
