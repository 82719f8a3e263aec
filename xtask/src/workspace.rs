//! The checkout, and what cargo builds from it.

use std::path::{Path, PathBuf};
use std::{env, process::Command, sync::LazyLock};

use anyhow::Result;
use serde::Deserialize;

use crate::shell;

pub(crate) fn root() -> &'static Path {
    // `cargo run` sets the variable at run time. That value is right even if several checkouts
    // share this binary.
    static ROOT: LazyLock<PathBuf> = LazyLock::new(|| {
        let xtask = env::var_os("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into());
        Path::new(&xtask).ancestors().nth(1).unwrap_or(Path::new(".")).into()
    });
    &ROOT
}

/// Cargo's target folder, where all that `xtask` builds goes too.
pub(crate) fn target() -> &'static Path {
    static TARGET: LazyLock<PathBuf> = LazyLock::new(|| {
        let chosen = env::var_os("CARGO_TARGET_DIR").and_then(|dir| std::path::absolute(dir).ok());
        chosen.unwrap_or_else(|| root().join("target"))
    });
    &TARGET
}

/// A cargo command for this workspace. `args` is split at spaces.
pub(crate) fn cargo(args: &str) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    command.current_dir(root()).env("CARGO_TARGET_DIR", target()).args(args.split_whitespace());
    // These variables describe xtask itself. If they were passed on, build scripts that watch them
    // would run again.
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"]
            .iter()
            .any(|own| name.to_string_lossy().starts_with(own))
        {
            command.env_remove(name);
        }
    }
    command
}

/// Makes clippy the compiler. This lints code that only this command's flags or target switch on,
/// which the `clippy` step never sees.
pub(crate) fn compile_with_clippy(cargo: &mut Command) -> &mut Command {
    cargo.env("RUSTC_WRAPPER", "clippy-driver").env("CLIPPY_ARGS", "-Dwarnings")
}

/// Builds one package by itself, so that no other's features leak into it, and returns its `file`.
pub(crate) fn build(package: &str, file: &str) -> Result<PathBuf> {
    shell::run(&mut cargo(&format!("build --release --package {package}")))?;
    Ok(target().join("release").join(file))
}

#[derive(Deserialize)]
pub(crate) struct Package {
    pub(crate) name: String,
    manifest_path: PathBuf,
    pub(crate) dependencies: Vec<Dependency>,
    pub(crate) features: serde_json::Map<String, serde_json::Value>,
    targets: Vec<Target>,
}

#[derive(Deserialize)]
struct Target {
    kind: Vec<String>,
    src_path: PathBuf,
}

#[derive(Deserialize)]
pub(crate) struct Dependency {
    /// `dev` or `build`; none for a normal dependency.
    pub(crate) kind: Option<String>,
    /// Its folder, if it is not from a registry.
    pub(crate) path: Option<PathBuf>,
}

impl Package {
    pub(crate) fn folder(&self) -> &Path {
        self.manifest_path.parent().unwrap_or(root())
    }

    /// The root source files of its library and its programs.
    pub(crate) fn root_files(&self) -> impl Iterator<Item = &Path> {
        let is_product = |kind: &String| kind == "bin" || kind.ends_with("lib");
        let targets = self.targets.iter().filter(move |it| it.kind.iter().any(is_product));
        targets.map(|target| &*target.src_path)
    }
}

pub(crate) fn packages() -> Result<Vec<Package>> {
    #[derive(Deserialize)]
    struct Metadata {
        packages: Vec<Package>,
    }
    let json = shell::output(&mut cargo("metadata --no-deps --format-version 1"))?;
    Ok(serde_json::from_str::<Metadata>(&json)?.packages)
}
