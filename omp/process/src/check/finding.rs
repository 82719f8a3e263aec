//! What a finding is made of.

use std::fmt;
use std::ops::Range;

use serde::Serialize;

/// Stands for the variables. No text of a program's has it.
pub(super) const IT: char = '\0';

/// Where a construct or a call is in the program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    /// `file:line`, or as much as is known.
    pub(super) text: &'static str,
    /// Empty if unknown.
    pub(super) file: &'static str,
    /// Zero if unknown.
    pub(super) line: u32,
    pub(super) is_fortran: bool,
}

impl Place {
    /// Stands for the construct that has mapped a `declare target` variable.
    pub(super) const DECLARE_TARGET: Self =
        Self { text: "declare target", file: "", line: 0, is_fortran: false };

    /// The words for the construct's language.
    pub(super) fn choose(self, for_c: &'static str, for_fortran: &'static str) -> &'static str {
        if self.is_fortran { for_fortran } else { for_c }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.text)
    }
}

/// A list item or a `declare target` variable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Variable {
    Named(&'static str),
    /// The program has no name for it, so it goes by its position among the construct's items.
    Numbered(usize),
}

impl Default for Variable {
    fn default() -> Self {
        Self::Numbered(0)
    }
}

impl Variable {
    pub(super) fn name(self) -> Option<&'static str> {
        if let Self::Named(name) = self { Some(name) } else { None }
    }
}

impl fmt::Display for Variable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(name) => write!(f, "'{name}'"),
            Self::Numbered(index) => write!(f, "list item {}", index + 1),
        }
    }
}

/// What a mapping is of, and which construct made it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Origin {
    pub(super) variable: Variable,
    pub(super) at: Place,
    pub(super) size: usize,
}

/// The kinds of finding. Their names in JSON are kept by later releases.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Kind {
    StaleData,
    DroppedResults,
    OverwrittenHostData,
    UnwrittenData,
    WriteOutOfBounds,
    ReadOutOfBounds,
    SectionTooLong,
    HostPointer,
    UnattachedPointer,
    UseAfterUnmap,
    NotMapped,
    LeftBehind,
    Fault,
    Refused,
}

/// The data that a finding is about.
#[derive(Clone, Debug, Default)]
pub(super) struct Subject {
    pub(super) variable: Variable,
    pub(super) mapping: Option<Origin>,
    /// Offsets from the start of the mapping, or of the item if there is none.
    pub(super) bytes: Option<Range<i64>>,
    pub(super) note: String,
}

impl Subject {
    pub(super) fn item(variable: Variable) -> Self {
        Self { variable, ..Self::default() }
    }

    pub(super) fn mapping(origin: Origin) -> Self {
        Self { mapping: Some(origin), ..Self::item(origin.variable) }
    }

    pub(super) fn called(self, variable: Variable) -> Self {
        if variable.name().is_some() { Self { variable, ..self } } else { self }
    }

    pub(super) fn exactly(self, bytes: Range<i64>) -> Self {
        Self { bytes: Some(bytes), ..self }
    }

    /// A new value often has some of the old one's bytes. So this widens `bytes` to what are
    /// probably whole elements.
    pub(super) fn about(self, bytes: Range<usize>) -> Self {
        let unit = 1 << self.mapping.map_or(0, |it| it.size.trailing_zeros().min(3));
        self.exactly((bytes.start / unit * unit) as i64..bytes.end.next_multiple_of(unit) as i64)
    }

    pub(super) fn noting(self, note: fmt::Arguments<'_>) -> Self {
        let separator = if self.note.is_empty() { "" } else { "; " };
        Self { note: format!("{}{separator}{note}", self.note), ..self }
    }
}

/// Findings with the same key are repeats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    pub(super) kind: Kind,
    is_error: bool,
    at: Place,
    variable: Variable,
    /// The bytes lie before the mapping. One region may write on both sides of it.
    is_before: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Finding {
    pub(super) kind: Kind,
    /// The program is certainly wrong.
    pub(super) is_error: bool,
    pub(super) at: Place,
    /// Another construct that is to blame. Wherever its mistake shows again, that is a repeat.
    pub(super) cause: Option<Place>,
    pub(super) headline: String,
    /// The headline has no place of its own, so each variable is followed by that of its mapping.
    pub(super) lists_places: bool,
    pub(super) subject: Subject,
    pub(super) fix: String,
}

impl Finding {
    pub(super) fn key(&self) -> Key {
        let &Self { kind, is_error, at, cause, ref subject, .. } = self;
        let is_before = subject.bytes.as_ref().is_some_and(|it| it.start < 0);
        Key { kind, is_error, at: cause.unwrap_or(at), variable: subject.variable, is_before }
    }
}

/// Where bytes are in relation to a mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Side {
    Before,
    Inside,
    After,
}

/// Why a region has the use of a mapping.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reach {
    /// One of its items names the mapping.
    Direct,
    /// It is a `declare target` variable, or an attached pointer leads to it.
    Indirect,
}

/// How a device's results come to be lost.
#[derive(Clone, Copy)]
pub(super) enum Loss {
    Unmapped,
    Uploaded,
    ProgramEnded,
    VariableAtEnd,
}

/// How host memory has gone away under its mapping.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    /// `block` is its block's address, if it was on the heap. `call` says where it was freed.
    Freed {
        block: Option<usize>,
        call: &'static str,
    },
    Returned,
}
