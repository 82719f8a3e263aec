//! The timeline, in the Trace Event format that Perfetto and Chrome open.

use std::fmt::{self, Display, Write};
use std::ops::Range;
use std::process;
use std::time::Duration;

use super::bounded_map::BoundedMap;
use crate::identity::Identity;
use crate::output::{Output, OutputFile, json};

/// Events are buffered until they have this many bytes, unless the timeline is flushed sooner.
const FLUSH_BYTES: usize = 64 << 10;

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

/// The timeline of one process, as it is being written.
pub(super) struct Trace {
    pub(super) file: OutputFile,
    limit: u64,
    /// The file has reached its limit or could not be written, so further events are dropped.
    stopped: bool,
    /// The events that have yet to be written to the file.
    pending: String,
    process: u32,
    /// The ids of the tracks whose names have been written.
    named_tracks: BoundedMap<u32, ()>,
}

impl Trace {
    pub(super) fn new(file: OutputFile, limit: u64, identity: &Identity) -> Self {
        let process = process::id();
        let args = format_args!(r#""args":{{"name":{}}}"#, json(identity));
        let pending =
            format!("\n{{\"ph\":\"M\",\"pid\":{process},\"name\":\"process_name\",{args}}}");
        let named_tracks = BoundedMap::default();
        Self { file, limit, stopped: false, pending, process, named_tracks }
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
        if out.len() >= FLUSH_BYTES {
            self.flush();
        }
    }

    pub(super) fn flush(&mut self) {
        if self.stopped {
            return;
        }
        if self.file.size() + self.pending.len() as u64 > self.limit {
            self.stopped = true;
            let problem = "ends here, at its size limit; OFFRAMP_TRACE_LIMIT raises that";
            Output::Trace.warn(&self.file.path, &problem);
        } else {
            self.stopped = !self.file.append(&self.pending);
        }
        self.pending.clear();
    }
}

/// Displays a time in microseconds, which is the format's unit.
fn micros(time: Duration) -> impl Display {
    fmt::from_fn(move |f| write!(f, "{}.{:03}", time.as_micros(), time.subsec_nanos() % 1000))
}
