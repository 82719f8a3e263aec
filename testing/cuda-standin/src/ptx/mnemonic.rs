//! An instruction's dotted name, and the types that appear in it.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    /// Untyped bits and predicates too.
    Unsigned,
    Signed,
    Float,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Type {
    pub(super) class: Class,
    pub(super) bits: u32,
}

impl Type {
    pub(super) const U32: Self = Self { class: Class::Unsigned, bits: 32 };
    pub(super) const U64: Self = Self { class: Class::Unsigned, bits: 64 };

    pub(super) fn parse(name: &str) -> Option<Self> {
        let (class, bits) = match name.split_at_checked(1)? {
            ("p", "red") => (Class::Unsigned, "1"),
            ("b" | "u", bits @ ("8" | "16" | "32" | "64")) => (Class::Unsigned, bits),
            ("s", bits @ ("8" | "16" | "32" | "64")) => (Class::Signed, bits),
            ("f", bits @ ("32" | "64")) => (Class::Float, bits),
            _ => return None,
        };
        Some(Self { class, bits: bits.parse().ok()? })
    }

    #[inline]
    pub(crate) fn size(self) -> usize {
        self.bits.div_ceil(8) as usize
    }

    /// The value's own bits, with zeros above.
    #[inline]
    pub(crate) fn truncate(self, value: u64) -> u64 {
        value & (u64::MAX >> (64 - self.bits))
    }

    /// The value in 64 bits, with its sign if it has one.
    #[inline]
    pub(crate) fn extend(self, value: u64) -> u64 {
        let sign = self.sign_bit();
        (self.truncate(value) ^ sign).wrapping_sub(sign)
    }

    /// A key by which integers of this type sort as unsigned ones.
    #[inline]
    pub(super) fn rank(self, value: u64) -> u64 {
        self.truncate(value) ^ self.sign_bit()
    }

    /// An integer's true value.
    #[inline]
    pub(super) fn exact(self, value: u64) -> i128 {
        i128::from(self.rank(value)) - i128::from(self.sign_bit())
    }

    /// The nearest value that an integer of this type can hold.
    pub(super) fn saturate(self, value: i128) -> u64 {
        let sign = self.sign_bit();
        value.clamp(self.exact(sign), self.exact(!sign)) as u64
    }

    #[inline]
    fn sign_bit(self) -> u64 {
        u64::from(self.class == Class::Signed) << (self.bits - 1)
    }
}

/// Decoding takes the modifiers that it understands. Any left over make the instruction
/// unsupported, so none is ever ignored by accident.
pub(super) struct Mnemonic<'a> {
    pub(super) name: &'a str,
    modifiers: Vec<&'a str>,
}

impl<'a> Mnemonic<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        let mut parts = text.split('.');
        Self { name: parts.next().unwrap_or_default(), modifiers: parts.collect() }
    }

    /// Takes the first modifier that `understand` accepts.
    pub(super) fn take_with<T>(&mut self, understand: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let mut modifiers = self.modifiers.iter().enumerate();
        let (index, meaning) =
            modifiers.find_map(|(index, text)| Some((index, understand(text)?)))?;
        self.modifiers.remove(index);
        Some(meaning)
    }

    pub(super) fn take_any(&mut self, choices: &[&str]) -> Option<&'a str> {
        self.take_with(|text| choices.contains(&text).then_some(text))
    }

    pub(super) fn take(&mut self, modifier: &str) -> bool {
        self.take_any(&[modifier]).is_some()
    }

    pub(super) fn take_type(&mut self) -> Option<Type> {
        self.take_with(Type::parse)
    }

    /// Drops modifiers that cannot change a result here.
    pub(super) fn ignore(&mut self, harmless: &[&str]) {
        self.modifiers.retain(|text| !harmless.contains(text));
    }

    pub(super) fn is_understood(&self) -> bool {
        self.modifiers.is_empty()
    }
}
