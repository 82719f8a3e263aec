//! The Rust examples, which use offramp's crates with no OpenMP.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use offramp_runner::suite::{Case, Expect, Suite};
use offramp_runner::{Backend, Launch};

use super::{Arguments, require_success};
use crate::workspace::{self, cargo};
use crate::{drivers, shell};

/// The example with no `std` stays under this, stripped.
const MINIMAL_LIMIT: usize = 200 << 10;

pub(super) fn check(arguments: &Arguments) -> Result<()> {
    let standin = drivers::cuda_standin()?;
    let on_standin = |program| Launch {
        library_path: vec![standin.clone()],
        simulated: true,
        ..Launch::new(program, Backend::Cuda, None)
    };
    let on_host = |program| Launch::new(program, Backend::Host, None);

    let saxpy = workspace::build("offramp-example-saxpy", "offramp-example-saxpy")?;
    shell::run(&mut cargo("build --quiet --package offramp-rpc --example threads"))?;
    let rpc = workspace::target().join("debug/examples/threads");
    let cases = vec![
        case("saxpy", on_standin(saxpy), Expect::PrintsOk),
        case("minimal", on_standin(minimal()?), Expect::PrintsOk),
        case("rpc", on_host(rpc), Expect::NeverSkips),
        case("backend", on_host(build_standalone("backend", false)?), Expect::NeverSkips),
    ];
    require_success(Suite { cases }.run(workspace::target(), &arguments.options)?)?;

    for name in ["minimal", "backend"] {
        shell::run(standalone_cargo(name, "clippy --quiet").args(["--", "--deny", "warnings"]))?;
    }
    Ok(())
}

pub(crate) fn case(name: &str, launch: Launch, expect: Expect) -> Case {
    Case {
        name: name.into(),
        variant: "Rust example".into(),
        launch,
        expect,
        gpu: None,
        runs_alone: false,
    }
}

/// Builds the example that has no `std`, and holds it to its size.
pub(crate) fn minimal() -> Result<PathBuf> {
    let program = build_standalone("minimal", true)?;
    let size = shell::stripped(&program)?.len();
    println!("the minimal example has {} KiB stripped", size >> 10);
    ensure!(size < MINIMAL_LIMIT, "that is over its {} KiB", MINIMAL_LIMIT >> 10);
    Ok(program)
}

fn folder(name: &str) -> PathBuf {
    workspace::root().join("examples/rust").join(name)
}

fn target() -> PathBuf {
    workspace::target().join("examples")
}

/// A cargo command for an example that is a workspace of its own.
fn standalone_cargo(name: &str, args: &str) -> Command {
    let mut command = cargo(args);
    command.current_dir(folder(name)).env("CARGO_TARGET_DIR", target());
    command
}

fn build_standalone(name: &str, release: bool) -> Result<PathBuf> {
    // Cargo keeps the versions that it finds there, and drops the rest.
    shell::copy(&workspace::root().join("Cargo.lock"), &folder(name).join("Cargo.lock"))?;
    shell::run(standalone_cargo(name, "build --quiet").args(release.then_some("--release")))?;
    let profile = if release { "release" } else { "debug" };
    Ok(target().join(profile).join(format!("offramp-example-{name}")))
}
