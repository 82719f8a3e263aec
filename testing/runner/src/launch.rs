//! Starts one program on one runtime, and collects what it did.

use std::collections::BTreeMap;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant, SystemTime};
use std::{env, fs, io, mem, thread};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::guard;

/// A kind of device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    /// The CPU.
    Host,
    /// An NVIDIA GPU.
    Cuda,
    /// An AMD GPU.
    Amdgpu,
}

impl Backend {
    /// Its name in `OFFRAMP_BACKENDS`, `TEST_DEVICE` and directives.
    pub fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Cuda => "cuda",
            Self::Amdgpu => "amdgpu",
        }
    }
}

/// Whose libomptarget a program must load.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Runtime {
    /// Ours.
    Offramp,
    /// LLVM's own.
    Llvm,
    /// LLVM's own, with our plugins in place of its.
    Plugin,
}

/// How to start a program. Relative paths start at the folder of the manifest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launch {
    /// The executable.
    pub program: PathBuf,
    /// Its arguments.
    pub args: Vec<String>,
    /// Its working folder, if that is not the caller's.
    pub folder: Option<PathBuf>,
    /// Libraries to preload after the guard.
    #[serde(default)]
    pub preload: Vec<PathBuf>,
    /// Variables to set. They override those that `backend` and `simulated` imply.
    pub env: BTreeMap<String, String>,
    /// Folders to put ahead of the caller's `LD_LIBRARY_PATH`.
    pub library_path: Vec<PathBuf>,
    /// The only back end that the program may use.
    pub backend: Backend,
    /// Whether the driver on `library_path` is a stand-in.
    pub simulated: bool,
    /// The runtime that it must load, or `None` for a program that does not use OpenMP offload.
    pub runtime: Option<Runtime>,
}

/// What a program did.
pub struct Finished {
    /// `None` if it ran out of time.
    status: Option<ExitStatus>,
    /// What the guard found wrong, such as the wrong runtime or a region that ran on the host.
    pub(crate) violation: Option<String>,
    /// Each libomptarget that the guard saw.
    pub(crate) runtimes: Vec<PathBuf>,
    /// Whether the guard saw a region run on a device.
    pub(crate) launched: bool,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
    pub(crate) took: Duration,
    /// User and system time, with that of the children that it waited for.
    pub(crate) cpu_time: Duration,
}

impl Finished {
    /// `None` if a signal or the time limit ended it.
    pub fn exit_code(&self) -> Option<i32> {
        self.status?.code()
    }

    /// Why the run was not a success.
    pub fn fault(&self) -> Option<String> {
        match self.status {
            None => Some(format!("timed out after {} s", self.took.as_secs())),
            Some(status) if status.success() => self.violation.clone(),
            Some(status) => Some(status.to_string()),
        }
    }
}

impl Launch {
    /// Runs `program` with no arguments or extra variables, on a real device.
    pub fn new(program: impl Into<PathBuf>, backend: Backend, runtime: Option<Runtime>) -> Self {
        Self {
            program: program.into(),
            args: Vec::new(),
            folder: None,
            preload: Vec::new(),
            env: BTreeMap::new(),
            library_path: Vec::new(),
            backend,
            simulated: false,
            runtime,
        }
    }

    /// Sets a variable.
    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.env.insert(name.into(), value.to_string());
    }

    fn command(&self, root: &Path) -> Result<Command> {
        let inherited = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let inherited = env::split_paths(&inherited).filter(|folder| folder != Path::new(""));
        let folders = self.library_path.iter().map(|folder| root.join(folder)).chain(inherited);

        let mut command = Command::new(root.join(&self.program));
        command
            .args(&self.args)
            .env("LD_LIBRARY_PATH", env::join_paths(folders)?)
            .env("OMP_TARGET_OFFLOAD", "mandatory")
            .env("OFFRAMP_BACKENDS", self.backend.name())
            .env("TEST_DEVICE", self.backend.name());
        if self.simulated {
            command.env("TEST_SIMULATED", "1");
        } else {
            command.env_remove("TEST_SIMULATED");
        }
        if let Some(folder) = &self.folder {
            command.current_dir(root.join(folder));
        }
        if !self.preload.is_empty() {
            command
                .env("LD_PRELOAD", env::join_paths(self.preload.iter().map(|it| root.join(it)))?);
        }
        command.envs(&self.env);
        Ok(command)
    }

    /// Runs it to its end, or for `limit`. Relative paths start at `root`.
    pub fn run(&self, root: &Path, limit: Duration) -> Result<Finished> {
        let scratch = tempfile::tempdir()?;
        let stdout = scratch.path().join("stdout");
        let stderr = scratch.path().join("stderr");
        let mut command = self.command(root)?;
        command.stdin(Stdio::null());
        command.stdout(fs::File::create(&stdout)?).stderr(fs::File::create(&stderr)?);
        if self.runtime.is_some() {
            guard::attach(&mut command, scratch.path())?;
        }
        isolate(&mut command);

        let started = Instant::now();
        command.env("STARTED_AT", SystemTime::UNIX_EPOCH.elapsed()?.as_nanos().to_string());
        let child =
            command.spawn().with_context(|| format!("cannot start {}", self.program.display()))?;
        let (status, cpu_time) = wait(&child, limit)?;
        let took = started.elapsed();
        let log = guard::read_log(scratch.path());
        let text = |path| fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Ok(Finished {
            status,
            took,
            cpu_time,
            violation: self.runtime.and_then(|runtime| guard::find_violation(&log, runtime)),
            runtimes: guard::runtimes(&log),
            launched: guard::saw_launch(&log),
            stdout: text(stdout)?,
            stderr: text(stderr)?,
        })
    }
}

/// Gives the program its own process group, so that a timeout can also kill its children. Ctrl-C
/// then no longer reaches it, so the kernel is told to kill it when the runner ends.
fn isolate(command: &mut Command) {
    let end_with_parent = || {
        // SAFETY: this option takes one integer and touches no memory.
        unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
        Ok(())
    };
    // SAFETY: the closure makes one system call, which is safe between fork and exec.
    unsafe { command.process_group(0).pre_exec(end_with_parent) };
}

/// The child's status, or `None` if it had to be killed, and its CPU time.
fn wait(child: &Child, limit: Duration) -> io::Result<(Option<ExitStatus>, Duration)> {
    let group = child.id().cast_signed();
    let (sender, receiver) = mpsc::channel();
    let waiter = thread::spawn(move || sender.send(reap(group)));
    let ended = receiver.recv_timeout(limit).ok();
    if ended.is_none() {
        // SAFETY: sending a signal touches no memory, and the group is the child's own.
        unsafe { libc::killpg(group, libc::SIGKILL) };
    }
    drop(waiter.join());
    Ok(ended.transpose()?.map_or((None, Duration::ZERO), |(status, cpu)| (Some(status), cpu)))
}

/// Waits for a child. Unlike `Child::wait`, this also gives its CPU time.
fn reap(child: libc::pid_t) -> io::Result<(ExitStatus, Duration)> {
    let mut status = 0;
    // SAFETY: `rusage` holds only integers, so it is valid when zeroed.
    let mut usage: libc::rusage = unsafe { mem::zeroed() };
    // SAFETY: both pointers are to live values of the types that the call writes.
    while unsafe { libc::wait4(child, &mut status, 0, &mut usage) } < 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    let duration =
        |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    Ok((ExitStatus::from_raw(status), duration(usage.ru_utime) + duration(usage.ru_stime)))
}
