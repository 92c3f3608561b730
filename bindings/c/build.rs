//! Tells the linker how to make the shared library.

fn main() {
    // `install` gives the file this name. The number changes when old programs would break.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libbyway.so.0");
    // A program may `dlclose` the library while a progress thread still runs its code.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
