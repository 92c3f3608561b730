//! Follows a path through modules, imports and globs, to where its item is defined.

use crate::parse::{Kind, Mention, Modules};

type ModulePath<'a> = &'a [String];

/// Where a path leads.
pub struct Trail<'a> {
    /// Every module of the crate that it names on the way.
    pub modules: Vec<ModulePath<'a>>,
    /// The module that defines the item, unless the path names a module or leaves the crate.
    pub owner: Option<ModulePath<'a>>,
}

#[derive(Clone, Copy)]
enum Found<'a> {
    Module(ModulePath<'a>),
    ItemOf(ModulePath<'a>),
    Foreign,
}

/// Follows a path that the module `from` mentions.
pub fn follow<'a>(krate: &'a Modules, from: ModulePath<'a>, mention: &'a Mention) -> Trail<'a> {
    let mut search = Search { krate, modules: Vec::new(), open: Vec::new() };
    let owner = match search.walk(from, &mention.path, false) {
        Found::ItemOf(owner) => Some(owner),
        // In code, a lone name is never a module. It is a variable that is spelt like one.
        Found::Module(_) if mention.kind == Kind::Code && mention.path.len() == 1 => {
            return Trail { modules: Vec::new(), owner: None };
        }
        Found::Module(_) | Found::Foreign => None,
    };
    Trail { modules: search.modules, owner }
}

struct Search<'a> {
    krate: &'a Modules,
    modules: Vec<ModulePath<'a>>,
    /// The look-ups under way. Imports and globs may lead back to one of them.
    open: Vec<(ModulePath<'a>, &'a str)>,
}

impl<'a> Search<'a> {
    /// A module and a function may share a name, and `wants_module` says which a path ends in.
    fn walk(
        &mut self,
        mut at: ModulePath<'a>,
        path: &'a [String],
        wants_module: bool,
    ) -> Found<'a> {
        for (index, name) in path.iter().enumerate() {
            at = match name.as_str() {
                "crate" => &[],
                "self" => at,
                "super" => &at[..at.len().saturating_sub(1)],
                name => match self.look_up(at, name, wants_module || index + 1 < path.len()) {
                    Some(Found::Module(module)) => module,
                    other => return other.unwrap_or(Found::Foreign),
                },
            };
            self.modules.push(at);
        }
        Found::Module(at)
    }

    fn look_up(
        &mut self,
        at: ModulePath<'a>,
        name: &'a str,
        wants_module: bool,
    ) -> Option<Found<'a>> {
        if self.open.contains(&(at, name)) {
            return None;
        }
        let module = &self.krate[at];
        let child = self.krate.get_key_value(&[at, &[name.into()]].concat());
        let child = child.map(|(path, _)| Found::Module(path));
        self.open.push((at, name));
        let found = child
            .filter(|_| wants_module)
            .or_else(|| module.items.contains(name).then_some(Found::ItemOf(at)))
            .or_else(|| module.imports.get(name).map(|path| self.walk(at, path, wants_module)))
            .or(child)
            .or_else(|| {
                module.globs.iter().find_map(|it| self.through(at, it, name, wants_module))
            });
        self.open.pop();
        found
    }

    /// Looks for a name behind a glob. A glob that lacks it leaves no trace in the trail.
    fn through(
        &mut self,
        at: ModulePath<'a>,
        glob: &'a [String],
        name: &'a str,
        wants_module: bool,
    ) -> Option<Found<'a>> {
        let passed = self.modules.len();
        let found = match self.walk(at, glob, true) {
            Found::Module(module) => self.look_up(module, name, wants_module),
            Found::ItemOf(_) | Found::Foreign => None,
        };
        if found.is_none() {
            self.modules.truncate(passed);
        }
        found
    }
}
