//! Runs the tests of the crates that share memory between threads under the sanitizers.

use anyhow::Result;
use clap::ValueEnum;

use crate::toolchain::{Clang, rust};
use crate::{shell, workspace};

const PACKAGES: [&str; 4] = ["offramp-core", "offramp-omp", "offramp-rpc", "offramp-hal-host"];

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Run only this one
    sanitizer: Option<Sanitizer>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Sanitizer {
    /// AddressSanitizer
    Address,
    /// ThreadSanitizer
    Thread,
}

pub(crate) fn run(Arguments { sanitizer }: Arguments) -> Result<()> {
    Clang::main()?;
    for sanitizer in sanitizer.as_ref().map_or(Sanitizer::value_variants(), std::slice::from_ref) {
        let name = match sanitizer {
            Sanitizer::Address => "address",
            Sanitizer::Thread => "thread",
        };
        println!("\n== {name}");
        // With an explicit target, cargo does not apply the sanitizer's flags to build scripts.
        let mut test = workspace::cargo(
            "test --quiet --no-fail-fast --tests --all-features --target x86_64-unknown-linux-gnu",
        );
        test.args(PACKAGES.iter().flat_map(|package| ["--package", package]));
        test.env("CARGO_TARGET_DIR", workspace::target().join("sanitize").join(name));
        test.env("RUSTFLAGS", format!("-Zsanitizer={name}"));
        if let Sanitizer::Thread = sanitizer {
            // ThreadSanitizer reports false races in the standard library's locks and channels
            // unless that library is instrumented too.
            rust::enable_build_std(test.arg("-Zbuild-std"))?;
        }
        // Some tests leak on purpose, as the runtime does after a device fault. The mock device has
        // its own checks for leaks.
        test.env("ASAN_OPTIONS", "detect_leaks=0").env("PROPTEST_CASES", "32");
        shell::run(test.env("RUSTC_BOOTSTRAP", "1").env("CARGO_INCREMENTAL", "0"))?;
    }
    Ok(())
}
