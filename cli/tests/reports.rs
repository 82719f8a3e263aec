//! `offramp info` and `offramp inspect`, as far as they need no offloading compiler.

use std::{fs, process::Command};

use serde_json::Value;

/// Standard output if the command succeeds, and standard error if it fails with status 1.
fn offramp(args: &[&str], env: &[(&str, &str)]) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_offramp"));
    command.env_clear().env("OFFRAMP_BACKENDS", "host").envs(env.iter().copied());
    let output = command.args(args).output().unwrap();
    match output.status.code() {
        Some(0) => Ok(String::from_utf8(output.stdout).unwrap()),
        Some(1) => Err(String::from_utf8(output.stderr).unwrap()),
        _ => panic!("{output:?}"),
    }
}

#[test]
fn info_follows_the_settings_and_says_why_a_back_end_is_empty() {
    let json = offramp(&["info", "--json"], &[("OFFRAMP_HOST_DEVICES", "3")]).unwrap();
    let info: Value = serde_json::from_str(&json).unwrap();
    let find = |list: &str, key: &str, name: &str| {
        info[list].as_array().unwrap().iter().find(|it| it[key] == name).unwrap().clone()
    };
    assert_eq!(find("backends", "name", "host")["devices"].as_array().unwrap().len(), 3);
    let reason = find("backends", "name", "cuda")["reason"].to_string();
    assert!(reason.contains("OFFRAMP_BACKENDS"), "{reason}");
    let setting = find("settings", "variable", "OFFRAMP_HOST_DEVICES");
    assert_eq!((&setting["value"], &setting["is_default"]), (&"3".into(), &false.into()));
}

#[test]
fn info_shows_the_value_that_a_malformed_setting_takes() {
    let malformed = [
        ("OFFRAMP_HOST_DEVICES", "many"),
        ("OMP_NUM_TEAMS", "4,2"),
        ("LIBOMPTARGET_HEAP_SIZE", "8Q"),
    ];
    let text = offramp(&["info"], &malformed).unwrap();
    for line in ["  OFFRAMP_HOST_DEVICES=4", "* OMP_NUM_TEAMS=4", "  LIBOMPTARGET_HEAP_SIZE=unset"]
    {
        assert!(text.lines().any(|it| it == line), "{text}");
    }
}

#[test]
fn info_gives_the_host_one_line_and_other_vendors_settings_only_when_asked() {
    let changed = [("LIBOMPTARGET_AMDGPU_TEAMS_PER_CU", "2")];
    let brief = offramp(&["info"], &changed).unwrap();
    let all = offramp(&["info", "--all"], &changed).unwrap();
    let json = offramp(&["info", "--json"], &changed).unwrap();
    let host = "\nhost: the CPU as 4 devices; build with -fopenmp-targets=";
    let (_, after) = brief.split_once(host).expect(&brief);
    assert_eq!(after.lines().nth(1), Some(""), "{brief}");
    assert!(brief.contains("* LIBOMPTARGET_AMDGPU_TEAMS_PER_CU=2") && brief.contains("--all"));
    for name in ["OFFRAMP_CUDA_GRAPHS", "LIBOMPTARGET_AMDGPU_NUM_HSA_QUEUES", "OMPX_APU_MAPS"] {
        assert!(!brief.contains(name) && all.contains(name) && json.contains(name), "{name}");
    }
    assert!(all.contains("\n  3: ") && !all.contains("--all"), "{all}");
}

#[test]
fn inspect_says_why_a_file_has_nothing_to_show() {
    let truncated = tempfile::NamedTempFile::new().unwrap();
    fs::write(&truncated, &fs::read("/bin/sh").unwrap()[..1000]).unwrap();
    for (file, phrase) in [
        ("/bin/sh", "has no offload code"),
        ("./absent", "there is no program ./absent"),
        ("Cargo.toml", "is not an ELF"),
        ("/", "is not a file"),
        (truncated.path().to_str().unwrap(), "damaged"),
    ] {
        let refusal = offramp(&["inspect", file], &[]).unwrap_err();
        assert!(refusal.contains(phrase), "{refusal}");
    }
}
