//! The words for each finding, and which findings are errors.
//!
//! Findings of one construct that differ only in their variable become one entry. So each headline
//! and fix has [`IT`] where the variables go, and reads well for one variable or several.

use super::finding::{
    Ending, Finding, IT, Kind, Loss, Origin, Place, Reach, Side, Subject, Variable,
};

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
            "the region at {at} is given {IT}, to which nothing was sent and which it does not \
             write",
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
        let fix = at.choose(
            "map the data, or give `is_device_ptr` an address from `use_device_ptr`",
            "map the data, or give `has_device_addr` a variable from `use_device_addr`",
        );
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
            "the region at {at} is given a pointer inside {IT} that is not attached to its \
             mapped data",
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
        let fix = "see the runtime's message, and check the indices and pointers of the regions \
                   up to there";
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
            "the construct at {at} finds {IT} in a mapping whose host memory has gone since it \
             was made",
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
