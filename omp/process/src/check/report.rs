//! Gathers findings into entries, counts their repeats, and writes them as text and as JSON.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use serde::Serialize;

use super::finding::{Finding, IT, Key, Kind, Place, Subject, Variable};
use crate::names::printable;

/// Further entries are only counted. That bounds the report's memory.
const MOST_ENTRIES: usize = 500;
const MOST_SUBJECTS: usize = 64;
/// How many variables an entry's first line names, and how many get a line of their own.
const NAMED_SUBJECTS: usize = 12;
const DESCRIBED_SUBJECTS: usize = 4;

/// The findings of one step that differ only in their variable.
struct Entry {
    first: Finding,
    subjects: Vec<Subject>,
    count: u64,
}

#[derive(Default)]
pub(super) struct Report {
    entries: Vec<Entry>,
    /// The entry that has each finding.
    known: BTreeMap<Key, usize>,
    /// How many warnings and how many errors did not fit, with their repeats.
    omitted: [u64; 2],
}

/// How a run has gone, apart from its findings.
#[derive(Clone, Copy, Serialize)]
pub(super) struct Run<'a> {
    pub(super) program: &'a str,
    pub(super) rank: Option<u32>,
    pub(super) process: u32,
    pub(super) constructs: u64,
    pub(super) constructs_checked: u64,
    /// How often only a sample of a large array was compared.
    pub(super) arrays_sampled: u64,
    /// The run has ended, so the counts are final.
    pub(super) complete: bool,
    /// The message with which the runtime stopped the program.
    pub(super) stopped: Option<&'a str>,
}

fn severity(is_error: bool) -> &'static str {
    if is_error { "error" } else { "warning" }
}

fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

impl Entry {
    fn headline(&self) -> String {
        let named = &self.subjects[..self.subjects.len().min(NAMED_SUBJECTS)];
        let place = |index: usize| Some(named.get(index)?.mapping?.at);
        let name = |(index, subject): (usize, &Subject)| match place(index) {
            Some(at) if self.first.lists_places && place(index + 1) != Some(at) => {
                format!("{} at {at}", subject.variable)
            }
            _ => subject.variable.to_string(),
        };
        let mut names = Vec::from_iter(named.iter().enumerate().map(name));
        let others = self.subjects.len() - names.len();
        names.extend((others > 0).then(|| format!("{others} more")));
        let last = names.pop().unwrap_or_default();
        let list = if names.is_empty() { last } else { format!("{} and {last}", names.join(", ")) };
        self.first.headline.replace(IT, &list)
    }

    fn fix(&self) -> String {
        let names = self.subjects.iter().map(|it| it.variable.name());
        let names = Option::<Vec<_>>::from_iter(names).filter(|it| it.len() <= DESCRIBED_SUBJECTS);
        self.first.fix.replace(IT, &names.map_or("...".into(), |names| names.join(", ")))
    }

    fn text(&self) -> String {
        let mut lines =
            vec![format!("offramp: check: {}: {}", severity(self.first.is_error), self.headline())];
        lines.extend(self.subjects.iter().take(DESCRIBED_SUBJECTS).filter_map(describe));
        lines.push(format!("  fix: {}", self.fix()));
        lines.iter().map(|line| printable(line) + "\n").collect()
    }
}

/// The line with a subject's bytes and the construct that mapped them.
fn describe(subject: &Subject) -> Option<String> {
    let Subject { variable, mapping, bytes, note } = subject;
    let size = mapping.map(|it| it.size as i64);
    let bytes = match (bytes.clone(), size) {
        (Some(it), _) if it.end <= 0 => {
            Some(format!("{} at offset {}", counted((it.end - it.start) as u64, "byte"), it.start))
        }
        (Some(it), Some(size)) if it.start >= size => Some(format!(
            "{} at offset {}, after its {size}",
            counted((it.end - it.start) as u64, "byte"),
            it.start
        )),
        (Some(it), Some(size)) if it != (0..size) => {
            Some(format!("within bytes {} to {} of {size}", it.start, it.end - 1))
        }
        (Some(it), None) => Some(format!("bytes {} to {}", it.start, it.end - 1)),
        (_, size) => size.map(|size| counted(size as u64, "byte")),
    };
    let mapped = mapping.map(|origin| match origin.variable {
        Variable::Named(name) if origin.variable != *variable => {
            format!("mapped as '{name}' at {}", origin.at)
        }
        _ if origin.at == Place::DECLARE_TARGET => "mapped by `declare target`".into(),
        _ => format!("mapped at {}", origin.at),
    });
    let facts = Vec::from_iter(bytes.into_iter().chain(mapped)).join(", ");
    let parts = Vec::from_iter([&facts, note].into_iter().filter(|it| !it.is_empty()).cloned());
    (!parts.is_empty()).then(|| format!("  {variable}: {}", parts.join("; ")))
}

