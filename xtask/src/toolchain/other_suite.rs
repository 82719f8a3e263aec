//! Packages from Debian's suites other than Debian 12. Nothing is installed on the system.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::debian;
use crate::shell;

/// A state for apt that is apart from the system's, and lists only one suite.
pub(super) struct Apt(tempfile::TempDir);

impl Apt {
    /// Fetches the list of a suite's binary packages.
    pub(super) fn binaries(suite: &str) -> Result<Self> {
        Self::new("deb", suite)
    }

    /// Fetches the list of a suite's source packages.
    pub(super) fn sources(suite: &str) -> Result<Self> {
        Self::new("deb-src", suite)
    }

    fn new(kind: &str, suite: &str) -> Result<Self> {
        let apt = Self(tempfile::tempdir()?);
        let folder = apt.0.path();
        let mirrors = shell::output(Command::new("apt-get").args([
            "indextargets",
            "--no-release-info",
            "--format=$(REPO_URI)",
            "Release: bookworm",
        ]))?;
        let mirror = mirrors.lines().next().context("apt has no mirror of Debian")?;
        let key = "[signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]";
        shell::write(
            &folder.join("sources.list"),
            format!("{kind} {key} {mirror} {suite} main\n"),
        )?;
        shell::write(&folder.join("status"), "")?;
        for empty in ["parts", "lists/partial", "cache/archives/partial"] {
            std::fs::create_dir_all(folder.join(empty))?;
        }
        shell::output(apt.command("apt-get").arg("update"))?;
        Ok(apt)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        for (option, name) in [
            ("Etc::sourcelist", "sources.list"),
            ("Etc::sourceparts", "parts"),
            ("State::Lists", "lists"),
            ("State::status", "status"),
            ("Cache", "cache"),
        ] {
            command.arg(format!("-oDir::{option}={}", self.0.path().join(name).display()));
        }
        command.current_dir(&self.0);
        command
    }

    /// Unpacks the packages and all that they depend on into `root`.
    pub(super) fn unpack_with_dependencies(&self, packages: &str, root: &Path) -> Result<()> {
        let mut apt = self.command("apt-get");
        apt.args(["install", "--yes", "--download-only", "--no-install-recommends"]);
        shell::output(apt.args(packages.split(' ')))?;
        self.extract("cache/archives", root)
    }

    /// Unpacks only these packages into `root`.
    pub(super) fn unpack(&self, packages: &str, root: &Path) -> Result<()> {
        shell::output(self.command("apt-get").arg("download").args(packages.split(' ')))?;
        self.extract(".", root)
    }

    fn extract(&self, downloads: &str, root: &Path) -> Result<()> {
        let mut archives = shell::entries(&self.0.path().join(downloads))?;
        archives.retain(|file| shell::file_name(file).ends_with(".deb"));
        archives.iter().try_for_each(|archive| debian::extract(archive, root))
    }

    /// Unpacks these `folders` of a source package, and returns the root of its files.
    pub(super) fn source(&self, package: &str, folders: &[&str]) -> Result<PathBuf> {
        let listing = shell::output(self.command("apt-cache").args(["showsrc", package]))?;
        // A mirror may lack some files of a version. Only the upstream archive is needed.
        let download = |version: &str| {
            let mut apt = self.command("apt-get");
            apt.args(["source", "--download-only", &format!("{package}={version}")]);
            drop(shell::output(&mut apt));
            let files = shell::entries(self.0.path()).ok()?;
            files.into_iter().find(|file| shell::file_name(file).contains(".orig.tar."))
        };
        let archive =
            listing.lines().filter_map(|it| it.strip_prefix("Version: ")).find_map(download);
        let archive =
            archive.with_context(|| format!("cannot download the source of {package}"))?;
        debian::install("xz-utils")?;
        let mut tar = Command::new("tar");
        tar.args(["--extract", "--strip-components=1", "--wildcards", "--file"]).arg(archive);
        tar.args(folders.iter().map(|folder| format!("*/{folder}/*")));
        shell::output(tar.current_dir(&self.0))?;
        Ok(self.0.path().into())
    }
}
