//! Reads what each module defines, what it imports, and every path that it mentions.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use proc_macro2::{Span, TokenStream, TokenTree};
use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Expr, Item, Lit, Meta, Token, UseTree, Visibility};

#[derive(Default)]
pub struct Module {
    /// The items that it defines, other than modules.
    pub items: BTreeSet<String>,
    /// The path behind each name that it imports.
    pub imports: BTreeMap<String, Vec<String>>,
    /// The paths from which it imports everything.
    pub globs: Vec<Vec<String>>,
    pub mentions: Vec<Mention>,
}

/// A path as the source spells it.
pub struct Mention {
    pub path: Vec<String>,
    pub kind: Kind,
    /// The file and the line.
    pub place: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Code,
    Import,
    Reexport,
    /// The type of an inherent `impl` block.
    Impl,
}

/// The modules of one crate, by their paths from its root.
pub type Modules = BTreeMap<Vec<String>, Module>;

pub fn read_crate(root: &Path) -> Modules {
    let mut modules = Modules::new();
    read_file(root, root.with_file_name(""), Vec::new(), &mut modules);
    modules
}

fn read_file(file: &Path, folder: PathBuf, path: Vec<String>, modules: &mut Modules) {
    let name = file.display();
    let text = std::fs::read_to_string(file).unwrap_or_else(|error| panic!("{name}: {error}"));
    let syntax = syn::parse_file(&text).unwrap_or_else(|error| panic!("{name}: {error}"));
    Reader { file, folder, path, module: Module::default(), modules }.read(&syntax.items);
}

/// Fills in one module, and starts another reader for each of its children.
struct Reader<'a> {
    file: &'a Path,
    /// Where the children's files are.
    folder: PathBuf,
    path: Vec<String>,
    module: Module,
    modules: &'a mut Modules,
}

impl Reader<'_> {
    fn read(mut self, items: &[Item]) {
        items.iter().for_each(|item| self.visit_item(item));
        self.modules.insert(self.path, self.module);
    }

    fn mention(&mut self, path: Vec<String>, kind: Kind, span: Span) {
        let place = format!("{}:{}", self.file.display(), span.start().line);
        self.module.mentions.push(Mention { path, kind, place });
    }

    fn mention_path(&mut self, path: &syn::Path, kind: Kind) {
        // A path that starts with `::` names another crate.
        if let (None, Some(first)) = (&path.leading_colon, path.segments.first()) {
            let names = path.segments.iter().map(|segment| segment.ident.to_string());
            self.mention(names.collect(), kind, first.ident.span());
        }
    }

    fn read_use(&mut self, tree: &UseTree, mut path: Vec<String>, kind: Kind) {
        let (name, alias) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.read_use(&step.tree, path, kind);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.read_use(tree, path.clone(), kind));
            }
            UseTree::Glob(glob) => {
                self.module.globs.push(path.clone());
                return self.mention(path, kind, glob.star_token.span);
            }
            UseTree::Name(name) => (&name.ident, None),
            UseTree::Rename(rename) => (&rename.ident, Some(rename.rename.to_string())),
        };
        if name != "self" {
            path.push(name.to_string());
        }
        self.module.imports.extend(alias.or(path.last().cloned()).map(|it| (it, path.clone())));
        self.mention(path, kind, name.span());
    }

    /// A macro's body has no grammar, so this takes whatever is spelt like a path or a definition.
    fn read_tokens(&mut self, tokens: TokenStream, prefix: &[String]) {
        let tokens: Vec<_> = tokens.into_iter().collect();
        let mut path = Vec::new();
        for (index, token) in tokens.iter().enumerate() {
            let before = &tokens[..index];
            let continues = matches!(before, [.., TokenTree::Ident(_), a, b]
                if is_mark(a, ':') && is_mark(b, ':'));
            match token {
                TokenTree::Group(group) => {
                    self.read_tokens(group.stream(), if continues { &path } else { &[] });
                }
                TokenTree::Ident(name) => {
                    if !continues {
                        path = prefix.to_vec();
                    }
                    path.push(name.to_string());
                    match before {
                        [.., TokenTree::Ident(word)] if word == "struct" || word == "enum" => {
                            self.module.items.insert(name.to_string());
                        }
                        // A field or a method follows one dot, and the end of a range follows two.
                        [.., a, b] if is_mark(b, '.') && !is_mark(a, '.') => {}
                        _ => self.mention(path.clone(), Kind::Code, name.span()),
                    }
                }
                _ => {}
            }
        }
    }
}

impl Visit<'_> for Reader<'_> {
    fn visit_item(&mut self, item: &Item) {
        let name = match item {
            Item::Const(item) => Some(&item.ident),
            Item::Enum(item) => Some(&item.ident),
            Item::Fn(item) => Some(&item.sig.ident),
            Item::Macro(item) => item.ident.as_ref(),
            Item::Static(item) => Some(&item.ident),
            Item::Struct(item) => Some(&item.ident),
            Item::Trait(item) => Some(&item.ident),
            Item::Type(item) => Some(&item.ident),
            Item::Union(item) => Some(&item.ident),
            _ => None,
        };
        self.module.items.extend(name.map(ToString::to_string));
        visit::visit_item(self, item);
    }

    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        if item.attrs.iter().any(|it| it.path().is_ident("cfg") && is_test_only(&it.meta)) {
            return;
        }
        let name = item.ident.to_string();
        let (folder, path) = (self.folder.join(&name), [&self.path[..], &[name]].concat());
        if let Some((_, items)) = &item.content {
            let (file, module, modules) = (self.file, Module::default(), &mut *self.modules);
            Reader { file, folder, path, module, modules }.read(items);
        } else {
            let flat = folder.with_extension("rs");
            let file = if flat.exists() { flat } else { folder.join("mod.rs") };
            read_file(&file, folder, path, self.modules);
        }
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        let is_private = matches!(item.vis, Visibility::Inherited);
        let kind = if is_private { Kind::Import } else { Kind::Reexport };
        self.read_use(&item.tree, Vec::new(), kind);
    }

    fn visit_item_impl(&mut self, item: &syn::ItemImpl) {
        if let (None, syn::Type::Path(target)) = (&item.trait_, &*item.self_ty) {
            self.mention_path(&target.path, Kind::Impl);
        }
        visit::visit_item_impl(self, item);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.mention_path(path, Kind::Code);
        visit::visit_path(self, path);
    }

    fn visit_token_stream(&mut self, tokens: &TokenStream) {
        self.read_tokens(tokens.clone(), &[]);
    }

    /// The path in `pub(in path)` imports nothing.
    fn visit_visibility(&mut self, _: &Visibility) {}
}

fn is_mark(token: &TokenTree, mark: char) -> bool {
    matches!(token, TokenTree::Punct(found) if found.as_char() == mark)
}

/// Whether a `cfg` condition holds only in tests, or with the feature `testing`.
fn is_test_only(condition: &Meta) -> bool {
    match condition {
        Meta::Path(word) => word.is_ident("test"),
        Meta::NameValue(feature) => matches!(&feature.value,
            Expr::Lit(syn::ExprLit { lit: Lit::Str(name), .. }) if name.value() == "testing"),
        Meta::List(list) => {
            let parts = list.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated);
            let parts = parts.unwrap_or_default();
            if list.path.is_ident("any") {
                parts.iter().all(is_test_only)
            } else {
                !list.path.is_ident("not") && parts.iter().any(is_test_only)
            }
        }
    }
}
