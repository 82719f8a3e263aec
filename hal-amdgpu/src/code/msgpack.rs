//! Reads MessagePack, the format of a code object's metadata, without copying it.
//!
//! The existing crates that read a document of unknown shape need `std`.

/// A value, as the bytes from its start to the end of the document.
#[derive(Clone, Copy)]
pub(super) struct Value<'a>(&'a [u8]);

/// A scalar, or the element count with which an array or a map starts.
enum Head<'a> {
    Number(u64),
    Bool(bool),
    Text(&'a [u8]),
    Array(u64),
    Map(u64),
    Other,
}

impl<'a> Value<'a> {
    /// The value at the start of `bytes`, if all of it is there.
    pub(super) fn parse(bytes: &'a [u8]) -> Option<Self> {
        Self(bytes).take_value()
    }

    pub(super) fn number(mut self) -> Option<u32> {
        if let Head::Number(number) = self.take_head()? { number.try_into().ok() } else { None }
    }

    pub(super) fn is_true(mut self) -> bool {
        matches!(self.take_head(), Some(Head::Bool(true) | Head::Number(1..)))
    }

    pub(super) fn text(mut self) -> Option<&'a str> {
        if let Head::Text(text) = self.take_head()? { str::from_utf8(text).ok() } else { None }
    }

    /// The elements of an array.
    pub(super) fn elements(mut self) -> Option<impl Iterator<Item = Self>> {
        let Head::Array(count) = self.take_head()? else { return None };
        Some((0..count).map_while(move |_| self.take_value()))
    }

    /// What a map holds under `key`.
    pub(super) fn get(mut self, key: &str) -> Option<Self> {
        let Head::Map(count) = self.take_head()? else { return None };
        let mut entries = (0..count).map_while(|_| self.take_value().zip(self.take_value()));
        entries.find(|(name, _)| name.text() == Some(key)).map(|(_, value)| value)
    }

    /// Returns the next value, and moves past it. It counts the elements still to skip instead of
    /// recursing, so that deep nesting cannot overflow the stack.
    fn take_value(&mut self) -> Option<Self> {
        let start = *self;
        let mut remaining = 1u64;
        while remaining > 0 {
            remaining = (remaining - 1).checked_add(match self.take_head()? {
                Head::Array(count) => count,
                Head::Map(count) => 2 * count,
                _ => 0,
            })?;
        }
        Some(start)
    }

    fn take_bytes(&mut self, count: u64) -> Option<&'a [u8]> {
        self.0.split_off(..usize::try_from(count).ok()?)
    }

    fn take_number(&mut self, width: u64) -> Option<u64> {
        Some(self.take_bytes(width)?.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// Reads a length of `width` bytes, and then takes that many bytes and `extra` more.
    fn take_counted(&mut self, width: u64, extra: u64) -> Option<&'a [u8]> {
        let count = self.take_number(width)?;
        self.take_bytes(count + extra)
    }

    fn take_head(&mut self) -> Option<Head<'a>> {
        let other = |_| Head::Other;
        match self.take_number(1)? {
            tag @ 0x00..=0x7f => Some(Head::Number(tag)),
            tag @ 0x80..=0x8f => Some(Head::Map(tag - 0x80)),
            tag @ 0x90..=0x9f => Some(Head::Array(tag - 0x90)),
            tag @ 0xa0..=0xbf => self.take_bytes(tag - 0xa0).map(Head::Text),
            0xc0 | 0xe0..=0xff => Some(Head::Other),
            tag @ 0xc2..=0xc3 => Some(Head::Bool(tag == 0xc3)),
            tag @ 0xc4..=0xc6 => self.take_counted(1 << (tag - 0xc4), 0).map(other),
            tag @ 0xc7..=0xc9 => self.take_counted(1 << (tag - 0xc7), 1).map(other),
            tag @ 0xca..=0xcb => self.take_bytes(4 << (tag - 0xca)).map(other),
            tag @ 0xcc..=0xcf => self.take_number(1 << (tag - 0xcc)).map(Head::Number),
            tag @ 0xd0..=0xd3 => self.take_bytes(1 << (tag - 0xd0)).map(other),
            tag @ 0xd4..=0xd8 => self.take_bytes(1 + (1 << (tag - 0xd4))).map(other),
            tag @ 0xd9..=0xdb => self.take_counted(1 << (tag - 0xd9), 0).map(Head::Text),
            tag @ 0xdc..=0xdd => self.take_number(2 << (tag - 0xdc)).map(Head::Array),
            tag @ 0xde..=0xdf => self.take_number(2 << (tag - 0xde)).map(Head::Map),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use super::*;

    /// `{"skip": [nil, -1, 1.0f, bin, ext, {"a": -2}], "n": [5, 300, 70000], "s": "hi", "t": true}`
    const DOCUMENT: &[u8] = b"\x84\xa4skip\x96\xc0\xff\xca\x3f\x80\0\0\xc4\x02ab\xd5\x01xy\
        \x81\xa1a\xd0\xfe\xa1n\xdc\0\x03\x05\xcd\x01\x2c\xce\0\x01\x11\x70\xa1s\xd9\x02hi\xa1t\xc3";

    #[test]
    fn values_are_found_past_others_of_every_form() {
        let root = Value::parse(DOCUMENT).unwrap();
        let numbers = root.get("n").unwrap().elements().unwrap().map(Value::number);
        assert_eq!(numbers.collect::<Vec<_>>(), [Some(5), Some(300), Some(70_000)]);
        assert_eq!(root.get("s").unwrap().text(), Some("hi"));
        assert!(root.get("t").unwrap().is_true());
        assert!(root.get("a").is_none());
    }

    #[test]
    fn a_truncated_or_endlessly_nested_document_is_refused() {
        assert!((0..DOCUMENT.len()).all(|size| Value::parse(&DOCUMENT[..size]).is_none()));
        assert!(Value::parse(&[0x91; 1 << 16]).is_none());
        assert!(Value::parse(b"\xdf\xff\xff\xff\xff").is_none());
    }
}
