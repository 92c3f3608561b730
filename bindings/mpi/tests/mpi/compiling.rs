//! Building programs against the installed libraries.

use crate::site::{rings, run_with_prefix};

fn run(script: &str) -> String {
    run_with_prefix("my byway", script)
}

#[test]
fn each_wrapper_builds_a_program_that_finds_its_library() {
    let output = run(r#"
        for name in mpicc mpicxx mpicc_abi mpicxx_abi; do
            ln -s "$MPI/bin/$name" .
            "./$name" -v 2>/dev/null
            "./$name" -Wall -Wextra -Wpedantic -Werror -c "$JOB"
            "./$name" job.o -o "a job"
            byway run -n 2 -- "./a job"
            eval "$("./$name" -show job.o -o 'a "$job"')"
            byway run -n 2 -- './a "$job"'
        done
        MPICH_CC='my compiler' ./mpicc_abi -show -c a.c | sed "s|$MPI||""#);
    assert_eq!(output, rings(8) + "my compiler -I\"/include\" -DMPI_ABI -c a.c\n");
}

#[test]
fn pkg_config_and_cmake_find_each_library() {
    let output = run(r#"
        cat >CMakeLists.txt <<END
            cmake_minimum_required(VERSION 3.16)
            project(job C)
            find_package(MPI 4 REQUIRED)
            add_executable(job "$JOB")
            target_link_libraries(job MPI::MPI_C)
END
        for package in byway-mpi byway-mpi-abi; do
            eval "cc \"\$JOB\" $(PKG_CONFIG_PATH="$MPI/lib/pkgconfig" pkg-config --cflags --libs $package)"
            byway run -n 2 -- ./a.out
        done
        for wrapper in mpicc mpicc_abi; do
            { cmake -B $wrapper -DMPI_C_COMPILER="$MPI/bin/$wrapper" && cmake --build $wrapper; } >&2
            byway run -n 2 -- $wrapper/job
        done"#);
    assert_eq!(output, rings(4));
}
