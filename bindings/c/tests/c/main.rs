//! Installs the library that Cargo has built, and builds and runs C programs against it as a user does.

use std::collections::BTreeSet;
use std::process::{Command, Stdio};

use tempfile::TempDir;

const CRATE: &str = env!("CARGO_MANIFEST_DIR");
const WARNINGS: &str = "-Wall -Wextra -Werror";

/// A folder in which the library is installed, under a prefix that has spaces in it and has been moved.
struct Installed(TempDir);

impl Installed {
    fn new() -> Self {
        let installed = Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        installed.run(r#""$CRATE/install" "$BUILT" "first place" && mv "first place" "$PREFIX""#);
        installed
    }

    /// Runs a script that must succeed, and gives its output.
    #[track_caller]
    fn run(&self, script: &str) -> String {
        let (test, prefix) = (std::env::current_exe().unwrap(), self.0.path().join("my byway"));
        let mut shell = Command::new("timeout");
        shell
            .args(["--kill-after", "10", "300", "sh", "-ec", script])
            .current_dir(&self.0)
            .env_clear();
        shell.env("PATH", "/usr/bin:/bin").env("CRATE", CRATE).env("BUILT", test.parent().unwrap());
        shell.env("PKG_CONFIG_PATH", prefix.join("lib/pkgconfig")).env("PREFIX", prefix);
        let output = shell.env("BYWAY_BTL", "sm").stdin(Stdio::null()).output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        assert!(output.status.success(), "{script}: {}\n{stdout}{stderr}", output.status);
        stdout
    }

    /// Writes each of the manual's samples in a language to a file.
    fn write_samples(&self, language: &str, names: &[&str]) {
        let manual = std::fs::read_to_string(format!("{CRATE}/../../docs/c.md")).unwrap();
        let samples = Vec::from_iter(manual.split(&format!("```{language}\n")).skip(1));
        assert_eq!(samples.len(), names.len(), "the samples of {language}");
        for (name, rest) in names.iter().zip(samples) {
            std::fs::write(self.0.path().join(name), rest.split_once("```").unwrap().0).unwrap();
        }
    }

    /// Whether a program of the manual's sample needs the shared library, once it has run correctly.
    fn run_sample(&self, program: &str) -> bool {
        assert_eq!(
            self.run(&format!("./{program}")),
            "rank 0: pages from rank 0 have arrived, and page 5 starts with 100\n"
        );
        self.run(&format!("readelf -d {program}")).contains("[libbyway.so.0]")
    }
}

fn api_source() -> String {
    let files = std::fs::read_dir(format!("{CRATE}/tests/api")).unwrap();
    files.map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap()).collect()
}

/// The names of the library's functions that are followed by a bracket in some C.
fn functions_in(source: &str) -> BTreeSet<&str> {
    let names = source
        .split('(')
        .filter_map(|it| it.rsplit(|it: char| !it.is_alphanumeric() && it != '_').next());
    names.filter(|name| name.starts_with("byway_")).collect()
}

const HEADER: &str = include_str!("../../include/byway.h");

#[test]
fn every_case_passes_under_address_sanitizer_on_each_transport() {
    let (installed, source) = (Installed::new(), api_source());
    let cases = Vec::from_iter(
        source.lines().filter_map(|line| Some(line.strip_prefix("CASE(")?.split_once(')')?.0)),
    );
    assert!(cases.len() > 25);
    installed.run(&format!(
        r#""$CRATE/../../testbed/cuda/build" "$PREFIX/lib"
        cc -g -O1 {WARNINGS} -fsanitize=address,undefined -fno-sanitize-recover=all -pthread \
            -DVERSION='"{}"' "$CRATE"/tests/api/*.c -I"$PREFIX/include" -L"$PREFIX/lib" -lbyway -lm -o api"#,
        env!("CARGO_PKG_VERSION")
    ));
    for transport in ["sm", "tcp:lo"] {
        let passed = installed.run(&format!(
            r#"export BYWAY_BTL={transport} ASAN_OPTIONS=detect_leaks=1 LD_LIBRARY_PATH="$PREFIX/lib"
            echo {} | xargs -n 1 -P 2 sh -c './api "$0" && echo passed || {{ echo "failed: $0"; false; }}'"#,
            cases.join(" ")
        ));
        assert_eq!(passed.matches("passed").count(), cases.len());
    }
}

#[test]
fn the_cases_call_every_function() {
    assert_eq!(&functions_in(HEADER) - &functions_in(&api_source()), BTreeSet::new());
}

#[test]
fn both_libraries_export_the_headers_functions_and_nothing_else() {
    let installed = Installed::new();
    for library in ["--dynamic libbyway.so", "--extern-only libbyway.a"] {
        let symbols =
            installed.run(&format!(r#"cd "$PREFIX/lib"; nm --defined-only -j {library}"#));
        assert_eq!(BTreeSet::from_iter(symbols.lines()), functions_in(HEADER), "{library}");
    }
}

#[test]
fn the_manuals_programs_build_through_pkg_config_and_cmake() {
    let installed = Installed::new();
    installed.write_samples("c", &["pages.c", "readings.c"]);
    installed.write_samples("cmake", &["CMakeLists.txt"]);
    // Only a shell that evaluates pkg-config's answer, as Make's does, undoes its escaping of spaces.
    installed.run(&format!(
        r#"pkg-config --exact-version {version} byway
        build() {{ eval "cc -std=c99 -Wpedantic {WARNINGS} $1 $(pkg-config --cflags --libs $2) $3"; }}
        build pages.c byway '-Wl,-rpath,"$PREFIX/lib" -o shared'
        build pages.c byway-static '-s -o static'
        build readings.c byway '-Wl,-rpath,"$PREFIX/lib" -o readings'

        cat >>CMakeLists.txt <<'END'
            find_package(byway {version} EXACT REQUIRED)
            add_executable(pages_static pages.c)
            target_link_libraries(pages_static byway::byway_static -s)
            foreach(other 0.999 1 0...<{version})
                find_package(byway ${{other}} QUIET)
                if(byway_FOUND)
                    message(FATAL_ERROR "it passes for ${{other}}")
                endif()
            endforeach()
END
        cmake -B build -DCMAKE_PREFIX_PATH="$PREFIX" && cmake --build build"#,
        version = env!("CARGO_PKG_VERSION")
    ));
    let programs = ["shared", "static", "build/pages", "build/pages_static"];
    assert_eq!(programs.map(|it| installed.run_sample(it)), [true, false, true, false]);
    assert_eq!(installed.run("./readings"), "1 readings from 20.5, and rank 0 has the greatest\n");
}

#[test]
fn a_cpp_program_can_use_the_header() {
    let output = Installed::new().run(&format!(
        r#"cat >version.cpp <<'END'
            #include <byway.h>
            #include <cstdio>
            int main() {{
                byway_paging paging = BYWAY_PAGING(4096);
                std::printf("%s %zu %lld", byway_version(), paging.stride, 0LL + BYWAY_SECONDS(1.5));
            }}
END
        c++ -std=c++11 -Wpedantic {WARNINGS} version.cpp -I"$PREFIX/include" -L"$PREFIX/lib" -lbyway
        LD_LIBRARY_PATH="$PREFIX/lib" ./a.out"#
    ));
    assert_eq!(output, concat!(env!("CARGO_PKG_VERSION"), " 4096 1500000000"));
}
