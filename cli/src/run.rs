//! `offramp run`: replaces this process with the user's program, set up to load offramp as its
//! libomptarget.

use std::convert::Infallible;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::time::UNIX_EPOCH;
use std::{env, process, process::Command};

use anyhow::{Context, Result, ensure};
use clap::builder::NonEmptyStringValueParser;
use offramp_soname::{PRELOAD, SONAMES};

use crate::library;
use crate::program::{self, Dependency};

/// The variables in which launchers put a process's rank on its node. Slurm's comes last, because
/// an MPI launcher inside a Slurm job passes the job's own value on to every rank.
const LOCAL_RANKS: [&str; 5] = [
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "PALS_LOCAL_RANKID",
    "SLURM_LOCALID",
];

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Make the default device the local rank (Open MPI, MPICH, Slurm), modulo the device count
    #[arg(long)]
    bind_device: bool,
    /// At exit, print each construct's calls, device time and bytes, and the copies that were wasted
    #[arg(long)]
    profile: bool,
    /// Write a timeline that Perfetto opens; under MPI, each rank's number is added to the name
    #[arg(long, value_name = "FILE", value_parser = NonEmptyStringValueParser::new())]
    trace: Option<String>,
    /// The program, and the arguments to pass to it
    #[arg(value_names = ["PROGRAM", "ARGS"], required = true, trailing_var_arg = true, num_args = 1..)]
    command: Vec<OsString>,
}

/// Returns only if the program could not be started.
pub(crate) fn run(arguments: &Arguments) -> Result<Infallible> {
    let (name, args) = arguments.command.split_first().context("no program was named")?;
    let program = program::find(Path::new(name))?;
    let library_folder = library::folder()?;
    let library_path = prepended("LD_LIBRARY_PATH", [library_folder.clone()])?;

    let mut command = Command::new(&program);
    command.arg0(name).args(args).env("LD_LIBRARY_PATH", &library_path);
    let runtimes = match program::dependencies(&program, &library_path) {
        Some(dependencies) => runtime_preloads(Path::new(name), &dependencies, &library_folder)?,
        None => Vec::new(),
    };
    let preloads = runtimes.into_iter().chain([preload_for_modules(&library_folder)]);
    command.env("LD_PRELOAD", prepended("LD_PRELOAD", preloads)?);
    // AddressSanitizer refuses to start unless it is the first library, in case an earlier one
    // replaces `malloc`. Ours does not, so that check is turned off.
    command.env("ASAN_OPTIONS", prepended("ASAN_OPTIONS", ["verify_asan_link_order=0".into()])?);
    if program::gains_privileges(&program) {
        eprintln!(
            "offramp: warning: {} is set-user-ID or set-group-ID, and the loader keeps offramp \
             out of such a program; run a plain copy of it",
            name.display()
        );
    }
    if arguments.bind_device {
        command.envs(local_rank()?.map(|rank| ("OFFRAMP_LOCAL_RANK", rank.to_string())));
    }
    command.envs(arguments.profile.then_some(("OFFRAMP_PROFILE", "1")));
    if let Some(file) = &arguments.trace {
        let run = format!("{}-{}", process::id(), UNIX_EPOCH.elapsed()?.as_nanos());
        command.env("LIBOMPTARGET_PROFILE", trace_path(file)?).env("OFFRAMP_TRACE_RUN", run);
    }
    Err(command.exec()).with_context(|| format!("cannot run {}", name.display()))
}

/// Checks the path for `--trace`, so that a mistake shows before the run and not after it. Returns
/// it as an absolute path, since the program's children may run in other folders.
fn trace_path(file: &str) -> Result<PathBuf> {
    let path = path::absolute(file)?;
    let is_file = !file.ends_with('/') && (path.is_file() || !path.exists());
    ensure!(is_file, "--trace needs a regular file, such as trace.json, and {file} is not one");
    let has_folder = path.parent().is_some_and(Path::is_dir);
    ensure!(has_folder, "there is no folder for the trace {file}; make it first");
    Ok(path)
}

/// A value for `variable` that lists `paths`, followed by what the variable holds now.
fn prepended(variable: &str, paths: impl IntoIterator<Item = PathBuf>) -> Result<OsString> {
    let mut list = env::join_paths(paths)
        .with_context(|| format!("{variable} cannot hold the path of offramp's libraries"))?;
    // An empty entry would mean the current folder.
    if let Some(inherited) = env::var_os(variable).filter(|inherited| !inherited.is_empty()) {
        list.extend([":".into(), inherited]);
    }
    Ok(list)
}

fn has_space(path: &Path) -> bool {
    path.as_os_str().as_bytes().contains(&b' ')
}

/// The `LD_PRELOAD` entry for the library that makes code loaded with `dlopen` use offramp.
fn preload_for_modules(library_folder: &Path) -> PathBuf {
    // An entry of `LD_PRELOAD` cannot hold a space. The loader can also find the bare name, through
    // `LD_LIBRARY_PATH`.
    if has_space(library_folder) { PRELOAD.into() } else { library_folder.join(PRELOAD) }
}

/// The libraries to preload so that the program uses offramp. There are none unless a `DT_RPATH`,
/// which outranks `LD_LIBRARY_PATH`, leads to another runtime.
fn runtime_preloads(
    name: &Path,
    dependencies: &[Dependency],
    library_folder: &Path,
) -> Result<Vec<PathBuf>> {
    let name = name.display();
    let runtimes: Vec<_> = dependencies.iter().filter(|it| it.is_libomptarget()).collect();
    if runtimes.is_empty() {
        eprintln!(
            "offramp: warning: {name} has no offload code, as it does not link libomptarget; \
             unless it loads some later, build it with clang -fopenmp --offload-arch=ARCH"
        );
    }
    let mut preloads = Vec::new();
    for Dependency { soname, path } in runtimes {
        ensure!(
            SONAMES.contains(&&**soname),
            "{name} needs {soname}, which offramp does not provide; build it with clang 16 to 22"
        );
        let library = library_folder.join(soname);
        if path.as_ref() != Some(&library) {
            ensure!(
                !has_space(&library),
                "{name} has a DT_RPATH, and LD_PRELOAD cannot override it from a folder with a \
                 space in its path; move {}",
                library_folder.display()
            );
            preloads.push(library);
        }
    }
    if !preloads.is_empty() {
        // libomp forwards some calls to the next library that defines them, so it must still come
        // before libomptarget.
        let libomp = dependencies.iter().filter(|it| it.soname.starts_with("libomp.so"));
        preloads.splice(0..0, libomp.filter_map(|it| it.path.clone()));
    }
    Ok(preloads)
}

fn local_rank() -> Result<Option<u32>> {
    let Some((name, value)) = LOCAL_RANKS.iter().find_map(|it| Some((it, env::var_os(it)?))) else {
        eprintln!(
            "offramp: warning: --bind-device found no local rank, so the default device stays; \
             start offramp under mpirun or srun"
        );
        return Ok(None);
    };
    let rank = value.to_str().and_then(|text| text.parse().ok());
    rank.map(Some).with_context(|| format!("{name} is {value:?}, which is not a rank"))
}
