//! The header's constants.

/// The Rust for a line such as `#define MPI_SUM ((MPI_Op)BYWAY_ABI(0x58000003, 0x21))`.
pub fn item(line: &str, is_standard: bool) -> Option<String> {
    let (name, definition) = line.strip_prefix("#define ")?.split_once(' ')?;
    let cast = definition.strip_prefix("((").and_then(|it| it.split_once(')'));
    let (kind, values) = cast.unwrap_or(("int", definition));
    let mut values = values.trim_start_matches("BYWAY_ABI").trim_matches(['(', ')']).split(", ");
    let value = if is_standard { values.last() } else { values.next() }?;
    let (kind, value) = match kind {
        _ if name.starts_with("MPI_T_") => return None,
        "int" => ("c_int", value.into()),
        "MPI_Offset" => (kind, value.into()),
        _ if kind.ends_with('*') => ("usize", format!("({value}_isize).cast_unsigned()")),
        _ => (kind, format!("{kind}::new({value})")),
    };
    Some(format!("pub const {name}: {kind} = {value};\n"))
}
