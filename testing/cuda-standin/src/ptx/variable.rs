//! Declarations of variables and parameters.

use super::tokens::Tokens;
use super::{Slot, Space, Type};
use crate::status::Result;

/// What a name stands for.
#[derive(Clone, Copy)]
pub(super) enum Symbol {
    /// A place in any space but the global one.
    Variable(Space, Slot),
    Global(u64),
    Function(usize),
    /// The first register and the count of a family such as `%r<5>`.
    Registers(usize, usize),
    Register(usize),
}

pub(super) struct Declaration<'a> {
    pub(super) name: &'a str,
    pub(super) ty: Type,
    /// Zero for an array of unstated length.
    pub(super) size: usize,
    alignment: usize,
}

impl<'a> Declaration<'a> {
    /// Parses what follows the state space, as in `.align 8 .b8 name[16]`.
    pub(super) fn parse(tokens: &mut Tokens<'a>) -> Result<Self> {
        let (mut ty, mut alignment, mut elements, mut is_pointer) = (None, 1, 1usize, false);
        while let Some(attribute) = tokens.peek().strip_prefix('.') {
            tokens.take();
            match attribute {
                // After `.ptr`, the alignment is that of the memory pointed to.
                "align" if is_pointer => _ = tokens.count()?,
                "align" => alignment = tokens.count()?,
                "ptr" => is_pointer = true,
                "global" | "shared" | "const" | "local" if is_pointer => {}
                "v2" => elements = 2,
                "v4" => elements = 4,
                _ => {
                    let unknown = || tokens.error(format_args!("unsupported type `.{attribute}`"));
                    ty = Some(Type::parse(attribute).ok_or_else(unknown)?);
                }
            }
        }
        let ty = ty.ok_or_else(|| tokens.unexpected("a type"))?;
        let alignment = alignment.max(ty.size() * elements);
        let name = tokens.name()?;
        while tokens.eat("[") {
            let length = if tokens.peek() == "]" { 0 } else { tokens.count()? };
            elements = elements.saturating_mul(length).min(1 << 40);
            tokens.expect("]")?;
        }
        Ok(Self { name, ty, size: ty.size() * elements, alignment })
    }

    /// Places the variable after the `used` bytes of a space.
    pub(super) fn place(&self, used: &mut usize) -> Slot {
        let offset = used.next_multiple_of(self.alignment);
        *used = offset + self.size;
        Slot { offset, size: self.size }
    }
}
