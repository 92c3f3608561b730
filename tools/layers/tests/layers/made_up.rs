//! The check itself, on small crates whose faults are known.

use std::fs;

use byway_layers::Crate;

/// The faults of a crate whose first file is its root.
fn faults(files: &[(&str, &str)], scope: &[&str], order: &[&str]) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let faults = Crate::read(&folder.path().join(files[0].0)).faults(scope, order);
    let prefix = format!("{}/", folder.path().display());
    faults.iter().map(|fault| fault.replace(&prefix, "")).collect()
}

/// The faults of a crate in which `high` imports `low`, and `low` has this text.
fn faults_of_low(text: &str) -> Vec<String> {
    let root = "mod high; mod low; mod other;
        pub use high::{High, High as Renamed, inner::*};
        pub use other::Other;";
    let high = "use crate::low::Low; pub struct High; pub fn run() {}
        pub mod inner { pub struct Globbed; flags! { pub struct Flags: u8 {} } }";
    let low = format!("{text} pub struct Low;");
    let other = "pub struct Other;";
    let files = [("lib.rs", root), ("high/mod.rs", high), ("low.rs", &low), ("other.rs", other)];
    faults(&files, &[], &[])
}

#[test]
fn a_cycle_is_found_however_its_import_is_spelt() {
    let cycle = [
        "high/mod.rs:1: `high` imports `low`, which leads back to it",
        "low.rs:1: `low` imports `high`, which leads back to it",
    ];
    for text in [
        "use crate::high;",
        "use crate::{other, high::{self as h}};",
        "use crate::{Other, high::inner::Globbed};",
        "use crate::high::*;",
        "pub use super::high::High;",
        "mod deep { use super::super::High; }",
        "use crate::Renamed;",
        "use crate::Globbed;",
        "use crate::Flags;",
        "use crate::*; fn f(_: Vec<High>) {}",
        "use crate::*; fn f() { high::run() }",
        "use crate::*; mod deep { use super::*; const X: Globbed = Globbed; }",
        "fn f() { crate::high::run() }",
        "fn f() { use crate::High; }",
        "fn f() { assert!(matches!(x, 0..crate::High::MAX)) }",
        "macro_rules! m { () => { use $crate::{Other, high::run}; } }",
        "#[derive(Error)] #[error(\"{}\", crate::High)] struct E;",
        "#[cfg(not(test))] mod deep { use crate::High; }",
        "#[cfg(any(test, unix))] mod deep { use crate::High; }",
    ] {
        assert_eq!(faults_of_low(text), cycle, "{text}");
    }
}

#[test]
fn what_only_looks_like_an_import_is_let_through() {
    for text in [
        "use crate::Other;",
        "use crate::*; fn f(high: Other) { g(high); m!(high, x.High) }",
        "use crate::*; use foreign::High; fn f(_: High) {}",
        "use crate::*; struct High; impl High {}",
        "use foreign::high; fn f() { high::run(); ::high::run() }",
        "/// See [`crate::High`].\nconst TEXT: &str = \"crate::High\";",
        "impl From<u8> for crate::Other {}",
        "#[cfg(test)] mod tests { use crate::High; }",
        "#[cfg(any(test, feature = \"testing\"))] mod fuzz { use crate::High; }",
    ] {
        assert_eq!(faults_of_low(text), [""; 0], "{text}");
    }
}

#[test]
fn an_inherent_impl_must_be_in_its_types_layer() {
    let fault = "low.rs:1: `low` has an impl of `other`'s `Other`";
    assert_eq!(faults_of_low("use crate::Other; impl<T> Other<T> {}"), [fault]);
    assert_eq!(faults_of_low("mod deep { impl super::Low {} }"), [""; 0]);
}

#[test]
fn a_long_cycle_is_reported_without_the_imports_that_lead_into_it() {
    let root = "mod a { use crate::b; }\nmod b { use crate::c; }\nmod c { use crate::a; }
        mod d { use crate::a; }";
    let cycle = [
        "lib.rs:1: `a` imports `b`, which leads back to it",
        "lib.rs:2: `b` imports `c`, which leads back to it",
        "lib.rs:3: `c` imports `a`, which leads back to it",
    ];
    assert_eq!(faults(&[("lib.rs", root)], &[], &[]), cycle);
}

#[test]
fn an_import_against_the_order_is_a_fault_even_without_a_cycle() {
    let root = "mod leaf { use crate::top; }\nmod low { use crate::top; }\nmod top {}
        mod middle { use crate::{leaf, low}; }";
    let upward = [
        "lib.rs:1: `leaf` imports `top`, which is above it",
        "lib.rs:2: `low` imports `top`, which is above it",
    ];
    assert_eq!(faults(&[("lib.rs", root)], &[], &["low", "middle", "top"]), upward);
}

#[test]
fn an_inner_module_has_layers_of_its_own_and_its_own_code_is_one() {
    let files = [
        ("lib.rs", "mod outer;"),
        ("outer.rs", "mod part; pub struct Whole(part::Part);"),
        ("outer/part.rs", "pub struct Part; impl super::Whole {}"),
    ];
    let expected = [
        "outer/part.rs:1: `part` has an impl of `self`'s `super::Whole`",
        "outer/part.rs:1: `part` imports `self`, which leads back to it",
        "outer.rs:1: `self` imports `part`, which leads back to it",
    ];
    assert_eq!(faults(&files, &["outer"], &[]), expected);
    assert_eq!(faults(&files, &[], &[]), [""; 0]);
}
