//! The installed provider under what `tools/install-ecosystem` brings: libfabric 2, Open MPI 5,
//! MPICH 5 and mpi4py.

#[path = "../rig/mod.rs"]
mod rig;

use rig::ON_THE_PROVIDER;
use rig::bench::{Bench, installed};

struct Mpi {
    name: &'static str,
    /// Up to the number of ranks.
    launcher: &'static str,
}

const OPEN_MPI: Mpi = Mpi { name: "openmpi", launcher: "mpirun --oversubscribe --bind-to none -n" };
const MPICH: Mpi = Mpi { name: "mpich", launcher: "mpiexec -launcher fork -hosts 127.0.0.1 -n" };

impl Mpi {
    fn bench(&self) -> Bench {
        Bench::new(installed("byway"), installed(self.name), ON_THE_PROVIDER)
    }

    fn runs_a_program(&self) {
        let bench = self.bench();
        bench.build_traffic();
        for (transport, ranks) in [("sm", 3), ("tcp:lo", 2)] {
            let output = bench.run(transport, &format!("{} {ranks} ./traffic", self.launcher));
            output.assert_traffic(transport, ranks);
        }
    }

    /// Runs those of mpi4py's test files whose names match, of which each rank passes this many.
    fn passes(&self, files: &str, at_least: usize) {
        let (mpi4py, launcher) = (installed("mpi4py"), self.launcher);
        let script = format!(
            r#"cd '{}/test'; export LD_LIBRARY_PATH="$MPI/lib"
            {launcher} 2 ../bin/python main.py --quiet --no-numpy $(ls {files} | sed 's/\.py$//')"#,
            mpi4py.display()
        );
        let output = self.bench().run("sm", &script);
        output.assert_mpi4py_ran(2, at_least);
        output.assert_carried("sm", 2, 1000);
    }
}

#[test]
fn the_api_keeps_to_the_manual_under_libfabric_2() {
    OPEN_MPI.bench().check_api("sm");
}

macro_rules! under {
    ($($module:ident: $mpi:ident),*) => {$(
        mod $module {
            use super::*;

            #[test]
            fn a_program_runs_on_the_transport_that_is_chosen() {
                $mpi.runs_a_program();
            }

            #[test]
            fn mpi4py_passes_its_point_to_point_tests() {
                $mpi.passes("test_p2p_*.py", 150);
            }

            #[test]
            fn mpi4py_passes_its_collective_tests() {
                $mpi.passes("test_cco_*.py", 150);
            }

            #[test]
            fn mpi4py_passes_its_one_sided_tests() {
                $mpi.passes("test_rma*.py test_win.py", 100);
            }
        }
    )*};
}

under!(open_mpi: OPEN_MPI, mpich: MPICH);
