//! The releases of clang, each with its own OpenMP headers and runtime.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use offramp_runner::Backend;

use super::{conda, debian, device_runtime, offload, unstable};
use crate::shell;

/// A clang that can build offloading programs.
#[derive(Clone)]
pub(crate) struct Clang {
    pub(crate) release: u32,
    driver: PathBuf,
    /// What it needs in order to find its headers and the system's.
    flags: Vec<String>,
    /// The folder with LLVM's libomp, libomptarget and device runtimes.
    pub(crate) libraries: PathBuf,
    /// That folder has no device runtimes, but [`Clang::for_gpus`] can set them up.
    lacks_device_runtimes: bool,
}

impl Clang {
    /// The releases that CI tests.
    pub(crate) const RELEASES: [u32; 4] = [16, 18, 19, 22];
    /// The releases that offramp supports.
    pub(crate) const ALL: [u32; 8] = [16, 17, 18, 19, 20, 21, 22, 23];
    /// The newest release whose packages in Debian 12 have device runtimes for GPUs.
    pub(crate) const MAIN: u32 = 19;
    /// A release that only Debian's unstable suite has. That changes daily, so this is tested only
    /// when it is asked for.
    pub(crate) const NEWEST: u32 = 23;

    /// Those of `releases` that can be had: all on Debian 12, and elsewhere those on `PATH`, or
    /// else [`Clang::main`] in their place.
    pub(crate) fn available(releases: &[u32]) -> Result<Vec<Self>> {
        if debian::is_bookworm() {
            return releases.iter().map(|&release| Self::get(release)).collect();
        }
        let report = |error: &_| eprintln!("skipped: {error:#}");
        let get = |&release| Self::get(release).inspect_err(report).ok();
        let found: Vec<_> = releases.iter().filter_map(get).collect();
        if found.is_empty() { Ok(vec![Self::main()?]) } else { Ok(found) }
    }

    /// Clang 19, or off Debian 12 whichever clang is on `PATH`.
    pub(crate) fn main() -> Result<Self> {
        Self::get(Self::MAIN).or_else(|error| match shell::which("clang") {
            Some(driver) if !debian::is_bookworm() => Self::installed(driver),
            _ => Err(error),
        })
    }

    pub(crate) fn get(release: u32) -> Result<Self> {
        match release {
            17 | 18 if debian::is_bookworm() => Self::from_conda(release),
            // From 19 on, conda-forge has no libomptarget.
            20 | 21 if debian::is_bookworm() => Self::from_conda(release)?.for_gpus(),
            16 | 19 | 22 if debian::is_bookworm() => Self::from_debian(release),
            Self::NEWEST if debian::is_bookworm() => Self::from_unstable(release),
            _ => Self::on_path(release),
        }
    }

    /// This compiler, with device runtimes for GPUs and with the libomp of its own release. The
    /// runtimes of 21 and later are `TRIPLE/libompdevice.a` in its `libraries`.
    pub(crate) fn for_gpus(&self) -> Result<Self> {
        let mut clang = self.clone();
        if !std::mem::take(&mut clang.lacks_device_runtimes) {
            return Ok(clang);
        }
        let tools = self.driver.parent().context("clang is in no folder")?;
        clang.libraries = offload::complete(self.release, &self.libraries, tools)?;
        // The libomptarget that is linked against may need libraries that are not here.
        clang.flags.push("-Wl,--allow-shlib-undefined".into());
        if self.release <= 20 {
            return Ok(clang);
        }
        for (triple, _) in device_runtime::GPUS {
            let folder = format!("-L{}", clang.libraries.join(triple).display());
            clang.flags.extend([format!("-Xoffload-linker-{triple}"), folder]);
        }
        Ok(clang)
    }

    fn from_debian(release: u32) -> Result<Self> {
        let n = release;
        // 22 moved the tool that packs device images from clang-tools to llvm.
        let packer = if n >= 22 { format!(" llvm-{n}") } else { String::new() };
        debian::install(&format!("clang-{n} clang-tools-{n} lld-{n}{packer}"))?;

        // Only one release of libomp can be installed. That is the main one, unless the machine
        // has another already. 22 has no libomp of its own.
        let root = match n {
            Self::MAIN if debian::install(&format!("libomp-{n}-dev")).is_ok() => "/".into(),
            22 => debian::unpack(
                "llvm-22",
                "libomp-22-dev libomp5-19 liboffload-22 liboffload-22-dev",
            )?,
            _ => debian::unpack(&format!("llvm-{n}"), &format!("libomp-{n}-dev libomp5-{n}"))?,
        };
        let libraries = root.join(format!("usr/lib/llvm-{n}/lib"));
        // Last on the path, so that clang's wrappers for device code stay ahead of it.
        let headers = format!("-idirafter{}/clang/{n}/include", libraries.display());
        let driver = format!("/usr/lib/llvm-{n}/bin/clang").into();
        Ok(Self {
            release,
            driver,
            flags: vec![headers],
            libraries,
            lacks_device_runtimes: n == 22,
        })
    }

