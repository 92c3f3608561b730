//! `byway info --mpi`: the settings that put each MPI on the libfabric provider, for a shell to run.

use std::path::PathBuf;

use anyhow::{Context, ensure};

const PROVIDER: &str = "libbyway-fi.so";

const SETTINGS: &str = "\
export FI_PROVIDER=byway

# Open MPI 4.1 and 5. Across hosts, give mpirun: -x FI_PROVIDER_PATH -x FI_PROVIDER
export OMPI_MCA_pml=cm
export OMPI_MCA_mtl=ofi
export OMPI_MCA_btl=ofi,self
export OMPI_MCA_osc=rdma,sm
export OMPI_MCA_opal_common_ofi_provider_include=byway

# MPICH 5. Without NOLOCAL, ranks on one host would bypass Byway.
export MPIR_CVAR_CH4_NETMOD=ofi
export MPIR_CVAR_NOLOCAL=1
";

/// Where `make ofi` or `make install` has put the provider that goes with this command.
fn folder() -> anyhow::Result<PathBuf> {
    let command = std::env::current_exe().context("cannot find this command's own file")?;
    let built = command.with_file_name("");
    let installed = built.parent().unwrap_or(&built).join("lib/byway");
    let found = [&built, &installed].into_iter().find(|folder| folder.join(PROVIDER).is_file());
    found.map(|folder| folder.components().collect()).with_context(|| {
        let (built, installed) = (built.display(), installed.display());
        format!(
            "{PROVIDER} is in neither {built} nor {installed}; run `make ofi` or `make install`"
        )
    })
}

pub fn settings() -> anyhow::Result<String> {
    let folder = folder()?;
    let path = folder.to_str().with_context(|| format!("{} is not UTF-8", folder.display()))?;
    ensure!(!path.contains(':'), "libfabric would split {path} at its colon; install elsewhere");
    Ok(format!("export FI_PROVIDER_PATH={}\n{SETTINGS}", shlex::try_quote(path)?))
}
