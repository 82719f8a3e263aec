//! C's `printf`, formatted on the host from a device's format and argument bytes.
//!
//! The format may be wrong, so it is never given to the C library, which would trust it.

mod float;
mod parse;

use crate::{Cause, FormatError, Reply};
use parse::{Parser, Spec, Value};

/// How a device lays out variadic arguments.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Packing {
    /// Each is aligned to its size, as on NVPTX.
    Aligned,
    /// There is no padding, as on AMDGPU.
    Packed,
    /// Each takes 8 bytes.
    Slots,
}

/// How many bytes of arguments `format` uses.
pub(crate) fn argument_bytes(format: &[u8], packing: Packing) -> Result<usize, FormatError> {
    let mut parser = Parser::new(format, None, packing);
    parser.try_for_each(|part| part.map(drop))?;
    Ok(parser.offset)
}

/// The device address of each string to fetch, and the most bytes that will be printed of it.
pub(crate) fn strings<'a>(
    format: &'a [u8],
    arguments: &'a [u8],
    packing: Packing,
) -> impl Iterator<Item = (u64, u64)> {
    Parser::new(format, Some(arguments), packing).map_while(Result::ok).filter_map(|part| {
        let (spec, Value::String(address @ 1..)) = part else { return None };
        Some((address, spec.precision.map_or(u64::MAX, |precision| precision as u64)))
    })
}

/// Appends the formatted text to `out`. `fetched` has the contents of each of [`strings`].
pub(crate) fn render<'a>(
    format: &[u8],
    arguments: &[u8],
    packing: Packing,
    mut fetched: impl Iterator<Item = &'a [u8]>,
    out: &mut Reply,
) -> Result<(), Cause> {
    Parser::new(format, Some(arguments), packing).try_for_each(|part| {
        let (spec, value) = &part?;
        match *value {
            Value::Text(text) => out.append(text),
            Value::Char(byte) => text(spec, &[byte], out),
            Value::String(0) => string(spec, b"(null)", out),
            Value::String(_) => string(spec, fetched.next().unwrap_or_default(), out),
            Value::Pointer(0) => text(spec, b"(nil)", out),
            Value::Pointer(address) => integer(spec, b"0x", address, out),
            Value::Signed(value) => integer(spec, spec.sign(value < 0), value.unsigned_abs(), out),
            Value::Unsigned(value) => unsigned(spec, value, out),
            Value::Float(value) => float::render(spec, value, out),
        }
    })
}

/// Appends a C string, up to its NUL or the precision.
fn string(spec: &Spec, bytes: &[u8], out: &mut Reply) -> Result<(), Cause> {
    let printed = bytes.iter().take(spec.precision.unwrap_or(usize::MAX));
    text(spec, &bytes[..printed.take_while(|&&byte| byte != 0).count()], out)
}

fn text(spec: &Spec, bytes: &[u8], out: &mut Reply) -> Result<(), Cause> {
    field(spec, &[], 0, bytes, out)
}

fn unsigned(spec: &Spec, value: u64, out: &mut Reply) -> Result<(), Cause> {
    let has_prefix = spec.alternate && value != 0 && b"xXbB".contains(&spec.letter);
    integer(spec, &[b'0', spec.letter][..if has_prefix { 2 } else { 0 }], value, out)
}

/// Appends the digits of `value` after `prefix`, which is a sign or a mark such as `0x`.
fn integer(spec: &Spec, prefix: &[u8], mut value: u64, out: &mut Reply) -> Result<(), Cause> {
    let radix = match spec.letter {
        b'b' | b'B' => 2,
        b'o' => 8,
        b'x' | b'X' | b'p' => 16,
        _ => 10,
    };
    let symbols = if spec.letter == b'X' { b"0123456789ABCDEF" } else { b"0123456789abcdef" };
    let mut buffer = [0; 64];
    let mut start = buffer.len();
    while value != 0 {
        start -= 1;
        buffer[start] = symbols[(value % radix) as usize];
        value /= radix;
    }
    let digits = &buffer[start..];
    let zeros = match spec.precision {
        Some(precision) => precision.saturating_sub(digits.len()),
        None => spec.zero_padding(prefix.len() + digits.len()).max(digits.is_empty().into()),
    };
    field(spec, prefix, zeros.max((spec.alternate && radix == 8).into()), digits, out)
}

/// Appends `prefix`, `zeros` zeros and `body`, padded with spaces to the field's width.
fn field(
    spec: &Spec,
    prefix: &[u8],
    zeros: usize,
    body: &[u8],
    out: &mut Reply,
) -> Result<(), Cause> {
    let length = prefix.len() + zeros + body.len();
    let field = out.extend(length.max(spec.width) as u64)?;
    field.fill(b' ');
    let start = if spec.left { 0 } else { field.len() - length };
    let (head, tail) = field[start..start + length].split_at_mut(prefix.len());
    head.copy_from_slice(prefix);
    tail[..zeros].fill(b'0');
    tail[zeros..].copy_from_slice(body);
    Ok(())
}
