//! A decoded instruction.

use super::Stop;
use super::access::Access;
use super::cross_lane::Dpp;
use super::packed::Packing;
use super::wave::{VCC, Wave};

pub(super) type Operation = fn(&mut Wave, &Instruction);

#[derive(Clone, Default)]
pub(super) enum Action {
    #[default]
    Nothing,
    /// Runs once for the wave, whatever EXEC holds.
    Scalar(Operation),
    Vector(Operation),
    Memory(Access),
    Fence,
    Stop(Stop),
}

#[derive(Clone, Copy)]
pub(super) enum Operand {
    /// A row of the register file: 256 vector registers, then 256 accumulation registers.
    Vector(u16),
    Scalar(u8),
    /// A value that is the same at every width.
    Constant(u64),
    /// An inline floating-point constant, whose bits depend on the operand's width.
    Float(f64),
    Literal(u32),
    VccIsZero,
    ExecIsZero,
    Scc,
}

/// Part of a 32-bit register.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Field {
    pub(super) shift: u8,
    pub(super) bits: u8,
}

impl Field {
    pub(super) const WHOLE: Self = Self { shift: 0, bits: 32 };

    pub(super) fn half(high: bool) -> Self {
        Self { shift: if high { 16 } else { 0 }, bits: 16 }
    }

    pub(super) fn mask(self) -> u32 {
        u32::MAX >> (32 - self.bits) << self.shift
    }

    pub(super) fn extract(self, word: u32, signed: bool) -> u32 {
        let (top, spare) = (word << (32 - self.bits - self.shift), 32 - self.bits);
        if signed { (top as i32 >> spare) as u32 } else { top >> spare }
    }

    pub(super) fn insert(self, word: u32, value: u32) -> u32 {
        word & !self.mask() | value << self.shift & self.mask()
    }
}

#[derive(Clone, Copy)]
pub(super) struct Source {
    pub(super) operand: Operand,
    pub(super) field: Field,
    pub(super) sign_extend: bool,
    pub(super) absolute: bool,
    pub(super) negate: bool,
}

impl From<Operand> for Source {
    fn from(operand: Operand) -> Self {
        Self { operand, field: Field::WHOLE, sign_extend: false, absolute: false, negate: false }
    }
}

/// What becomes of the destination's bits outside its field.
#[derive(Clone, Copy)]
pub(super) enum Rest {
    Zero,
    SignExtend,
    Preserve,
}

#[derive(Clone)]
pub(super) struct Instruction {
    pub(super) action: Action,
    /// In bytes.
    pub(super) size: u8,
    pub(super) sources: [Source; 3],
    /// A row for a vector operation, a scalar register for a scalar one.
    pub(super) destination: u16,
    pub(super) field: Field,
    pub(super) rest: Rest,
    pub(super) clamp: bool,
    /// The output modifier: 1, 2, 4 or a half.
    pub(super) scale: f32,
    /// The scalar pair that takes a comparison's or a carry's bit for each lane.
    pub(super) flags_destination: u8,
    pub(super) flags_set_exec: bool,
    /// An offset, a hardware register's field, or the relations that a comparison accepts.
    pub(super) immediate: i32,
    pub(super) dpp: Option<Dpp>,
    pub(super) packing: Packing,
}

impl Instruction {
    pub(super) fn new(size: u8) -> Self {
        Self {
            action: Action::Nothing,
            size,
            sources: [Operand::Constant(0).into(); 3],
            destination: 0,
            field: Field::WHOLE,
            rest: Rest::Zero,
            clamp: false,
            scale: 1.0,
            flags_destination: VCC,
            flags_set_exec: false,
            immediate: 0,
            dpp: None,
            packing: Packing::default(),
        }
    }
}

/// How two values relate, as one bit: less, equal, greater or unordered. A comparison accepts a
/// set of these, which for vector comparisons is the low bits of the opcode.
#[inline(always)]
pub(super) fn relation<T: PartialOrd>(a: T, b: T) -> i32 {
    let ordered = i32::from(a < b) | i32::from(a == b) << 1 | i32::from(a > b) << 2;
    if ordered == 0 { 8 } else { ordered }
}
