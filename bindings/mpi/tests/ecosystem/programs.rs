//! Installed programs, unmodified, under `byway run --mpi`.

use crate::bench;
use crate::bench::{Output, TESTS};

const RUN: &str = "byway run --mpi -n";

fn netpipe_finds_every_size_intact(rail: &str) {
    let output = bench(None).run(rail, &format!("{RUN} 2 -- NPmpich2 -i -n 20 -u 2000000"));
    output.assert_netpipe_passed(31);
    output.assert_carried(rail, 2, 100 << 20);
}

fn scalapack_passes_its_tests(rail: &str) {
    let bench = bench(None);
    bench.run("", "ln -s /usr/lib/*/scalapack/mpich-tests/* .");
    for (program, tests) in [("xdlu", 240), ("xdhrd", 48), ("xzgblu", 24)] {
        let output = bench.run(rail, &format!("{RUN} 4 -- ./{program}"));
        let Output(text) = &output;
        let verdicts = [
            format!(" {tests} tests completed and passed"),
            " 0 tests completed and failed".into(),
        ];
        assert!(verdicts.iter().all(|it| text.contains(it)), "{program}: {text}");
        output.assert_carried(rail, 4, 10_000);
    }
}

fn nwchem_finds_the_energy_of_one_rank(rail: &str) {
    for ranks in [1, 2, 4] {
        let script = format!("{RUN} {ranks} -- nwchem.mpich '{TESTS}/ecosystem/water.nw'");
        let output = bench(None).run(rail, &script);
        let Output(text) = &output;
        // In hartrees, as one rank finds them on MPICH.
        for (label, known) in [("SCF energy =", -76.010525255), ("MP2 energy", -76.199007150)] {
            let rest = text.split_once(&format!("Total {label}")).expect(text).1;
            let found: f64 = rest.split_whitespace().next().unwrap().parse().unwrap();
            assert!((found - known).abs() < 1e-8, "{label} {found} on {ranks} ranks");
        }
        if ranks > 1 {
            output.assert_carried(rail, ranks, 1000);
        }
    }
}

fn petsc_solves_with_hypre_and_mumps(rail: &str) {
    let script = format!("{RUN} 3 -- python '{TESTS}/ecosystem/solve.py'");
    let output = bench(Some("petsc")).run(rail, &script);
    let lines = ["hypre solved it on 3", "mumps solved it on 3", "the file held the vector"];
    assert!(lines.iter().all(|line| output.0.contains(line)), "{}", output.0);
    output.assert_carried(rail, 3, 100_000);
}

fn h5perf_verifies_its_files(rail: &str) {
    // Contiguous and independent, and then two-dimensional, interleaved, chunked and collective.
    for pattern in ["", "-g -I -c -C -e 512 -B 64 -x 128 -X 256"] {
        let script = format!("{RUN} 4 -- h5perf -A phdf5,mpiio -D v -i 1 -p 4 -P 4 {pattern}");
        let output = bench(Some("petsc")).run(rail, &script);
        let Output(text) = &output;
        let has_failed = ["error", "fail"].iter().any(|it| text.to_lowercase().contains(it));
        assert!(text.matches("Read (1 iteration").count() == 4 && !has_failed, "{text}");
        output.assert_carried(rail, 4, 100);
    }
}

fn fortran_runs_through_mpichs_library(rail: &str) {
    // Debian's MPICH 4.0, and conda's 4.3 and 5.0, whose modules are for a newer compiler.
    let debians = ["F77", "F90", "F08"].map(|binding| (None, "mpifort.mpich", binding));
    let condas = ["petsc", "mpich"].map(|name| (Some(name), "mpifort -fc=gfortran", "F77"));
    for (environment, compiler, binding) in debians.into_iter().chain(condas) {
        let bench = bench(environment);
        let flags = format!(r#"-D{binding} -w -fallow-argument-mismatch -Wl,-rpath,"$MPI/lib""#);
        bench.run("", &format!("{compiler} {flags} '{TESTS}/ecosystem/ring.F90' -o ring"));
        let output = bench.run(rail, &format!("{RUN} 3 -- ./ring"));
        assert_eq!(output.0.matches(" is content").count(), 3, "{}", output.0);
        output.assert_carried(rail, 3, 2_400_000);
    }
}

/// mpi4py's modules for what the manual lists as left out.
const MODULES_LEFT_OUT: [&str; 3] = ["test_dynproc", "test_session", "test_spawn"];

const CASES_LEFT_OUT: [&str; 5] = [
    "test_io.TestDatarep.testRegister",
    // These need a session.
    "test_errhandler.TestErrhandlerSession.*",
    "test_objmodel.*.testSafeFreeCreated",
    // With no fault tolerance, mpi4py makes this an all-reduce, which the ranks start in different orders.
    "test_ulfm.TestULFMWorld.testIAgree",
    // The wheel does not know `MPI_LOGICAL1` and its kin, so this fails on MPICH 5 too.
    "test_mpiabi.*.testGetFortranInfo",
];

/// Stands in for `main.py`. `test_exceptions` starts a session as it loads, and expects this exception if there are none.
const WITHOUT_SESSIONS: &str = "-c 'import main, mpi4py.MPI
class Session:
    def Init(): raise NotImplementedError
mpi4py.MPI.Session = Session
main.main(module=None)'";

fn mpi4py_passes_its_suite(rail: &str) {
    let bench = bench(Some("mpi4py"));
    let Output(files) = bench.run("", r#"cd "$MPI/test"; ls test_*.py"#);
    let modules = files.lines().map(|file| file.trim_end_matches(".py"));
    let modules: Vec<_> = modules.filter(|it| !MODULES_LEFT_OUT.contains(it)).collect();
    let options = CASES_LEFT_OUT.map(|case| format!("-x '{case}'")).join(" ");
    let mut bytes = 0;
    for module in &modules {
        let main = if *module == "test_exceptions" { WITHOUT_SESSIONS } else { "main.py" };
        let script = format!(r#"cd "$MPI/test"; {RUN} 2 -- python {main} -q {options} {module}"#);
        println!("{module}");
        let output = bench.run(rail, &script);
        output.assert_mpi4py_ran(2, 1);
        bytes += output.bytes_on(rail);
    }
    assert!(modules.len() > 60 && bytes > 2 << 20, "{modules:?} moved {bytes} bytes");
}

macro_rules! on_each_transport {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn on_sm() {
                super::$test("sm");
            }

            #[test]
            fn on_tcp() {
                super::$test("tcp:lo");
            }
        }
    )*};
}

on_each_transport!(
    netpipe_finds_every_size_intact,
    scalapack_passes_its_tests,
    nwchem_finds_the_energy_of_one_rank,
    petsc_solves_with_hypre_and_mumps,
    h5perf_verifies_its_files,
    fortran_runs_through_mpichs_library,
    mpi4py_passes_its_suite,
);
