//! Builds for systems other than this one: another processor, or an older glibc.

use std::env::consts::ARCH;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{cached, conda, debian, rust};
use crate::{shell, workspace};

/// The oldest glibc that a build for a [`System`] runs on. It is that of RHEL 8.
const GLIBC: [u32; 2] = [2, 28];

/// A kind of machine that offramp is built for.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum System {
    #[value(name = "x86_64-unknown-linux-gnu")]
    X86_64,
    #[value(name = "aarch64-unknown-linux-gnu")]
    Aarch64,
}

impl System {
    fn arch(self) -> &'static str {
        match self {
            Self::X86_64 => "x86_64",
            Self::Aarch64 => "aarch64",
        }
    }

    pub(crate) fn triple(self) -> String {
        format!("{}-unknown-linux-gnu", self.arch())
    }

    /// One of the GNU tools for this system, such as `gcc` or `strip`.
    pub(crate) fn tool(self, name: &str) -> Result<PathBuf> {
        if self.arch() == ARCH {
            return Ok(name.into());
        }
        let packages = match self {
            Self::X86_64 => "g++-x86-64-linux-gnu",
            Self::Aarch64 => "g++-aarch64-linux-gnu",
        };
        debian::install(packages)?;
        let tool = format!("{}-linux-gnu-{name}", self.arch());
        shell::which(&tool)
            .with_context(|| format!("{tool} is not on PATH; on Debian it comes with {packages}"))
    }

    /// A cargo command that builds for this system with `linker`. `args` is split at spaces.
    pub(crate) fn cargo(self, args: &str, linker: &Path) -> Result<Command> {
        let mut cargo = workspace::cargo(args);
        rust::add_target(&mut cargo, &self.triple(), "std")?;
        cargo.env(self.cargo_variable("LINKER"), linker);
        Ok(cargo)
    }

    /// The variable that holds one of cargo's settings for this system.
    pub(crate) fn cargo_variable(self, setting: &str) -> String {
        format!("CARGO_TARGET_{}_{setting}", self.triple().replace('-', "_").to_uppercase())
    }

    /// Builds one package against the oldest glibc, and returns the stripped bytes of its `file`.
    fn build(self, package: &str, file: &str) -> Result<Vec<u8>> {
        let linker = self.old_glibc_linker()?;
        shell::run(&mut self.cargo(&format!("build --release --package {package}"), &linker)?)?;
        let built = workspace::target().join(self.triple()).join("release").join(file);
        let mut readelf = Command::new(self.tool("readelf")?);
        let needed = newest_glibc(&shell::output(readelf.arg("--version-info").arg(&built))?);
        ensure!(needed <= GLIBC.into(), "{file} needs glibc {needed:?}, which is after {GLIBC:?}");
        shell::stripped_by(&self.tool("strip")?, &built)
    }

    /// Writes a script that links with conda-forge's copy of the oldest glibc.
    fn old_glibc_linker(self) -> Result<PathBuf> {
        let [major, minor] = GLIBC;
        let subdir = if self == Self::X86_64 { "64" } else { self.arch() };
        let name = format!("glibc-{major}.{minor}-{}", self.arch());
        let prefix = conda::data(&name, &format!("sysroot_linux-{subdir}={major}.{minor}"))?;
        let root = prefix.join(format!("{}-conda-linux-gnu/sysroot", self.arch()));
        // gcc looks among its own libraries before the sysroot's, unless told otherwise. Its
        // libgcc_s needs a newer glibc, but is replaced by the user's. `-z defs` makes a function
        // that the old glibc lacks an error in a library too.
        let script = format!(
            "#!/bin/sh\nroot={root:?}\nexec {:?} --sysroot=\"$root\" -B\"$root/usr/lib64\" \
             -L\"$root/usr/lib64\" -Wl,--allow-shlib-undefined,-z,defs \"$@\"\n",
            self.tool("gcc")?
        );
        let linker = prefix.join("cc");
        shell::write_executable(&linker, script)?;
        Ok(linker)
    }
}

/// The stripped bytes of a package's `file`, built for `system` or else for this machine.
pub(crate) fn build(system: Option<System>, package: &str, file: &str) -> Result<Vec<u8>> {
    match system {
        Some(system) => system.build(package, file),
        None => shell::stripped(&workspace::build(package, file)?),
    }
}

/// The processor of `system`, or else of this machine.
pub(crate) fn arch(system: Option<System>) -> &'static str {
    system.map_or(ARCH, System::arch)
}

/// The newest release of glibc among the symbol versions that `readelf` has listed.
fn newest_glibc(listing: &str) -> Vec<u32> {
    let versions = listing.split_whitespace().filter_map(|word| word.strip_prefix("GLIBC_"));
    // A name such as `GLIBC_ABI_DT_RELR` counts as newer than any number.
    let numbers =
        |version: &str| version.split('.').map(|n| n.parse().unwrap_or(u32::MAX)).collect();
    versions.map(numbers).max().unwrap_or_default()
}

/// Unpacks Debian's OpenMP libraries of LLVM `release` for aarch64, and returns their folder.
pub(crate) fn aarch64_openmp(release: u32) -> Result<PathBuf> {
    let packages = [format!("libomp-{release}-dev"), format!("libomp5-{release}")];
    let recipe = format!("Debian's {} for arm64", packages.join(" "));
    let root = cached(&format!("llvm-{release}-aarch64"), &recipe, |folder| {
        // apt gets its own lists, so that the system does not gain an architecture.
        let scratch = tempfile::tempdir()?;
        let [lists, downloads] = ["lists", "downloads"].map(|name| scratch.path().join(name));
        shell::reset_folder(&lists.join("partial"))?;
        shell::reset_folder(&downloads)?;
        let apt = |action| {
            let mut apt = Command::new("apt-get");
            apt.args(["-oAPT::Architecture=arm64", "-oAPT::Architectures=arm64"]);
            apt.arg(format!("-oDir::State::Lists={}", lists.display()));
            apt.arg(format!("-oDir::Cache={}", scratch.path().display()));
            apt.args(["-oDir::State::status=/dev/null", action]).current_dir(&downloads);
            apt
        };
        shell::output(&mut apt("update"))?;
        shell::output(apt("download").args(&packages))?;
        shell::entries(&downloads)?.iter().try_for_each(|archive| {
            shell::output(Command::new("dpkg").arg("--extract").arg(archive).arg(folder)).map(drop)
        })
    })?;
    Ok(root.join(format!("usr/lib/llvm-{release}/lib")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn glibc_releases_are_compared_as_numbers() {
        assert_eq!(newest_glibc("Name: GLIBC_2.3.4 GCC_4.2.0 GLIBC_2.28 GLIBC_2.9"), GLIBC);
        assert!(newest_glibc("GLIBC_2.17 GLIBC_2.30") > GLIBC.into());
        assert!(newest_glibc("GLIBC_2.17 GLIBC_ABI_DT_RELR") > GLIBC.into());
    }
}