impl Report {
    /// Adds what one step has found, and the keys of earlier findings that it has found again.
    /// Returns the text of the new entries.
    pub(super) fn add(&mut self, findings: Vec<Finding>, repeats: &[Key]) -> String {
        let old = self.entries.len();
        let mut repeated =
            BTreeSet::from_iter(repeats.iter().filter_map(|it| self.known.get(it).copied()));
        for finding in findings {
            if let Some(&index) = self.known.get(&finding.key()) {
                repeated.insert(index);
                continue;
            }
            let is_alike = |it: &Entry| {
                let key =
                    |it: &Finding| (it.kind, it.is_error, (!it.lists_places).then_some(it.at));
                key(&it.first) == key(&finding) && it.first.headline == finding.headline
            };
            let index = self.entries[old..]
                .iter()
                .position(is_alike)
                .map_or(self.entries.len(), |it| old + it);
            if index >= MOST_ENTRIES {
                self.omitted[usize::from(finding.is_error)] += 1;
                continue;
            }
            if index == self.entries.len() {
                self.entries.push(Entry { first: finding.clone(), subjects: Vec::new(), count: 1 });
            }
            let subjects = &mut self.entries[index].subjects;
            if subjects.len() < MOST_SUBJECTS {
                self.known.insert(finding.key(), index);
                subjects.extend(finding.headline.contains(IT).then_some(finding.subject));
            } else {
                self.known.entry(finding.key()).or_insert(index);
            }
        }
        repeated.range(..old).for_each(|&index| self.entries[index].count += 1);
        self.entries[old..].iter().map(Entry::text).collect()
    }

    pub(super) fn total(&self, is_error: bool) -> u64 {
        let shown = self.entries.iter().filter(|it| it.first.is_error == is_error).count();
        shown as u64 + self.omitted[usize::from(is_error)]
    }

    /// The lines that end a run. They have no final newline.
    pub(super) fn summary(&self, run: &Run<'_>) -> String {
        let [errors, warnings] = [true, false].map(|it| counted(self.total(it), severity(it)));
        let rank = run.rank.map(|rank| format!(", rank {rank}")).unwrap_or_default();
        let constructs = counted(run.constructs, "construct");
        let program = printable(&run.program);
        let mut text = format!(
            "offramp: check: summary: {errors} and {warnings} in {constructs} of {program}{rank}"
        );
        // Writing to a string cannot fail.
        let mut line = |line: std::fmt::Arguments<'_>| _ = write!(text, "\n  {}", printable(&line));
        for entry in self.entries.iter().filter(|it| it.count > 1) {
            line(format_args!("{} times: {}", entry.count, entry.headline()));
        }
        if self.omitted != [0; 2] {
            line(format_args!("Only the first {MOST_ENTRIES} findings were shown."));
        }
        let skipped = run.constructs - run.constructs_checked;
        if skipped > 0 || run.arrays_sampled > 0 {
            line(format_args!(
                "To save time, {} were left out, and {} only sampled. OFFRAMP_CHECK_SAMPLING=off \
                 checks all.",
                counted(skipped, "repeated construct"),
                counted(run.arrays_sampled, "comparison"),
            ));
        }
        let mut subjects = self.entries.iter().flat_map(|it| &it.subjects);
        if self.entries.iter().any(|it| it.first.at.file.is_empty() && !it.first.at.is_fortran) {
            line(format_args!(
                "Build with -g (with flang, -gline-directives-only) to see variables, files and \
                 lines."
            ));
        } else if subjects.any(|it| it.variable.name().is_none()) {
            line(format_args!(
                "The compiler gave a list item no name. To see it, name it in a map clause."
            ));
        }
        text
    }

    /// The members of the JSON object, each after a comma.
    pub(super) fn json(&self, run: &Run<'_>) -> String {
        #[derive(Serialize)]
        struct Whole<'a> {
            #[serde(flatten)]
            run: &'a Run<'a>,
            errors: u64,
            warnings: u64,
            findings: Vec<JsonEntry<'a>>,
        }
        let findings = self.entries.iter().map(JsonEntry::of).collect();
        let whole = Whole { run, errors: self.total(true), warnings: self.total(false), findings };
        let object = serde_json::to_string(&whole).unwrap_or_default();
        let members = object.strip_prefix('{').and_then(|it| it.strip_suffix('}'));
        members.map(|it| format!(",{it}")).unwrap_or_default()
    }
}

