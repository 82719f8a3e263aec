//! Formats `%f`, `%e`, `%g` and `%a`. The decimal digits come from Rust's own formatting, which
//! rounds exactly.

use core::fmt::{self, Write};

use super::field;
use super::parse::Spec;
use crate::fault::MAX_FIELD;
use crate::{Cause, FormatError, Reply};

const FRACTION_BITS: usize = 52;

/// The text of one number. There is room for the 309 digits of the largest `double`, followed by
/// the highest precision.
struct Digits {
    bytes: [u8; MAX_FIELD + 320],
    length: usize,
}

impl Write for Digits {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let end = self.length + text.len();
        self.bytes.get_mut(self.length..end).ok_or(fmt::Error)?.copy_from_slice(text.as_bytes());
        self.length = end;
        Ok(())
    }
}

pub(super) fn render(spec: &Spec, value: f64, out: &mut Reply) -> Result<(), Cause> {
    let mut digits = Digits { bytes: [0; _], length: 0 };
    let sign = spec.sign(value.is_sign_negative());
    let too_wide = |_| FormatError::FieldTooWide;
    digits.bytes[..sign.len()].copy_from_slice(sign);
    digits.length = sign.len();
    if value.is_finite() && spec.letter.eq_ignore_ascii_case(&b'a') {
        digits.write_str("0x").map_err(too_wide)?;
    }
    let prefix_length = digits.length;
    digits.magnitude(spec, value.abs()).map_err(too_wide)?;

    let text = &mut digits.bytes[..digits.length];
    if spec.letter.is_ascii_uppercase() {
        text.make_ascii_uppercase();
    }
    let zeros = if value.is_finite() { spec.zero_padding(text.len()) } else { 0 };
    let (prefix, body) = text.split_at(prefix_length);
    field(spec, prefix, zeros, body, out)
}

impl Digits {
    /// Writes the number without its sign and padding.
    fn magnitude(&mut self, spec: &Spec, value: f64) -> fmt::Result {
        if !value.is_finite() {
            return self.write_str(if value.is_nan() { "nan" } else { "inf" });
        }
        let precision = spec.precision.unwrap_or(6);
        let letter = spec.letter.to_ascii_lowercase();
        let exponent = match letter {
            b'a' => Some(self.hexadecimal(value, spec.precision)?),
            b'e' => Some(self.scientific(value, precision)?),
            b'g' => self.general(value, precision.max(1))?,
            _ => write!(self, "{value:.precision$}").map(|()| None)?,
        };

        let has_point = self.bytes[..self.length].contains(&b'.');
        let trims = letter == b'g' && !spec.alternate || letter == b'a' && spec.precision.is_none();
        if has_point && trims {
            while self.bytes[self.length - 1] == b'0' {
                self.length -= 1;
            }
            self.length -= usize::from(self.bytes[self.length - 1] == b'.' && !spec.alternate);
        } else if !has_point && spec.alternate {
            self.write_char('.')?;
        }
        match exponent {
            Some(exponent) if letter == b'a' => write!(self, "p{exponent:+}"),
            Some(exponent) => write!(self, "e{exponent:+03}"),
            None => Ok(()),
        }
    }

    /// Writes the mantissa and returns the exponent.
    fn scientific(&mut self, value: f64, precision: usize) -> Result<i32, fmt::Error> {
        write!(self, "{value:.precision$e}")?;
        let text = str::from_utf8(&self.bytes[..self.length]).map_err(|_| fmt::Error)?;
        let (mantissa, exponent) = text.rsplit_once('e').ok_or(fmt::Error)?;
        self.length = mantissa.len();
        exponent.parse().map_err(|_| fmt::Error)
    }

    /// Writes `significant` digits in the style that `%g` picks, and returns the exponent if any.
    fn general(&mut self, value: f64, significant: usize) -> Result<Option<i32>, fmt::Error> {
        let start = self.length;
        let exponent = self.scientific(value, significant - 1)?;
        if !(-4..significant as i32).contains(&exponent) {
            return Ok(Some(exponent));
        }
        self.length = start;
        let precision = (significant as i32 - 1 - exponent) as usize;
        write!(self, "{value:.precision$}").map(|()| None)
    }

    /// Writes the mantissa and returns the binary exponent.
    fn hexadecimal(&mut self, value: f64, precision: Option<usize>) -> Result<i32, fmt::Error> {
        let biased = (value.to_bits() >> FRACTION_BITS) as i32;
        let fraction = value.to_bits() & ((1 << FRACTION_BITS) - 1);
        let mantissa = u64::from(biased != 0) << FRACTION_BITS | fraction;

        let precision = precision.unwrap_or(FRACTION_BITS / 4);
        let places = precision.min(FRACTION_BITS / 4);
        let unit = 1 << (FRACTION_BITS - places * 4);
        let kept = mantissa / unit;
        let dropped = mantissa % unit;
        // Round to nearest, with ties to even.
        let rounded = kept + u64::from(dropped * 2 + kept % 2 > unit);

        write!(self, "{:x}", rounded >> (places * 4))?;
        if places > 0 {
            let fraction = rounded & ((1 << (places * 4)) - 1);
            write!(self, ".{fraction:0places$x}{:0<zeros$}", "", zeros = precision - places)?;
        }
        Ok(if value == 0.0 { 0 } else { biased.max(1) - 1023 })
    }
}
