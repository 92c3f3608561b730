//! Generates libfabric's types and constants from its headers. Nothing of it is linked.

use bindgen::callbacks::{IntKind, ParseCallbacks};

/// Flags are tested against 64-bit words, whatever their own size.
#[derive(Debug)]
struct WideFlags;

impl ParseCallbacks for WideFlags {
    fn int_macro(&self, _: &str, _: i64) -> Option<IntKind> {
        Some(IntKind::U64)
    }
}

fn main() {
    let headers = ["fi_atomic", "fi_cm", "fi_collective", "fi_tagged", "providers/fi_prov"];
    let includes = headers.map(|name| format!("#include <rdma/{name}.h>\n")).concat();
    let path = std::path::Path::new(&std::env::var_os("OUT_DIR").unwrap()).join("libfabric.rs");
    bindgen::builder()
        .header_contents("libfabric.h", &includes)
        .allowlist_type("fid?(_.*)?")
        .allowlist_var("FI_.*")
        .prepend_enum_name(false)
        .generate_comments(false)
        .parse_callbacks(Box::new(WideFlags))
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new().rerun_on_header_files(false)))
        .generate()
        .expect("the provider needs libfabric's headers; on Debian, install libfabric-dev")
        .write_to_file(path)
        .unwrap();
    // libfabric unloads its providers at exit, when an endpoint's progress thread may still run.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
