//! The releases of flang. Each uses the tools and the runtimes of its release of clang.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::other_suite::Apt;
use super::{Clang, cached, debian, unstable};
use crate::shell;

const HOST: &str = "x86_64-pc-linux-gnu";

/// A flang that can build programs for GPUs.
pub(crate) struct Flang {
    driver: PathBuf,
    /// What it needs in order to find its tools and modules.
    flags: Vec<String>,
    /// The program that packs a device image, to be embedded in an object file.
    pub(crate) packer: PathBuf,
}

impl Flang {
    /// The first release that is tested. Debian 12 has it.
    pub(crate) const MAIN: u32 = 22;

    /// The clang that goes with the main flang. If either is missing, this says so.
    pub(crate) fn main_clang() -> Option<Clang> {
        let found = Self::get(Self::MAIN).and_then(|_| Clang::get(Self::MAIN)?.for_gpus());
        found.inspect_err(|error| eprintln!("skipped the Fortran programs: {error:#}")).ok()
    }

    pub(crate) fn get(release: u32) -> Result<Self> {
        if debian::is_bookworm() && release == Clang::NEWEST {
            return Self::from_unstable(release);
        }
        debian::install(&format!("flang-{release}"))?;
        let driver = shell::which(&format!("flang-{release}"))
            .with_context(|| format!("flang-{release} is not on PATH"))?;
        let driver = driver.canonicalize()?;
        Ok(Self { packer: driver.with_file_name("llvm-offload-binary"), driver, flags: Vec::new() })
    }

    /// Unpacks flang by itself, and runs it on the libraries that came with clang.
    fn from_unstable(release: u32) -> Result<Self> {
        let n = release;
        let llvm = unstable::llvm(n)?;
        let packages = format!("flang-{n} libflang-{n}-dev libmlir-{n}");
        let prefix = format!("usr/lib/llvm-{n}");
        let resources = format!("{prefix}/lib/clang/{n}");
        let root =
            cached(&format!("flang-{n}"), &format!("Debian unstable's {packages}"), |root| {
                Apt::binaries("sid")?.unpack(&packages, root)?;
                unstable::relocate_beside(&llvm, &root.join(&prefix), "flang")?;
                use_older_libc(&root.join(format!("{resources}/lib/{HOST}/libflang_rt.runtime.a")))
            })?;
        // The package has its intrinsic modules only for the host. They suit a GPU too.
        let modules = root.join(format!("{resources}/finclude/flang/{HOST}"));
        let flags = vec![
            format!("-B{}", llvm.join("bin").display()),
            "--gcc-toolchain=/usr".into(),
            "-fintrinsic-modules-path".into(),
            modules.display().to_string(),
        ];
        let driver = root.join(prefix).join("bin/flang");
        Ok(Self { driver, flags, packer: llvm.join("bin/llvm-offload-binary") })
    }

    pub(crate) fn command(&self) -> Command {
        let mut command = Command::new(&self.driver);
        command.args(&self.flags);
        command
    }
}

/// Makes flang's runtime call the forms of two functions that this system's C library has.
fn use_older_libc(archive: &Path) -> Result<()> {
    let renamed =
        ["strtol", "strtoul"].map(|name| format!("--redefine-sym=__isoc23_{name}={name}"));
    shell::output(Command::new("objcopy").args(renamed).arg(archive)).map(drop)
}
