//! Identifies this process among those of a job, for the report's title and the names of files.

use std::{env, fmt, fs, process};

/// The variables in which launchers put a process's rank in the whole job.
const RANKS: [&str; 5] =
    ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "MV2_COMM_WORLD_RANK", "PALS_RANKID"];

pub(crate) struct Identity {
    pub(crate) program: String,
    pub(crate) rank: Option<u32>,
    /// Identifies the run. Processes that have the same value never overwrite each other's
    /// files.
    pub(crate) run: String,
}

impl Identity {
    pub(crate) fn new(run: Option<&str>) -> Self {
        let path = env::args_os().next().unwrap_or_default();
        let program = path.to_string_lossy().rsplit('/').next().unwrap_or_default().into();
        // Slurm also sets `SLURM_PROCID` for a batch script. It is a rank only within a job step.
        let slurm = env::var_os("SLURM_STEP_ID").map(|_| "SLURM_PROCID");
        let rank = RANKS.into_iter().chain(slurm).find_map(|it| env::var(it).ok()?.parse().ok());
        Self { program, rank, run: run.map_or_else(this_process, String::from) }
    }
}

/// Identifies this process by its id and its start time, neither of which `exec` changes.
fn this_process() -> String {
    const START_TIME_AFTER_NAME: usize = 19;
    let status = fs::read_to_string("/proc/self/stat").unwrap_or_default();
    let fields = status.rsplit(')').next().unwrap_or_default();
    let started = fields.split_whitespace().nth(START_TIME_AFTER_NAME).unwrap_or_default();
    format!("{}-{started}", process::id())
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, ", self.program)?;
        self.rank.map_or(Ok(()), |rank| write!(f, "rank {rank}, "))?;
        write!(f, "process {}", process::id())
    }
}
