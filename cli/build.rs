//! Builds the shared libraries so that the command can embed them. `cargo install` needs this,
//! because it keeps nothing but the executable.
//!
//! It takes extra cargo runs, so it is done only in release builds with the `embed` feature. Other
//! builds embed empty files.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::{env, fs, process::Command};

fn variable(name: &str) -> PathBuf {
    env::var_os(name).unwrap_or_else(|| panic!("cargo sets {name}")).into()
}

/// Builds one library under `out` and returns its bytes. Cargo is told to run this script again
/// when any of the library's sources changes.
fn build(package: &str, file: &str, out: &Path) -> Vec<u8> {
    let workspace = variable("CARGO_MANIFEST_DIR").join("..");
    let status = Command::new(variable("CARGO"))
        .args(["build", "--release", "--package", package, "--target"])
        .arg(variable("TARGET"))
        .arg("--target-dir")
        .arg(out)
        .env("CARGO_BUILD_BUILD_DIR", out)
        .env("CARGO_PROFILE_RELEASE_STRIP", "true")
        .current_dir(&workspace)
        .status()
        .expect("cargo starts");
    assert!(status.success(), "{package} did not build");

    let library = out.join(variable("TARGET")).join("release").join(file);
    let rule = fs::read_to_string(library.with_extension("d")).expect("cargo lists the sources");
    let sources = rule.trim_end().replace("\\ ", "\0");
    for source in sources.split(' ').skip(1) {
        println!("cargo::rerun-if-changed={}", source.replace('\0', " "));
    }
    println!("cargo::rerun-if-changed=../Cargo.lock");
    fs::read(library).expect("cargo wrote the library")
}

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let out = variable("OUT_DIR");
    let embed = cfg!(feature = "embed") && variable("PROFILE") == Path::new("release");
    let mut hasher = DefaultHasher::new();
    for (package, file) in
        [("offramp-libomptarget", "libomptarget.so"), ("offramp-preload", "libofframp_preload.so")]
    {
        let library = if embed { build(package, file, &out) } else { Vec::new() };
        hasher.write(&library);
        fs::write(out.join(file), library).expect("OUT_DIR is writable");
    }
    println!("cargo::rustc-env=EMBEDDED_HASH={:016x}", hasher.finish());
}
