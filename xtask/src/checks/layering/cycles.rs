//! Finds import cycles between the modules of one crate.
//!
//! A module and its own children may import each other. So only siblings are compared, and what a
//! module's descendants import counts as imported by that module.

use std::collections::{BTreeMap, BTreeSet};
use std::iter;

use super::modules::{Module, Segments};

/// Ends the search for a name that is defined in terms of itself, as in `use spin::spin`.
const MAX_REEXPORTS: usize = 8;
/// How many imports are listed for each pair of modules in a cycle.
const IMPORTS_SHOWN: usize = 3;

/// For each pair of siblings, the names that the first imports from the second, and where.
type Imports = BTreeMap<(usize, usize), BTreeMap<String, String>>;

/// Describes each group of siblings that import each other, directly or not.
pub(super) fn find(modules: &[Module]) -> Vec<String> {
    let tree = Tree(modules);
    let imports = tree.imports();
    let reachable: Vec<_> = (0..modules.len()).map(|it| reachable_from(it, &imports)).collect();
    let cycle_of = |module: usize| -> Vec<usize> {
        reachable[module].iter().copied().filter(|&it| reachable[it].contains(&module)).collect()
    };
    let cycles: BTreeSet<_> = (0..modules.len()).map(cycle_of).collect();
    cycles.iter().filter(|it| !it.is_empty()).map(|cycle| tree.describe(cycle, &imports)).collect()
}

fn reachable_from(start: usize, imports: &Imports) -> BTreeSet<usize> {
    let mut found = BTreeSet::new();
    let mut pending = vec![start];
    while let Some(module) = pending.pop() {
        let imported = imports.keys().filter(|pair| pair.0 == module).map(|pair| pair.1);
        pending.extend(imported.filter(|&it| found.insert(it)));
    }
    found
}

struct Tree<'a>(&'a [Module]);

