//! Compiles the kernels, which the suite embeds so as to run where there is no compiler.

use std::path::{Path, PathBuf};
use std::{env, fs, process::Command};

const SOURCE: &str = "kernels/kernels.c";

fn variable(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok()
}

fn compile(compiler: &str, flags: &str, to: &Path) -> bool {
    let mut command = Command::new(compiler);
    command.args(flags.split(' ')).args(["-O2", SOURCE, "-o"]).arg(to);
    command.output().is_ok_and(|output| output.status.success())
}

/// One code object for each processor and version, by the first clang that can build them all.
fn code_objects(out: &Path) -> Option<Vec<PathBuf>> {
    let processors = variable("CONFORMANCE_AMD_ARCHS").unwrap_or("gfx90a,gfx942".into());
    let chosen = variable("CONFORMANCE_CLANG");
    let usual = ["clang-19", "clang-20", "clang-21", "clang-22", "clang"];
    chosen.as_deref().into_iter().chain(usual).find_map(|clang| {
        let wanted =
            processors.split(',').flat_map(|name| [5, 4, 6].map(|version| (name, version)));
        let build = |(processor, version)| {
            let file = out.join(format!("{processor}-v{version}.so"));
            let flags = format!(
                "--target=amdgcn-amd-amdhsa -mcpu={processor} -nogpulib -nostdlib \
                 -mcode-object-version={version} -DCODE_OBJECT={version}"
            );
            compile(clang, &flags, &file).then_some(file)
        };
        wanted.map(build).collect()
    })
}

fn main() {
    println!("cargo::rerun-if-changed=kernels");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let host = out.join("host.so");
    // When cross-compiling, the linker is the C compiler for the target.
    let cc = variable("RUSTC_LINKER").unwrap_or("cc".into());
    assert!(compile(&cc, "-shared -fPIC", &host), "{cc} did not compile {SOURCE}");
    let ptx = fs::canonicalize("kernels/kernels.ptx").expect("the PTX is in the package");
    let amd = code_objects(&out).unwrap_or_else(|| {
        // A path that never exists makes cargo try again, so a clang installed later is found.
        println!("cargo::rerun-if-changed={}", out.join("clang-was-missing").display());
        Vec::new()
    });
    let files = [host, ptx].into_iter().chain(amd);
    let list: Vec<_> = files.map(|file| format!("include_bytes!({file:?})")).collect();
    fs::write(out.join("images.rs"), format!("&[{}]", list.join(", "))).expect("OUT_DIR is ours");
}
