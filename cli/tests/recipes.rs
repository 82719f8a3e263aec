//! The package recipes, which repeat facts from `Cargo.toml`.

const CONDA: &str = include_str!("../../packaging/conda/recipe.yaml");
const CONDA_VARIANTS: &str = include_str!("../../packaging/conda/variants.yaml");
const SPACK: &str = include_str!("../../packaging/spack_repo/offramp/packages/offramp/package.py");

#[test]
fn the_recipes_name_this_version_and_its_rust() {
    let (version, rust) = (env!("CARGO_PKG_VERSION"), env!("CARGO_PKG_RUST_VERSION"));
    assert!(CONDA.contains(&format!("  version: {version}\n")));
    assert!(CONDA_VARIANTS.contains(&format!("rust_compiler_version: [\"{rust}\"]")));
    assert!(SPACK.contains(&format!("\"rust@{rust}:\"")));
}
