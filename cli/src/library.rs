//! Finds the folder that holds offramp's libomptarget.

use std::ffi::OsString;
use std::hash::{DefaultHasher, Hasher};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use offramp_soname::{PRELOAD, SONAMES, renamed};

use crate::rename;

/// The runtime's bytes, if this command came from `cargo install`. Otherwise it is empty.
const EMBEDDED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libomptarget.so"));
const EMBEDDED_PRELOAD: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libofframp_preload.so"));

fn files() -> impl Iterator<Item = &'static str> {
    SONAMES.into_iter().chain([PRELOAD])
}

/// The folder that holds offramp's libraries. If they are embedded in this command, they are first
/// extracted to the user's cache.
pub(crate) fn folder() -> Result<PathBuf> {
    if !EMBEDDED.is_empty() {
        return extract(EMBEDDED, EMBEDDED_PRELOAD, &cache(env!("EMBEDDED_HASH"))?);
    }
    let command = env::current_exe().context("cannot tell where this command is installed")?;
    let prefix = command.ancestors().nth(2).unwrap_or(Path::new("/"));
    // A `lib` folder beside the command could hold LLVM's libomptarget. So the folder is taken from
    // a file that only offramp's installation writes.
    let libdir_file = prefix.join("share/offramp/libdir");
    let libdir = fs::read(&libdir_file).with_context(|| {
        format!(
            "cannot find offramp's libraries, as {} is missing; keep the distribution's folders \
             together and link to the command, or build them with `cargo xtask dist`",
            libdir_file.display()
        )
    })?;
    let folder = prefix.join(OsString::from_vec(libdir.trim_ascii_end().into()));
    for library in files().map(|file| folder.join(file)) {
        ensure!(library.exists(), "{} is missing; install offramp again", library.display());
    }
    Ok(folder)
}

/// A copy of the runtime in `library_folder` with the SONAME `soname`. It is in the user's cache,
/// alone in its folder.
pub(crate) fn copy_named(library_folder: &Path, soname: &str) -> Result<PathBuf> {
    let original = library_folder.join(SONAMES[0]);
    let damaged = || format!("{} is damaged; install offramp again", original.display());
    let library = fs::read(&original).with_context(damaged)?;
    let mut hasher = DefaultHasher::new();
    hasher.write(&library);
    let folder = cache(&format!("{:016x}", hasher.finish()))?.join(soname);
    write_once(&folder, soname, || rename::with_soname(&library, soname).with_context(damaged))?;
    Ok(folder.join(soname))
}

/// The cache folder for libraries with this hash, so that different builds never share one.
fn cache(hash: &str) -> Result<PathBuf> {
    let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")));
    let build = format!("offramp/{}-{hash}", env!("CARGO_PKG_VERSION"));
    Ok(cache.context("set XDG_CACHE_HOME to a folder for offramp's libraries")?.join(build))
}

/// Writes those of the libraries that `folder` lacks.
fn extract(library: &[u8], preload: &[u8], folder: &Path) -> Result<PathBuf> {
    for name in files() {
        write_once(folder, name, || {
            let bytes = if name == PRELOAD { Some(preload.into()) } else { renamed(library, name) };
            bytes.context("the embedded library is damaged")
        })?;
    }
    Ok(folder.into())
}

/// Writes a file of the cache, unless it is there.
///
/// The file appears whole and is never replaced, so all the ranks of a job can do this at once.
fn write_once(folder: &Path, name: &str, bytes: impl FnOnce() -> Result<Vec<u8>>) -> Result<()> {
    let file = folder.join(name);
    if file.exists() {
        return Ok(());
    }
    let bytes = bytes()?;
    let write = || -> Result<()> {
        fs::create_dir_all(folder)?;
        let temporary = tempfile::NamedTempFile::new_in(folder)?;
        fs::write(&temporary, &bytes)?;
        match temporary.persist_noclobber(&file) {
            Err(error) if !file.exists() => Err(error.into()),
            _ => Ok(()),
        }
    };
    write().with_context(|| {
        format!("cannot write offramp's libraries to {}; set XDG_CACHE_HOME", folder.display())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_library_is_written_under_each_name_and_restored_when_lost() {
        let cache = tempfile::tempdir().unwrap();
        let library = b"head\0libomptarget.so.19.1\0tail";
        let oldest =
            extract(library, b"preload", &cache.path().join("new")).unwrap().join(SONAMES[0]);
        fs::remove_file(&oldest).unwrap();
        let folder = extract(library, b"preload", &cache.path().join("new")).unwrap();
        assert_eq!(fs::read(oldest).unwrap(), b"head\0libomptarget.so.16\0\0\0tail");
        assert_eq!(fs::read(folder.join(PRELOAD)).unwrap(), b"preload");
        assert_eq!(fs::read_dir(folder).unwrap().count(), files().count());
    }
}
