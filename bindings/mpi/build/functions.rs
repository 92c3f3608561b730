//! The library's entry points.
//!
//! `MPI_Comm_rank` and `PMPI_Comm_rank` each convert their arguments with `FromC`, and give them to `calls::comm_rank`.
//! A variant for large counts shares the function of its plain form, if it has as many parameters.

use std::collections::HashMap;

/// The kinds of object that have error handlers. A call raises its errors on the first that it is given.
const SUBJECTS: [&str; 3] = ["MPI_Comm", "MPI_Win", "MPI_File"];

/// These try their function in `shortcuts` first.
const SHORTCUTS: [&str; 8] = [
    "MPI_Fetch_and_op",
    "MPI_Compare_and_swap",
    "MPI_Put",
    "MPI_Get",
    "MPI_Send",
    "MPI_Isend",
    "MPI_Recv",
    "MPI_Irecv",
];

struct Parameter<'a> {
    name: &'a str,
    /// The type, less its qualifier, stars and brackets.
    base: &'a str,
    rust: String,
}

impl<'a> Parameter<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let (base, declarator) = text.trim_start_matches("const ").split_once(' ')?;
        let name = declarator.trim_start_matches('*').split('[').next()?;
        let mut depth = declarator.matches(['*', '[']).count();
        let mut rust = match base {
            "int" | "char" | "void" => format!("c_{base}"),
            _ => base.to_owned(),
        };
        if base.contains("_function") {
            (rust, depth) = (format!("Option<{base}>"), depth.saturating_sub(1));
        } else if declarator.ends_with("[3]") {
            (rust, depth) = (format!("[{rust}; 3]"), depth.saturating_sub(1));
        }
        let pointer = if text.starts_with("const ") { "*const " } else { "*mut " };
        Some(Self { name, base, rust: pointer.repeat(depth) + &rust })
    }

    /// An expression for the object on which errors are raised, if this is one. A pointer to a handle counts only in
    /// first place, as when an object is freed.
    fn subject(&self, is_first: bool) -> Option<String> {
        let (name, is_subject) = (self.name, SUBJECTS.contains(&self.base));
        match self.rust == self.base {
            true => is_subject.then(|| format!("r#{name}")),
            false => (is_subject && is_first).then(|| format!("Subject::behind(r#{name})")),
        }
    }
}

/// One line of the table.
struct Function<'a> {
    is_left_out: bool,
    result: &'a str,
    name: &'a str,
    parameters: Vec<Parameter<'a>>,
}

impl<'a> Function<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (kind, fields) = line.strip_prefix("BYWAY_")?.strip_suffix(')')?.split_once('(')?;
        let mut fields = fields.split(", ");
        let result = match if kind == "EXTENSION" { "int" } else { fields.next()? } {
            "int" => "c_int",
            "double" => "f64",
            "void" => "()",
            other => other,
        };
        let name = fields.next()?;
        let parameters = fields.filter_map(Parameter::parse).collect();
        Some(Self { is_left_out: kind != "CALL", result, name, parameters })
    }

    fn subject(&self) -> String {
        let first = self.parameters.iter().enumerate().find_map(|(at, it)| it.subject(at == 0));
        match first {
            _ if matches!(self.name, "MPI_File_open" | "MPI_File_delete") => "MPI_FILE_NULL".into(),
            Some(subject) => subject,
            None => "Subject::None".into(),
        }
    }

    /// A list that has some form of each parameter's name.
    fn arguments(&self, form: fn(&str) -> String) -> String {
        Vec::from_iter(self.parameters.iter().map(|it| form(it.name))).join(", ")
    }

    /// The body of its entry points, which call `implementation`.
    fn body(&self, implementation: &str) -> String {
        let (name, subject) = (self.name, self.subject());
        // These give a value, and cannot fail.
        let is_plain =
            self.result != "c_int" || name.ends_with("_toint") || name.starts_with("MPIX_Query_");
        if self.is_left_out {
            format!("left_out({name:?}, Subject::from({subject}))")
        } else if is_plain {
            format!("calls::{implementation}({})", self.arguments(|it| format!("r#{it}")))
        } else {
            let arguments = self.arguments(|it| format!("FromC::from_c(r#{it}, &{it:?})?"));
            let call = format!("calls::{implementation}({arguments})");
            let in_full = format!("run({name:?}, {subject}, #[inline(always)] || {call})");
            if !SHORTCUTS.contains(&name) {
                return in_full;
            }
            let (signature, raw) = (self.signature(), self.arguments(|it| format!("r#{it}")));
            format!(
                "#[inline(never)] unsafe extern \"C\" fn in_full{signature} {{ unsafe {{ {in_full} }} }}
                match shortcuts::{implementation}({raw}) {{ Some(code) => code, None => in_full({raw}) }}"
            )
        }
    }

    /// Its parameters. One that is left out reads none but the subject, and needs no types for the rest.
    fn signature(&self) -> String {
        let parameters = self.parameters.iter().enumerate().map(|(at, it)| {
            let is_read = !self.is_left_out || it.subject(at == 0).is_some();
            format!("r#{}: {}", it.name, if is_read { &it.rust } else { "usize" })
        });
        let result = if self.is_left_out { "c_int" } else { self.result };
        format!("({}) -> {result}", Vec::from_iter(parameters).join(", "))
    }
}

pub fn entry_points<'a>(table: impl Iterator<Item = &'a str>) -> String {
    let functions = Vec::from_iter(table.filter_map(Function::parse));
    let arities: HashMap<_, _> =
        functions.iter().map(|it| (it.name, it.parameters.len())).collect();
    let mut code = String::new();
    for function in &functions {
        let name = function.name;
        let plain = name.strip_suffix("_c").or(name.strip_suffix("_x"));
        let plain = plain.filter(|it| arities.get(it) == Some(&function.parameters.len()));
        // This one's types do not tell its function which form was called, and the datatype must remember that.
        let plain = plain.filter(|&it| it != "MPI_Type_create_resized");
        let implementation = plain.unwrap_or(name).trim_start_matches("MPI_").to_lowercase();
        let (signature, body) = (function.signature(), function.body(&implementation));
        // A jump to the other name halves what there is to compile. Only a shortcut is worth a copy, which the optimiser merges.
        let jump = format!("P{name}({})", function.arguments(|it| format!("r#{it}")));
        for (prefix, body) in
            [("P", &body), ("", if SHORTCUTS.contains(&name) { &body } else { &jump })]
        {
            code += &format!(
                "#[unsafe(no_mangle)]\n\
                 unsafe extern \"C\" fn {prefix}{name}{signature} {{\n    unsafe {{ {body} }}\n}}\n"
            );
        }
    }
    code
}
