//! GPU kernels written in Rust, for test programs that embed one.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::Target;
use crate::{shell, toolchain, workspace};

/// The one simulated GPU that runs them. Each architecture costs a build of `core`.
pub(crate) const SIMULATED_ARCH: &str = "gfx90a";

/// Builds the crate in `folder` and returns its image: PTX, or an AMD code object.
pub(super) fn build(folder: &Path, target: &Target) -> Result<PathBuf> {
    // The PTX linker is not part of every toolchain, and after LTO there is nothing to link.
    let (arch, triple, kind, extension) = match target {
        Target::Nvidia(arch) => (arch, "nvptx64-nvidia-cuda", "staticlib -- --emit=asm", "s"),
        Target::Amd(arch) => (arch, "amdgcn-amd-amdhsa", "cdylib", "elf"),
        Target::Host | Target::Ptx => bail!("a Rust kernel needs a GPU's architecture"),
    };
    let output = workspace::target().join("rust-kernels").join(arch);
    let mut cargo = workspace::cargo("rustc --quiet --release -Zbuild-std=core --target");
    cargo.arg(triple).arg("--crate-type").args(kind.split(' '));
    cargo.current_dir(workspace::root().join(folder)).env("CARGO_TARGET_DIR", &output);
    toolchain::rust::enable_build_std(cargo.env("RUSTFLAGS", format!("-Ctarget-cpu={arch}")))?;
    shell::output(workspace::compile_with_clippy(&mut cargo))?;

    // An earlier compiler's image may be here too.
    let mut images = shell::entries(&output.join(triple).join("release/deps"))?;
    images.retain(|path| super::source::has_extension(path, extension));
    let modified = |path: &PathBuf| path.metadata().and_then(|it| it.modified()).ok();
    images.into_iter().max_by_key(modified).context("cargo made no device image")
}
