//! Finds the folder that holds offramp's libomptarget.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use offramp_soname::{PRELOAD, SONAMES, renamed};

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
        return extract(EMBEDDED, EMBEDDED_PRELOAD, &cache()?);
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

/// The cache folder for this build's libraries. Its name has their hash, so that different builds
/// never share one.
fn cache() -> Result<PathBuf> {
    let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")));
    let build = concat!("offramp/", env!("CARGO_PKG_VERSION"), "-", env!("EMBEDDED_HASH"));
    Ok(cache.context("set XDG_CACHE_HOME to a folder for offramp's libraries")?.join(build))
}

/// Writes those of the libraries that `folder` lacks.
///
/// Each file appears whole and is never replaced, so all the ranks of a job can do this at once.
fn extract(library: &[u8], preload: &[u8], folder: &Path) -> Result<PathBuf> {
    let write = |soname: &str| -> Result<()> {
        fs::create_dir_all(folder)?;
        let temporary = tempfile::NamedTempFile::new_in(folder)?;
        let bytes = if soname == PRELOAD { Some(preload.into()) } else { renamed(library, soname) };
        fs::write(&temporary, bytes.context("the embedded library is damaged")?)?;
        match temporary.persist_noclobber(folder.join(soname)) {
            Err(error) if !folder.join(soname).exists() => Err(error.into()),
            _ => Ok(()),
        }
    };
    let mut missing = files().filter(|soname| !folder.join(soname).exists());
    missing.try_for_each(write).with_context(|| {
        format!("cannot write offramp's libraries to {}; set XDG_CACHE_HOME", folder.display())
    })?;
    Ok(folder.into())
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
