//! A Rust compiler for bare metal, and for other processors.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::conda;
use crate::shell;

pub(crate) const BARE_METAL: &str = "x86_64-unknown-none";
const SOURCES: &str = "lib/rustlib/src/rust/library";

/// Makes `cargo` build for bare metal: with rustup's target, or else with `core` built from source.
pub(crate) fn target_bare_metal(cargo: &mut Command) -> Result<()> {
    add_target(cargo, BARE_METAL, "core,alloc")
}

/// Makes `cargo` build for `triple`. If rustup lacks that target, `crates` are built from source.
pub(super) fn add_target(cargo: &mut Command, triple: &str, crates: &str) -> Result<()> {
    cargo.args(["--target", triple]);
    let sysroot = PathBuf::from(ask_rustc("--print=sysroot")?);
    if sysroot.join("lib/rustlib").join(triple).exists() {
        return Ok(());
    }
    let remedy = || format!("no standard library: run `rustup target add {triple}`");
    enable_build_std(cargo.arg(format!("-Zbuild-std={crates}"))).with_context(remedy)
}

/// Lets `cargo` take `-Zbuild-std`, by allowing unstable flags and providing the standard library's
/// sources.
pub(crate) fn enable_build_std(cargo: &mut Command) -> Result<()> {
    cargo.env("RUSTC_BOOTSTRAP", "1");
    let sysroot = PathBuf::from(ask_rustc("--print=sysroot")?);
    if !sysroot.join(SOURCES).exists() {
        let remedy = "no sources of `core`: run `rustup component add rust-src`";
        let rustc = rustc_with_sources(&sysroot).context(remedy)?;
        // When clippy is the compiler it does not run our wrapper, so it has to be told the sysroot
        // separately.
        cargo.envs(rustc.parent().map(|sysroot| ("SYSROOT", sysroot))).env("RUSTC", &rustc);
    }
    Ok(())
}

fn ask_rustc(question: &str) -> Result<String> {
    Ok(shell::output(Command::new("rustc").arg(question))?.trim().into())
}

/// Cargo looks for the sources in the sysroot that `rustc` reports, so this wraps `rustc` to
/// report one that has both conda-forge's sources and the toolchain's own host libraries.
fn rustc_with_sources(sysroot: &Path) -> Result<PathBuf> {
    const WRAPPER: &str = "#!/bin/sh\nhere=$(dirname \"$0\")\nexec \"$here/toolchain/bin/rustc\" --sysroot \"$here\" \"$@\"\n";
    let banner = ask_rustc("--version")?;
    let version = banner.split(' ').nth(1).context("rustc gives no version")?;
    let prefix = conda::data(&format!("rust-src-{version}"), &format!("rust-src={version}"))?;
    let host = Path::new("lib/rustlib").join(ask_rustc("--print=host-tuple")?);
    shell::link(sysroot.join(&host), &prefix.join(host))?;
    shell::link(sysroot, &prefix.join("toolchain"))?;
    let wrapper = prefix.join("rustc");
    if !wrapper.exists() {
        shell::write_executable(&wrapper, WRAPPER)?;
    }
    Ok(wrapper)
}
