//! The runner's verdicts, on a mock program and mock runtimes built by the system's C compiler.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::{fs, sync::LazyLock};

use offramp_runner::bench::{Comparison, Plan};
use offramp_runner::suite::{Case, Expect, Suite};
use offramp_runner::{Backend, Launch, Runtime};
use serde::Serialize;
use tempfile::TempDir;

/// A folder with the program `overhead`, and a runtime in each of `offramp/` and `llvm/`. The
/// program `rpath` is the same, with a `DT_RPATH` that leads to `llvm/`.
struct Mocks(TempDir);

impl Mocks {
    fn build() -> Self {
        static SOURCES: LazyLock<PathBuf> =
            LazyLock::new(|| Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/mocks"));
        let folder = TempDir::new().unwrap();
        let cc = |source, args: &str| {
            let mut cc = Command::new("cc");
            cc.current_dir(&folder).arg(SOURCES.join(source)).args(args.split(' '));
            assert!(cc.status().unwrap().success());
        };
        fs::write(folder.path().join("map"), "VERS1.0 { __tgt_*; };").unwrap();
        for (name, macro_name) in [("offramp", "OFFRAMP"), ("llvm", "LLVM")] {
            fs::create_dir(folder.path().join(name)).unwrap();
            let link = "-shared -fPIC -Wl,--version-script=map,-soname,libomptarget.so";
            cc("runtime.c", &format!("-D{macro_name} {link} -o {name}/libomptarget.so"));
            cc("plugin.c", &format!("-D{macro_name} -shared -o {name}/libomptarget.rtl.mock.so"));
        }
        cc("program.c", "-Lofframp -lomptarget -o overhead");
        cc("program.c", "-Lllvm -lomptarget -Wl,--disable-new-dtags,-rpath,$ORIGIN/llvm -o rpath");
        Self(folder)
    }

    fn runner(&self, task: &str, manifest: &impl Serialize) -> Command {
        let path = self.0.path().join("manifest.json");
        fs::write(&path, serde_json::to_vec(manifest).unwrap()).unwrap();
        let mut runner = Command::new(env!("CARGO_BIN_EXE_offramp-runner"));
        runner.arg(task).arg(path);
        runner
    }

    /// What the runner prints when the program runs on `runtime` with the variables in `env`.
    fn test(&self, runtime: &str, env: &str) -> String {
        self.judge(Runtime::Offramp, Expect::PrintsOk, runtime, env)
    }

    fn judge(&self, wanted: Runtime, expect: Expect, runtime: &str, env: &str) -> String {
        let mut launch = Launch::new("overhead", Backend::Host, Some(wanted));
        launch.library_path = vec![runtime.into()];
        for (name, value) in env.split(' ').filter_map(|pair| pair.split_once('=')) {
            launch.set(name, value);
        }
        let name = "mock".into();
        let variant = "host".into();
        let cases = vec![Case { name, variant, launch, expect, gpu: None, runs_alone: false }];
        let mut runner = self.runner("test", &Suite { cases });
        let output = runner.args(env.contains("hang").then_some("--timeout=1")).output().unwrap();
        let printed = String::from_utf8(output.stdout).unwrap();
        assert_eq!(output.status.success(), printed.contains(" 0 failed"), "{printed}");
        printed
    }

    fn bench(&self, offramp: &str, crasher: &str) -> Output {
        self.bench_as(false, offramp, crasher)
    }

    fn bench_as(&self, plugin: bool, offramp: &str, crasher: &str) -> Output {
        let mut runner = self.bench_runner(plugin, offramp);
        runner.env("CRASHER", crasher).env("CRASHED", self.0.path().join(crasher.to_uppercase()));
        if plugin {
            runner.env("PLUGIN", self.0.path().join("offramp/libomptarget.rtl.mock.so"));
            runner.env("CRASH_AT", "deep_copy").args(["--no-llvm", "deep_copy"]);
        }
        runner.args(["--rounds=1", "launch", "scalar", "update"]).output().unwrap()
    }

    /// Compares the commands of `LIST`. The first run of `crashes` under `crasher` fails.
    fn commands(&self, crasher: &str, args: &[&str]) -> Output {
        let list = self.0.path().join("list.toml");
        fs::write(&list, LIST).unwrap();
        let mut runner = self.bench_runner(false, "offramp");
        runner.env("CRASHER", crasher).env("CRASHED", self.0.path().join(crasher.to_uppercase()));
        runner.arg("--commands").arg(list).args(args).output().unwrap()
    }

    /// Compares one command, with the variables in `env`.
    fn command(&self, env: &str, program: &str) -> Output {
        let mut runner = self.bench_runner(false, "offramp");
        runner.current_dir(&self.0).envs(env.split(' ').filter_map(|pair| pair.split_once('=')));
        let limit = env.contains("hang").then_some("--timeout=1");
        runner.args(limit).args(["--", program]).output().unwrap()
    }

    fn bench_runner(&self, plugin: bool, offramp: &str) -> Command {
        let comparison = Comparison {
            title: "mock".into(),
            programs: ".".into(),
            backend: Backend::Host,
            simulated: false,
            gpu: None,
            floor: None,
            offramp_path: vec![offramp.into()],
            plugin,
            llvm_path: vec!["llvm".into()],
            llvm_release: 19,
            flang_release: None,
        };
        self.runner("bench", &Plan { comparisons: vec![comparison] })
    }
}

/// The mock prints each argument, followed by 2 under offramp and by 6 under LLVM's runtime.
const LIST: &str = r"
[[program]]
name = 'time'
group = 'good'
folder = 'llvm'
command = ['../overhead', '$a  *']
figure = '^\$a  \* (\d)$'
higher_is_better = false
expect = '^ok$'

[[program]]
name = 'rate'
group = 'good'
command = ['./overhead', 'rate']
figure = 'rate (\d)'
higher_is_better = true

[[program]]
name = 'crashes'
group = 'good'
command = ['./overhead', 'scalar']
figure = 'scalar (\d)'
higher_is_better = false

[[program]]
name = 'unexpected'
command = ['./overhead']
expect = 'PASS'

[[program]]
name = 'rejected'
command = ['./overhead', 'FAIL']
reject = 'FAIL'
";

#[track_caller]
fn assert_says(printed: impl AsRef<[u8]>, phrase: &str) {
    let words =
        String::from_utf8_lossy(printed.as_ref()).split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(words.contains(phrase), "`{phrase}` is not in: {words}");
}

const PASSED: &str = "1 passed, 0 failed, 0 skipped";

#[test]
fn a_program_that_says_ok_fails_on_the_wrong_runtime() {
    let mocks = Mocks::build();
    assert_says(mocks.test("offramp", ""), PASSED);
    assert_says(mocks.test("llvm", ""), "was loaded in place of offramp");
    assert_says(mocks.test("llvm", "THEN=77"), "was loaded in place of offramp");
    let program = mocks.0.path().join("overhead");
    fs::remove_file(&program).unwrap();
    std::os::unix::fs::symlink("/bin/true", program).unwrap();
    assert_says(mocks.test("offramp", ""), "no libomptarget was loaded");
}

#[test]
fn a_program_that_says_ok_fails_if_a_region_fell_back() {
    let mocks = Mocks::build();
    assert_says(mocks.test("offramp", "DECLINE=1"), "fell back to the host");
    assert_says(mocks.test("offramp", "DECLINE=1 DEVICES=0"), "fell back to the host");
    assert_says(mocks.test("offramp", "DECLINE=1 DEVICE=4"), PASSED);
    assert_says(mocks.test("offramp", "DECLINE=1 OMP_TARGET_OFFLOAD=default"), PASSED);
}

#[test]
fn a_plugin_test_needs_our_plugin_and_a_known_failure_has_to_fail() {
    let mocks = Mocks::build();
    let run = |expect, plugin: &str, env: &str| {
        let plugin = mocks.0.path().join(plugin).join("libomptarget.rtl.mock.so");
        mocks.judge(Runtime::Plugin, expect, "llvm", &format!("PLUGIN={} {env}", plugin.display()))
    };
    assert_says(run(Expect::PrintsOk, "offramp", ""), PASSED);
    assert_says(run(Expect::PrintsOk, "llvm", ""), "was loaded in place of offramp's plugin");
    assert_says(run(Expect::PrintsOk, "absent", ""), "no plugin of offramp's was loaded");
    let fails = || Expect::Fails("it is known to".into());
    assert_says(run(fails(), "offramp", "THEN=3"), "0 passed, 0 failed, 1 skipped");
    assert_says(run(fails(), "offramp", ""), "it did not fail");
    assert_says(run(fails(), "llvm", "THEN=3"), "was loaded in place of offramp's plugin");
}

#[test]
fn how_a_program_ends_decides_its_verdict() {
    let mocks = Mocks::build();
    assert_says(mocks.test("offramp", "THEN=77"), "0 passed, 0 failed, 1 skipped");
    assert_says(mocks.test("offramp", "THEN=3"), "exit status: 3");
    assert_says(mocks.test("offramp", "THEN=chatter"), "last line is not `ok`");
    assert_says(mocks.test("offramp", "THEN=hang"), "timed out");
}

#[test]
fn a_benchmark_survives_a_crash_of_llvm_but_not_of_offramp() {
    let mocks = Mocks::build();
    let output = mocks.bench("offramp", "llvm");
    assert!(output.status.success());
    assert_says(&output.stdout, "| scalar | us | 2.00 | 6.00 | 3.00 |");
    assert_says(&output.stdout, "LLVM 19 failed in overhead at scalar");

    let output = mocks.bench("offramp", "offramp");
    assert!(!output.status.success());
    assert_says(&output.stdout, "| scalar | us | - | 6.00 | - | | update | us | 2.00 |");
}

#[test]
fn a_crash_under_our_plugin_is_reported_and_not_tried_again() {
    let output = Mocks::build().bench_as(true, "llvm", "llvm");
    assert!(!output.status.success());
    assert_says(&output.stdout, "| deep_copy | us | - |");
    assert_says(&output.stdout, "offramp failed in overhead at deep_copy");
}

#[test]
fn a_benchmark_refuses_to_time_the_wrong_runtime() {
    let output = Mocks::build().bench("llvm", "nobody");
    assert!(!output.status.success());
    assert_says(output.stderr, "was loaded in place of offramp");
}

#[test]
fn a_command_that_fails_under_llvm_is_left_out_of_the_means() {
    let mocks = Mocks::build();
    let json = mocks.0.path().join("results.json");
    let output = mocks.commands("llvm", &["good", "--json", json.to_str().unwrap()]);
    assert!(output.status.success());
    assert_says(&output.stdout, "| own figure | 2 of 3 | 1.00 | 3.00 (time) | 0.333 (rate) |");
    assert_says(&output.stdout, "| good | whole process | 2 of 3 |");
    assert_says(&output.stdout, "crashes failed under LLVM 19: exit status: 9");

    let reports: serde_json::Value = serde_json::from_slice(&fs::read(json).unwrap()).unwrap();
    let runs = &reports[0]["results"]["commands"][0]["llvm"];
    assert_eq!(runs["figures"], serde_json::json!([6.0, 6.0, 6.0]));
    assert!(runs["seconds"][2].as_f64() > Some(0.0) && runs["cpu_seconds"][2].is_number());
}

#[test]
fn a_command_that_fails_under_offramp_is_not_tried_again() {
    let output = Mocks::build().commands("offramp", &["crashes", "unexpected", "rejected"]);
    assert!(!output.status.success());
    assert_says(&output.stdout, "| crashes | - |");
    assert_says(&output.stdout, "unexpected failed under offramp: its output does not match");
    assert_says(&output.stdout, "rejected failed under offramp: its output matches `reject`");
}

#[test]
fn a_command_counts_only_if_its_regions_ran_on_a_device_in_time() {
    let mocks = Mocks::build();
    assert!(mocks.command("", "./overhead").status.success());
    for (env, program, fault) in [
        ("DECLINE=1", "./overhead", "a region fell back to the host"),
        ("DECLINE=1 DEVICE=4", "./overhead", "no region ran on a device"),
        ("THEN=hang", "./overhead", "timed out"),
        ("", "true", "no libomptarget was loaded"),
    ] {
        let output = mocks.command(env, program);
        assert!(!output.status.success());
        assert_says(output.stdout, &format!("failed under offramp: {fault}"));
    }
}

#[test]
fn a_command_with_an_rpath_to_llvm_still_runs_on_offramp() {
    let output = Mocks::build().command("", "./rpath");
    assert!(output.status.success());
    assert_says(output.stdout, "offramp/libomptarget.so was preloaded");
}
