//! What a finding is made of, and the words for each.
//!
//! Findings of one construct that differ only in their variable become one entry. So each headline
//! and fix has [`IT`] where the variables go, and reads well for one variable or several.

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
    fn choose(self, for_c: &'static str, for_fortran: &'static str) -> &'static str {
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
pub(super) type Key = (Kind, bool, Place, Variable);

#[derive(Clone, Debug)]
pub(super) struct Finding {
    pub(super) kind: Kind,
    /// The program is certainly wrong.
    pub(super) is_error: bool,
    pub(super) at: Place,
    /// Another construct that is to blame. Wherever its mistake shows again, that is a repeat.
    cause: Option<Place>,
    pub(super) headline: String,
    /// The headline has no place of its own, so each variable is followed by that of its mapping.
    pub(super) lists_places: bool,
    pub(super) subject: Subject,
    pub(super) fix: String,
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

macro_rules! warning {
    ($kind:ident, $at:expr, $subject:expr, $headline:literal, $fix:expr) => {{
        let (headline, fix) = (format!($headline), $fix.to_string());
        let (kind, at, subject) = (Kind::$kind, $at, $subject);
        Finding {
            kind,
            is_error: false,
            at,
            cause: None,
            headline,
            lists_places: false,
            subject,
            fix,
        }
    }};
}

impl Finding {
    pub(super) fn key(&self) -> Key {
        (self.kind, self.is_error, self.cause.unwrap_or(self.at), self.subject.variable)
    }

    fn error_if(self, is_error: bool) -> Self {
        Self { is_error, ..self }
    }

    /// `idle_to` is a construct whose `to` has copied nothing since the last upload.
    pub(super) fn stale(
        at: Place,
        subject: Subject,
        reach: Reach,
        was_sent: bool,
        idle_to: Option<Place>,
    ) -> Self {
        let verb = if reach == Reach::Direct { "is given" } else { "can reach" };
        let since = if was_sent { "since the last copy" } else { "and never sent" };
        let (cause, fix) = match idle_to {
            Some(to) => (
                format!("; the `to` at {to} found a mapping and copied nothing"),
                format!(
                    "use `map(always, to: {IT})` there, or end the earlier mapping with `exit data`"
                ),
            ),
            None => (String::new(), format!("put `target update to({IT})` before the region")),
        };
        let mapped_at = subject.mapping.filter(|_| !was_sent).map(|it| it.at);
        let finding = warning!(
            StaleData,
            at,
            subject,
            "the region at {at} {verb} {IT}, which the host has changed {since}{cause}",
            fix
        );
        Self { cause: mapped_at, ..finding }
    }

    pub(super) fn dropped(at: Place, subject: Subject, loss: Loss) -> Self {
        let update = format!("`target update from({IT})`");
        let (fate, fix) = match loss {
            Loss::Unmapped => (
                format!(" are dropped at {at} without a copy back"),
                format!("use `map(tofrom: {IT})`, or `map(from: {IT})` where the mapping ends"),
            ),
            Loss::Uploaded => (
                format!(" are overwritten by the copy at {at}, and were never copied back"),
                format!("put {update} after the region"),
            ),
            Loss::ProgramEnded => (
                format!(", mapped at {at}, are still not copied back when the program ends"),
                format!("add `target exit data map(from: {IT})`, once for each `enter data`"),
            ),
            Loss::VariableAtEnd => (
                format!(
                    " are still not copied back when the program ends; the last region was at {at}"
                ),
                format!("put {update} after the region"),
            ),
        };
        let fix = format!("if the host needs them, {fix}");
        warning!(DroppedResults, at, subject, "the device's results in {IT}{fate}", fix)
    }

    pub(super) fn overwritten(at: Place, subject: Subject) -> Self {
        let fix =
            format!("send the host's values with `target update to({IT})`, or drop the `from`");
        warning!(
            OverwrittenHostData,
            at,
            subject,
            "the copy back at {at} overwrites {IT}, which the host has changed since the last copy",
            fix
        )
    }

