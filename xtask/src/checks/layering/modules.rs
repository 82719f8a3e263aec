//! Reads a crate's source into a tree of modules, with the paths that each one names.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use proc_macro2::{Ident, TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, Expr, Item, ItemMod, Lit, Meta, UseTree};

/// The parts of a path: `["crate", "map", "Plan"]` for `crate::map::Plan`.
pub(super) type Segments = Vec<String>;

/// One module, without its test code. Modules refer to each other by index, and the root is 0.
#[derive(Default)]
pub(super) struct Module {
    pub(super) name: String,
    pub(super) parent: Option<usize>,
    pub(super) file: PathBuf,
    /// The names of the items that it defines.
    pub(super) items: BTreeSet<String>,
    /// The names that its `use` items bring in, and the path behind each.
    pub(super) imports: Vec<(String, Segments)>,
    /// The paths before the `*` of its glob imports.
    pub(super) globs: Vec<Segments>,
    /// Every path in its source, with the line's number.
    pub(super) paths: Vec<(Segments, usize)>,
}

/// Gives the text of a source file.
pub(super) type Read<'a> = &'a dyn Fn(&Path) -> Result<String>;

/// The modules of the crate whose root file is `root`.
pub(super) fn parse(root: &Path, read: Read) -> Result<Vec<Module>> {
    let modules = vec![Module { name: "crate".into(), file: root.into(), ..Module::default() }];
    let folder = root.with_file_name("");
    let mut parser = Parser { read, modules, current: 0, folder, result: Ok(()) };
    parser.parse_file(root)?;
    parser.result.map(|()| parser.modules)
}

struct Parser<'a> {
    read: Read<'a>,
    modules: Vec<Module>,
    current: usize,
    /// Where the files of the current module's children are.
    folder: PathBuf,
    /// Holds an error until the end, because `syn`'s visitor cannot return one.
    result: Result<()>,
}

impl Parser<'_> {
    fn module(&mut self) -> &mut Module {
        &mut self.modules[self.current]
    }

    fn parse_file(&mut self, file: &Path) -> Result<()> {
        let syntax = syn::parse_file(&(self.read)(file)?);
        let syntax = syntax.with_context(|| format!("cannot parse {}", file.display()))?;
        self.module().file = file.into();
        if !is_for_tests(&syntax.attrs) {
            syntax.items.iter().for_each(|item| self.visit_item(item));
        }
        Ok(())
    }

    /// Reads the body of the current module, which `item` declares.
    fn parse_body(&mut self, item: &ItemMod) -> Result<()> {
        if let Some((_, items)) = &item.content {
            items.iter().for_each(|item| self.visit_item(item));
            return Ok(());
        }
        if let Some(path) = path_attribute(&item.attrs) {
            let file = self.module().file.with_file_name(path);
            self.folder = file.with_file_name("");
            return self.parse_file(&file);
        }
        let flat = self.folder.with_extension("rs");
        let file = if (self.read)(&flat).is_ok() { flat } else { self.folder.join("mod.rs") };
        self.parse_file(&file)
    }

    fn add_path(&mut self, path: Segments, at: &Ident) {
        self.module().paths.push((path, at.span().start().line));
    }

    fn add_use(&mut self, mut path: Segments, tree: &UseTree) {
        let (last, name) = match tree {
            UseTree::Path(inner) => {
                path.push(inner.ident.to_string());
                return self.add_use(path, &inner.tree);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.add_use(path.clone(), tree));
            }
            UseTree::Glob(glob) => {
                let line = glob.star_token.spans[0].start().line;
                self.module().paths.push((path.clone(), line));
                return self.module().globs.push(path);
            }
            UseTree::Name(name) => (&name.ident, None),
            UseTree::Rename(rename) => (&rename.ident, Some(rename.rename.to_string())),
        };
        if last != "self" {
            path.push(last.to_string());
        }
        let name = name.or_else(|| path.last().cloned()).unwrap_or_default();
        self.module().imports.push((name, path.clone()));
        self.add_path(path, last);
    }

    /// Finds the paths in a macro's arguments or body, which `syn` leaves as tokens.
    fn add_paths_in(&mut self, tokens: TokenStream) {
        let tokens: Vec<_> = tokens.into_iter().collect();
        let mut rest = &tokens[..];
        while let [first, tail @ ..] = rest {
            rest = tail;
            match first {
                TokenTree::Group(group) => self.add_paths_in(group.stream()),
                TokenTree::Ident(start) => {
                    let mut path = vec![start.to_string()];
                    while let [a, b, TokenTree::Ident(next), tail @ ..] = rest
                        && [a, b].iter().all(|token| token.to_string() == ":")
                    {
                        path.push(next.to_string());
                        rest = tail;
                    }
                    self.add_path(path, start);
                }
                _ => {}
            }
        }
    }
}

