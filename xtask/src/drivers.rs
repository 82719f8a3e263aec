//! The stand-ins for the GPU vendors' libraries.

use std::path::PathBuf;

use anyhow::Result;

use crate::{shell, workspace};

/// Builds the HSA simulator and returns the folder to put on `LD_LIBRARY_PATH`.
pub(crate) fn hsa_simulator() -> Result<PathBuf> {
    place(workspace::build("offramp-hsa-sim", "libhsa_sim.so")?, "sim", "libhsa-runtime64.so")
}

/// Builds the CUDA stand-in and returns the folder to put on `LD_LIBRARY_PATH`.
pub(crate) fn cuda_standin() -> Result<PathBuf> {
    let library = workspace::build("offramp-cuda-standin", "libcuda_standin.so")?;
    place(library, "cuda-standin", "libcuda.so")
}

fn place(library: PathBuf, folder: &str, name: &str) -> Result<PathBuf> {
    let folder = workspace::target().join(folder);
    let soname = format!("{name}.1");
    shell::copy(&library, &folder.join(&soname))?;
    // LLVM's runtime opens the name that has no version.
    shell::link(soname, &folder.join(name))?;
    Ok(folder)
}
