//! Each way of installing gives a command that works with nothing else of the build.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use super::command::runs_on_offramp;
use crate::openmp::{Builder, Source, Target};
use crate::toolchain::Clang;
use crate::{dist, shell, workspace};

pub(super) fn check(from_git: bool) -> Result<()> {
    let saxpy = Source::named(&workspace::root().join("examples/openmp"), "saxpy")?;
    let program = Builder::new("programs", &Clang::main()?, Target::Host)?.build(&saxpy)?;
    let scratch = tempfile::tempdir()?;
    let scratch = scratch.path().canonicalize()?;
    let works = |way: &str, prefix: &Path| -> Result<()> {
        let offramp = || {
            let mut command = Command::new(prefix.join("bin/offramp"));
            command.env("XDG_CACHE_HOME", scratch.join("cache")).env_remove("LD_LIBRARY_PATH");
            command
        };
        runs_on_offramp(offramp(), &program)?;
        let mut loaded = offramp();
        loaded.args(["run", "env", "LD_TRACE_LOADED_OBJECTS=1"]).arg(&program);
        let loaded = shell::output(&mut loaded)?;
        let runtime = loaded.lines().find(|line| line.contains("libomptarget"));
        let is_own = runtime.is_some_and(|line| line.contains(&*scratch.to_string_lossy()));
        ensure!(is_own, "{way} uses a library that it did not install:\n{loaded}");
        println!("{way}: ok");
        Ok(())
    };

    let unpacked = scratch.join("a folder with spaces");
    fs::create_dir(&unpacked)?;
    let mut tar = Command::new("tar");
    tar.args(["--extract", "--strip-components=1", "--file"]).arg(dist::tarball(None)?);
    shell::run(tar.arg("--directory").arg(&unpacked))?;
    works("the tarball", &unpacked)?;

    // Packagers install into a staging folder, and the files then move.
    let staged = scratch.join("staged");
    let prefix = scratch.join("usr");
    dist::install(&dist::Layout { prefix: staged.clone(), libdir: "lib64".into() })?;
    fs::rename(staged, &prefix)?;
    ensure!(!prefix.join("lib").exists(), "--libdir lib64 wrote to lib");
    works("install --libdir lib64", &prefix)?;

    if from_git {
        let root = scratch.join("cargo");
        cargo_install(&scratch.join("clone"), &root)?;
        works("cargo install", &root)?;
    }
    Ok(())
}

/// Runs the README's `cargo install` in a clone of the last commit, and then deletes the clone.
fn cargo_install(clone: &Path, root: &Path) -> Result<()> {
    shell::run(Command::new("git").args(["clone", "--quiet"]).arg(workspace::root()).arg(clone))?;
    let mut install = workspace::cargo("install --quiet --locked --path cli --root");
    install.arg(root);
    shell::run(install.current_dir(clone).env("CARGO_TARGET_DIR", clone.join("target")))?;
    Ok(fs::remove_dir_all(clone)?)
}