impl Tree<'_> {
    /// The module itself, its parent, and so on up to the root.
    fn ancestors(&self, module: usize) -> impl Iterator<Item = usize> {
        iter::successors(Some(module), |&it| self.0[it].parent)
    }

    /// The module that one segment of a path leads to from `at`, if it names a module.
    fn step(&self, at: usize, segment: &str) -> Option<usize> {
        match segment {
            "crate" => Some(0),
            "self" => Some(at),
            "super" => self.0[at].parent,
            _ => self.0.iter().position(|it| it.parent == Some(at) && it.name == segment),
        }
    }

    fn imports(&self) -> Imports {
        let mut imports = Imports::new();
        for (user, module) in self.0.iter().enumerate() {
            for (path, line) in &module.paths {
                let Some(used) = self.resolve(user, user, path, 0) else { continue };
                // A module's name with no `::` after it is a variable or a function.
                if matches!(&path[..], [word] if *word == self.0[used].name) {
                    continue;
                }
                let is_sibling =
                    |&it: &usize| it != used && self.0[it].parent == self.0[used].parent;
                let Some(sibling) = self.ancestors(user).find(is_sibling) else { continue };
                let place = format!("{}:{line}", module.file.display());
                let names = imports.entry((sibling, used)).or_default();
                // `Plan::new` says nothing more once `Plan` is listed.
                if !module.imports.iter().any(|(name, _)| *name == path[0]) || names.is_empty() {
                    names.entry(path.join("::")).or_insert(place);
                }
            }
        }
        imports
    }

    /// Follows `path` from the module `start`, through the re-exports of `user`'s ancestors.
    /// Returns the first module on the way that is no ancestor of `user`, or else the last one.
    /// A path into another crate, or to a local variable, gives `None`.
    fn resolve(&self, user: usize, start: usize, path: &[String], depth: usize) -> Option<usize> {
        let [name, rest @ ..] = path else { return Some(start) };
        if !self.ancestors(user).any(|it| it == start) {
            return Some(start);
        }
        let module = &self.0[start];
        if let Some(next) = self.step(start, name) {
            return self.resolve(user, next, rest, depth);
        }
        if module.items.contains(name) {
            return Some(start);
        }
        if depth == MAX_REEXPORTS {
            return None;
        }
        let follow = |prefix: &Segments, rest: &[String]| {
            self.resolve(user, start, &[prefix, rest].concat(), depth + 1)
        };
        if let Some((_, imported)) = module.imports.iter().find(|import| import.0 == *name) {
            return follow(imported, rest);
        }
        module.globs.iter().find_map(|glob| {
            let source = glob.iter().try_fold(start, |at, name| self.step(at, name))?;
            // A glob from a module further away brings in only the names that that module has.
            self.resolve(source, source, path, depth + 1).and_then(|_| follow(glob, path))
        })
    }

    fn describe(&self, cycle: &[usize], imports: &Imports) -> String {
        let name = |module: usize| &*self.0[module].name;
        let mut parent: Vec<_> = self.ancestors(cycle[0]).skip(1).map(name).collect();
        parent.reverse();
        let members: Vec<_> = cycle.iter().copied().map(name).collect();
        let mut text = format!("{}::{{{}}}", parent.join("::"), members.join(", "));
        for (&(user, used), names) in imports {
            if !cycle.contains(&user) || !cycle.contains(&used) {
                continue;
            }
            text += &format!("\n    {} imports {}", name(user), name(used));
            for (path, place) in names.iter().take(IMPORTS_SHOWN) {
                text += &format!("\n      {place}: {path}");
            }
            if names.len() > IMPORTS_SHOWN {
                text += &format!("\n      and {} more", names.len() - IMPORTS_SHOWN);
            }
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use anyhow::Context;

    use super::super::modules;

    fn cycles_in_files(files: &[(&str, &str)]) -> Vec<String> {
        let read = |path: &Path| {
            let file = files.iter().find(|file| Path::new(file.0) == path);
            file.map(|file| file.1.to_owned()).context("no such file")
        };
        super::find(&modules::parse(Path::new(files[0].0), &read).unwrap())
    }

    /// The first line of each report, which names the modules.
    fn cycles(source: &str) -> Vec<String> {
        let reports = cycles_in_files(&[("lib.rs", source)]);
        reports.iter().filter_map(|report| report.lines().next()).map(String::from).collect()
    }

    /// Whether `b`, which imports `a`, is imported by an `a` that has this body.
    fn closes_cycle(root: &str, body: &str) -> bool {
        let b = "mod b { use crate::a::A; pub struct B; pub mod inner { pub struct Inner; } }";
        let found = cycles(&format!("{root} mod a {{ pub struct A; {body} }} {b}"));
        assert!(found.is_empty() || found == ["crate::{a, b}"], "{found:?}");
        !found.is_empty()
    }

    #[test]
    fn a_report_names_the_modules_and_the_imports() {
        let reports = cycles_in_files(&[
            ("src/lib.rs", "mod map;"),
            ("src/map/mod.rs", "mod plan; mod table;\n#[path = \"other.rs\"] mod copies;"),
            ("src/map/plan.rs", "mod step;"),
            ("src/map/plan/step.rs", "\nuse crate::map::table::Table;"),
            ("src/map/table.rs", "use super::copies::Copies;\nfn f() { Copies::new(); }"),
            ("src/map/other.rs", "fn f(_: super::plan::Plan) {}"),
        ]);
        let expected = "crate::map::{plan, table, copies}
    plan imports table
      src/map/plan/step.rs:2: crate::map::table::Table
    table imports copies
      src/map/table.rs:1: super::copies::Copies
    copies imports plan
      src/map/other.rs:1: super::plan::Plan";
        assert_eq!(reports, [expected]);
    }

    #[test]
    fn every_way_of_naming_a_sibling_counts() {
        for body in [
            "use crate::b::B;",
            "use crate::{b::{self as other}};",
            "use super::b::*;",
            "fn f() { use crate::b::inner::Inner; }",
            "fn f() -> Option<crate::b::B> { None }",
            "fn f() { assert!(matches!(x, [super::b::B])); }",
            "macro_rules! m { () => { $crate::b::B }; }",
            "mod child { use super::super::b::B; }",
            "use crate as root; fn f(_: root::b::B) {}",
            "#[cfg(any(feature = \"std\", test))] use crate::b::B;",
        ] {
            assert!(closes_cycle("", body), "{body}");
        }
    }

    #[test]
    fn a_name_that_the_parent_reexports_belongs_to_its_own_module() {
        assert!(closes_cycle("pub use b::B;", "use crate::B;"));
        assert!(closes_cycle("pub use self::b::inner::Inner as C;", "fn f(_: super::C) {}"));
        assert!(closes_cycle("pub use b::*;", "use crate::B;"));
        assert!(closes_cycle("use b::B;", "use super::*; fn f(_: B) {}"));
        assert!(!closes_cycle("pub use b::*; struct Own;", "use crate::Own;"));
        assert!(!closes_cycle(
            "pub use b::B; use std::fmt;",
            "use super::*; fn f(b: fmt::Error) { b }"
        ));
    }

    #[test]
    fn tests_comments_and_other_crates_do_not_count() {
        for body in [
            "#[cfg(test)] mod tests { use crate::b::B; }",
            "#[cfg(all(test, not(loom)))] mod in_a_missing_file;",
            "/// See [`crate::b::B`].\nfn f() {}",
            "use other::b::B; use spin::spin; fn f(b: u8) { spin(b, ::b::B); }",
        ] {
            assert!(!closes_cycle("", body), "{body}");
        }
    }

    #[test]
    fn a_module_and_its_children_may_import_each_other() {
        let child = "mod value { use super::Settings; pub struct Value; }";
        let source = format!("mod settings {{ use value::Value; pub struct Settings; {child} }}");
        assert_eq!(cycles(&source), [""; 0]);
    }

    #[test]
    fn separate_cycles_are_reported_apart_and_without_bystanders() {
        let source = "mod a { use crate::{b, c}; } mod b { use crate::a; }
            mod c { use crate::d; } mod d { use crate::c; } mod e { use crate::a; }";
        assert_eq!(cycles(source), ["crate::{a, b}", "crate::{c, d}"]);
    }
}
