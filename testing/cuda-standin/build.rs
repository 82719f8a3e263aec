//! Gives the library the real driver's name.

fn main() {
    // Never unloaded, because stream threads outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
