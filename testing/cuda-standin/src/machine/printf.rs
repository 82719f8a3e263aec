//! Formats a kernel's `vprintf`.

use std::ffi::CString;

use crate::status::Result;

/// Reads an integer of some bytes at a generic address.
pub(super) trait Load: FnMut(u64, usize) -> Result<u64> {}
impl<F: FnMut(u64, usize) -> Result<u64>> Load for F {}

pub(super) fn string_at(address: u64, load: &mut impl Load) -> Result<CString> {
    let bytes = (address..).map(|at| load(at, 1).map(|byte| byte as u8));
    let bytes: Vec<u8> = bytes.take_while(|byte| !matches!(byte, Ok(0))).collect::<Result<_>>()?;
    Ok(CString::new(bytes).unwrap_or_default())
}

/// The text, and the number of values that went into it.
pub(super) fn render(format: u64, mut values: u64, load: &mut impl Load) -> Result<(Vec<u8>, u64)> {
    let format = string_at(format, load)?;
    let (mut text, mut count) = (Vec::new(), 0);
    let mut next = |load: &mut dyn Load, size: usize| {
        values = values.next_multiple_of(size as u64) + size as u64;
        count += 1;
        load(values - size as u64, size)
    };
    let mut bytes = format.as_bytes().iter().copied();
    while let Some(byte) = bytes.next() {
        if byte != b'%' {
            text.push(byte);
            continue;
        }
        let (mut spec, mut size) = (String::from("%"), 4);
        let conversion = loop {
            match bytes.next().map(char::from) {
                Some('*') => spec += &(next(load, 4)? as i32).to_string(),
                Some('l' | 'z' | 'j' | 't' | 'L') => size = 8,
                Some(flag @ ('0'..='9' | '-' | '+' | ' ' | '#' | '.' | 'h')) => spec.push(flag),
                other => break other.unwrap_or('%'),
            }
        };
        let argument = match conversion {
            'd' | 'i' | 'o' | 'u' | 'x' | 'X' if size == 8 => {
                spec += "l";
                Argument::Integer(next(load, 8)?)
            }
            'd' | 'i' | 'o' | 'u' | 'x' | 'X' | 'c' => Argument::Integer(next(load, 4)?),
            'p' => Argument::Integer(next(load, 8)?),
            'a' | 'A' | 'e' | 'E' | 'f' | 'F' | 'g' | 'G' => {
                Argument::Real(f64::from_bits(next(load, 8)?))
            }
            's' => Argument::Text(match next(load, 8)? {
                0 => c"(null)".into(),
                address => string_at(address, load)?,
            }),
            other => {
                text.push(other as u8);
                continue;
            }
        };
        text.extend(argument.format(&format!("{spec}{conversion}\0")));
    }
    Ok((text, count))
}

enum Argument {
    Integer(u64),
    Real(f64),
    Text(CString),
}

impl Argument {
    /// `spec` is one conversion that suits this argument, and a NUL.
    fn format(&self, spec: &str) -> Vec<u8> {
        let print = |buffer: &mut [u8]| {
            let (start, len, spec) =
                (buffer.as_mut_ptr().cast(), buffer.len(), spec.as_ptr().cast());
            // SAFETY: the buffer has that length, and the one conversion gets its own type.
            let needed = unsafe {
                match self {
                    Self::Integer(value) => libc::snprintf(start, len, spec, *value),
                    Self::Real(value) => libc::snprintf(start, len, spec, *value),
                    Self::Text(value) => libc::snprintf(start, len, spec, value.as_ptr()),
                }
            };
            usize::try_from(needed).unwrap_or(0)
        };
        let mut buffer = vec![0; print(&mut []) + 1];
        let len = print(&mut buffer);
        buffer.truncate(len);
        buffer
    }
}
