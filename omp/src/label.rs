//! The names and source lines that a program passes along. They are parsed only when a message
//! needs them, so they cost a construct no more than copying a pointer.
//!
//! clang passes both only with `-g`. flang always passes names, and passes lines with `-g`.

mod fortran;

use core::ffi::{CStr, c_char};
use core::{fmt, str};

pub use fortran::FortranName;

/// flang 22 passes this where a construct's file belongs.
const FLANG_MODULE: &str = "FIRModule";
/// The start of a kernel's symbol.
const KERNEL_PREFIX: &str = "__omp_offloading_";

/// The address of text of the form `;first;second;line;column;;`, or zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Fields(usize);

/// No address of a program's has this bit, so a [`Name`] uses it to mark a descriptor.
const DESCRIPTOR: usize = 1 << (usize::BITS - 1);

impl Fields {
    fn start(&self) -> Option<*const c_char> {
        Some((self.0 & !DESCRIPTOR) as *const c_char).filter(|it| !it.is_null())
    }

    /// The first three fields. The first takes any extra semicolons, since a path may have some.
    fn split(&self) -> Option<[&[u8]; 3]> {
        // SAFETY: the caller of `from_ptr` guaranteed text that ends in a NUL and is still there.
        let text = unsafe { CStr::from_ptr(self.start()?) }.to_bytes();
        let text = text.strip_prefix(b";")?.strip_suffix(b";;")?;
        let mut fields = text.rsplitn(4, |&byte| byte == b';').skip(1);
        let (line, second, first) = (fields.next()?, fields.next()?, fields.next()?);
        Some([first, second, line])
    }

    fn get(&self, index: usize) -> Option<&str> {
        let field = str::from_utf8(self.split()?[index]).ok()?;
        (!matches!(field, "" | "unknown" | "0")).then_some(field)
    }
}

/// Where a construct is in the source. It displays as `file:line`, or as `line N of procedure` if
/// the compiler has left out the file.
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
        self.0.get(0).filter(|&file| file != FLANG_MODULE)
    }

    /// The enclosing function. For a target region in Fortran it is a symbol, which [`FortranName`]
    /// reads.
    pub fn function(&self) -> Option<&str> {
        let function = self.0.get(1)?;
        // For a target region, flang gives the kernel: `PREFIX DEVICE_FILE_FUNCTION_lLINE`.
        let in_kernel = || {
            let rest = function.strip_prefix(KERNEL_PREFIX)?.splitn(3, '_').nth(2)?;
            Some(rest.rsplit_once("_l")?.0)
        };
        in_kernel().or(Some(function))
    }

    /// The line.
    pub fn line(&self) -> Option<u32> {
        self.0.get(2)?.parse().ok()
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.file(), self.line(), self.function()) {
            (Some(file), Some(line), _) => write!(f, "{file}:{line}"),
            (None, Some(line), Some(function)) => match FortranName::parse(function) {
                Some(procedure) => write!(f, "line {line} of {procedure}"),
                None => write!(f, "line {line} of {function}"),
            },
            _ => f.write_str("an unknown line (build with -g to see it)"),
        }
    }
}

/// A list item as it was written, such as `a[0:n]` or `a(1:n)`. It displays as that, or as "data".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(Fields);

impl Name {
    /// Wraps clang's `;expression;file;line;column;;`, or flang's `;file;expression;line;column;;`.
    ///
    /// # Safety
    /// `text` is null, or it ends in a NUL and outlives every use of the result. That includes the
    /// copies which observers and [`Device::mappings`](crate::Device::mappings) hand out. A mapping
    /// keeps its name until it ends or any library is unregistered.
    pub unsafe fn from_ptr(text: *const c_char) -> Self {
        Self(Fields(text as usize))
    }

    /// The expression, if the program has it. flang has none for a variable that no clause names.
    pub fn expression(&self) -> Option<&str> {
        self.0.get(usize::from(self.is_fortran()))
    }

