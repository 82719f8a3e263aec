//! Runs the conformance suite on every device of one back end.

use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;
use std::{env, io, thread};

use offramp_conformance::{IMAGES, Options, Outcome, run, run_fault};
use offramp_core::hal::Backend;
use offramp_core::{ErrorKind, Result, Settings, error};

const USAGE: &str = "usage: offramp-conformance cuda|amdgpu|host [PART_OF_A_CHECK'S_NAME]...";
const SKIP: u8 = 77;
/// This flag and a device's index make the process the child that runs the faulting kernel.
const FAULT_FLAG: &str = "--fault-child";
/// If a fault has not woken a waiter after this long, the check fails.
const FAULT_TIMEOUT: Duration = Duration::from_secs(60);

fn discover(name: &str, settings: &Settings) -> Result<Box<dyn Backend>> {
    let backend: Box<dyn Backend> = match name {
        "cuda" => Box::new(offramp_hal_cuda::Cuda::discover(settings)?),
        "amdgpu" => Box::new(offramp_hal_amdgpu::Amdgpu::discover(settings)?),
        "host" => Box::new(offramp_hal_host::Host::discover(settings)?),
        _ => return Err(error!(InvalidArgument, "{USAGE}")),
    };
    if backend.devices().is_empty() {
        return Err(error!(Unavailable, "the {name} back end has no device"));
    }
    Ok(backend)
}

fn fault_in_child(backend: &str, index: usize) -> io::Result<Outcome> {
    let mut child = Command::new(env::current_exe()?);
    child.args([backend, FAULT_FLAG, &index.to_string()]).stderr(Stdio::inherit());
    let output = child.output()?;
    let stdout = String::from_utf8_lossy(&output.stdout).trim().to_owned();
    Ok(match output.status.code() {
        Some(0) => Outcome::Passed,
        Some(code) if code == SKIP.into() => Outcome::Skipped(stdout),
        _ => Outcome::Failed(format!("{stdout} ({})", output.status)),
    })
}

fn run_fault_child(backend: &dyn Backend, index: usize, options: &Options) -> ExitCode {
    thread::spawn(|| {
        thread::sleep(FAULT_TIMEOUT);
        println!("a waiter never woke");
        std::process::abort();
    });
    // SAFETY: these are the suite's own images.
    let (why, status) = match unsafe { run_fault(backend, index, IMAGES, options) } {
        Outcome::Passed => return ExitCode::SUCCESS,
        Outcome::Skipped(why) => (why, SKIP.into()),
        Outcome::Failed(why) => (why, ExitCode::FAILURE),
    };
    println!("{why}");
    status
}

fn check(name: &str, rest: &[String]) -> Result<ExitCode> {
    let mut options = Options::default();
    options.settings = Settings::from_env()?;
    let backend = discover(name, &options.settings)?;
    let devices = 0..backend.devices().len();
    if let [flag, index] = rest
        && flag == FAULT_FLAG
    {
        let index = index.parse().ok().filter(|index| devices.contains(index));
        let index = index.ok_or_else(|| error!(InvalidArgument, "{USAGE}"))?;
        return Ok(run_fault_child(&*backend, index, &options));
    }
    for (index, info) in backend.devices().iter().enumerate() {
        println!("{name}:{index} is {} ({})", info.name, info.target);
    }
    options.names = rest.into();
    options.echo = true;
    // SAFETY: these are the suite's own images.
    let mut report = unsafe { run(&*backend, IMAGES, &options) };
    for index in devices {
        let check = format!("{name}:{index} faulting kernel");
        if options.selects(&check) {
            let unstarted = |cause| Outcome::Failed(format!("cannot start a child: {cause}"));
            report.record(&check, || fault_in_child(name, index).unwrap_or_else(unstarted));
        }
    }
    println!("{report}");
    Ok(if report.is_success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args_os().skip(1).map(|it| it.to_string_lossy().into()).collect();
    let (name, rest): (&str, &[String]) = match arguments.split_first() {
        Some((name, rest)) => (String::as_str(name), rest),
        None => ("", &[]),
    };
    check(name, rest).unwrap_or_else(|error| {
        if error.kind() == ErrorKind::Unavailable {
            println!("{error}");
            return SKIP.into();
        }
        eprintln!("{error}");
        ExitCode::FAILURE
    })
}