#[derive(Serialize)]
struct JsonPlace {
    text: &'static str,
    file: Option<&'static str>,
    line: Option<u32>,
}

impl From<Place> for JsonPlace {
    fn from(Place { text, file, line, .. }: Place) -> Self {
        Self {
            text,
            file: Some(file).filter(|it| !it.is_empty()),
            line: Some(line).filter(|&it| it > 0),
        }
    }
}

#[derive(Serialize)]
struct JsonSubject<'a> {
    name: Option<&'static str>,
    offset: Option<i64>,
    bytes: Option<i64>,
    mapped_bytes: Option<usize>,
    mapped_at: Option<JsonPlace>,
    note: &'a str,
}

#[derive(Serialize)]
struct JsonEntry<'a> {
    severity: &'static str,
    kind: Kind,
    message: String,
    at: JsonPlace,
    variables: Vec<JsonSubject<'a>>,
    fix: String,
    count: u64,
}

impl<'a> JsonEntry<'a> {
    fn of(entry: &'a Entry) -> Self {
        let subject = |it: &'a Subject| JsonSubject {
            name: it.variable.name(),
            offset: it.bytes.as_ref().map(|it| it.start),
            bytes: it.bytes.as_ref().map(|it| it.end - it.start),
            mapped_bytes: it.mapping.map(|it| it.size),
            mapped_at: it.mapping.map(|it| it.at.into()),
            note: &it.note,
        };
        Self {
            severity: severity(entry.first.is_error),
            kind: entry.first.kind,
            message: entry.headline(),
            at: entry.first.at.into(),
            variables: entry.subjects.iter().map(subject).collect(),
            fix: entry.fix(),
            count: entry.count,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::finding::{Ending, Loss, Origin};
    use super::*;

    const RUN: Run<'_> = Run {
        program: "a.out",
        rank: None,
        process: 1,
        constructs: 3,
        constructs_checked: 3,
        arrays_sampled: 0,
        complete: true,
        stopped: None,
    };

    fn dropped(name: &'static str, line: u32) -> Finding {
        let at = Place { text: "a.c:9", file: "a.c", line, is_fortran: false };
        let origin = Origin { variable: Variable::Named(name), at, size: 80 };
        Finding::dropped(at, Subject::mapping(origin).about(14..31), Loss::Unmapped)
    }

    #[test]
    fn one_construct_has_one_entry_and_repeats_are_counted() {
        let mut report = Report::default();
        let both = || vec![dropped("x", 9), dropped("y", 9)];
        let text = report.add(both(), &[]);
        assert_eq!(
            Vec::from_iter(text.lines().take(2)),
            [
                "offramp: check: warning: the device's results in 'x' and 'y' are dropped at \
                 a.c:9 without a copy back",
                "  'x': within bytes 8 to 31 of 80, mapped at a.c:9"
            ]
        );
        assert_eq!(report.add(both(), &[]) + &report.add(Vec::new(), &[dropped("y", 9).key()]), "");
        let summary = report.summary(&RUN);
        assert!(
            summary.contains("0 errors and 1 warning in") && summary.contains("3 times: "),
            "{summary}"
        );
    }

    #[test]
    fn mappings_that_are_left_behind_together_keep_their_own_lines() {
        let left = |(name, text)| {
            let origin = Origin {
                variable: Variable::Named(name),
                at: Place { text, ..Place::default() },
                size: 8,
            };
            Finding::left_behind(origin, Ending::Returned)
        };
        let text = Report::default()
            .add([("x", "a.c:1"), ("y", "a.c:1"), ("z", "a.c:2")].map(left).into(), &[]);
        assert!(
            text.contains("the mapping of 'x', 'y' at a.c:1 and 'z' at a.c:2 is left"),
            "{text}"
        );
    }

    #[test]
    fn a_programs_text_stays_text() {
        let mut report = Report::default();
        assert!(report.add(vec![dropped("a[\"\x1b\n]", 9)], &[]).contains(r#"'a["\u{1b}\n]'"#));
        let json: serde_json::Value =
            serde_json::from_str(&format!("{{\"a\":1{}}}", report.json(&RUN))).unwrap();
        assert_eq!(json["findings"][0]["variables"][0]["name"], "a[\"\x1b\n]");
        assert_eq!(json["findings"][0]["kind"], "dropped-results");
    }

    #[test]
    fn an_error_counts_even_when_the_report_is_full() {
        let mut report = Report::default();
        report.add((1..=MOST_ENTRIES as u32).map(|line| dropped("x", line)).collect(), &[]);
        assert_eq!(report.add(vec![dropped("x", 0).with_fault()], &[]), "");
        assert_eq!((report.total(true), report.entries.len()), (1, MOST_ENTRIES));
    }
}
