//! The timeline, in the Trace Event format that Perfetto and Chrome open.

use std::fmt::{self, Display, Write};
use std::ops::Range;
use std::path::{self, Path, PathBuf};
use std::time::Duration;
use std::{io, process};

use offramp_core::platform::{self, Level};

use super::bounded_map::BoundedMap;
use super::identity::Identity;
use super::trace_file::{TraceFile, tagged};

/// Events are buffered until they have this many bytes, or until one arrives [`FLUSH_TIME`] after
/// the last write.
const FLUSH_BYTES: usize = 64 << 10;
const FLUSH_TIME: Duration = Duration::from_millis(100);

/// A row of the timeline.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Track {
    Thread(u32),
    Stream { device: usize, stream: u32 },
}

impl Track {
    /// The row's thread id. The format has only threads, so a stream gets an id above any of
    /// Linux's.
    fn id(self) -> u32 {
        match self {
            Self::Thread(id) => id,
            Self::Stream { device, stream } => 1 << 30 | (device as u32) << 20 | stream,
        }
    }

    fn name(self) -> String {
        match self {
            Self::Thread(id) if id == process::id() => "main thread".into(),
            Self::Thread(_) => "host thread".into(),
            Self::Stream { device, stream } => format!("device {device} stream {stream}"),
        }
    }
}

/// What a viewer shows when a span is selected. Each value is a number, or text from [`json`].
pub(super) type Properties<'a> = [(&'a str, &'a dyn Display)];

/// Where timelines are written. The path is made absolute at the start, because the program may
/// change its working directory.
pub(super) struct Destination {
    path: PathBuf,
    header: String,
    limit: u64,
}

impl Destination {
    pub(super) fn new(path: &str, limit: u64, identity: &Identity) -> Self {
        let path = path::absolute(path).unwrap_or_else(|_| path.into());
        let path = identity.rank.map_or(path.clone(), |rank| tagged(&path, &format!("rank{rank}")));
        let run = json(&identity.run);
        let header =
            format!(r#"{{"otherData":{{"run":{run}}},"displayTimeUnit":"ns","traceEvents":["#);
        Self { path, header, limit }
    }

    /// Starts a timeline under the name that was asked for, if that is free. Errors are ignored
    /// here, since [`open`](Self::open) meets and reports them later.
    pub(super) fn reserve(&self, identity: &Identity) -> Option<Trace> {
        let file = TraceFile::claim(&self.path, &self.header).ok()??;
        Some(Trace::new(file, self.limit, identity))
    }

    /// Starts a timeline in any free file. If that fails, it prints a warning and returns `None`.
    pub(super) fn open(&self, identity: &Identity) -> Option<Trace> {
        let file = TraceFile::claim_any(&self.path, &self.header);
        let file = file.inspect_err(|error| cannot_write(&self.path, error)).ok()?;
        Some(Trace::new(file, self.limit, identity))
    }
}

/// The timeline of one process, as it is being written.
pub(super) struct Trace {
    pub(super) file: TraceFile,
    limit: u64,
    /// The file has reached its limit or could not be written, so further events are dropped.
    stopped: bool,
    /// The events that have yet to be written to the file.
    pending: String,
    flushed_at: Duration,
    process: u32,
    /// The ids of the tracks whose names have been written.
    named_tracks: BoundedMap<u32, ()>,
}

fn warn(path: &Path, problem: &dyn Display) {
    let message = format_args!("the trace {} {problem}", path.display());
    platform::current().log(Level::Warning, message);
}

fn cannot_write(path: &Path, error: &io::Error) {
    warn(path, &format_args!("cannot be written: {error}; name a file in a folder that has room"));
}

impl Trace {
    fn new(file: TraceFile, limit: u64, identity: &Identity) -> Self {
        let process = process::id();
        let args = format_args!(r#""args":{{"name":{}}}"#, json(identity));
        let pending =
            format!("\n{{\"ph\":\"M\",\"pid\":{process},\"name\":\"process_name\",{args}}}");
        let named_tracks = BoundedMap::default();
        Self {
            file,
            limit,
            stopped: false,
            pending,
            flushed_at: Duration::ZERO,
            process,
            named_tracks,
        }
    }

    /// Adds a span: a construct, copy or kernel, shown as one bar on `track`.
    pub(super) fn add(
        &mut self,
        track: Track,
        category: &str,
        name: &dyn Display,
        time: Range<Duration>,
        properties: &Properties<'_>,
    ) {
        if self.stopped {
            return;
        }
        // The results of `write!` are ignored, because writing to a string cannot fail.
        let out = &mut self.pending;
        let ids = format_args!(r#""pid":{},"tid":{}"#, self.process, track.id());
        if self.named_tracks.replace(track.id(), ()).is_none() {
            _ = write!(out, ",\n{{\"ph\":\"M\",{ids},");
            _ = write!(out, r#""name":"thread_name","args":{{"name":"{}"}}}}"#, track.name());
        }
        let begin = micros(time.start);
        let length = micros(time.end.saturating_sub(time.start));
        _ = write!(out, ",\n{{\"ph\":\"X\",{ids},\"ts\":{begin},\"dur\":{length},");
        _ = write!(out, r#""cat":"{category}","name":{},"args":{{"#, json(name));
        properties.iter().for_each(|(key, value)| _ = write!(out, r#""{key}":{value},"#));
        out.truncate(out.trim_end_matches(',').len());
        out.push_str("}}");
        if out.len() >= FLUSH_BYTES || time.end >= self.flushed_at + FLUSH_TIME {
            self.flushed_at = time.end;
            self.flush();
        }
    }

    pub(super) fn flush(&mut self) {
        if self.stopped {
            return;
        }
        if self.file.size() + self.pending.len() as u64 > self.limit {
            self.stopped = true;
            warn(&self.file.path, &"ends here, at its size limit; OFFRAMP_TRACE_LIMIT raises that");
        } else if let Err(error) = self.file.append(&self.pending) {
            self.stopped = true;
            cannot_write(&self.file.path, &error);
        }
        self.pending.clear();
    }
}

/// Displays a time in microseconds, which is the format's unit.
fn micros(time: Duration) -> impl Display {
    fmt::from_fn(move |f| write!(f, "{}.{:03}", time.as_micros(), time.subsec_nanos() % 1000))
}

/// Displays any text as a JSON string.
pub(super) fn json(text: &dyn Display) -> impl Display {
    fmt::from_fn(|f| {
        f.write_char('"')?;
        text.to_string().chars().try_for_each(|letter| match letter {
            '"' | '\\' => write!(f, "\\{letter}"),
            ..' ' => write!(f, "\\u{:04x}", letter as u32),
            _ => f.write_char(letter),
        })?;
        f.write_char('"')
    })
}
