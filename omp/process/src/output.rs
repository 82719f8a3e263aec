//! The files that the profiler and the checker write. Each process has its own, and a file is
//! complete after every write, so a crash leaves one that can be opened.

use std::fmt::Display;
use std::fs::{File, TryLockError};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{self, Path, PathBuf};
use std::{io, process};

use offramp_core::platform::{self, Level};

use crate::identity::Identity;

/// A kind of file that a run can write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    /// The timeline.
    Trace,
    /// The profile, as tables.
    Text,
    /// The profile, as JSON.
    Json,
    /// The checker's findings, as JSON.
    Check,
}

impl Output {
    /// What messages call such a file.
    pub fn noun(self) -> &'static str {
        match self {
            Self::Trace => "trace",
            Self::Text => "profile",
            Self::Json => "JSON profile",
            Self::Check => "list of findings",
        }
    }

    /// How such a file begins. The name of its run follows.
    fn signature(self) -> &'static str {
        match self {
            Self::Trace => r#"{"otherData":{"run":"#,
            Self::Text => "offramp: run ",
            Self::Json => r#"{"offramp_profile":1,"run":"#,
            Self::Check => r#"{"offramp_check":1,"run":"#,
        }
    }

    fn header(self, run: &str) -> String {
        let after = match self {
            Self::Trace => r#"},"displayTimeUnit":"ns","traceEvents":["#,
            Self::Text => "\n",
            Self::Json | Self::Check => "",
        };
        [self.signature(), &json(&run), after].concat()
    }

    /// What completes the file. Each write replaces it and adds it again.
    fn ending(self) -> &'static str {
        match self {
            Self::Trace => "\n]}\n",
            Self::Text => "",
            Self::Json | Self::Check => "}\n",
        }
    }

    /// Whether `path` may be replaced by such a file: it is absent, empty, or of this kind itself.
    pub fn may_replace(self, path: &Path) -> bool {
        const LLVM_TRACE: &[u8] = br#"{"traceEvents":"#;
        let mut start = Vec::new();
        // A file that cannot be read cannot be claimed either, and that gives a better message.
        _ = File::open(path).and_then(|file| file.take(64).read_to_end(&mut start));
        start.is_empty()
            || start.starts_with(self.signature().as_bytes())
            || (self == Self::Trace && start.starts_with(LLVM_TRACE))
    }

    pub(crate) fn warn(self, path: &Path, problem: &dyn Display) {
        let message = format_args!("the {} {} {problem}", self.noun(), path.display());
        platform::current().log(Level::Warning, message);
    }

    fn cannot_write(self, path: &Path, error: &io::Error) {
        let remedy = "name a file in a folder that has room";
        self.warn(path, &format_args!("cannot be written: {error}; {remedy}"));
    }
}

/// Any text as a JSON string.
pub(crate) fn json(text: &dyn Display) -> String {
    serde_json::to_string(&text.to_string()).unwrap_or_default()
}

/// `trace.json` becomes `trace.TAG.json`.
fn tagged(path: &Path, tag: &str) -> PathBuf {
    path.with_extension(tag).with_added_extension(path.extension().unwrap_or_default())
}

/// Where the processes of a run write one kind of file. The path is made absolute at the start,
/// because the program may change its working directory.
pub(crate) struct Destination {
    kind: Output,
    path: PathBuf,
    header: String,
}

impl Destination {
    pub(crate) fn new(kind: Output, path: &str, identity: &Identity) -> Self {
        let path = path::absolute(path).unwrap_or_else(|_| path.into());
        let path = identity.rank.map_or(path.clone(), |rank| tagged(&path, &format!("rank{rank}")));
        Self { kind, path, header: kind.header(&identity.run) }
    }

    /// Starts a file under the name that was asked for, if that is free. Errors are ignored here,
    /// since [`open`](Self::open) meets and reports them later.
    pub(crate) fn reserve(&self) -> Option<OutputFile> {
        self.claim(&self.path).ok()?
    }

    /// Starts a file, and adds the process id to the name if the plain name is taken. If that
    /// fails, it prints a warning and returns `None`.
    pub(crate) fn open(&self) -> Option<OutputFile> {
        let Self { kind, path, .. } = self;
        let pid = process::id();
        // A process keeps its id across `exec`, so the name with the id may be taken too.
        let again = (2..1000).map(|count| format!("pid{pid}-{count}"));
        let others = [format!("pid{pid}")].into_iter().chain(again).map(|tag| tagged(path, &tag));
        let mut paths = [path.clone()].into_iter().chain(others);
        let claimed = paths.find_map(|path| self.claim(&path).transpose());
        let claimed = claimed.unwrap_or_else(|| Err(io::Error::other("all its names are taken")));
        let file = claimed.inspect_err(|error| kind.cannot_write(path, error)).ok()?;
        if !kind.may_replace(path) {
            let (noun, instead) = (kind.noun(), file.path.display());
            kind.warn(
                path,
                &format_args!("would replace a file that is no {noun}, so it goes to {instead}"),
            );
        }
        Some(file)
    }

    /// Empties the file and writes the header. Returns `None` if the file is taken: it is of
    /// another kind, a live process is writing it, or it is from the same run.
    fn claim(&self, path: &Path) -> io::Result<Option<OutputFile>> {
        let Self { kind, ref header, .. } = *self;
        // Opening a pipe could block, and neither it nor a terminal can be rewritten.
        if path.metadata().is_ok_and(|it| !it.is_file()) {
            return Err(io::Error::other("it is not a regular file"));
        }
        if !kind.may_replace(path) {
            return Ok(None);
        }
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        // Some cluster file systems have no locks. There, only the header protects the file.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Ok(None);
        }
        let mut start = vec![0; header.len()];
        if file.read_exact_at(&mut start, 0).is_ok() && start == header.as_bytes() {
            return Ok(None);
        }
        file.set_len(0)?;
        let header_length = header.len() as u64;
        let mut claimed = OutputFile { kind, path: path.into(), file, length: 0, header_length };
        claimed.write(header)?;
        Ok(Some(claimed))
    }
}

pub(crate) struct OutputFile {
    kind: Output,
    pub(crate) path: PathBuf,
    /// The file is locked for as long as it is open.
    file: File,
    /// The file's length without its ending.
    length: u64,
    header_length: u64,
}

impl OutputFile {
    pub(crate) fn size(&self) -> u64 {
        self.length + self.kind.ending().len() as u64
    }

    /// Adds `text`, and returns whether that worked. If not, it has printed a warning.
    pub(crate) fn append(&mut self, text: &str) -> bool {
        self.write(text).inspect_err(|error| self.kind.cannot_write(&self.path, error)).is_ok()
    }

    /// As [`append`](Self::append), but `text` takes the place of all that follows the header.
    pub(crate) fn rewrite(&mut self, text: &str) -> bool {
        self.length = self.header_length;
        self.append(text) && self.file.set_len(self.size()).is_ok()
    }

    fn write(&mut self, text: &str) -> io::Result<()> {
        let ending = self.kind.ending();
        let written = self.file.write_all_at([text, ending].concat().as_bytes(), self.length);
        match written {
            Ok(()) => self.length += text.len() as u64,
            // Restore the previous contents. Even a full disk has room for those.
            Err(_) => {
                self.file.set_len(self.length)?;
                self.file.write_all_at(ending.as_bytes(), self.length)?;
            }
        }
        written
    }
}
