//! The manual's list of what is left out, which must be the table's.

const MANUAL: &str = include_str!("../../../../docs/mpi.md");
const TABLE: &str = include_str!("../../include/byway_mpi/functions.h");

/// The standard's functions that have this kind of line.
fn functions(kind: &str) -> Vec<&str> {
    let lines = TABLE.lines().filter_map(|line| line.strip_prefix(kind));
    lines.filter_map(|line| line.split([',', ')']).nth(1)).map(str::trim).collect()
}

/// A pattern may have one `*`, and covers the variant for large counts too.
fn covers(pattern: &str, name: &str) -> bool {
    match pattern.split_once('*') {
        Some((start, end)) => name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => matches!(name.strip_prefix(pattern), Some("" | "_c")),
    }
}

#[test]
fn the_manual_lists_exactly_what_is_left_out() {
    let (_, section) = MANUAL.split_once("## What is left out").unwrap();
    let section = section.lines().take_while(|line| !line.starts_with('#'));
    let rows = section.filter(|line| line.starts_with('|'));
    let patterns = Vec::from_iter(rows.flat_map(|row| row.split('`').skip(1).step_by(2)));
    let is_listed = |name: &&str| patterns.iter().any(|pattern| covers(pattern, name));
    let (left_out, mut present) = (functions("BYWAY_LEFT_OUT("), functions("BYWAY_CALL("));

    let unlisted = Vec::from_iter(left_out.iter().filter(|name| !is_listed(name)));
    assert!(unlisted.is_empty(), "the manual does not list {unlisted:?}");
    // Even the null handle of a family that is left out can be converted.
    let converts =
        |name: &str| ["_c2f", "_f2c", "_toint", "_fromint"].iter().any(|it| name.ends_with(it));
    present.retain(|name| is_listed(name) && !converts(name));
    assert!(present.is_empty(), "the manual lists {present:?}, which the library has");
    for pattern in patterns {
        assert!(left_out.iter().any(|name| covers(pattern, name)), "no function is {pattern}");
    }
}
