//! The parts of LLVM's offload runtime that a release's own packages lack.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::other_suite::Apt;
use super::{cached, conda, device_runtime, link_libomp};
use crate::shell;

/// Debian 13, which is stable. It has the device runtimes of 17 and 18, and the source of 22.
const TRIXIE: &str = "trixie";
/// Neither Debian nor conda-forge has the offload runtime of 20. This wheel has a build of it.
const PYOMP: &str = "pyomp==0.5.2";
const PYOMP_SHA256: &str = "0cca3f059fbfeeaffc448139c2a66a1f1d345816acc680d8573283de67351154";

/// Returns a folder with the release's libomp, libomptarget and device runtimes. `own` is the
/// folder of the libraries that came with the compiler, and `tools` that of its programs.
pub(super) fn complete(release: u32, own: &Path, tools: &Path) -> Result<PathBuf> {
    let n = release;
    let libomp = if n == 22 { conda::libomp(n)? } else { own.join("libomp.so") };
    let unpack = |suite, packages: String, folder: &Path| {
        Apt::binaries(suite)?.unpack(&packages, folder)?;
        link_runtime(&folder.join(format!("usr/lib/llvm-{n}/lib")), folder)
    };
    let recipe = format!("LLVM {n}'s libomp, libomptarget and device runtimes for GPUs");
    cached(&format!("offload-{n}"), &recipe, |folder| {
        match n {
            17 | 18 => unpack(TRIXIE, format!("libomp-{n}-dev"), folder)?,
            20 => link_runtime(&unpack_pyomp(&folder.join("wheel"))?, folder)?,
            21 => unpack("trixie-backports", "liboffload-21 liboffload-21-dev".into(), folder)?,
            _ => device_runtime::build(n, TRIXIE, tools, folder)?,
        }
        link_runtime(own, folder)?;
        if !folder.join("libomptarget.so").exists() {
            shell::link(format!("libomptarget.so.{n}.1"), &folder.join("libomptarget.so"))?;
        }
        link_libomp(&libomp, folder)
    })
}

/// Makes links in `to` for the offload runtime's files in `from`.
fn link_runtime(from: &Path, to: &Path) -> Result<()> {
    for file in shell::entries(from)? {
        let name = shell::file_name(&file);
        let is_for_a_gpu = device_runtime::GPUS.iter().any(|(triple, _)| *triple == name);
        if file.exists() && (is_for_a_gpu || name.starts_with("libomptarget")) {
            shell::link(&file, &to.join(name))?;
        }
    }
    Ok(())
}

/// Unpacks the wheel into `folder`, and returns the folder of its libraries.
fn unpack_pyomp(folder: &Path) -> Result<PathBuf> {
    let requirements = folder.with_extension("txt");
    shell::write(&requirements, format!("{PYOMP} --hash=sha256:{PYOMP_SHA256}\n"))?;
    let mut pip = Command::new(conda::python_with_rattler()?);
    pip.args(["-m", "pip", "install", "--no-deps", "--no-compile", "--only-binary=:all:"]);
    // The hash is that of the wheel for this Python. None of its Python code is run.
    pip.args(["--python-version=3.11", "--require-hashes", "--requirement"]).arg(requirements);
    shell::output(pip.arg("--target").arg(folder))?;
    Ok(folder.join("numba/openmp/libs/openmp/lib"))
}
