//! The crates' public items and their signatures are those on record, so that none changes by
//! accident.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{shell, workspace};

const RECORD: &str = "testing/surface.txt";
const CRATES: [&str; 9] = [
    "hsa_sys",
    "offramp_conformance",
    "offramp_core",
    "offramp_hal_amdgpu",
    "offramp_hal_cuda",
    "offramp_hal_host",
    "offramp_omp",
    "offramp_omp_abi",
    "offramp_rpc",
];

/// The version of rustdoc's JSON that our release of `public-api` reads, and a release of Rust that
/// writes it. The format is unstable, so the two constants and that dependency change together.
const JSON_FORMAT: u64 = 57;
const RUST_RELEASE: &str = "1.95";

/// Only an unstable rustdoc writes JSON. Setting the variable for all of cargo would make some
/// dependencies' build scripts run again, and everything above them be rebuilt.
const UNSTABLE_RUSTDOC: &str = "#!/bin/sh\nRUSTC_BOOTSTRAP=1 exec rustdoc \"$@\"\n";

pub(super) fn check() -> Result<()> {
    let current = list()?;
    let record = shell::read_text(&workspace::root().join(RECORD))?;
    let changes = changes(&record, &current);
    ensure!(
        changes.is_empty(),
        "the public surface has changed:{changes}\nWhat was released must stay. If the change is \
         meant, run `cargo xtask surface` to rewrite {RECORD}"
    );
    println!("{} public items are as on record", current.lines().count());
    Ok(())
}

/// Replaces the record by what the crates have now.
pub(crate) fn rewrite_record() -> Result<()> {
    shell::write(&workspace::root().join(RECORD), list()?)?;
    println!("Wrote {RECORD}");
    Ok(())
}

/// The lines that only `old` has, and then those that only `new` has.
fn changes(old: &str, new: &str) -> String {
    let [old, new] = [old, new].map(|text| text.lines().collect::<BTreeSet<_>>());
    let removed = old.difference(&new).map(|line| format!("\n  - {line}"));
    let added = new.difference(&old).map(|line| format!("\n  + {line}"));
    removed.chain(added).collect()
}

/// A line for each public item of the crates.
fn list() -> Result<String> {
    let rustdoc = workspace::target().join("unstable-rustdoc");
    shell::write_executable(&rustdoc, UNSTABLE_RUSTDOC)?;
    // The same packages and features as in the `doc` step, whose dependencies it can then reuse.
    let mut doc = workspace::cargo("doc --quiet --workspace --lib --all-features --no-deps");
    doc.env("RUSTDOC", rustdoc).env("RUSTDOCFLAGS", "-Zunstable-options --output-format=json");
    shell::run(&mut doc)?;
    CRATES.iter().map(|name| items(&workspace::target().join(format!("doc/{name}.json")))).collect()
}

/// A line for each item in one crate's rustdoc JSON, without the impls that the compiler supplies.
fn items(file: &Path) -> Result<String> {
    let json: Value = serde_json::from_slice(&shell::read(file)?)?;
    let format = &json["format_version"];
    ensure!(
        *format == JSON_FORMAT,
        "this toolchain's rustdoc writes JSON format {format}, and the check reads only format \
         {JSON_FORMAT}. Run it with Rust {RUST_RELEASE} (`cargo +{RUST_RELEASE} xtask ...`), or \
         leave it out with `--skip surface`"
    );
    let api = public_api::Builder::from_rustdoc_json(file)
        .omit_blanket_impls(true)
        .omit_auto_trait_impls(true)
        .omit_auto_derived_impls(true)
        .build()
        .with_context(|| format!("cannot read {}", file.display()))?;
    let line = |item: &public_api::PublicItem| {
        // A trait's method that loses its default breaks the implementors, so that is recorded too.
        let function = &json["index"][item.id().0.to_string()]["inner"]["function"];
        let note = if function["has_body"] == false { " // required" } else { "" };
        format!("{item}{note}\n")
    };
    Ok(api.items().map(line).collect())
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    fn items_of(source: &str) -> Result<String> {
        let folder = tempfile::tempdir()?;
        shell::write(&folder.path().join("demo.rs"), source)?;
        let mut rustdoc = Command::new("rustdoc");
        rustdoc.args(["-Zunstable-options", "--output-format=json", "--out-dir=.", "demo.rs"]);
        shell::output(rustdoc.env("RUSTC_BOOTSTRAP", "1").current_dir(&folder))?;
        items(&folder.path().join("demo.json"))
    }

    #[test]
    fn a_changed_signature_or_a_lost_default_is_a_change_and_a_hidden_item_is_not() {
        let old = items_of("pub fn f(_: u8) {} pub trait T { fn g() {} }");
        // Another toolchain is for the `surface` step to report.
        if old.as_ref().is_err_and(|error| error.to_string().contains("JSON format")) {
            return;
        }
        let new =
            items_of("pub fn f(_: u16) {} pub trait T { fn g(); } #[doc(hidden)] pub struct S;");
        let expected = "
  - pub fn demo::T::g()
  - pub fn demo::f(u8)
  + pub fn demo::T::g() // required
  + pub fn demo::f(u16)";
        assert_eq!(changes(&old.unwrap(), &new.unwrap()), expected);
    }

    #[test]
    fn another_json_format_is_refused_with_a_remedy() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, r#"{"format_version": 1}"#).unwrap();
        assert!(items(file.path()).unwrap_err().to_string().contains("cargo +1."));
    }
}
