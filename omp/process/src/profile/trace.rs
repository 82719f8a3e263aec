//! The timeline, in the Trace Event format that Perfetto and Chrome open.

use std::fmt::{self, Display, Formatter, Write};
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
}

impl Display for Track {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Thread(id) if id == process::id() => f.write_str("main thread"),
            Self::Thread(_) => f.write_str("host thread"),
            Self::Stream { device, stream } => write!(f, "device {device} stream {stream}"),
        }
    }
}

/// A construct, copy or kernel, as one bar of the timeline.
pub(super) struct Span<'a> {
    pub(super) track: Track,
    pub(super) category: &'static str,
    pub(super) name: &'a dyn Display,
    pub(super) time: [Duration; 2],
    pub(super) numbers: &'a [(&'static str, u64)],
    pub(super) texts: &'a [(&'static str, &'a dyn Display)],
}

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
        let run = Json(&identity.run);
        let header =
            format!(r#"{{"otherData":{{"run":{run}}},"displayTimeUnit":"ns","traceEvents":["#);
        Self { path, header, limit }
    }

    /// Claims the file under the name that was asked for, if that is free. Errors are ignored here,
    /// since [`Trace::open`] meets and reports them later.
    pub(super) fn reserve(&self) -> Option<TraceFile> {
        TraceFile::claim(&self.path, &self.header).ok().flatten()
    }
}

/// The timeline of one process, as it is being written.
pub(super) struct Trace {
    file: TraceFile,
    limit: u64,
    stopped: bool,
    pending: String,
    flushed_at: Duration,
    process: u32,
    /// The tracks whose names have been written.
    named_tracks: BoundedMap<Track, ()>,
}

fn warn(path: &Path, problem: &dyn Display) {
    let message = format_args!("the trace {} {problem}", path.display());
    platform::current().log(Level::Warning, message);
}

fn cannot_write(path: &Path, error: &io::Error) {
    warn(path, &format_args!("cannot be written: {error}; name a file in a folder that has room"));
}

impl Trace {
    /// Starts a timeline in the `reserved` file, or else in any free one. If that fails, it prints
    /// a warning and returns `None`.
    pub(super) fn open(
        destination: &Destination,
        reserved: Option<TraceFile>,
        identity: &Identity,
    ) -> Option<Self> {
        let Destination { path, header, limit } = destination;
        let file = reserved.map_or_else(|| TraceFile::claim_any(path, header), Ok);
        let file = file.inspect_err(|error| cannot_write(path, error)).ok()?;
        let process = process::id();
        let name = Json(identity);
        let event = format!(
            r#"{{"ph":"M","pid":{process},"name":"process_name","args":{{"name":{name}}}}}"#
        );
        Some(Self {
            file,
            limit: *limit,
            stopped: false,
            pending: format!("\n{event}"),
            flushed_at: Duration::ZERO,
            process,
            named_tracks: BoundedMap::default(),
        })
    }

    pub(super) fn path(&self) -> &Path {
        &self.file.path
    }

    pub(super) fn add(&mut self, span: &Span<'_>) {
        if self.stopped {
            return;
        }
        // Writing to a string cannot fail.
        let _ = self.write(span);
        let now = span.time[1];
        if self.pending.len() >= FLUSH_BYTES || now >= self.flushed_at + FLUSH_TIME {
            self.flushed_at = now;
            self.flush();
        }
    }

    fn write(&mut self, span: &Span<'_>) -> fmt::Result {
        let Span { track, category, name, time: [begin, end], numbers, texts } = *span;
        let out = &mut self.pending;
        let pid = self.process;
        let tid = track.id();
        if self.named_tracks.replace(track, ()).is_none() {
            write!(out, ",\n{{\"ph\":\"M\",\"pid\":{pid},\"tid\":{tid},")?;
            write!(out, r#""name":"thread_name","args":{{"name":"{track}"}}}}"#)?;
        }
        let name = Json(name);
        let length = Micros(end.saturating_sub(begin));
        let begin = Micros(begin);
        write!(
            out,
            ",\n{{\"ph\":\"X\",\"pid\":{pid},\"tid\":{tid},\"ts\":{begin},\"dur\":{length},"
        )?;
        write!(out, r#""cat":"{category}","name":{name},"args":{{"#)?;
        numbers.iter().try_for_each(|(key, number)| write!(out, r#""{key}":{number},"#))?;
        texts.iter().try_for_each(|(key, text)| write!(out, r#""{key}":{},"#, Json(text)))?;
        out.truncate(out.trim_end_matches(',').len());
        out.write_str("}}")
    }

    pub(super) fn flush(&mut self) {
        if self.stopped {
            return;
        }
        if self.file.size() + self.pending.len() as u64 > self.limit {
            self.stopped = true;
            warn(self.path(), &"ends here, at its size limit; OFFRAMP_TRACE_LIMIT raises that");
        } else if let Err(error) = self.file.append(&self.pending) {
            self.stopped = true;
            cannot_write(self.path(), &error);
        }
        self.pending.clear();
    }
}

/// Displays a time in microseconds, which is the format's unit.
struct Micros(Duration);

impl Display for Micros {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0.as_micros(), self.0.subsec_nanos() % 1000)
    }
}

/// Displays any text as a JSON string.
struct Json<T>(T);

impl<T: Display> Display for Json<T> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        self.0.to_string().chars().try_for_each(|letter| match letter {
            '"' | '\\' => write!(f, "\\{letter}"),
            ..' ' => write!(f, "\\u{:04x}", letter as u32),
            _ => f.write_char(letter),
        })?;
        f.write_char('"')
    }
}
