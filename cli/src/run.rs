//! `offramp run`: replaces this process with the user's program, set up to load offramp as its
//! libomptarget.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::time::UNIX_EPOCH;
use std::{env, fs, process, process::Command};

use anyhow::{Context, Result, ensure};
use clap::builder::NonEmptyStringValueParser;
use offramp_omp_process::Output;
use offramp_soname::{PRELOAD, RENAMED_RUNTIMES};

use crate::program::{self, Dependency, Linkage};
use crate::{gcc, library, sonames};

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
    /// Report mistakes in mapping data, by variable and line; a certain one makes the exit status 1
    #[arg(long)]
    check: bool,
    /// Check, and also write the findings as JSON; under MPI, each rank has a file
    #[arg(long, value_name = "FILE", value_parser = NonEmptyStringValueParser::new())]
    check_json: Option<String>,
    /// At exit, print where the time went, each kernel's and copy's figures, and what was wasted
    #[arg(long)]
    profile: bool,
    /// Profile, and write the report to a file; under MPI, each rank's number is added to the name
    #[arg(long, value_name = "FILE", value_parser = NonEmptyStringValueParser::new())]
    profile_file: Option<String>,
    /// Profile, and also write the report as JSON; under MPI, each rank has a file
    #[arg(long, value_name = "FILE", value_parser = NonEmptyStringValueParser::new())]
    profile_json: Option<String>,
    /// Also stand in for this build of libomptarget, which a module or a child of the program needs
    #[arg(long = "soname", value_name = "NAME")]
    sonames: Vec<String>,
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
    let mut libraries = Libraries { folder: library::folder()?, renamed: BTreeMap::new() };
    for soname in &arguments.sonames {
        libraries.serve(soname).with_context(|| format!("cannot serve --soname {soname}"))?;
    }
    let runtimes = prepare(Path::new(name), &program, &mut libraries)?;

    let mut command = Command::new(&program);
    command.arg0(name).args(args).env("LD_LIBRARY_PATH", libraries.search_path()?);
    if !libraries.renamed.is_empty() {
        command
            .env(RENAMED_RUNTIMES, prepended(RENAMED_RUNTIMES, libraries.renamed.into_values())?);
    }
    let preloads = runtimes.into_iter().chain([preload_for_modules(&libraries.folder)]);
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
    command.envs(arguments.check.then_some(("OFFRAMP_CHECK", "1")));
    command.envs(arguments.profile.then_some(("OFFRAMP_PROFILE", "1")));
    let run = format!("{}-{}", process::id(), UNIX_EPOCH.elapsed()?.as_nanos());
    for (flag, variable, kind, file) in [
        ("--check-json", "OFFRAMP_CHECK_JSON", Output::Check, &arguments.check_json),
        ("--trace", "LIBOMPTARGET_PROFILE", Output::Trace, &arguments.trace),
        ("--profile-file", "OFFRAMP_PROFILE_FILE", Output::Text, &arguments.profile_file),
        ("--profile-json", "OFFRAMP_PROFILE_JSON", Output::Json, &arguments.profile_json),
    ] {
        if let Some(file) = file {
            command.env(variable, output_path(flag, kind, file)?).env("OFFRAMP_TRACE_RUN", &run);
        }
    }
    Err(command.exec()).with_context(|| format!("cannot run {}", name.display()))
}

/// The copies of offramp's runtime that a run offers to the loader.
struct Libraries {
    /// The folder that has the runtime under the name of each release.
    folder: PathBuf,
    /// The copies for builds that are not releases, by SONAME.
    renamed: BTreeMap<String, PathBuf>,
}

impl Libraries {
    /// Offers the runtime under `soname`, and returns that file.
    fn serve(&mut self, soname: &str) -> Result<PathBuf> {
        if sonames::is_installed(soname) {
            return Ok(self.folder.join(soname));
        }
        let (oldest, newest) = sonames::releases().into_inner();
        ensure!(
            sonames::is_served(soname),
            "offramp knows only the libomptarget of LLVM {oldest} to {newest}, with a name such as \
             libomptarget.so.{newest}.0git; build the program with one of those compilers"
        );
        let copy = library::copy_named(&self.folder, soname)?;
        self.renamed.insert(soname.into(), copy.clone());
        Ok(copy)
    }

