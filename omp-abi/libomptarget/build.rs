//! Gives the library LLVM's name and symbol version.

fn main() {
    let folder = std::env::var("CARGO_MANIFEST_DIR").expect("cargo sets this");
    println!("cargo::rerun-if-changed=versions.map");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libomptarget.so.19.1");
    println!("cargo::rustc-cdylib-link-arg=-Wl,--version-script={folder}/versions.map");
    // The library's threads, and the drivers that it starts, keep running after a `dlclose`. So it
    // must never be unloaded.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
