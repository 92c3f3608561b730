//! Our header and our symbols, beside MPICH's.

use std::collections::BTreeSet;
use std::fs;

use crate::bench;
use crate::bench::{Output, TESTS};

const PREFIX: &str = "$BYWAY/lib/byway/mpi";

/// Gives our names to the tools interface's opaque structs, and to its enumerations, which are ints.
const TOOLS_TYPES: &str =
    r"s/MPIR_T_(\w+)_s/MPI_T_\1_t/g; s/\bMPI_T_(cb_safety|source_order)\b/int/g";

/// What looks like a name of MPI's in a header, but is a field, a struct's tag or MPICH's own.
fn is_private(name: &str) -> bool {
    ["MPI_SOURCE", "MPI_TAG", "MPI_ERROR", "MPI_internal"].contains(&name)
        || name.starts_with("MPI_ABI_") && !name.ends_with("VERSION")
        || name.ends_with("_t")
        || name.starts_with("MPI_AINT_FMT_")
        || name.ends_with("_INVALID") && !name.contains("_ERR_")
}

/// Compares every name that one of MPICH's headers has with the same in ours.
fn assert_same(header: &str, flags: &str, library: &str) {
    let bench = bench(Some("mpich"));
    let compiler = format!("c++ -std=c++17 -DMPICH_SKIP_MPICXX {flags}");
    // QMPI is MPICH's own interface for profilers, and numbers the functions.
    let preprocess = format!(
        r#"cd "$MPI/include"; {compiler} -E -dD -P -I. {header} | sed '/^enum QMPI_/,/}}/d'"#
    );
    let Output(text) = bench.run("", &preprocess);
    // Of a macro, only the name counts. One with no value, or with parameters, is passed over.
    let words = text.lines().flat_map(|line| match line.strip_prefix("#define ") {
        Some(definition) => Vec::from_iter(definition.trim().split_once(' ').map(|it| it.0)),
        None => line.split(|it: char| !it.is_alphanumeric() && it != '_').collect::<Vec<_>>(),
    });
    let is_mpis = |word: &&str| word.starts_with("MPI_") || word.starts_with("PMPI_");
    let mut names: BTreeSet<_> =
        words.filter(is_mpis).filter(|it| !it.contains('(') && !is_private(it)).collect();
    // These tell which edition of the standard a library follows, and are no part of the interface.
    names.retain(|name| !["MPI_VERSION", "MPI_SUBVERSION"].contains(name));
    assert!(names.len() > 1500, "{names:?}");
    let line = |name: &&str| match name.contains(char::is_lowercase) {
        true => format!("DECLARED({name})\n"),
        false => format!("CONSTANT({name})\n"),
    };
    let lines: String = names.iter().map(line).collect();
    fs::write(bench.folder.path().join("names"), lines).unwrap();

    let script = format!(
        r#"describe() {{
            {compiler} -I. -I"$1/include" -DHEADER="<$2>" '{TESTS}/ecosystem/describe.cpp' \
                "{PREFIX}/lib/{library}" -Wl,-rpath,"{PREFIX}/lib" -o describe
            ./describe >described; sed -E '{TOOLS_TYPES}' described >$3
        }}
        describe "$MPI" {header} mpich; describe "{PREFIX}" mpi.h byway; diff mpich byway"#
    );
    bench.run("", &script);
}

#[test]
fn the_header_has_mpichs_constants_prototypes_and_structs() {
    assert_same("mpi.h", "", "libmpi.so.12");
}

#[test]
fn the_header_has_the_standards_constants_prototypes_and_structs() {
    assert_same("mpi_abi.h", "-DMPI_ABI", "libmpi_abi.so.1");
}

/// The names of MPI's and MPICH's that `nm` lists, with these options, in some files.
fn symbols(environment: Option<&str>, options: &str, files: &str) -> BTreeSet<String> {
    let script = format!("nm --dynamic --format just-symbols {options} {files}");
    let Output(text) = bench(environment).run("", &script);
    let is_mpis = |name: &&str| name.starts_with("MPI") || name.starts_with("PMPI");
    text.lines().filter(is_mpis).map(String::from).collect()
}

#[test]
fn every_symbol_that_the_programs_and_fortran_libraries_import_is_exported() {
    let ours = symbols(None, "--defined-only", &format!(r#""{PREFIX}/lib/libmpi.so.12""#));
    let debians = "/usr/bin/NPmpich2 /usr/bin/nwchem.mpich /usr/lib/*/libmpichfort.so.12 \
        /usr/lib/*/libmpichcxx.so.12 /usr/lib/*/libscalapack-mpich.so.2.2";
    let linked = r#"$(find "$MPI/lib" -type f -name '*.so*' ! -name 'libmpi[._]*' \
        -exec grep --files-with-matches libmpi.so.12 {} +)"#;
    let others = ["mpich", "petsc", "mpi4py"].map(|name| (Some(name), linked));
    for (environment, files) in others.into_iter().chain([(None, debians)]) {
        let imports = symbols(environment, "--undefined-only", files);
        assert!(imports.len() > 500, "{imports:?}");
        let theirs = symbols(environment, "--defined-only", files);
        let missing = Vec::from_iter(imports.difference(&ours).filter(|it| !theirs.contains(*it)));
        assert!(missing.is_empty(), "{missing:?}");
    }
}
