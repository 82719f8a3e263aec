//! Packages from Debian 12, the one system on which `xtask` uses the package manager.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, Once};
use std::{fs, process::Command};

use anyhow::{Context, Result};

use super::cached;
use crate::shell;

pub(crate) fn is_bookworm() -> bool {
    let release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    ["ID=debian", "VERSION_CODENAME=bookworm"]
        .iter()
        .all(|&fact| release.lines().any(|l| l == fact))
}

fn is_installed(package: &str) -> bool {
    let mut query = Command::new("dpkg-query");
    query.args(["--show", "--showformat=${db:Status-Status}", package]);
    shell::output(&mut query).is_ok_and(|status| status == "installed")
}

fn apt_as_root() -> Command {
    let is_root = shell::output(Command::new("id").arg("-u")).is_ok_and(|id| id.trim() == "0");
    let mut command = Command::new(if is_root { "env" } else { "sudo" });
    command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-o", "DPkg::Lock::Timeout=300"]);
    command
}

/// Updates apt's lists. A failure is only a warning, because one broken source fails the update
/// even if the lists that matter have arrived.
fn update_lists() {
    static UPDATED: Once = Once::new();
    UPDATED.call_once(|| {
        if let Err(error) = shell::output(apt_as_root().arg("update")) {
            eprintln!("warning: {error:#}");
        }
    });
}

/// Installs those of the space-separated `packages` that are missing, never removing another.
/// On other systems it does nothing.
pub(crate) fn install(packages: &str) -> Result<()> {
    if !is_bookworm() {
        return Ok(());
    }
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _lock = ONE_AT_A_TIME.lock();
    let missing: Vec<_> = packages.split(' ').filter(|package| !is_installed(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.join(" ");
    eprintln!("Installing with apt: {names}");
    update_lists();
    let mut apt = apt_as_root();
    apt.args(["install", "--yes", "--no-install-recommends", "--no-remove"]).args(missing);
    shell::output(&mut apt).with_context(|| format!("as root, run `apt-get install {names}`"))?;
    Ok(())
}

/// Unpacks packages into the cache, where they cannot conflict, and returns the root of their files.
pub(super) fn unpack(name: &str, packages: &str) -> Result<PathBuf> {
    cached(name, &format!("Debian's {packages}"), |folder| {
        update_lists();
        let downloads = tempfile::tempdir()?;
        let mut apt = Command::new("apt-get");
        shell::output(apt.arg("download").args(packages.split(' ')).current_dir(&downloads))?;
        for archive in shell::entries(downloads.path())? {
            extract(&archive, folder)?;
        }
        Ok(())
    })
}

/// Unpacks the files of one package under `root`.
pub(super) fn extract(archive: &Path, root: &Path) -> Result<()> {
    shell::output(Command::new("dpkg").arg("--extract").arg(archive).arg(root)).map(drop)
}
