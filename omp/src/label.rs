//! The names and source lines that a program passes along. They are parsed only when a message
//! needs them, so they cost a construct no more than copying a pointer.
//!
//! clang passes both only with `-g`. flang always passes names, and passes lines with any
//! of the `-g` flags.

mod fortran;

use alloc::ffi::CString;
use alloc::format;
use core::ffi::{CStr, c_char};
use core::{fmt, str};

pub use fortran::FortranName;

/// flang 22 passes this where a construct's file belongs.
const FLANG_MODULE: &str = "FIRModule";
/// The start of a kernel's symbol.
const KERNEL_PREFIX: &str = "__omp_offloading_";

/// The start of a text whose first field the compiler does not have.
const UNKNOWN: &[u8] = b";unknown;";
/// The extensions of Fortran's source files, in lower case.
const FORTRAN_EXTENSIONS: [&str; 11] =
    ["f", "for", "ftn", "fpp", "fypp", "f77", "f90", "f95", "f03", "f08", "f18"];

/// The function and the line in a kernel's symbol, which is `PREFIX DEVICE_FILE_FUNCTION_lLINE`.
/// The second and later regions on a line have `_COUNT` after that.
#[doc(hidden)]
pub fn split_kernel(symbol: &str) -> Option<(&str, u32)> {
    let rest = symbol.strip_prefix(KERNEL_PREFIX)?.splitn(3, '_').nth(2)?;
    let (function, place) = rest.rsplit_once("_l")?;
    let (line, count) = place.split_once('_').unwrap_or((place, "0"));
    count.parse::<u32>().ok()?;
    Some((function, line.parse().ok()?))
}

/// The address of text of the form `;first;second;line;column;;`, or zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Fields(usize);

/// No address of a program's has this bit, so a [`Name`] uses it to mark a descriptor.
const DESCRIPTOR: usize = 1 << (usize::BITS - 1);

impl Fields {
    fn start(&self) -> Option<*const c_char> {
        Some((self.0 & !DESCRIPTOR) as *const c_char).filter(|it| !it.is_null())
    }

    /// Whether the text starts with `prefix`, which has no NUL. This reads no further than that.
    #[inline]
    fn starts_with(&self, prefix: &[u8]) -> bool {
        // SAFETY: the text ends in a NUL, and the comparison stops there at the latest.
        let is_same = |text: *const u8, at, byte: &u8| unsafe { *text.add(at) == *byte };
        self.start().is_some_and(|text| {
            prefix.iter().enumerate().all(|(at, byte)| is_same(text.cast(), at, byte))
        })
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

    /// The text that says where a kernel is, if its symbol is a Fortran procedure's.
    pub(crate) fn text_for_kernel(symbol: &str) -> Option<CString> {
        let (function, line) = split_kernel(symbol)?;
        let is_fortran = FortranName::parse(function).is_some() || function.ends_with('_');
        is_fortran.then(|| CString::new(format!(";{FLANG_MODULE};{symbol};{line};0;;")).ok())?
    }

    /// The place of a Fortran construct for which flang has passed none.
    pub(crate) fn unknown_fortran() -> Self {
        Self(Fields(c";FIRModule;unknown;0;0;;".as_ptr() as usize))
    }

    /// Whether it is in Fortran and has no file. flang needs another flag than clang to pass one.
    pub fn is_fortran(&self) -> bool {
        self.0.get(0) == Some(FLANG_MODULE)
    }

    /// Whether the compiler has passed no file and no line.
    pub(crate) fn is_unknown(&self) -> bool {
        self.0.starts_with(UNKNOWN)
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
        // For a target region, flang gives the kernel. An external procedure's symbol ends in `_`.
        let in_kernel = split_kernel(function).map(|(function, _)| function);
        let external =
            in_kernel.filter(|it| !it.starts_with("_Q")).and_then(|it| it.strip_suffix('_'));
        external.or(in_kernel).or(Some(function))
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
            // For NVIDIA, flang cannot build optimised code with `-g`.
            _ if self.is_fortran() => {
                f.write_str("an unknown line (build with -gline-directives-only to see it)")
            }
            _ => f.write_str("an unknown line (build with -g to see it)"),
        }
    }
}

/// A list item as it was written, such as `a[0:n]` or `a(1:n)`. It displays as that, or as "data".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(Fields);

impl Name {
    /// Wraps clang's `;expression;file;line;column;;`, which flang 23 has too, or flang 22's
    /// `;file;expression;line;column;;`.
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
        self.0.get(usize::from(self.has_file_first()))
    }

    /// Whether flang made the name.
    pub fn is_fortran(&self) -> bool {
        let is_known =
            |it: &str| FORTRAN_EXTENSIONS.iter().any(|known| it.eq_ignore_ascii_case(known));
        let extension = || self.0.get(1)?.rsplit_once('.');
        self.has_file_first() || extension().is_some_and(|(_, extension)| is_known(extension))
    }

    /// Whether flang made the name, and had no expression for it.
    #[inline]
    pub(crate) fn is_unnamed_fortran(&self) -> bool {
        (self.0.starts_with(b";/") || self.0.starts_with(UNKNOWN))
            && self.expression().is_none()
            && self.is_fortran()
    }

    /// Whether the text is in flang 22's order. Its path is absolute unless a `#line` directive
    /// gives another.
    #[inline]
    pub(crate) fn has_file_first(&self) -> bool {
        self.0.starts_with(b";/") || self.has_relative_file_first()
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
            (c";a(1:n);/src/a.F90;3;5;;", "'a(1:n)'", true),
            (c";unknown;/src/a.f;3;5;;", "data", true),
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
            (c";FIRModule;__omp_offloading_fe_9b_add__l14_1;14;0;;", "line 14 of add"),
        ] {
            // SAFETY: the text is static.
            assert_eq!(unsafe { Source::from_ptr(text.as_ptr()) }.to_string(), shown);
        }
    }
}
