//! The file that holds one process's timeline. It is valid JSON after every write, so a crash
//! leaves a file that can be opened.

use std::fs::{File, TryLockError};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::{io, process};

/// Closes the JSON. Each write replaces it and adds it again.
const ENDING: &str = "\n]}\n";

pub(super) struct TraceFile {
    pub(super) path: PathBuf,
    /// The file is locked for as long as it is open.
    file: File,
    /// The file's length without [`ENDING`].
    length: u64,
}

/// `trace.json` becomes `trace.TAG.json`.
pub(super) fn tagged(path: &Path, tag: &str) -> PathBuf {
    path.with_extension(tag).with_added_extension(path.extension().unwrap_or_default())
}

impl TraceFile {
    /// Empties the file and writes `header`. Returns `None` if the file is taken: a live process is
    /// writing it, or it has this header already and so is from the same run.
    pub(super) fn claim(path: &Path, header: &str) -> io::Result<Option<Self>> {
        // Opening a pipe could block, and neither it nor a terminal can be rewritten.
        if path.metadata().is_ok_and(|it| !it.is_file()) {
            return Err(io::Error::other("it is not a regular file"));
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
        let mut claimed = Self { path: path.into(), file, length: 0 };
        claimed.append(header)?;
        Ok(Some(claimed))
    }

    /// Like [`claim`](Self::claim), but adds the process id to the name if the plain name is taken.
    pub(super) fn claim_any(path: &Path, header: &str) -> io::Result<Self> {
        let pid = process::id();
        // A process keeps its id across `exec`, so the name with the id may be taken too.
        let again = (2..1000).map(|count| format!("pid{pid}-{count}"));
        let others = [format!("pid{pid}")].into_iter().chain(again).map(|tag| tagged(path, &tag));
        let mut paths = [path.to_owned()].into_iter().chain(others);
        let claimed = paths.find_map(|path| Self::claim(&path, header).transpose());
        claimed.unwrap_or_else(|| Err(io::Error::other("every name for it is taken")))
    }

    pub(super) fn size(&self) -> u64 {
        self.length + ENDING.len() as u64
    }

    pub(super) fn append(&mut self, text: &str) -> io::Result<()> {
        let written = self.file.write_all_at([text, ENDING].concat().as_bytes(), self.length);
        match written {
            Ok(()) => self.length += text.len() as u64,
            // Restore the previous contents. Even a full disk has room for those.
            Err(_) => {
                self.file.set_len(self.length)?;
                self.file.write_all_at(ENDING.as_bytes(), self.length)?;
            }
        }
        written
    }
}