    /// Offers the runtime under the name of each build on the user's `LD_LIBRARY_PATH`, since code
    /// that is loaded later may ask for it.
    fn serve_builds_on_path(&mut self) {
        let path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        for file in env::split_paths(&path).flat_map(fs::read_dir).flatten().flatten() {
            if let Some(name) = file.file_name().to_str().filter(|it| sonames::is_served(it)) {
                // The run may well not need this name, so a failure must not stop it. If a module
                // does load that build, the preloaded library warns.
                let _ = self.serve(name);
            }
        }
    }

    /// The program's `LD_LIBRARY_PATH`.
    fn search_path(&self) -> Result<OsString> {
        let others = self.renamed.values().filter_map(|copy| copy.parent());
        prepended("LD_LIBRARY_PATH", [&*self.folder].into_iter().chain(others).map(Into::into))
    }
}

/// Adds to `libraries` what the program needs, and checks that it can run on them. Returns the
/// libraries that must be preloaded for that.
fn prepare(name: &Path, program: &Path, libraries: &mut Libraries) -> Result<Vec<PathBuf>> {
    let linkage = program::linkage(program, &libraries.search_path()?, "".as_ref());
    let links_runtime = |it: &Linkage| it.dependencies.iter().any(Dependency::is_libomptarget);
    let mut linkage = match linkage {
        Some(linkage) if links_runtime(&linkage) => linkage,
        other => {
            if let Some(Linkage { dependencies, .. }) = other {
                let none = "has no offload code, as it does not link libomptarget; unless it loads \
                            some later, build it with clang -fopenmp --offload-arch=ARCH";
                let diagnosis = gcc::diagnosis(program, &dependencies).unwrap_or(none);
                eprintln!("offramp: warning: {} {diagnosis}", name.display());
            }
            libraries.serve_builds_on_path();
            return Ok(Vec::new());
        }
    };
    let name = name.display();
    let relink = |libraries: &Libraries, preloads: &[PathBuf]| {
        program::linkage(program, &libraries.search_path()?, &env::join_paths(preloads)?)
            .with_context(|| format!("the dynamic loader cannot read {name}"))
    };

    let offered = libraries.renamed.len();
    let mut runtimes = BTreeMap::new();
    for Dependency { soname, .. } in linkage.dependencies.iter().filter(|it| it.is_libomptarget()) {
        let ours = libraries.serve(soname).with_context(|| format!("{name} needs {soname}"))?;
        runtimes.insert(soname.clone(), ours);
    }
    if libraries.renamed.len() > offered {
        linkage = relink(libraries, &[])?;
    }
    let preloads = runtime_preloads(&name, &linkage.dependencies, &runtimes)?;
    if !preloads.is_empty() {
        linkage = relink(libraries, &preloads)?;
    }
    ensure!(
        linkage.missing_functions.is_empty(),
        "{name} imports {} from its libomptarget, which offramp does not provide; run it on its \
         own runtime, or build it with a release of LLVM",
        Vec::from_iter(linkage.missing_functions).join(", ")
    );
    Ok(preloads)
}

/// Checks the path for a file that the run writes, so that a mistake shows before the run and not
/// after it. Returns it as an absolute path, since the program's children may run in other folders.
fn output_path(flag: &str, kind: Output, file: &str) -> Result<PathBuf> {
    let path = path::absolute(file)?;
    let noun = kind.noun();
    let is_file = !file.ends_with('/') && (path.is_file() || !path.exists());
    ensure!(is_file, "{flag} needs a regular file for the {noun}, and {file} is not one");
    let has_folder = path.parent().is_some_and(Path::is_dir);
    ensure!(has_folder, "there is no folder for the {noun} {file}; make it first");
    ensure!(
        kind.may_replace(&path),
        "{flag} would overwrite {file}, which is not a {noun}; name another file, or remove it"
    );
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

/// The libraries to preload so that the program uses `runtimes`, which has offramp's file for each
/// SONAME. There are none unless a `DT_RPATH`, which outranks `LD_LIBRARY_PATH`, leads to another.
fn runtime_preloads(
    name: &path::Display<'_>,
    dependencies: &[Dependency],
    runtimes: &BTreeMap<String, PathBuf>,
) -> Result<Vec<PathBuf>> {
    let mut preloads = Vec::new();
    for Dependency { soname, path } in dependencies {
        let Some(library) = runtimes.get(soname) else { continue };
        if path.as_ref() != Some(library) {
            ensure!(
                !has_space(library),
                "{name} has a DT_RPATH, and LD_PRELOAD cannot override it from a folder with a \
                 space in its path; move {}",
                library.parent().unwrap_or(library).display()
            );
            preloads.push(library.clone());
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
