//! The user's program: where it is, and what the dynamic loader would load for it.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, error, fmt};

use offramp_omp_abi::loader::library_at;

/// No file has the name that the user gave.
#[derive(Debug)]
pub(crate) struct NotFound(PathBuf);

impl fmt::Display for NotFound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.0.display();
        match (is_bare(&self.0), self.0.exists()) {
            (true, true) => write!(f, "{name} is not on PATH; for the one here, write ./{name}"),
            (true, false) => write!(f, "there is no program {name} on PATH"),
            (false, _) => write!(f, "there is no program {name}"),
        }
    }
}

impl error::Error for NotFound {}

/// Whether `name` has no slash, and so is looked up on `PATH`.
fn is_bare(name: &Path) -> bool {
    !name.as_os_str().as_bytes().contains(&b'/')
}

/// Finds a program as a shell does.
pub(crate) fn find(name: &Path) -> Result<PathBuf, NotFound> {
    let is_executable = |file: &PathBuf| {
        file.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
    };
    let found = if is_bare(name) {
        let path = env::var_os("PATH").unwrap_or_default();
        env::split_paths(&path).map(|it| Path::new(".").join(it).join(name)).find(is_executable)
    } else {
        name.exists().then(|| name.into())
    };
    found.ok_or_else(|| NotFound(name.into()))
}

/// Whether the program would run as another user or group. The loader then ignores
/// `LD_LIBRARY_PATH` and `LD_PRELOAD`.
pub(crate) fn gains_privileges(program: &Path) -> bool {
    const SET_USER: u32 = 0o4000;
    const SET_GROUP: u32 = 0o2000;
    let (Ok(file), Ok(own)) = (program.metadata(), Path::new("/proc/self").metadata()) else {
        return false;
    };
    file.mode() & SET_USER != 0 && file.uid() != own.uid()
        || file.mode() & SET_GROUP != 0 && file.gid() != own.gid()
}

/// A shared library that a program needs, directly or through another.
pub(crate) struct Dependency {
    pub(crate) soname: String,
    /// The file that the loader chose, if it found one.
    pub(crate) path: Option<PathBuf>,
}

impl Dependency {
    pub(crate) fn is_libomptarget(&self) -> bool {
        self.soname.starts_with("libomptarget.so")
    }
}

/// What the loader makes of a program.
pub(crate) struct Linkage {
    /// The libraries that it needs, in load order.
    pub(crate) dependencies: Vec<Dependency>,
    /// The functions of libomptarget that it or its libraries import, and that nothing defines.
    pub(crate) missing_functions: BTreeSet<String>,
}

/// The dynamic loader that started this command, which is the system's for this architecture.
///
/// The loader that a program names is not used, since it could be any code.
fn system_loader() -> Option<&'static Path> {
    // SAFETY: `getauxval` only reads, and the loader at `AT_BASE` is never unloaded.
    let name = unsafe { library_at(libc::getauxval(libc::AT_BASE) as *const _) }?;
    Some(Path::new(OsStr::from_bytes(name.to_bytes())))
}

/// How `program` would be linked with these values of `LD_LIBRARY_PATH` and `LD_PRELOAD`, or `None`
/// for a file that the loader does not handle, such as a script.
///
/// This asks the system's loader, and runs none of the program's code.
pub(crate) fn linkage(program: &Path, library_path: &OsStr, preloads: &OsStr) -> Option<Linkage> {
    // When the program runs, `$ORIGIN` is the folder of the real file and not of a link to it. The
    // loader must see the same here.
    let program = program.canonicalize().ok()?;
    let system_loader = system_loader()?;
    let loader = || {
        let mut loader = Command::new(system_loader);
        loader
            .env("LD_LIBRARY_PATH", library_path)
            .env("LD_PRELOAD", preloads)
            .stdin(Stdio::null());
        loader
    };
    // 0 means a dynamic executable and 2 a shared library. Tracing anything else is not safe.
    let kind = loader().arg("--verify").arg(&program).output().ok()?.status.code();
    kind.filter(|code| matches!(code, 0 | 2))?;
    // With the last two, the loader also reports each symbol that it cannot find.
    let settings = ["LD_TRACE_LOADED_OBJECTS", "LD_BIND_NOW", "LD_WARN"].map(|name| (name, "1"));
    let listing = loader().envs(settings).arg(&program).output().ok()?;
    let complaints = String::from_utf8_lossy(&listing.stderr);
    Some(Linkage {
        dependencies: listing.stdout.split(|&byte| byte == b'\n').filter_map(parse_line).collect(),
        missing_functions: complaints.lines().filter_map(missing_function).collect(),
    })
}

/// Reads `undefined symbol: NAME, version VERSION\t(FILE)`, if it is about libomptarget.
fn missing_function(line: &str) -> Option<String> {
    let symbol = line.strip_prefix("undefined symbol: ")?.split('\t').next()?;
    // libomptarget gives all its exports this version.
    symbol.strip_suffix(", version VERS1.0").map(Into::into)
}

/// Reads `NAME => PATH (ADDRESS)` or `NAME => not found`.
fn parse_line(line: &[u8]) -> Option<Dependency> {
    const ARROW: &[u8] = b" => ";
    let arrow = line.windows(ARROW.len()).position(|bytes| bytes == ARROW)?;
    let name = line[..arrow].trim_ascii();
    let rest = &line[arrow + ARROW.len()..];
    let address = rest.iter().rposition(|&byte| byte == b'(');
    let path = address.map(|end| OsStr::from_bytes(rest[..end].trim_ascii()).into());
    Some(Dependency { soname: String::from_utf8_lossy(name).into(), path })
}