    /// Whether flang made the name.
    pub fn is_fortran(&self) -> bool {
        self.has_absolute_file_first() || self.has_relative_file_first()
    }

    /// Whether the text starts with an absolute path, as flang's does unless a `#line` directive
    /// gives another. This reads only two bytes, so every construct can afford it.
    #[inline]
    pub(crate) fn has_absolute_file_first(&self) -> bool {
        // SAFETY: the text ends in a NUL, so a byte follows its semicolon.
        let test = |text: *const u8| unsafe { *text == b';' && *text.add(1) == b'/' };
        self.0.start().is_some_and(|text| test(text.cast()))
    }

    /// Whether the first field looks like a file and the second like a Fortran variable. A member
    /// such as C's `s.f` looks like a file too, but its own file then has an extension.
    fn has_relative_file_first(&self) -> bool {
        let Some([first, second, _]) = self.0.split() else { return false };
        let is_word = |word: &[u8]| {
            !word.is_empty()
                && word.iter().all(|it| it.is_ascii_alphanumeric() || b"_$".contains(it))
        };
        let dot = first.iter().rposition(|&byte| byte == b'.');
        dot.is_some_and(|dot| is_word(&first[dot + 1..]))
            && second.split(|byte| b"(%".contains(byte)).next().is_some_and(is_word)
    }

    /// Whether this names the *descriptor* of a Fortran variable: the few bytes that hold its
    /// address and bounds. The variable's data has the same [`expression`](Self::expression).
    pub fn is_descriptor(&self) -> bool {
        self.0.0 & DESCRIPTOR != 0
    }

    /// The name of this variable's descriptor, or of its data.
    pub(crate) fn with_descriptor(self, is_descriptor: bool) -> Self {
        Self(Fields(self.0.0 & !DESCRIPTOR | if is_descriptor { DESCRIPTOR } else { 0 }))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.expression(), self.is_descriptor()) {
            (Some(expression), false) => write!(f, "'{expression}'"),
            (Some(expression), true) => write!(f, "the descriptor of '{expression}'"),
            (None, false) => f.write_str("data"),
            (None, true) => f.write_str("a descriptor"),
        }
    }
}

#[cfg(test)]
mod tests {
    use alloc::string::ToString;

    use super::*;

    #[test]
    fn a_name_is_read_in_either_compilers_order() {
        for (text, shown, is_fortran) in [
            (c";a[0:n];/src/a.c;3;5;;", "'a[0:n]'", false),
            (c";s.f;a.c;3;5;;", "'s.f'", false),
            (c";s.f;/src/a;3;5;;", "'s.f'", false),
            (c";s.a[0:4:2];script;3;5;;", "'s.a[0:4:2]'", false),
            (c";unknown;unknown;0;0;;", "data", false),
            (c";/src/a.f90;g%v(2:5);3;5;;", "'g%v(2:5)'", true),
            (c";/a;b/\xe9.f90;a;3;5;;", "'a'", true),
            (c";src/a.fypp;a(1:n);3;5;;", "'a(1:n)'", true),
            (c";/src/a.f90;unknown;3;5;;", "data", true),
            (c"", "data", false),
        ] {
            // SAFETY: the text is static.
            let name = unsafe { Name::from_ptr(text.as_ptr()) };
            assert_eq!((&*name.to_string(), name.is_fortran()), (shown, is_fortran), "{text:?}");
        }
    }

    #[test]
    fn a_line_with_no_file_is_shown_with_its_procedure() {
        for (text, shown) in [
            (c";a.c;main;14;9;;", "a.c:14"),
            (c";FIRModule;add;14;9;;", "line 14 of add"),
            (c";FIRModule;__omp_offloading_fe_9b__QMm_lPadd_l14;14;9;;", "line 14 of m_l::add"),
        ] {
            // SAFETY: the text is static.
            assert_eq!(unsafe { Source::from_ptr(text.as_ptr()) }.to_string(), shown);
        }
    }
}
