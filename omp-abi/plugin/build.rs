//! Gives the plugin LLVM's symbol version. It has no SONAME, because it is installed under several
//! file names.

fn main() {
    let folder = std::env::var("CARGO_MANIFEST_DIR").expect("cargo sets this");
    println!("cargo::rerun-if-changed=versions.map");
    println!("cargo::rustc-cdylib-link-arg=-Wl,--version-script={folder}/versions.map");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
