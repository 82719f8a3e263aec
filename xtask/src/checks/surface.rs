//! The crates' public names are those on record, so that none comes or goes by accident.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, ensure};

use super::rust;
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

pub(super) fn check() -> Result<()> {
    rust::doc()?;
    let mut lines = BTreeSet::new();
    for name in CRATES {
        lines.extend(items(&workspace::target().join("doc").join(name), name)?);
    }
    let record = shell::read_text(&workspace::root().join(RECORD))?;
    let recorded: BTreeSet<String> = record.lines().map(String::from).collect();
    let changes = (recorded.difference(&lines).map(|line| format!("\n  - {line}")))
        .chain(lines.difference(&recorded).map(|line| format!("\n  + {line}")));
    let changes: String = changes.collect();

    let draft = workspace::target().join("surface.txt");
    shell::write(&draft, lines.iter().map(|line| format!("{line}\n")).collect::<String>())?;
    ensure!(
        changes.is_empty(),
        "the public surface has changed:{changes}\nWhat was released must stay. To publish what is \
         new, copy {} to {RECORD}",
        draft.display()
    );
    println!("{} public items are as on record", lines.len());
    Ok(())
}

/// A line for each item in a crate's rustdoc: its path, its kind and its members.
fn items(folder: &Path, name: &str) -> Result<Vec<String>> {
    let index = shell::read_text(&folder.join("all.html"))?;
    let mut lines = Vec::new();
    for page in attributes(&index, "href").filter(|page| !page.starts_with("..")) {
        let (module, file) = page.rsplit_once('/').unwrap_or(("", page));
        let [kind, item, "html"] = file.split('.').collect::<Vec<_>>()[..] else { continue };
        let path = [name].into_iter().chain(module.split_terminator('/')).chain([item]);
        let mut words = vec![path.collect::<Vec<_>>().join("::"), kind.into()];
        words.extend(members(&shell::read_text(&folder.join(page))?));
        lines.push(words.join(" "));
    }
    Ok(lines)
}

/// The fields, variants, constants and own methods on an item's page. A required method gets a `!`,
/// since a trait may not gain one.
fn members(page: &str) -> BTreeSet<String> {
    let is_borrowed =
        |id: &str| id.ends_with("-implementations") || id.starts_with("deref-methods");
    let own = attributes(page, "id")
        .take_while(|id| !is_borrowed(id) && !matches!(*id, "implementors" | "foreign-impls"));
    own.filter_map(|id| match id.split('.').collect::<Vec<_>>()[..] {
        ["tymethod", name] => Some(format!("{name}!")),
        ["method" | "structfield" | "variant" | "associatedconstant" | "associatedtype", name] => {
            Some(name.into())
        }
        _ => None,
    })
    .collect()
}

fn attributes<'a>(page: &'a str, name: &str) -> impl Iterator<Item = &'a str> {
    let opening = format!(" {name}=\"");
    let values: Vec<&str> = page.split(&opening).skip(1).collect();
    values.into_iter().filter_map(|rest| rest.split('"').next())
}
