//! Turns the header's two tables into Rust, for the binary interface of the package that is being built.

mod constants;
mod functions;

use std::path::Path;
use std::{env, fs};

/// The lines of a table that apply to one binary interface.
fn lines(table: &str, is_standard: bool) -> impl Iterator<Item = &str> {
    let mut applies = true;
    table.lines().filter(move |&line| {
        match line {
            "#ifdef MPI_ABI" => applies = is_standard,
            "#ifndef MPI_ABI" => applies = !is_standard,
            "#endif" => applies = true,
            _ => {}
        }
        applies
    })
}

fn main() {
    let is_standard = env!("CARGO_PKG_NAME") == "byway-mpi-abi";
    let constants = lines(include_str!("../include/byway_mpi/constants.h"), is_standard);
    let functions = lines(include_str!("../include/byway_mpi/functions.h"), is_standard);
    let folder = env::var_os("OUT_DIR").expect("Cargo names a folder");
    let write = |name, text: String| {
        fs::write(Path::new(&folder).join(name), text).expect("Cargo's folder can be written")
    };
    write("constants.rs", constants.filter_map(|it| constants::item(it, is_standard)).collect());
    write("exports.rs", functions::entry_points(functions));

    // The tables are part of this program, so Cargo runs it again when they change.
    println!("cargo::rerun-if-changed=Cargo.toml");
    println!("cargo::rustc-check-cfg=cfg(standard_abi)");
    if is_standard {
        println!("cargo::rustc-cfg=standard_abi");
    }
    let soname = if is_standard { "libmpi_abi.so.1" } else { "libmpi.so.12" };
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,{soname}");
    // A program may `dlclose` the library while a progress thread still runs its code.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
