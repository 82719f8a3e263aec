//! Splits PTX into tokens.

use std::fmt::Display;

use crate::status::{Error, Result, Status};

/// A cursor over PTX text. The end of the text reads as empty tokens.
#[derive(Clone)]
pub(super) struct Tokens<'a> {
    text: &'a str,
    rest: &'a str,
    next: &'a str,
}

impl<'a> Tokens<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        let mut tokens = Self { text, rest: text, next: "" };
        tokens.take();
        tokens
    }

    pub(super) fn peek(&self) -> &'a str {
        self.next
    }

    pub(super) fn take(&mut self) -> &'a str {
        let following = loop {
            match self.scan() {
                // Line tables have no terminator but the end of the line.
                "//" | ".loc" | ".file" => self.skip_text_past("\n"),
                "/*" => self.skip_text_past("*/"),
                token => break token,
            }
        };
        std::mem::replace(&mut self.next, following)
    }

    /// Takes `token` if it is next.
    pub(super) fn eat(&mut self, token: &str) -> bool {
        let found = self.next == token;
        if found {
            self.take();
        }
        found
    }

    pub(super) fn expect(&mut self, token: &str) -> Result {
        if self.eat(token) { Ok(()) } else { Err(self.unexpected(format_args!("`{token}`"))) }
    }

    pub(super) fn skip_past(&mut self, token: &str) -> Result {
        while self.next != token && !self.next.is_empty() {
            self.take();
        }
        self.expect(token)
    }

    pub(super) fn name(&mut self) -> Result<&'a str> {
        let starts_name = |first: char| first.is_ascii_alphabetic() || "_$%".contains(first);
        if self.next.starts_with(starts_name) {
            Ok(self.take())
        } else {
            Err(self.unexpected("a name"))
        }
    }

    pub(super) fn at_number(&self) -> bool {
        self.next == "-" || self.next.starts_with(|first: char| first.is_ascii_digit())
    }

    pub(super) fn number(&mut self) -> Result<Number> {
        let is_negative = self.eat("-");
        let number = Number::parse(self.next).ok_or_else(|| self.unexpected("a number"))?;
        self.take();
        Ok(match number {
            Number::Bits(bits) if is_negative => Number::Bits(bits.wrapping_neg()),
            Number::Real(real) if is_negative => Number::Real(-real),
            number => number,
        })
    }

    pub(super) fn integer(&mut self) -> Result<u64> {
        Ok(self.number()?.bits(64))
    }

    /// A size or a count, small enough that sums and products of a few cannot overflow.
    pub(super) fn count(&mut self) -> Result<usize> {
        let count =
            u32::try_from(self.integer()?).map_err(|_| self.error("the count is too large"))?;
        Ok(count as usize)
    }

    /// The `+8` or `-8` after an address, or zero.
    pub(super) fn offset(&mut self) -> Result<u64> {
        if self.eat("+") || self.next == "-" { self.integer() } else { Ok(0) }
    }

    pub(super) fn error(&self, message: impl Display) -> Error {
        let line = self.text[..self.text.len() - self.rest.len()].lines().count();
        Status::INVALID_PTX.because(format_args!("PTX line {line}: {message}"))
    }

    pub(super) fn unexpected(&self, wanted: impl Display) -> Error {
        self.error(format_args!("expected {wanted}, found `{}`", self.next))
    }

    fn skip_text_past(&mut self, end: &str) {
        self.rest = self.rest.split_once(end).map_or("", |(_, rest)| rest);
    }

    fn scan(&mut self) -> &'a str {
        let text = self.rest.trim_start();
        let is_word = |byte: u8| byte.is_ascii_alphanumeric() || b"_$%".contains(&byte);
        let bytes = text.as_bytes();
        let len = match bytes {
            [] => 0,
            [b'/', b'/' | b'*', ..] => 2,
            [b'"', ..] => text[1..].find('"').map_or(text.len(), |end| end + 2),
            [b'.', tail @ ..] => 1 + tail.iter().take_while(|&&byte| is_word(byte)).count(),
            [first, ..] if is_word(*first) => {
                let mut len = 0;
                loop {
                    match bytes[len..] {
                        [b':', b':', ..] => len += 2,
                        [byte, ..] if is_word(byte) || byte == b'.' => len += 1,
                        _ => break len,
                    }
                }
            }
            _ => text.ceil_char_boundary(1),
        };
        let (token, rest) = text.split_at(len);
        self.rest = rest;
        token
    }
}

#[derive(Clone, Copy)]
pub(super) enum Number {
    Bits(u64),
    /// A double, to be narrowed if it is used as a float.
    Real(f64),
}

impl Number {
    fn parse(token: &str) -> Option<Self> {
        let radix = |digits, radix| u64::from_str_radix(digits, radix).ok();
        let token = token.trim_end_matches('U');
        Some(match token.split_at_checked(2) {
            Some(("0x" | "0X" | "0f" | "0F", digits)) => Self::Bits(radix(digits, 16)?),
            Some(("0d" | "0D", digits)) => Self::Real(f64::from_bits(radix(digits, 16)?)),
            Some(("0b" | "0B", digits)) => Self::Bits(radix(digits, 2)?),
            _ if token.contains('.') => Self::Real(token.parse().ok()?),
            _ => Self::Bits(radix(token, if token.starts_with('0') { 8 } else { 10 })?),
        })
    }

    /// The number as an operand of `width` bits.
    pub(super) fn bits(self, width: u32) -> u64 {
        match self {
            Self::Bits(bits) => bits,
            Self::Real(real) if width == 32 => (real as f32).to_bits().into(),
            Self::Real(real) => real.to_bits(),
        }
    }
}
