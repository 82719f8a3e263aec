//! Splits a format into text and conversions, and reads each conversion's arguments.

use super::Packing;
use crate::fault::{FormatError, MAX_ARGUMENT_BYTES, MAX_FIELD};
use crate::wire::word_from;

/// What one part of a format prints: literal text, or a conversion's argument.
pub(super) enum Value<'a> {
    Text(&'a [u8]),
    Char(u8),
    /// A device address.
    String(u64),
    Pointer(u64),
    Signed(i64),
    Unsigned(u64),
    Float(f64),
}

/// A conversion's flags, width, precision and letter.
#[derive(Clone, Copy, Default)]
pub(super) struct Spec {
    pub(super) left: bool,
    pub(super) plus: bool,
    pub(super) space: bool,
    pub(super) alternate: bool,
    pub(super) zero: bool,
    pub(super) width: usize,
    pub(super) precision: Option<usize>,
    pub(super) letter: u8,
}

impl Spec {
    pub(super) fn sign(&self, negative: bool) -> &'static [u8] {
        match (negative, self.plus, self.space) {
            (true, _, _) => b"-",
            (_, true, _) => b"+",
            (_, _, true) => b" ",
            _ => b"",
        }
    }

    /// The zeros that the `0` flag adds to a number of `length` characters.
    pub(super) fn zero_padding(&self, length: usize) -> usize {
        if self.zero && !self.left { self.width.saturating_sub(length) } else { 0 }
    }
}

pub(super) struct Parser<'a> {
    rest: &'a [u8],
    /// `None` when the parser only measures the arguments' size. Every argument then reads as zero.
    arguments: Option<&'a [u8]>,
    packing: Packing,
    /// How many bytes of arguments have been read.
    pub(super) offset: usize,
}

impl<'a> Parser<'a> {
    pub(super) fn new(format: &'a [u8], arguments: Option<&'a [u8]>, packing: Packing) -> Self {
        Self { rest: format, arguments, packing, offset: 0 }
    }

    /// Skips `text` if it comes next in the format, and returns whether it did.
    fn skip_prefix(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text.as_bytes()).map(|rest| self.rest = rest).is_some()
    }

    /// Reads the next argument, which has `size` bytes.
    fn argument(&mut self, size: usize) -> Result<u64, FormatError> {
        let (start, stride) = match self.packing {
            Packing::Aligned => (self.offset.next_multiple_of(size), size),
            Packing::Packed => (self.offset, size),
            Packing::Slots => (self.offset, 8),
        };
        self.offset = start + stride;
        if self.offset > MAX_ARGUMENT_BYTES {
            return Err(FormatError::TooManyArguments);
        }
        let Some(arguments) = self.arguments else { return Ok(0) };
        arguments.get(start..start + size).map(word_from).ok_or(FormatError::MissingArgument)
    }

    /// Reads a width or a precision. That is digits, or `*` for an argument, which may be negative.
    fn count(&mut self) -> Result<i64, FormatError> {
        if self.skip_prefix("*") {
            return Ok((self.argument(4)? as i32).into());
        }
        let mut count = 0i64;
        while let [digit @ b'0'..=b'9', rest @ ..] = self.rest {
            count = count.saturating_mul(10).saturating_add((digit - b'0').into());
            self.rest = rest;
        }
        Ok(count)
    }

    /// Reads the flags, the width and the precision.
    fn spec(&mut self) -> Result<Spec, FormatError> {
        let mut spec = Spec::default();
        while let [flag, rest @ ..] = self.rest {
            match flag {
                b'-' => spec.left = true,
                b'+' => spec.plus = true,
                b' ' => spec.space = true,
                b'#' => spec.alternate = true,
                b'0' => spec.zero = true,
                // Thousands are not grouped in the C locale.
                b'\'' => {}
                _ => break,
            }
            self.rest = rest;
        }
        let bounded = |count: u64| {
            (count <= MAX_FIELD as u64).then_some(count as usize).ok_or(FormatError::FieldTooWide)
        };
        let width = self.count()?;
        spec.left |= width < 0;
        spec.width = bounded(width.unsigned_abs())?;
        if self.skip_prefix(".") {
            spec.precision = u64::try_from(self.count()?).ok().map(bounded).transpose()?;
        }
        Ok(spec)
    }

    /// Reads one conversion, from just after its `%`, and the argument that it prints.
    fn field(&mut self) -> Result<(Spec, Value<'a>), FormatError> {
        let mut spec = self.spec()?;
        // The length modifier gives the width of the argument's type.
        let modifiers = ["hh", "h", "ll", "l", "j", "z", "t", "L"];
        let bits = match modifiers.into_iter().find(|modifier| self.skip_prefix(modifier)) {
            Some("hh") => 8,
            Some("h") => 16,
            None => 32,
            Some(_) => 64,
        };
        spec.letter = *self.rest.split_off_first().ok_or(FormatError::Unfinished)?;
        let size = if bits == 64 { 8 } else { 4 };
        let unused = 64 - bits;
        let value = match spec.letter {
            b'%' => Value::Text(b"%"),
            b'c' if bits == 32 => Value::Char(self.argument(4)? as u8),
            b's' if bits == 32 => Value::String(self.argument(8)?),
            b'p' => Value::Pointer(self.argument(8)?),
            b'd' | b'i' => Value::Signed((self.argument(size)? << unused) as i64 >> unused),
            b'u' | b'o' | b'x' | b'X' | b'b' | b'B' => {
                Value::Unsigned(self.argument(size)? << unused >> unused)
            }
            // A device's `long double` is a `double`.
            b'f' | b'F' | b'e' | b'E' | b'g' | b'G' | b'a' | b'A' => {
                Value::Float(f64::from_bits(self.argument(8)?))
            }
            letter => return Err(FormatError::Conversion(letter)),
        };
        Ok((spec, value))
    }
}

impl<'a> Iterator for Parser<'a> {
    type Item = Result<(Spec, Value<'a>), FormatError>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.skip_prefix("%") {
            return Some(self.field());
        }
        let length = self.rest.iter().take_while(|&&byte| byte != b'%').count();
        let text = self.rest.split_off(..length).filter(|text| !text.is_empty())?;
        Some(Ok((Spec::default(), Value::Text(text))))
    }
}
