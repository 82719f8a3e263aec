//! The names and source lines that a program built with `-g` passes along. They are parsed only
//! when a message needs them, so they cost a construct no more than copying a pointer.

use core::ffi::{CStr, c_char};
use core::fmt;

/// The address of text of the form `;first;second;line;column;;`, or zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Fields(usize);

impl Fields {
    fn get(&self, index: usize) -> Option<&str> {
        // SAFETY: the caller of `from_ptr` guaranteed text that ends in a NUL and is still there.
        let text = (self.0 != 0).then(|| unsafe { CStr::from_ptr(self.0 as *const c_char) })?;
        let field = text.to_str().ok()?.split(';').nth(index + 1)?;
        (!matches!(field, "" | "unknown" | "0")).then_some(field)
    }
}

/// Where a construct is in the source. It displays as `file:line`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Source(Fields);

impl Source {
    /// Wraps `;file;function;line;column;;`.
    ///
    /// # Safety
    /// `text` is null, or it ends in a NUL and outlives every use of the result. That includes the
    /// copies which observers are given.
    pub unsafe fn from_ptr(text: *const c_char) -> Self {
        Self(Fields(text as usize))
    }

    /// The address of the text, or zero. It lies in the library that has the construct.
    pub(crate) fn address(&self) -> usize {
        self.0.0
    }

    /// The file, if the program has it.
    pub fn file(&self) -> Option<&str> {
        self.0.get(0)
    }

    /// The enclosing function.
    pub fn function(&self) -> Option<&str> {
        self.0.get(1)
    }

    /// The line.
    pub fn line(&self) -> Option<u32> {
        self.0.get(2)?.parse().ok()
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.file(), self.line()) {
            (Some(file), Some(line)) => write!(f, "{file}:{line}"),
            _ => f.write_str("an unknown line (build with -g to see it)"),
        }
    }
}

/// A list item as it was written, such as `a[0:n]`. It displays as that, or as "data".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(Fields);

impl Name {
    /// Wraps `;expression;file;line;column;;`.
    ///
    /// # Safety
    /// `text` is null, or it ends in a NUL and outlives every use of the result. That includes the
    /// copies which observers and [`Device::mappings`](crate::Device::mappings) hand out. A mapping
    /// keeps its name until it ends or any library is unregistered.
    pub unsafe fn from_ptr(text: *const c_char) -> Self {
        Self(Fields(text as usize))
    }

    /// The expression, if the program has it.
    pub fn expression(&self) -> Option<&str> {
        self.0.get(0)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.expression() {
            Some(expression) => write!(f, "'{expression}'"),
            None => f.write_str("data"),
        }
    }
}