    /// Unless `is_sure`, the values are only near to the mark.
    pub(super) fn unwritten(at: Place, subject: Subject, is_sure: bool) -> Self {
        let what = if is_sure {
            "that nothing wrote, or that were computed from such bytes"
        } else {
            "that seem to be computed from bytes that nothing wrote"
        };
        let fix =
            format!("map {IT} with `to` or `tofrom`, or copy back only what the region writes");
        warning!(
            UnwrittenData,
            at,
            subject,
            "the copy back at {at} brings bytes of {IT} {what}",
            fix
        )
    }

    pub(super) fn never_written(at: Place, subject: Subject) -> Self {
        let fix = format!(
            "if the region reads the data, use `map(to: {IT})` or `target update to({IT})`"
        );
        warning!(
            UnwrittenData,
            at,
            subject,
            "the region at {at} is given {IT}, to which nothing was sent and which it does not write",
            fix
        )
    }

    /// The results in `result` have the mark of `source`.
    pub(super) fn tainted(at: Place, result: Variable, source: Origin, side: Side) -> Self {
        let subject = Subject::mapping(source);
        let brings = format!("the results in {result} that come back at {at} were computed from");
        if side == Side::Inside {
            let fix =
                format!("send all of {IT} that the region reads, with `to` or `target update to`");
            return warning!(
                UnwrittenData,
                at,
                subject,
                "{brings} bytes of {IT} that nothing wrote",
                fix
            );
        }
        let place = beside(side);
        warning!(ReadOutOfBounds, at, subject, "{brings} a read {place} {IT}", WIDEN)
    }

    /// `is_sure` says that no other region can have made the write.
    pub(super) fn stray_write(at: Place, subject: Subject, side: Side, is_sure: bool) -> Self {
        let or_other = if is_sure { "" } else { ", or other work before it ended," };
        let place = beside(side);
        warning!(
            WriteOutOfBounds,
            at,
            subject,
            "the region at {at}{or_other} writes {place} {IT}",
            WIDEN
        )
        .error_if(true)
    }

    /// The write is noticed only when the mapping ends.
    pub(super) fn late_stray_write(at: Place, subject: Subject, side: Side) -> Self {
        let place = beside(side);
        warning!(
            WriteOutOfBounds,
            at,
            subject,
            "something has written {place} {IT} before the mapping ends at {at}",
            WIDEN
        )
        .error_if(true)
    }

    /// It is no error, because a compiler may load a part of a variable that it does not use.
    pub(super) fn stray_read(at: Place, origin: Origin, offset: usize) -> Self {
        let subject = Subject::mapping(origin).exactly(offset as i64..offset as i64 + 1);
        let subject = subject.noting(format_args!("only the first such read is seen"));
        warning!(
            ReadOutOfBounds,
            at,
            subject,
            "the region at {at} reads past the end of {IT}",
            WIDEN
        )
    }

    pub(super) fn too_long(at: Place, subject: Subject, is_error: bool) -> Self {
        let fix = at.choose(
            "shorten the section; it is written [first:count], and counts elements, not bytes",
            "shorten the section to the array's bounds",
        );
        warning!(
            SectionTooLong,
            at,
            subject,
            "the construct at {at} maps {IT} past the end of the host's allocation",
            fix
        )
        .error_if(is_error)
    }

    pub(super) fn host_argument(at: Place, subject: Subject) -> Self {
        let fix = format!(
            "map what {IT} points to as an array section, with `map(to: ...)` or `map(tofrom: ...)`"
        );
        warning!(
            HostPointer,
            at,
            subject,
            "the region at {at} is given a pointer to host memory that is not mapped, in {IT}",
            fix
        )
    }

    pub(super) fn host_value(at: Place, subject: Subject) -> Self {
        let fix = at.choose("give `is_device_ptr` an address from `use_device_ptr` or `omp_target_alloc`, or map the data", "give `has_device_addr` a variable from `use_device_addr`, or map the data");
        warning!(
            HostPointer,
            at,
            subject,
            "the region at {at} is given a host address as it is, in {IT}",
            fix
        )
    }

    pub(super) fn host_member(at: Place, subject: Subject) -> Self {
        let fix = format!(
            "if the region follows the pointer, map its data too, as in `map(s, {})`",
            at.choose(C_MEMBER, FORTRAN_MEMBER)
        );
        warning!(
            HostPointer,
            at,
            subject,
            "the region at {at} is given a pointer to host memory inside {IT}",
            fix
        )
    }

