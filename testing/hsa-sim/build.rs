//! Gives the library ROCr's SONAME and symbol version.

fn main() {
    let folder = std::env::var("CARGO_MANIFEST_DIR").expect("cargo names the package's folder");
    println!("cargo:rerun-if-changed=exports.map");
    for argument in [
        "-Wl,-soname,libhsa-runtime64.so.1",
        // The simulator's threads and exit hook outlive any `dlclose`.
        "-Wl,-z,nodelete",
        &format!("-Wl,--version-script={folder}/exports.map"),
    ] {
        println!("cargo:rustc-cdylib-link-arg={argument}");
    }
}
