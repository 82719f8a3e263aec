//! Packages from conda-forge, for what Debian lacks.

use std::{fs, path::PathBuf, process::Command};

use anyhow::{Context, Result};

use super::cached;
use crate::shell;

/// Installs the space-separated `packages` in the cache, and returns their prefix.
pub(super) fn environment(name: &str, packages: &str) -> Result<PathBuf> {
    create(name, packages, &[])
}

/// As [`environment`], for packages that are only data and so need none of their dependencies.
pub(super) fn data(name: &str, packages: &str) -> Result<PathBuf> {
    create(name, packages, &["--no-deps"])
}

fn create(name: &str, packages: &str, flags: &[&str]) -> Result<PathBuf> {
    cached(name, &format!("conda-forge's {packages}"), |prefix| {
        let client = ["micromamba", "mamba", "conda"].into_iter().find_map(shell::which).context(
            "this needs packages from conda-forge: put micromamba (one file, no root needed), \
             mamba or conda on PATH and run the command again",
        )?;
        // The clients refuse a folder that exists and is not an environment.
        fs::remove_dir(prefix)?;
        let mut create = Command::new(client);
        create.args(["create", "--yes", "--quiet", "--override-channels", "-c", "conda-forge"]);
        shell::output(create.args(flags).arg("--prefix").arg(prefix).args(packages.split(' ')))?;
        Ok(())
    })
}