    pub(super) fn unattached(at: Place, subject: Subject) -> Self {
        let fix = format!(
            "map the data through that pointer once its holder is mapped, as in `map({})`",
            at.choose(C_MEMBER, FORTRAN_MEMBER)
        );
        warning!(
            UnattachedPointer,
            at,
            subject,
            "the region at {at} is given a pointer inside {IT} that is not attached to its mapped data",
            fix
        )
    }

    pub(super) fn after_unmap(at: Place, subject: Subject) -> Self {
        let fix = "keep the data on the device until after this region";
        warning!(
            UseAfterUnmap,
            at,
            subject,
            "the region at {at} is given a pointer to data that has left the device, in {IT}",
            fix
        )
    }

    /// The same finding, for a region whose kernel has faulted.
    pub(super) fn with_fault(self) -> Self {
        Self { headline: format!("{}, and it faults", self.headline), ..self.error_if(true) }
    }

    /// It is no error, because the compiler or its libraries may be to blame.
    pub(super) fn fault(at: Place, subject: Subject) -> Self {
        let fix = "check that each section has all that the region uses";
        warning!(Fault, at, subject, "the region at {at} faults; it is given {IT}", fix)
    }

    pub(super) fn unexplained_fault(at: Place) -> Self {
        let fix = "see the runtime's message, and check the indices and pointers of the regions up to there";
        warning!(Fault, at, Subject::default(), "a kernel has faulted at or before {at}", fix)
    }

    /// The runtime has refused a construct. Its `message` has the cause, and then the remedy. It is
    /// no error, since the runtime also refuses a few right programs.
    pub(super) fn refused(at: Place, message: &str) -> Self {
        let (cause, fix) = message.split_once("; ").unwrap_or((message, "correct its clauses"));
        warning!(
            Refused,
            at,
            Subject::default(),
            "the construct at {at} cannot be carried out: {cause}",
            fix
        )
    }

    pub(super) fn not_mapped(
        at: Place,
        subject: Subject,
        is_update: bool,
        is_partly: bool,
    ) -> Self {
        let what = if is_update { "update" } else { "unmapping" };
        let (problem, fix) = match is_partly {
            true => (
                "is wider than the mapping of",
                "use the same section where the data is mapped and here",
            ),
            false => (
                "finds no mapping of",
                "map the data first with `target enter data`, or remove the clause",
            ),
        };
        warning!(NotMapped, at, subject, "the {what} at {at} {problem} {IT}", fix)
    }

    pub(super) fn left_behind(origin: Origin, ending: Ending) -> Self {
        let (at, subject) = (origin.at, Subject::mapping(origin));
        let (subject, when) = match ending {
            Ending::Freed { call, .. } => (
                subject.noting(format_args!("freed by the call at {call}")),
                "the host's memory is freed",
            ),
            Ending::Returned => (subject, "the function returns"),
        };
        let fix = format!("put `target exit data map(delete: {IT})` before {when}");
        let finding = warning!(
            LeftBehind,
            at,
            subject,
            "the mapping of {IT} is left behind when {when}",
            fix
        );
        Self { lists_places: true, ..finding }
    }

    pub(super) fn reused(at: Place, subject: Subject) -> Self {
        let fix = "end the old mapping with `target exit data` before its host memory goes";
        warning!(
            LeftBehind,
            at,
            subject,
            "the construct at {at} finds {IT} in a mapping whose host memory has gone since it was made",
            fix
        )
    }

    pub(super) fn copy_to_freed(at: Place, subject: Subject) -> Self {
        let fix = "free the memory after the copy, or use `delete` in place of `from`";
        warning!(
            LeftBehind,
            at,
            subject,
            "the copy back at {at} writes {IT} to host memory that has been freed",
            fix
        )
        .error_if(true)
    }
}

const C_MEMBER: &str = "s.p[0:n]";
const FORTRAN_MEMBER: &str = "s%p";
const WIDEN: &str = "widen the section where it is mapped, or correct the region's indices";

fn beside(side: Side) -> &'static str {
    if side == Side::Before { "before the start of" } else { "past the end of" }
}
