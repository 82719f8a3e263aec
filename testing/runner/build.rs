//! Compiles the guard library. The runner embeds it, so that a bundle needs only the runner's
//! executable.

use std::{env, path::Path, process::Command};

fn main() {
    println!("cargo::rerun-if-changed=guard.c");
    println!("cargo::rerun-if-changed=guard.map");
    let out = env::var_os("OUT_DIR").expect("cargo sets OUT_DIR");
    let status = Command::new("cc")
        .args(["-O2", "-Wall", "-shared", "-fPIC", "-s", "guard.c", "-ldl"])
        .args(["-Wl,--version-script=guard.map", "-o"])
        .arg(Path::new(&out).join("guard.so"))
        .status()
        .expect("a C compiler named cc is on PATH");
    assert!(status.success(), "guard.c did not compile");
}
