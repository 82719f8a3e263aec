//! What clang needs from each GPU vendor. None of it needs a GPU.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::{cached, conda, debian};
use crate::shell;

/// A CUDA toolkit: the one installed, or else the few parts that are needed, from conda-forge.
pub(crate) fn cuda() -> Result<PathBuf> {
    let parts = ["bin/ptxas", "nvvm/libdevice", "include/cuda.h", "lib64/stubs/libcuda.so"];
    let named = ["CUDA_PATH", "CUDA_HOME"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    let mut candidates = named.chain(["/usr/local/cuda".into()]);
    if let Some(toolkit) = candidates.find(|it| parts.iter().all(|part| it.join(part).exists())) {
        return Ok(toolkit);
    }
    let packages =
        "cuda-nvcc-tools=12.9 cuda-nvvm-tools=12.9 cuda-cudart-dev=12.9 cuda-driver-dev=12.9";
    let prefix = conda::environment("cuda-packages", packages)?;
    cached("cuda", "a CUDA toolkit made of links to those packages", |toolkit| {
        let linux = prefix.join("targets/x86_64-linux");
        shell::link(prefix.join("bin"), &toolkit.join("bin"))?;
        shell::link(prefix.join("nvvm"), &toolkit.join("nvvm"))?;
        shell::link(linux.join("include"), &toolkit.join("include"))?;
        shell::link(linux.join("lib"), &toolkit.join("lib64"))
    })
}

/// A toolkit made of links to `toolkit`, but whose `ptxas` always keeps the PTX in its output.
pub(crate) fn keeping_ptx(toolkit: &Path) -> Result<PathBuf> {
    let command = format!("{:?} -lineinfo", toolkit.join("bin/ptxas"));
    cached("cuda-keeping-ptx", &format!("a CUDA toolkit that runs {command}"), |folder| {
        for part in ["bin/nvlink", "bin/fatbinary", "nvvm", "include", "lib64"] {
            shell::link(toolkit.join(part), &folder.join(part))?;
        }
        let script = format!("#!/bin/sh\nexec {command} \"$@\"\n");
        shell::write_executable(&folder.join("bin/ptxas"), script)
    })
}

/// ROCm's device libraries for `arch`. Debian's are the only ones that clang 16 can read.
pub(crate) fn rocm_device_libraries(arch: &str) -> Result<PathBuf> {
    debian::install("rocm-device-libs")?;
    let debians = Path::new("/usr/lib/x86_64-linux-gnu/amdgcn/bitcode");
    if has_library_for(debians, arch) {
        return Ok(debians.into());
    }
    newer_rocm_device_libraries(arch)
}

/// ROCm 6.4's device libraries for `arch`.
pub(crate) fn newer_rocm_device_libraries(arch: &str) -> Result<PathBuf> {
    let newer = conda::data("rocm-device-libs", "rocm-device-libs=6.4")?.join("lib/amdgcn/bitcode");
    ensure!(has_library_for(&newer, arch), "ROCm 6.4 has no device library for {arch}");
    Ok(newer)
}

fn has_library_for(folder: &Path, arch: &str) -> bool {
    folder.join(format!("oclc_isa_version_{}.bc", arch.trim_start_matches("gfx"))).exists()
}
