//! Compiles OpenMP programs. This is the only place that knows clang's command lines, and
//! [`fortran`](super::fortran) has flang's.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, ffi::OsString, fmt, fs};

use anyhow::{Result, bail};
use offramp_runner::{Backend, parallel};

use super::source::{Source, has_extension};
use crate::toolchain::{Clang, Flang, gpu};
use crate::{shell, workspace};

/// The level of optimisation, unless a builder is told otherwise.
const USUAL_LEVEL: u8 = 2;

/// What device code is built for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    Host,
    /// Machine code for an architecture such as `sm_90`.
    Nvidia(String),
    /// Machine code for `sm_90` that keeps its PTX, which the CUDA stand-in interprets.
    Ptx,
    /// Machine code for an architecture such as `gfx90a`.
    Amd(String),
}

impl Target {
    pub(crate) fn gpu(arch: &str) -> Result<Self> {
        match arch {
            _ if arch.starts_with("sm_") => Ok(Self::Nvidia(arch.into())),
            _ if arch.starts_with("gfx") => Ok(Self::Amd(arch.into())),
            _ => bail!("`{arch}` is not a GPU architecture such as sm_90 or gfx90a"),
        }
    }

    pub(crate) fn backend(&self) -> Backend {
        match self {
            Self::Host => Backend::Host,
            Self::Nvidia(_) | Self::Ptx => Backend::Cuda,
            Self::Amd(_) => Backend::Amdgpu,
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Host => "host",
            Self::Ptx => "ptx",
            Self::Nvidia(arch) | Self::Amd(arch) => arch,
        })
    }
}

/// Builds programs with one compiler for one target, into one folder.
#[derive(Clone)]
pub(crate) struct Builder {
    pub(crate) clang: Clang,
    pub(crate) target: Target,
    pub(crate) folder: PathBuf,
    /// The number after `-O`.
    pub(super) level: u8,
    flags: Vec<String>,
    /// A `PATH` that has the vendor's assembler and linker.
    path: Option<OsString>,
}

impl Builder {
    /// `purpose` names the folder. It keeps apart programs that have the same name.
    pub(crate) fn new(purpose: &str, clang: &Clang, target: Target) -> Result<Self> {
        let clang = &if target == Target::Host { clang.clone() } else { clang.for_gpus()? };
        let mut flags = Vec::<String>::new();
        let mut path = None;
        match &target {
            Target::Host => {
                flags.push("-fopenmp-targets=x86_64-pc-linux-gnu".into());
                flags.extend(matches!(clang.release, 17 | 18 | 20).then(|| "-nogpulib".into()));
            }
            Target::Nvidia(_) | Target::Ptx => {
                let mut toolkit = gpu::cuda()?;
                let arch = if let Target::Nvidia(arch) = &target { arch } else { "sm_90" };
                if target == Target::Ptx {
                    // Several releases drop or garble `-Xcuda-ptxas` on its way to the device link.
                    toolkit = gpu::keeping_ptx(&toolkit)?;
                }
                path = Some(path_with(&toolkit)?);
                flags.push(format!("--offload-arch={arch}"));
                flags.push(format!("--cuda-path={}", toolkit.display()));
                flags.extend(["-foffload-lto".into(), "-Wno-unknown-cuda-version".into()]);
            }
            Target::Amd(arch) => {
                // From 21 on, clang makes code objects of version 6, which Debian's lack.
                let libraries = match clang.release {
                    21.. => gpu::newer_rocm_device_libraries(arch)?,
                    _ => gpu::rocm_device_libraries(arch)?,
                };
                flags.push(format!("--offload-arch={arch}"));
                flags.push(format!("--rocm-device-lib-path={}", libraries.display()));
            }
        }
        // GNU ld would spend half of each build reading the libLLVM that LLVM's runtime needs.
        let linker = shell::which(&format!("ld.lld-{}", Clang::MAIN));
        flags.extend(linker.map(|linker| format!("--ld-path={}", linker.display())));
        // Otherwise 16 writes the folder of LLVM's runtime into the program.
        flags.extend((clang.release == 16).then(|| "-fno-openmp-implicit-rpath".into()));
        let folder = workspace::target().join(format!("{purpose}/clang{}-{target}", clang.release));
        Ok(Self { clang: clang.clone(), target, folder, level: USUAL_LEVEL, flags, path })
    }

    pub(crate) fn is_optimised(&self) -> bool {
        self.level > 0
    }

    /// Whether the compiler can build for the target at a lower level than this builder's.
    pub(crate) fn can_optimise_less(&self) -> bool {
        self.clang.lowest_level(self.target.backend()) < self.level
    }

    /// The same builder at the lowest level that the compiler can build, with a folder of its own.
    pub(crate) fn unoptimised(mut self) -> Self {
        let level = self.clang.lowest_level(self.target.backend());
        if level != self.level {
            self.folder.as_mut_os_string().push(format!("-O{level}"));
        }
        if self.clang.release <= 19 {
            // Their LTO fails on an unoptimised device runtime. They link that into each source
            // file, so the stand-in still gets only one PTX file.
            self.flags.retain(|flag| flag != "-foffload-lto");
        }
        Self { level, ..self }
    }

    /// The compiler and the target, in words.
    pub(crate) fn variant(&self) -> String {
        let level = (self.level != USUAL_LEVEL).then(|| format!(" -O{}", self.level));
        format!("clang {}{}, {}", self.clang.release, level.unwrap_or_default(), self.target)
    }

    pub(crate) fn executable(&self, source: &Source) -> PathBuf {
        self.folder.join(&source.name)
    }

    /// The file that is built from one of a program's `libraries`.
    pub(crate) fn library(&self, source: &Source) -> PathBuf {
        if source.is_child {
            return self.executable(source);
        }
        self.folder.join(format!("lib{}.so", source.name))
    }

