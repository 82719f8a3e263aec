//! The library can stand in for each of LLVM's, and the tests reach all of it.

use std::{collections::BTreeSet, path::Path, process::Command};

use anyhow::{Result, ensure};
use offramp_runner::Backend;
use offramp_soname::SONAMES;

use crate::cases::ProgramSet;
use crate::openmp::{Builder, Target};
use crate::toolchain::Clang;
use crate::{dist, shell, workspace};

const SIZE_LIMIT: u64 = 3 << 20;

/// The dynamic symbols at VERS1.0: those defined, or those imported.
pub(super) fn symbols(binary: &Path, defined: bool) -> Result<BTreeSet<String>> {
    let (which, suffix) =
        if defined { ("--defined-only", "@@VERS1.0") } else { ("--undefined-only", "@VERS1.0") };
    let listing = shell::output(Command::new("nm").args(["--dynamic", which]).arg(binary))?;
    Ok(listing
        .split_whitespace()
        .filter_map(|it| it.strip_suffix(suffix))
        .map(Into::into)
        .collect())
}

/// The values of the dynamic section's entries with this tag.
pub(super) fn dynamic_entries(binary: &Path, tag: &str) -> Result<Vec<String>> {
    let listing = shell::output(Command::new("objdump").arg("--private-headers").arg(binary))?;
    let values = listing.lines().filter_map(|line| line.trim().strip_prefix(tag));
    Ok(values.map(|value| value.trim().into()).collect())
}

pub(super) fn check(jobs: usize) -> Result<()> {
    let ours = dist::libraries()?;
    let mut faults = Vec::new();
    for soname in SONAMES {
        faults.extend(packaging_fault(&ours.join(soname))?.map(|it| format!("{soname} {it}")));
    }

    let mut untested = symbols(&ours.join(SONAMES[0]), true)?;
    for clang in Clang::available(&Clang::RELEASES)? {
        let theirs = clang.library("libomptarget.so")?;
        let soname = dynamic_entries(&theirs, "SONAME")?.concat();
        ensure!(SONAMES.contains(&&*soname), "we have no {soname}");
        let wanted = symbols(&theirs, true)?;
        let offered = symbols(&ours.join(&soname), true)?;
        ensure!(!wanted.is_empty(), "no export was found in {}", theirs.display());
        println!("{soname}: {} exports in LLVM's, {} in ours", wanted.len(), offered.len());
        faults.extend(wanted.difference(&offered).map(|name| format!("{soname} lacks {name}")));
        untested = &untested - &imported_by_tests(&clang, jobs)?;
    }
    for file in shell::files_under(&workspace::root().join("testing/programs"))? {
        for word in shell::read_text(&file)?.split(|c: char| c != '_' && !c.is_alphanumeric()) {
            untested.remove(word);
        }
    }
    faults.extend(untested.iter().map(|name| format!("nothing in testing/programs uses {name}")));
    ensure!(faults.is_empty(), "the exports fall short:\n  {}", faults.join("\n  "));
    Ok(())
}

fn packaging_fault(library: &Path) -> Result<Option<String>> {
    let soname = dynamic_entries(library, "SONAME")?;
    let size = library.metadata()?.len();
    Ok(if soname != [shell::file_name(library)] {
        Some(format!("has the SONAME {soname:?}"))
    } else if dynamic_entries(library, "NEEDED")?.iter().any(|name| name.contains("LLVM")) {
        Some("needs libLLVM".into())
    } else {
        (size >= SIZE_LIMIT).then(|| format!("has {size} bytes, which is not under {SIZE_LIMIT}"))
    })
}

/// What `clang` calls when it compiles the tests. These are the builds that the tests run.
fn imported_by_tests(clang: &Clang, jobs: usize) -> Result<BTreeSet<String>> {
    let builder = Builder::new("programs", clang, Target::Host)?;
    let mut sources = ProgramSet::tests()?.sources;
    sources.retain(|source| source.suits(clang.release, Backend::Host));
    builder.build_all(&sources, jobs);
    let mut imported = BTreeSet::new();
    for source in &sources {
        imported.extend(symbols(&builder.executable(source), false)?);
    }
    Ok(imported)
}
