//! Compiles the witness library, which the runner embeds so as to be one file.

use std::{env, path::Path, process::Command};

fn main() {
    println!("cargo::rerun-if-changed=witness.c");
    println!("cargo::rerun-if-changed=witness.map");
    let out = env::var_os("OUT_DIR").expect("cargo sets OUT_DIR");
    let status = Command::new("cc")
        .args(["-O2", "-Wall", "-shared", "-fPIC", "-s", "witness.c", "-ldl"])
        .args(["-Wl,--version-script=witness.map", "-o"])
        .arg(Path::new(&out).join("witness.so"))
        .status()
        .expect("a C compiler named cc is on PATH");
    assert!(status.success(), "witness.c did not compile");
}