    fn from_conda(release: u32) -> Result<Self> {
        debian::install("g++")?;
        let packages =
            ["clang", "clang-tools", "lld", "llvm-openmp"].map(|it| format!("{it}={release}"));
        let prefix = conda::environment(&format!("clang-{release}"), &packages.join(" "))?;
        // The system's C and C++ libraries, as with every other release, and not conda's.
        let flags = ["--no-default-config", "--target=x86_64-pc-linux-gnu", "--gcc-toolchain=/usr"];
        let mut flags = Vec::from(flags.map(String::from));
        flags.push(format!("-idirafter{}/include", prefix.display()));
        let [driver, libraries] = ["bin/clang", "lib"].map(|it| prefix.join(it));
        Ok(Self { release, driver, flags, libraries, lacks_device_runtimes: true })
    }

    fn from_unstable(release: u32) -> Result<Self> {
        debian::install("g++")?;
        let prefix = unstable::llvm(release)?;
        // Its libomptarget needs a newer C library than this system's, but is only linked against.
        let flags =
            ["--gcc-toolchain=/usr", "-Wl,--allow-shlib-undefined"].map(String::from).into();
        let [driver, libraries] = ["bin/clang", "lib"].map(|it| prefix.join(it));
        Ok(Self { release, driver, flags, libraries, lacks_device_runtimes: false })
    }

    fn on_path(release: u32) -> Result<Self> {
        let named = shell::which(&format!("clang-{release}"));
        let plain = || shell::which("clang").filter(|it| release_of(it).ok() == Some(release));
        Self::installed(named.or_else(plain).with_context(|| {
            format!(
                "clang {release} is not on PATH; install it with its offload tools and runtime (on \
                 Debian and Ubuntu: clang-{release} clang-tools-{release} lld-{release} \
                 libomp-{release}-dev)"
            )
        })?)
    }

    fn installed(driver: PathBuf) -> Result<Self> {
        let release = release_of(&driver)?;
        let ask = |question| shell::output(Command::new(&driver).arg(question));
        let printed = PathBuf::from(ask("-print-file-name=libomptarget.so")?.trim());
        let resources = PathBuf::from(ask("-print-resource-dir")?.trim());
        let folders = [resources.ancestors().nth(2), printed.parent()];
        let libraries =
            folders.into_iter().flatten().find(|it| it.join("libomptarget.so").exists());
        let libraries = libraries.with_context(|| {
            format!(
                "{driver:?} has no libomptarget.so; install LLVM's offload runtime (on Debian and \
                 Ubuntu: libomp-{release}-dev, and from 20 on liboffload-{release}-dev)"
            )
        })?;
        let libraries = libraries.into();
        Ok(Self { release, libraries, driver, flags: Vec::new(), lacks_device_runtimes: false })
    }

    /// The compiler, set to find its own OpenMP headers and libraries.
    pub(crate) fn command(&self, cpp: bool) -> Command {
        let mut command = Command::new(&self.driver);
        command.args(cpp.then_some("--driver-mode=g++")).args(&self.flags);
        // The device runtimes' bitcode is looked for only on LIBRARY_PATH.
        command.arg("-L").arg(&self.libraries).env("LIBRARY_PATH", &self.libraries);
        command
    }

    /// The lowest level of optimisation at which it builds programs for a kind of device.
    pub(crate) fn lowest_level(&self, backend: Backend) -> u8 {
        match (self.release, backend) {
            // Below these levels, 18 and 19 crash in the device link.
            (18, Backend::Amdgpu) => 1,
            (19, Backend::Amdgpu) => 2,
            // Unoptimised, its device runtime needs `vprintf` from LLVM's C library for GPUs.
            (21, Backend::Amdgpu) => 1,
            _ => 0,
        }
    }

    /// The real file of one of LLVM's libraries, such as `libomp.so`.
    pub(crate) fn library(&self, name: &str) -> Result<PathBuf> {
        let link = self.libraries.join(name);
        link.canonicalize().with_context(|| format!("{} is missing", link.display()))
    }
}

fn release_of(driver: &Path) -> Result<u32> {
    let version = shell::output(Command::new(driver).arg("-dumpversion"))?;
    let major = version.split('.').next().and_then(|major| major.trim().parse().ok());
    major.with_context(|| format!("{driver:?} gives its version as {version:?}"))
}
