//! Running commands and placing files, with errors that name them.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io, process};

use anyhow::{Context, Result, ensure};

fn describe(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
}

/// Runs a command whose output the user should see.
pub(crate) fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot run `{}`", describe(command)))?;
    ensure!(status.success(), "`{}` failed with {status}", describe(command));
    Ok(())
}

/// Runs a command quietly and returns its standard output. An error holds all that it printed.
pub(crate) fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run `{}`", describe(command)))?;
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    let status = output.status;
    ensure!(status.success(), "`{}` failed with {status}\n{stdout}{stderr}", describe(command));
    Ok(stdout.into_owned())
}

/// Finds a program on `PATH`.
pub(crate) fn which(program: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH")?;
    env::split_paths(&path).map(|folder| folder.join(program)).find(|file| file.is_file())
}

pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

pub(crate) fn read_text(path: &Path) -> Result<String> {
    Ok(String::from_utf8_lossy(&read(path)?).into_owned())
}

/// Every file under `folder`, in order. A missing folder has none.
pub(crate) fn files_under(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in entries(folder)? {
        if entry.is_dir() { files.extend(files_under(&entry)?) } else { files.push(entry) }
    }
    Ok(files)
}

/// What is directly in `folder`, in order. A missing folder has nothing.
pub(crate) fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    if !folder.exists() {
        return Ok(Vec::new());
    }
    let listing = fs::read_dir(folder).with_context(|| format!("cannot list {folder:?}"))?;
    let mut paths = listing.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

/// The last part of a path, as text.
pub(crate) fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Writes a file under a temporary name and then renames it, so that a process which has the old
/// file mapped is not disturbed.
fn replace(path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
    let temporary = path.with_added_extension(process::id().to_string());
    fs::create_dir_all(path.parent().unwrap_or(path))
        .and_then(|()| make(&temporary))
        .and_then(|()| fs::rename(&temporary, path))
        .with_context(|| format!("cannot write {}", path.display()))
}

pub(crate) fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    replace(path, |temporary| fs::write(temporary, contents))
}

pub(crate) fn write_executable(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    replace(path, |temporary| {
        fs::write(temporary, contents)?;
        fs::set_permissions(temporary, fs::Permissions::from_mode(0o755))
    })
}

pub(crate) fn copy(from: &Path, to: &Path) -> Result<()> {
    ensure!(from.is_file(), "{} is missing", from.display());
    replace(to, |temporary| fs::copy(from, temporary).map(drop))
}

pub(crate) fn copy_folder(from: &Path, to: &Path) -> Result<()> {
    files_under(from)?.iter().try_for_each(|file| copy(file, &to.join(file.strip_prefix(from)?)))
}

/// Makes `path` a symbolic link that holds `target`.
pub(crate) fn link(target: impl AsRef<Path>, path: &Path) -> Result<()> {
    replace(path, |temporary| symlink(target, temporary))
}

/// Leaves `folder` existing and empty.
pub(crate) fn reset_folder(folder: &Path) -> Result<()> {
    let removed = if folder.exists() { fs::remove_dir_all(folder) } else { Ok(()) };
    removed
        .and_then(|()| fs::create_dir_all(folder))
        .with_context(|| format!("cannot empty {}", folder.display()))
}

/// The bytes of an executable or library, without its symbols.
pub(crate) fn stripped(binary: &Path) -> Result<Vec<u8>> {
    stripped_by(Path::new("strip"), binary)
}

/// As [`stripped`], with the `strip` of another processor.
pub(crate) fn stripped_by(strip: &Path, binary: &Path) -> Result<Vec<u8>> {
    let scratch = tempfile::tempdir()?;
    let copy = scratch.path().join("stripped");
    output(Command::new(strip).arg(binary).arg("-o").arg(&copy))?;
    read(&copy)
}
