//! A release of LLVM from Debian's unstable suite, made to run on Debian 12.
//!
//! Its programs need a newer C library, so they are unpacked together with all that they depend on,
//! and pointed at those files. The suite has no device runtimes for it, so they are built from its
//! source package. Nothing is installed on the system.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::other_suite::Apt;
use super::{cached, conda, debian, device_runtime};
use crate::shell;

/// The programs that building for a device runs.
const PROGRAMS: &str =
    "clang clang-linker-wrapper clang-nvlink-wrapper lld llvm-ar llvm-link llvm-offload-binary";

/// Sets up this release, and returns the folder that has its `bin` and `lib`.
pub(super) fn llvm(release: u32) -> Result<PathBuf> {
    let n = release;
    let packages =
        format!("clang-{n} clang-tools-{n} lld-{n} llvm-{n} libomp-{n}-dev liboffload-{n}-dev");
    // Test programs run on this system's C library, which is too old for the suite's libomp.
    let libomp = conda::libomp(n)?;
    let prefix = format!("usr/lib/llvm-{n}");
    let recipe = format!("Debian unstable's {packages}, with device runtimes");
    let root = cached(&format!("llvm-{n}"), &recipe, |root| {
        let prefix = root.join(&prefix);
        Apt::binaries("sid")?.unpack_with_dependencies(&packages, root)?;
        relocate_beside(&prefix, &prefix, PROGRAMS)?;
        super::link_libomp(&libomp, &prefix.join("lib"))?;
        device_runtime::build(n, "sid", &prefix.join("bin"), &prefix.join("lib"))
    })?;
    Ok(root.join(prefix))
}

/// Makes the `programs` in `prefix` use the loader and the libraries that were unpacked with
/// `llvm`, which is a folder that [`llvm`] returns.
pub(super) fn relocate_beside(llvm: &Path, prefix: &Path, programs: &str) -> Result<()> {
    debian::install("patchelf")?;
    let system = |prefix: &Path| prefix.with_file_name("x86_64-linux-gnu");
    let patch = |file: &Path, arguments: &[&str]| {
        shell::output(Command::new("patchelf").args(arguments).arg(file.canonicalize()?)).map(drop)
    };
    let loader = system(llvm).join("ld-linux-x86-64.so.2").display().to_string();
    let path = [system(llvm), llvm.join("lib"), prefix.join("lib")];
    let path = path.map(|folder| folder.display().to_string()).join(":");
    for program in programs.split(' ').map(|name| prefix.join("bin").join(name)) {
        patch(&program, &["--set-interpreter", &loader])?;
        patch(&program, &["--force-rpath", "--set-rpath", &path])?;
    }
    // A library that has a search path of its own would not use the program's.
    for file in [shell::entries(&system(prefix))?, shell::entries(&prefix.join("lib"))?].concat() {
        let name = shell::file_name(&file);
        if ["libLLVM.so", "libclang-cpp.so", "libMLIR.so"].iter().any(|it| name.starts_with(it)) {
            patch(&file, &["--remove-rpath"])?;
        }
    }
    Ok(())
}
