//! Checks that modules import only downward. `cargo test -p byway-layers` runs it on the workspace.
//!
//! The *layers* of a module are its children, each with all that is inside it. The module's own
//! code counts as one more layer, apart from its re-exports. Modules that are compiled only for
//! tests are left out, since the product cannot import them.
//!
//! The check follows paths, and knows no types. So it misses a dependency that is never named, such
//! as a method call on a trait that only a glob has imported.

mod parse;
mod resolve;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use parse::{Kind, Modules};
use resolve::{Trail, follow};

/// The name under which a module's own code is reported.
const OWN_CODE: &str = "self";

/// The modules of one crate.
pub struct Crate(Modules);

/// Each pair of an importing and an imported layer, and the first place that shows it.
type Imports<'a> = BTreeMap<(&'a str, &'a str), &'a str>;

impl Crate {
    /// Reads the crate whose `lib.rs` or `main.rs` is `root`.
    ///
    /// # Panics
    /// If one of its files is missing, or is not Rust.
    pub fn read(root: &Path) -> Self {
        Self(parse::read_crate(root))
    }

    /// Describes each fault among the layers of `scope`, which is empty for the crate's root.
    ///
    /// A fault is an import that is part of a cycle, an import against `order`, or an inherent `impl`
    /// block for another layer's type. `order` lists layers from the lowest, and those that it leaves
    /// out lie below them all.
    ///
    /// # Panics
    /// If the crate has no such module.
    pub fn faults(&self, scope: &[&str], order: &[&str]) -> Vec<String> {
        assert!(self.0.keys().any(|path| path == scope), "there is no module {scope:?}");
        let (mut faults, mut imports) = (Vec::new(), Imports::new());
        for (path, module) in &self.0 {
            let Some(from) = layer_of(path, scope) else { continue };
            for mention in &module.mentions {
                if mention.kind == Kind::Reexport && from == OWN_CODE {
                    continue;
                }
                let Trail { modules, owner } = follow(&self.0, path, mention);
                let owner = owner.and_then(|owner| layer_of(owner, scope));
                // A path that only passes through the scope takes nothing from its own code.
                let passed = modules.iter().filter_map(|module| layer_of(module, scope));
                for to in passed.filter(|&to| to != OWN_CODE).chain(owner).filter(|&to| to != from)
                {
                    imports.entry((from, to)).or_insert(&mention.place);
                }
                if let Some(owner) = owner.filter(|&it| mention.kind == Kind::Impl && it != from) {
                    let (place, name) = (&mention.place, mention.path.join("::"));
                    faults.push(format!("{place}: `{from}` has an impl of `{owner}`'s `{name}`"));
                }
            }
        }
        let height = |layer| order.iter().position(|&listed| listed == layer);
        for (&(from, to), place) in &imports {
            if from != OWN_CODE && height(to) > height(from) {
                faults.push(format!("{place}: `{from}` imports `{to}`, which is above it"));
            } else if reaches(&imports, to, from) {
                faults.push(format!("{place}: `{from}` imports `{to}`, which leads back to it"));
            }
        }
        faults
    }
}

/// The layer of `scope` that holds a module, unless the module is outside `scope`.
fn layer_of<'a>(module: &'a [String], scope: &[&str]) -> Option<&'a str> {
    let (outer, inner) = module.split_at_checked(scope.len())?;
    (outer == scope).then(|| inner.first().map_or(OWN_CODE, String::as_str))
}

fn reaches(imports: &Imports, start: &str, goal: &str) -> bool {
    let (mut seen, mut next) = (BTreeSet::new(), vec![start]);
    while let Some(layer) = next.pop() {
        if seen.insert(layer) {
            next.extend(imports.keys().filter(|&&(from, _)| from == layer).map(|&(_, to)| to));
        }
    }
    seen.contains(goal)
}
