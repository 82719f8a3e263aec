//! Packages from conda-forge, for what Debian lacks.
//!
//! Debian has no conda client, so they are installed with py-rattler, a library from PyPI.

use std::{path::PathBuf, process::Command};

use anyhow::{Context, Result};

use super::{cache, cached, debian};
use crate::shell;

const RATTLER: &str = "py-rattler==0.30.0";
const INSTALL_SCRIPT: &str = include_str!("../../scripts/conda_install.py");

/// Installs the space-separated `packages` in the cache, and returns their prefix.
pub(super) fn environment(name: &str, packages: &str) -> Result<PathBuf> {
    create(name, packages, &[])
}

/// As [`environment`], for packages that are only data and so need none of their dependencies.
pub(super) fn data(name: &str, packages: &str) -> Result<PathBuf> {
    create(name, packages, &["--no-deps"])
}

/// Installs one release of libomp by itself, and returns its file.
pub(super) fn libomp(release: u32) -> Result<PathBuf> {
    let prefix = environment(&format!("libomp-{release}"), &format!("llvm-openmp={release}"))?;
    Ok(prefix.join("lib/libomp.so"))
}

fn create(name: &str, packages: &str, flags: &[&str]) -> Result<PathBuf> {
    cached(name, &format!("conda-forge's {packages}"), |prefix| {
        let mut install = Command::new(python_with_rattler()?);
        // On the prefix's file system, so that the files can be linked instead of copied.
        let downloads = tempfile::tempdir_in(cache()?)?;
        let script = downloads.path().join("conda_install.py");
        shell::write(&script, INSTALL_SCRIPT)?;
        install.arg(script).args(flags).arg("--prefix").arg(prefix);
        install.arg("--downloads").arg(downloads.path()).args(packages.split(' '));
        shell::output(&mut install).map(drop)
    })
}

/// Makes a Python virtual environment that has py-rattler, and returns its interpreter.
pub(super) fn python_with_rattler() -> Result<PathBuf> {
    let environment = cached("rattler", &format!("PyPI's {RATTLER}"), |folder| {
        debian::install("python3-venv")?;
        shell::output(Command::new("python3").args(["-m", "venv"]).arg(folder))
            .context("installing from conda-forge needs Python 3.10 or later, with venv")?;
        let mut pip = Command::new(folder.join("bin/python"));
        shell::output(pip.args(["-m", "pip", "install", "--only-binary=:all:", RATTLER])).map(drop)
    })?;
    Ok(environment.join("bin/python"))
}