impl Visit<'_> for Parser<'_> {
    fn visit_item(&mut self, item: &Item) {
        let (attributes, name) = match item {
            Item::Const(it) => (&it.attrs, Some(&it.ident)),
            Item::Enum(it) => (&it.attrs, Some(&it.ident)),
            Item::Fn(it) => (&it.attrs, Some(&it.sig.ident)),
            Item::Impl(it) => (&it.attrs, None),
            Item::Macro(it) => (&it.attrs, it.ident.as_ref()),
            Item::Mod(it) => (&it.attrs, None),
            Item::Static(it) => (&it.attrs, Some(&it.ident)),
            Item::Struct(it) => (&it.attrs, Some(&it.ident)),
            Item::Trait(it) => (&it.attrs, Some(&it.ident)),
            Item::Type(it) => (&it.attrs, Some(&it.ident)),
            Item::Union(it) => (&it.attrs, Some(&it.ident)),
            Item::Use(it) => (&it.attrs, None),
            _ => return visit::visit_item(self, item),
        };
        if !is_for_tests(attributes) {
            self.module().items.extend(name.map(Ident::to_string));
            visit::visit_item(self, item);
        }
    }

    fn visit_item_mod(&mut self, item: &ItemMod) {
        let parent = self.current;
        let name = item.ident.to_string();
        let outer_folder = self.folder.clone();
        self.folder.push(&name);
        let file = self.module().file.clone();
        self.current = self.modules.len();
        self.modules.push(Module { name, parent: Some(parent), file, ..Module::default() });
        if let Err(error) = self.parse_body(item) {
            self.result = Err(error);
        }
        self.current = parent;
        self.folder = outer_folder;
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_use(Segments::new(), &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if let (None, Some(first)) = (&path.leading_colon, path.segments.first()) {
            let segments = path.segments.iter().map(|segment| segment.ident.to_string());
            self.add_path(segments.collect(), &first.ident);
        }
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        self.add_paths_in(call.tokens.clone());
    }

    fn visit_attribute(&mut self, _: &Attribute) {}
}

/// Whether the attributes have `cfg(test)` or `cfg(all(test, ...))`.
fn is_for_tests(attributes: &[Attribute]) -> bool {
    let lists = attributes.iter().filter_map(|attribute| attribute.meta.require_list().ok());
    lists.filter(|list| list.path.is_ident("cfg")).any(|list| {
        let condition = list.tokens.to_string().replace(' ', "");
        condition == "test" || condition.starts_with("all(test,")
    })
}

/// The value of `#[path = "..."]`.
fn path_attribute(attributes: &[Attribute]) -> Option<String> {
    let attribute = attributes.iter().find(|attribute| attribute.path().is_ident("path"))?;
    let Meta::NameValue(pair) = &attribute.meta else { return None };
    let Expr::Lit(syn::ExprLit { lit: Lit::Str(text), .. }) = &pair.value else { return None };
    Some(text.value())
}
