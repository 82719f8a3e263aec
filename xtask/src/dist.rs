//! Lays out the product: for `dist`, for `install`, and for the tests to run on.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use offramp_soname::{PRELOAD, SONAMES, renamed};

use crate::{plugins, shell, workspace};

/// Where to install.
#[derive(clap::Args)]
pub(crate) struct Layout {
    /// The folder that gets bin/, include/ and share/
    #[arg(long, value_name = "DIR")]
    pub(crate) prefix: PathBuf,
    /// The library folder, under the prefix. In lib/offramp or lib64/offramp, the libraries stay
    /// out of the way of LLVM's own
    #[arg(long, value_name = "DIR", default_value = "lib")]
    pub(crate) libdir: PathBuf,
}

/// Builds the runtime and writes it to `folder` under each SONAME that `wanted` accepts.
pub(crate) fn write_libraries(folder: &Path, wanted: impl Fn(&str) -> bool) -> Result<()> {
    let library = shell::stripped(&workspace::build("offramp-libomptarget", "libomptarget.so")?)?;
    for soname in SONAMES.into_iter().filter(|soname| wanted(soname)) {
        let copy = renamed(&library, soname).context("libomptarget.so has the wrong SONAME")?;
        shell::write_executable(&folder.join(soname), copy)?;
    }
    Ok(())
}

/// The `lib` folder of the distribution, made up to date without building the rest.
pub(crate) fn libraries() -> Result<PathBuf> {
    let folder = workspace::target().join("dist/lib");
    write_libraries(&folder, |_| true)?;
    Ok(folder)
}

pub(crate) fn install(Layout { prefix, libdir }: &Layout) -> Result<()> {
    let root = workspace::root();
    write_libraries(&prefix.join(libdir), |_| true)?;
    let preload = shell::stripped(&workspace::build("offramp-preload", PRELOAD)?)?;
    shell::write_executable(&prefix.join(libdir).join(PRELOAD), preload)?;
    plugins::write(&prefix.join(libdir).join(plugins::FOLDER))?;

    // With the libraries beside it, the command needs no embedded copy.
    let command = workspace::build("offramp --no-default-features", "offramp")?;
    shell::write_executable(&prefix.join("bin/offramp"), shell::stripped(&command)?)?;
    // Tells the command where the libraries are.
    let libdir = libdir.strip_prefix(prefix).unwrap_or(libdir);
    shell::write(&prefix.join("share/offramp/libdir"), libdir.as_os_str().as_encoded_bytes())?;

    std::fs::create_dir_all(prefix.join("include"))?;
    shell::copy_folder(&root.join("include"), &prefix.join("include"))?;
    for licence in ["LICENSE-APACHE", "LICENSE-MIT"] {
        shell::copy(&root.join(licence), &prefix.join("share/doc/offramp").join(licence))?;
    }
    Ok(())
}

/// Writes the distribution's folder and returns it.
pub(crate) fn folder() -> Result<PathBuf> {
    let layout = Layout { prefix: workspace::target().join("dist"), libdir: "lib".into() };
    install(&layout)?;
    Ok(layout.prefix)
}

/// Writes the distribution afresh, and returns the tarball of it.
pub(crate) fn tarball() -> Result<PathBuf> {
    shell::reset_folder(&workspace::target().join("dist"))?;
    let folder = folder()?;
    let name = format!("offramp-{}-x86_64-linux", env!("CARGO_PKG_VERSION"));
    let tarball = workspace::target().join(format!("{name}.tar.gz"));
    let mut tar = Command::new("tar");
    tar.args(["--create", "--gzip", "--sort=name", "--owner=0", "--group=0", "--numeric-owner"]);
    tar.arg(format!("--transform=s,^dist,{name},")).arg("--file").arg(&tarball);
    shell::run(tar.arg("--directory").arg(workspace::target()).arg("dist"))?;
    println!("Wrote {} and {}", folder.display(), tarball.display());
    Ok(tarball)
}
