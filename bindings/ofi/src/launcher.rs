//! What an MPI's launcher says of the job, in the environment. libfabric itself says nothing.

/// For each launcher, the variables that give the job's ranks, and those of them on this host.
const SIZES: [(&str, &str); 2] =
    [("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"), ("PMI_SIZE", "MPI_LOCALNRANKS")];

/// Whether every rank is known to be on this host.
pub fn has_one_host() -> bool {
    judge(|name| std::env::var(name).ok())
}

fn judge(variable: impl Fn(&str) -> Option<String>) -> bool {
    // A job that another has spawned also talks to its parent, which may be anywhere.
    if variable("OMPI_PARENT_PORT").is_some() || variable("PMI_SPAWNED").is_some_and(|it| it != "0")
    {
        return false;
    }
    // Under `mpirun`, Slurm's step is only that of the launcher's own daemons.
    let sizes = SIZES.iter().find_map(|(all, local)| variable(all).zip(variable(local)));
    // A step that is no MPI job, or only a part of one, may talk to other steps.
    let by_slurm = || {
        variable("SLURM_STEP_NUM_NODES").is_some_and(|nodes| nodes == "1")
            && variable("SLURM_JOB_NUM_NODES").is_some_and(|nodes| nodes == "1")
            && variable("PMI_SIZE").or(variable("PMIX_RANK")).is_some()
            && variable("SLURM_HET_SIZE").is_none()
    };
    sizes.map_or_else(by_slurm, |(all, local)| all == local)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_job_has_one_host_only_if_its_own_launcher_says_so() {
        for (variables, has_one) in [
            ("", false),
            ("OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=4", true),
            ("OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2 SLURM_STEP_NUM_NODES=1", false),
            ("PMI_SIZE=2 MPI_LOCALNRANKS=2", true),
            ("PMI_SIZE=2 MPI_LOCALNRANKS=2 PMI_SPAWNED=1", false),
            ("PMI_SIZE=2 SLURM_STEP_NUM_NODES=1 SLURM_JOB_NUM_NODES=1", true),
            ("PMI_SIZE=2 SLURM_STEP_NUM_NODES=1 SLURM_JOB_NUM_NODES=2", false),
            ("SLURM_STEP_NUM_NODES=1 SLURM_JOB_NUM_NODES=1", false),
        ] {
            let variable = |name: &str| {
                let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
                pairs.find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
            };
            assert_eq!(super::judge(variable), has_one, "{variables}");
        }
    }
}