    /// Builds what is out of date. One that fails is reported and left absent, so that the
    /// others can still run and its own run fails.
    pub(crate) fn build_all(&self, sources: &[Source], jobs: usize) {
        let mut libraries: Vec<_> = sources.iter().flat_map(|source| &source.libraries).collect();
        libraries.sort_by_key(|library| &library.name);
        libraries.dedup_by_key(|library| &library.name);
        let attempt = |source: &Source, output: PathBuf, kind: &[&str]| {
            if let Err(error) = self.compile(source, &output, kind) {
                eprintln!("{error:#}");
                fs::remove_file(output).ok();
            }
        };
        let (mut programs, libraries): (Vec<_>, Vec<_>) =
            libraries.into_iter().partition(|it| it.is_child);
        programs.extend(sources);
        parallel::map(&libraries, jobs, |it| attempt(it, self.library(it), &["-shared", "-fPIC"]));
        parallel::map(&programs, jobs, |it| attempt(it, self.executable(it), &[]));
    }

    /// Builds one program, whose libraries are built already, and returns its path.
    pub(crate) fn build(&self, source: &Source) -> Result<PathBuf> {
        let executable = self.executable(source);
        self.compile(source, &executable, &[])?;
        Ok(executable)
    }

    fn compile(&self, source: &Source, output: &Path, kind: &[&str]) -> Result<()> {
        let flang = source.is_fortran().then_some(self.clang.release.max(Flang::MAIN));
        if let Some(release) = source.built_by.or(flang).filter(|&it| it != self.clang.release) {
            let other = Self::new("other", &Clang::get(release)?, self.target.clone())?;
            return other.compile(source, output, kind);
        }
        if source.is_fortran() {
            let scratch = output.with_added_extension("files");
            fs::create_dir_all(&scratch)?;
            let mut commands = super::fortran::commands(self, source, output, &scratch)?;
            return run_if_changed(&mut commands, source, output);
        }
        let mut clang = self.clang.command(source.is_cpp());
        clang.envs(self.path.iter().map(|path| ("PATH", path)));
        if self.target == Target::Host && self.clang.release == 20 {
            // Its device link uses LTO, for which conda-forge's GNU ld has no plugin. Only this
            // variable reaches that link.
            clang.env("CCC_OVERRIDE_OPTIONS", "#+-fuse-ld=lld");
        }
        clang.arg(format!("-O{}", self.level)).arg("-fopenmp").args(&self.flags).args(kind);
        clang.arg("-I").arg(workspace::root().join("include")).arg("-L").arg(&self.folder);
        // A DT_RUNPATH, which unlike a DT_RPATH leaves the choice of runtime to LD_LIBRARY_PATH.
        clang.arg("-Wl,--enable-new-dtags,-rpath,$ORIGIN");
        clang.arg(&source.path).args(&source.flags).arg("-o").arg(output);
        let has_debug_information = source.flags.iter().any(|flag| flag.starts_with("-g"));
        if has_debug_information && self.clang.release == 21 && self.target != Target::Host {
            // Its device link aborts on the debug information of an optimised reduction. The names
            // that the runtime shows come from the host's code.
            clang.args(["-Xarch_device", "-g0"]);
        }

        if let Some(folder) = &source.rust_kernel {
            let image = super::rust_kernel::build(folder, &self.target)?;
            // The image's time makes the fingerprint change whenever the image does.
            clang.env("RUST_KERNEL_BUILT", format!("{:?}", image.metadata()?.modified()?));
            clang.arg(format!("-DRUST_KERNEL={image:?}"));
        }
        run_if_changed(&mut [clang], source, output)
    }
}

/// This process's `PATH`, with a toolkit's programs in front.
pub(super) fn path_with(toolkit: &Path) -> Result<OsString> {
    let inherited = env::var_os("PATH").unwrap_or_default();
    Ok(env::join_paths([toolkit.join("bin")].into_iter().chain(env::split_paths(&inherited)))?)
}

/// Runs the commands that build `output`, unless it is up to date.
fn run_if_changed(commands: &mut [Command], source: &Source, output: &Path) -> Result<()> {
    let stamp = output.with_added_extension("inputs");
    let inputs: String =
        commands.iter().map(|it| fingerprint(it, source)).collect::<Result<_>>()?;
    if output.exists() && fs::read_to_string(&stamp).is_ok_and(|known| known == inputs) {
        return Ok(());
    }
    // Also makes the folder.
    shell::write(&stamp, "")?;
    fs::remove_file(output).ok();
    commands.iter_mut().try_for_each(|command| shell::output(command).map(drop))?;
    shell::write(&stamp, inputs)
}

/// A hash that tells whether a program must be rebuilt. It covers the command, the compiler, the
/// source, and any of our headers that the source can see.
fn fingerprint(command: &Command, source: &Source) -> Result<String> {
    let mut hasher = DefaultHasher::new();
    format!("{command:?}").hash(&mut hasher);
    fs::metadata(command.get_program())?.modified()?.hash(&mut hasher);
    let folder = source.path.parent().unwrap_or(workspace::root());
    let programs = if folder.ends_with("libraries") { folder.join("..") } else { folder.into() };
    let mut files = shell::files_under(&programs)?;
    files.extend(shell::files_under(&workspace::root().join("include"))?);
    let headers: &[_] = if source.is_fortran() { &["inc"] } else { &["h", "hpp"] };
    files.retain(|file| headers.iter().any(|it| has_extension(file, it)));
    for file in files.iter().chain([&source.path]) {
        shell::read(file)?.hash(&mut hasher);
    }
    Ok(format!("{:016x}", hasher.finish()))
}
