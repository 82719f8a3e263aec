//! Runs the seeded fuzzers for longer than `cargo test` does.

use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use offramp_runner::parallel;

use crate::{shell, workspace};

/// For each fuzzer: the input that it makes, its test binary, and its test.
const FUZZERS: [(&str, Binary, &str); 6] = [
    ("images and wrappers", CORE, "images::fuzz_images"),
    ("settings", CORE, "settings::fuzz_settings"),
    ("entry tables", ("offramp-omp-abi", "fuzz"), "fuzz_entry_tables"),
    ("RPC packets", RPC, "any_packets_leave_a_server_that_works_once_abandoned"),
    ("valid printf formats", RPC, "valid_formats_print_what_the_c_library_does"),
    ("bad printf formats", RPC, "bad_formats_are_refused_and_print_nothing"),
];
const CORE: Binary = ("offramp-core", "core");
const RPC: Binary = ("offramp-rpc", "fuzz");

/// A package, and one of its integration tests.
type Binary = (&'static str, &'static str);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// How long they run, all at once
    #[arg(long, default_value_t = 60)]
    seconds: u64,
}

pub(crate) fn run(Arguments { seconds }: Arguments) -> Result<()> {
    let built = |(subject, binary, test)| Ok((subject, build(binary)?, test));
    let fuzzers = FUZZERS.into_iter().map(built).collect::<Result<Vec<_>>>()?;
    println!("Running {} fuzzers for {seconds} s", fuzzers.len());
    let passed = parallel::map(&fuzzers, fuzzers.len(), |(subject, binary, test)| {
        let mut command = Command::new(binary);
        let started = Instant::now();
        command.args([test, "--exact", "--nocapture"]).env("FUZZ_SECONDS", seconds.to_string());
        let cases = shell::output(&mut command).and_then(|output| {
            let counted = output.lines().find_map(|line| line.strip_suffix(" cases"));
            let count = counted.and_then(|line| line.rsplit(' ').next());
            count.map(String::from).with_context(|| format!("{test} did not run"))
        });
        let took = started.elapsed().as_secs();
        match &cases {
            Ok(cases) => println!("ok    {subject}: {cases} cases in {took} s"),
            Err(error) => println!("FAIL  {subject}: {error:#}"),
        }
        cases.is_ok()
    });
    ensure!(passed.into_iter().all(|passed| passed), "a fuzzer failed");
    Ok(())
}

/// Builds a test binary with optimisation, but still with overflow checks.
fn build((package, test): Binary) -> Result<PathBuf> {
    let mut cargo = workspace::cargo(&format!("test -p {package} --test {test}"));
    cargo.env("CARGO_TARGET_DIR", workspace::target().join("fuzz"));
    cargo.env("CARGO_PROFILE_DEV_OPT_LEVEL", "1").env("CARGO_INCREMENTAL", "0");
    let messages = shell::output(cargo.args(["--no-run", "--message-format=json"]))?;
    let executable = |line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        message["executable"].as_str().map(PathBuf::from)
    };
    messages.lines().find_map(executable).with_context(|| format!("{package} has no test {test}"))
}
