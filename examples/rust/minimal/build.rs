//! Links with `no_unwinding.ld`.

fn main() {
    println!("cargo::rustc-link-arg=-T{}/no_unwinding.ld", env!("CARGO_MANIFEST_DIR"));
}
