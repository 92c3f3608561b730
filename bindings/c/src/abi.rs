//! Checks that the header and this crate agree on every constant, struct and function.

use std::collections::BTreeSet;
use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use crate::constants::{OTHERS, RESULTS};
use crate::{
    access, arguments, collectives, endpoint, messages, peers, requests, transfers, windows,
};

const HEADER: &str = include_str!("../include/byway.h");

/// The header without its comments.
fn declarations() -> String {
    HEADER.split("/*").map(|part| part.split_once("*/").map_or(part, |it| it.1)).collect()
}

fn words(text: &str) -> impl DoubleEndedIterator<Item = &str> {
    text.split(|it: char| !it.is_alphanumeric() && it != '_').filter(|it| !it.is_empty())
}

/// Has the C compiler check declarations against the header.
fn compile(source: &str) {
    let mut cc = Command::new("cc");
    cc.args(["-fsyntax-only", "-Werror", "-x", "c", "-"]).stdin(Stdio::piped());
    let mut cc = cc.spawn().unwrap();
    write!(cc.stdin.take().unwrap(), "{HEADER}{source}").unwrap();
    assert!(cc.wait().unwrap().success());
}

fn assertion(expression: &str, value: impl std::fmt::Display) -> String {
    let message = format!("{expression} is {value} in Rust");
    format!("_Static_assert((int64_t){expression} == {value}, \"{message}\");\n")
}

#[test]
fn the_constants_agree() {
    let ours = Vec::from_iter(
        RESULTS.iter().chain(OTHERS).map(|(name, value)| (name.to_str().unwrap(), value)),
    );
    compile(&String::from_iter(ours.iter().map(|&(name, &value)| assertion(name, value as i64))));

    let header = declarations();
    let theirs = words(&header).filter(|word| word.starts_with("BYWAY_"));
    let only_in_c = BTreeSet::from_iter(theirs.filter(|name| ours.iter().all(|it| it.0 != *name)));
    let macros = ["ANY_TAG", "FOREVER", "H", "MILLISECONDS", "PAGING", "SECONDS"];
    assert!(only_in_c.iter().map(|name| &name[6..]).eq(macros), "{only_in_c:?}");
}

/// The assertions that each struct has our size and offsets. The pattern makes each list complete.
macro_rules! layouts {
    ($($name:ident = $module:ident::$type:ident { $($field:ident),* })*) => {
        [$({
            let name = stringify!($name);
            let _ = |$module::$type { $($field: _),* }: $module::$type| ();
            assertion(&format!("sizeof({name})"), size_of::<$module::$type>())
                $(+ &assertion(
                    &format!("offsetof({name}, {})", stringify!($field).replace("r#", "")),
                    offset_of!($module::$type, $field),
                ))*
        }),*]
    };
}

#[test]
fn the_structs_agree() {
    let structs = layouts! {
        byway_level = arguments::Level { count, stride }
        byway_layout = arguments::Layout { block, depth, levels }
        byway_options = endpoint::OpenOptions { size, flags, defaults, settings, secret }
        byway_event = peers::Event { kind, result, peer, missed, message }
        byway_status = requests::Status { peer, tag, len, data, has_data }
        byway_completion = requests::Completion { request, context, status, message, result }
        byway_send_options = messages::SendOptions { size, flags, data, layout, after }
        byway_recv_options = messages::RecvOptions { size, ignore, layout, after }
        byway_collective = collectives::Descriptor {
            size, kind, root, input, input_len, input_layout, input_counts, input_displacements,
            output, output_len, output_layout, output_counts, output_displacements,
            r#type, op, element_size, scalar, combine, context, after
        }
        byway_window_options = windows::WindowOptions { size, flags, numa_node, after }
        byway_key = windows::Key { bytes, len, id }
        byway_access_options = access::AccessOptions { size, local, remote, scalar, old, after }
        byway_paging = transfers::Paging { offset, stride, page }
        byway_range = transfers::Range { local_offset, remote_offset, len }
        byway_part = transfers::Part { local, remote, pages }
        byway_notification = transfers::Notification { tag, data, len }
    };
    compile(
        &(structs.concat() + &assertion("sizeof(byway_address)", size_of::<peers::AddressBytes>())),
    );
    let in_header =
        HEADER.lines().filter(|it| it.starts_with("typedef struct") && it.ends_with('{'));
    assert_eq!(in_header.count(), structs.len() + 1);
}

/// A function's name, and then how its result and each of its parameters, by name, are passed.
type Signature = Vec<String>;

/// How a value of a type of either language is passed.
fn class(kind: &str) -> &'static str {
    match kind.trim().trim_start_matches("const ") {
        kind if kind.contains(['*', '<']) => "pointer",
        "Order" | "byway_stream" => "pointer",
        "" | "void" => "nothing",
        "c_int" | "int" | "byway_type" | "byway_op" => "i32",
        "c_uint" | "u32" | "unsigned" | "uint32_t" => "u32",
        "Timeout" | "i64" | "byway_timeout" | "int64_t" => "i64",
        "usize" | "u64" | "size_t" | "uint64_t" | "byway_peer" | "byway_request" => "u64",
        other => panic!("`{other}` is not a known type"),
    }
}

fn signature<'a>(
    (name, result): (&str, &str),
    parameters: &'a str,
    split: impl Fn(&'a str) -> (&'a str, &'a str),
) -> Signature {
    let parameters = parameters.split(',').map(str::trim).filter(|it| !["", "void"].contains(it));
    let parameters = parameters.map(split).map(|(name, kind)| format!("{name}: {}", class(kind)));
    [name.into(), class(result).into()].into_iter().chain(parameters).collect()
}

/// The name at the end of a C declaration, and the type before it.
fn declared(text: &str) -> (&str, &str) {
    let name = words(text).next_back().unwrap();
    (name, text.strip_suffix(name).unwrap())
}

#[test]
fn the_functions_agree() {
    let header = declarations();
    let header = Vec::from_iter(header.lines().filter(|it| !it.starts_with('#'))).join("\n");
    let statements = header.split(';').filter(|it| !it.contains("(*"));
    let theirs = BTreeSet::from_iter(statements.filter_map(|statement| {
        let (head, parameters) = statement.strip_suffix(')')?.split_once('(')?;
        Some(signature(declared(head), parameters, declared))
    }));

    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src")).unwrap();
    let files = files.map(|it| it.unwrap().path()).filter(|path| !path.ends_with("abi.rs"));
    let source = String::from_iter(files.map(|path| std::fs::read_to_string(path).unwrap()));
    let source = source.replace("r#", "");
    let ours = BTreeSet::from_iter(source.split("#[unsafe(no_mangle)]").skip(1).map(|item| {
        let function = item.split_once("extern \"C\" fn ").unwrap().1;
        let (name, rest) = function.split_once('{').unwrap().0.split_once('(').unwrap();
        let (parameters, result) = rest.split_once(')').unwrap();
        signature((name, &result.replace("->", "")), parameters, |it| it.split_once(':').unwrap())
    }));
    assert!(ours.len() > 60);
    assert_eq!(Vec::from_iter(ours.symmetric_difference(&theirs)), Vec::<&Signature>::new());
}
