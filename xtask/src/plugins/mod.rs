//! Lays out offramp's plugins, and lists the tests that LLVM's runtime cannot pass through them.

mod limits;

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::shell;
use crate::toolchain::cross::{self, System};
pub(crate) use limits::apply_limits;

/// The folder of the plugins, within the library folder.
pub(crate) const FOLDER: &str = "plugins";
/// The one release that takes plugins and whose packages have device runtimes for GPUs.
pub(crate) const GPU_RELEASE: u32 = 16;
const LATER_RELEASES: [u32; 2] = [17, 18];

/// Builds the plugin and writes it to `folder` under each name that a release looks for.
pub(crate) fn write(folder: &Path, system: Option<System>) -> Result<()> {
    let plugin = cross::build(system, "offramp-plugin", "libofframp_plugin.so")?;
    for device in [cross::arch(system), "cuda", "amdgpu"] {
        let [file, plain] = [".nextgen", ""].map(|it| format!("libomptarget.rtl.{device}{it}.so"));
        // Each device gets its own copy, because the loader would treat links to one file as a
        // single library.
        shell::write_executable(&folder.join(&file), &plugin)?;
        // LLVM 16 tries this name when the first has no devices. Without the link it would find its
        // own older plugin.
        shell::link(&file, &folder.join(&plain))?;
        for release in LATER_RELEASES {
            shell::link(format!("../{file}"), &for_release(folder, release).join(&plain))?;
        }
    }
    Ok(())
}

/// What a user of `release` puts first on `LD_LIBRARY_PATH`.
pub(crate) fn for_release(folder: &Path, release: u32) -> PathBuf {
    if LATER_RELEASES.contains(&release) { folder.join(release.to_string()) } else { folder.into() }
}
