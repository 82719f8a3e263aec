//! The process's offload state, which every other module uses.

use offramp_omp_process::Process;

/// This library as the front end of [`PROCESS`]. The trait is implemented in `front_end.rs`.
pub(crate) struct Libomptarget;

pub(crate) static PROCESS: Process<Libomptarget> = Process::new(Libomptarget);
