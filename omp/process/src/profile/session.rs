//! The profile of one process, from its first record to its report.

use std::io::Write;
use std::process;
use std::time::Duration;

use offramp_core::Settings;
use offramp_core::hal::DeviceInfo;

use super::record::Record;
use super::recording::Recording;
use super::report::write_report;
use super::summary::Summary;
use super::trace::Trace;
use crate::identity::Identity;
use crate::names::printable;
use crate::output::{Destination, Output, OutputFile};

/// What the user has asked for.
pub(super) struct Outputs {
    identity: Identity,
    /// Where the timeline, the tables and the JSON go.
    files: [Option<Destination>; 3],
    trace_limit: u64,
    pub(super) has_report: bool,
    pub(super) has_trace: bool,
}

impl Outputs {
    pub(super) fn new(settings: &Settings) -> Self {
        let identity = Identity::new(settings.trace_run.as_deref());
        let files = [
            (Output::Trace, &settings.trace),
            (Output::Text, &settings.profile_file),
            (Output::Json, &settings.profile_json),
        ];
        let files =
            files.map(|(kind, path)| Some(Destination::new(kind, path.as_ref()?, &identity)));
        let has_report = settings.profile || files[1..].iter().any(Option::is_some);
        let has_trace = files[0].is_some();
        Self { identity, files, trace_limit: settings.trace_limit, has_report, has_trace }
    }
}

/// How the process is ending.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ending {
    Exit,
    /// `exit` was called during a construct, by a signal handler.
    Interrupted,
    Signal(&'static str),
}

#[derive(Default)]
pub(super) struct Session {
    /// The id of the process. In a forked child it is the parent's, until the child offloads and
    /// starts a session of its own.
    pub(super) process: u32,
    recording: Recording,
    /// The list of records that is not being filled.
    pub(super) spare: Vec<Record>,
    /// The files of [`Outputs`]. The timeline's moves into the recording.
    files: [Option<OutputFile>; 3],
    /// Some files could not be reserved, and nothing has been offloaded since.
    is_waiting: bool,
    has_ended: bool,
}

impl Session {
    /// Claims the files now, before a child process can. If another process has one, this may be
    /// such a child. It then gets files of its own, but only if it offloads.
    pub(super) fn new(outputs: &Outputs, now: Duration) -> Self {
        let files = outputs.files.each_ref().map(|it| it.as_ref()?.reserve());
        let is_waiting = files.iter().flatten().count() < outputs.files.iter().flatten().count();
        let recording = Recording::new(now);
        let mut session =
            Self { process: process::id(), recording, files, is_waiting, ..Self::default() };
        session.start_trace(outputs);
        session
    }

    /// Opens the files that could not be reserved.
    pub(super) fn open_files(&mut self, outputs: &Outputs) {
        let has_trace = self.recording.trace.is_some();
        for (file, destination) in self.files.iter_mut().zip(&outputs.files).skip(has_trace.into())
        {
            *file = file.take().or_else(|| destination.as_ref()?.open());
        }
        self.is_waiting = false;
        self.start_trace(outputs);
    }

    fn start_trace(&mut self, outputs: &Outputs) {
        if let Some(file) = self.files[0].take() {
            self.recording.trace = Some(Trace::new(file, outputs.trace_limit, &outputs.identity));
        }
    }

    /// Analyses and empties the spare list.
    pub(super) fn analyse(&mut self) {
        self.spare.drain(..).for_each(|record| _ = self.recording.add(record));
    }

    pub(super) fn flush_trace(&mut self) {
        self.recording.trace.iter_mut().for_each(Trace::flush);
    }

    /// Completes the timeline and writes the report, unless that has been done. Tables that have no
    /// file go to `out`.
    pub(super) fn end(
        &mut self,
        outputs: &Outputs,
        devices: &[(usize, DeviceInfo)],
        (now, ending): (Duration, Ending),
        out: &mut dyn Write,
    ) {
        self.flush_trace();
        if std::mem::replace(&mut self.has_ended, true) || self.is_waiting || !outputs.has_report {
            return;
        }
        let Self { recording, files: [_, text_file, json_file], .. } = self;
        let identity = &outputs.identity;
        let wall = recording.wall_time.close(now).as_secs_f64();
        recording.waste.close(ending == Ending::Exit);
        let summary = Summary {
            program: identity.program.clone(),
            process: self.process,
            rank: identity.rank,
            signal: if let Ending::Signal(name) = ending { Some(name) } else { None },
            ..Summary::new(recording, wall, devices)
        };
        if let Some(file) = json_file {
            // The file has the beginning and the end of the object already.
            let object = serde_json::to_string(&summary).unwrap_or_default();
            let members = object.strip_prefix('{').and_then(|it| it.strip_suffix('}'));
            members.map(|members| file.append(&format!(",{members}")));
        }
        let mut text = format!("offramp: profile of {}", printable(identity));
        // Writing to a string cannot fail.
        _ = write_report(&mut text, &summary);
        if let Some(Trace { file, .. }) = &recording.trace {
            text += &format!("\nThe timeline is in {}\n", printable(&file.path.display()));
        }
        if !text_file.as_mut().is_some_and(|file| file.append(&text)) {
            // Use a single write, so that the reports of several ranks do not interleave.
            _ = out.write_all(text.as_bytes());
        }
    }
}
