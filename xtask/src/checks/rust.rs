//! The checks that cargo runs.

use anyhow::{Context, Result, ensure};

use crate::shell;
use crate::toolchain::{self, Clang, debian};
use crate::workspace::{self, cargo};

const NO_STD: [&str; 6] = [
    "offramp-core",
    "offramp-omp",
    "offramp-hal-cuda",
    "offramp-hal-amdgpu",
    "hsa-sys",
    "offramp-rpc",
];

pub(super) fn format() -> Result<()> {
    let standalone = ["rpc/device-example", "examples/rust/minimal", "examples/rust/backend"];
    standalone.into_iter().try_for_each(|folder| {
        shell::run(cargo("fmt --check").current_dir(workspace::root().join(folder)))
    })?;
    shell::run(&mut cargo("fmt --all --check"))
}

pub(super) fn clippy() -> Result<()> {
    set_up_for_tests()?;
    let all = "--workspace --all-targets --all-features";
    shell::run(&mut cargo(&format!("clippy --quiet --keep-going {all} -- --deny warnings")))
}

pub(super) fn doc() -> Result<()> {
    let mut doc = cargo("doc --quiet --keep-going --workspace --all-features --no-deps");
    shell::run(doc.env("RUSTDOCFLAGS", "--deny warnings"))
}

pub(super) fn unit_tests(names: &[String]) -> Result<()> {
    set_up_for_tests()?;
    shell::run(cargo("test --quiet --workspace --all-features --no-fail-fast --").args(names))
}

/// The crates' tests compile kernels, and check the HSA bindings against AMD's headers and library
/// and the RPC client against LLVM's server.
fn set_up_for_tests() -> Result<()> {
    // Clang 19 cannot limit the threads of an AMD kernel that is written in plain C.
    Clang::available(&[Clang::MAIN, 22])?;
    debian::install("libhsa-runtime-dev libllvmlibc-19-dev")
}

pub(super) fn loom() -> Result<()> {
    let mut models = 0;
    for package in workspace::packages()? {
        for file in shell::entries(&package.folder().join("tests"))? {
            let name = shell::file_name(&file);
            let Some(test) = name.strip_suffix(".rs").filter(|it| it.starts_with("loom")) else {
                continue;
            };
            // Other flags would make cargo rebuild everything in the usual folder, twice a run.
            let mut command = cargo(&format!("test --quiet --release -p {} --test", package.name));
            command
                .arg(test)
                .env("RUSTFLAGS", "--cfg loom")
                .env("CARGO_PROFILE_RELEASE_LTO", "off");
            command.env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "1");
            command.env("CARGO_PROFILE_RELEASE_DEBUG_ASSERTIONS", "true");
            command.env("CARGO_TARGET_DIR", workspace::target().join("loom"));
            shell::run(workspace::compile_with_clippy(&mut command))?;
            models += 1;
        }
    }
    ensure!(models > 0, "no crate has a tests/loom*.rs");
    Ok(())
}

/// Builds each no_std crate alone for bare metal, and again with `defmt` if it has that feature.
pub(crate) fn no_std() -> Result<()> {
    let packages = workspace::packages()?;
    for name in NO_STD {
        let package = packages.iter().find(|package| package.name == name);
        let package = package.with_context(|| format!("the workspace has no crate {name}"))?;
        let defmt = package.features.contains_key("defmt").then_some(" --features defmt");
        for features in [""].into_iter().chain(defmt) {
            let mut build =
                cargo(&format!("build --quiet --no-default-features -p {name}{features}"));
            build.env("CARGO_TARGET_DIR", workspace::target().join("no-std"));
            build.env("CARGO_PROFILE_DEV_DEBUG", "false");
            toolchain::rust::target_bare_metal(&mut build)?;
            shell::run(workspace::compile_with_clippy(&mut build))?;
            println!("built {name}{features} for {}", toolchain::rust::BARE_METAL);
        }
    }
    Ok(())
}
