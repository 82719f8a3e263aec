//! What the suite says of AMD systems that differ from the usual one, on the simulator.

use std::env;
use std::process::Command;

/// The output of a successful run of the checks with these names.
fn run(settings: &[(&str, &str)], names: &[&str]) -> String {
    // Cargo builds it beside the test, as a dependency.
    let simulator = env::current_exe().unwrap().with_file_name("libhsa_sim.so");
    let mut command = Command::new(env!("CARGO_BIN_EXE_offramp-conformance"));
    command.env_clear().env("LD_PRELOAD", simulator).envs(settings.iter().copied());
    let output = command.arg("amdgpu").args(names).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn an_image_is_skipped_only_where_the_runtime_is_too_old_for_it() {
    for (release, tally) in
        [("5.2", "2 passed, 0 failed, 1 skipped"), ("6.3", "3 passed, 0 failed, 0 skipped")]
    {
        let said = run(&[("OFFRAMP_SIM_ROCR", release)], &[":0 globals"]);
        assert!(said.contains(tally), "{said}");
    }
}

#[test]
fn an_apu_runs_kernels_on_pageable_memory_if_xnack_is_on() {
    for (xnack, outcome) in [("1", "ok"), ("0", "skipped: no unified memory")] {
        let settings = [("OFFRAMP_SIM_APU", "1"), ("HSA_XNACK", xnack)];
        let said = run(&settings, &[":0 description", ":0 kernel on"]);
        assert!(said.contains(&format!("kernel on pageable memory ... {outcome}")), "{said}");
    }
}
