//! `offramp run`, installed beside a mock runtime, on programs built by the system's C compiler.

use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, Output};
use std::{env, fs, os::unix::fs::symlink};

use offramp_soname::{PRELOAD, SONAMES, renamed};
use tempfile::TempDir;

/// The versions in the names of some builds that are not releases.
const OTHER_BUILDS: [&str; 3] = ["16git", "22.0git", "22.1-rust-1.99.0-nightly"];
const PROGRAM: &str =
    "int puts(const char *); const char *whose(void); int main(void) { puts(whose()); }";

struct Prefix(TempDir);

impl Prefix {
    /// offramp, with its libraries in `lib64`.
    fn install() -> Self {
        let prefix = Self(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        for folder in ["bin", "lib64", "llvm", "share/offramp"] {
            fs::create_dir_all(prefix.path(folder)).unwrap();
        }
        // A copy could not be run while a parallel test's child holds it open for writing.
        fs::hard_link(env!("CARGO_BIN_EXE_offramp"), prefix.path("bin/offramp")).unwrap();
        fs::write(prefix.path("share/offramp/libdir"), "lib64").unwrap();
        // Cargo builds it beside the test, as a dependency.
        let preload = env::current_exe().unwrap().with_file_name(PRELOAD);
        fs::hard_link(preload, prefix.path("lib64").join(PRELOAD)).unwrap();
        fs::write(prefix.path("versions"), "VERS1.0 { global: *; };").unwrap();
        let runtime = fs::read(prefix.path(&prefix.runtime("lib64", "19.1"))).unwrap();
        for soname in SONAMES {
            fs::write(prefix.path("lib64").join(soname), renamed(&runtime, soname).unwrap())
                .unwrap();
        }
        prefix
    }

    fn path(&self, inside: &str) -> PathBuf {
        self.0.path().join(inside)
    }

    fn cc(&self, source: &str, args: &str) {
        fs::write(self.path("source.c"), source).unwrap();
        let mut cc = Command::new("cc");
        assert!(
            cc.current_dir(&self.0)
                .arg("source.c")
                .args(args.split(' '))
                .status()
                .unwrap()
                .success()
        );
    }

    /// A runtime that answers with the name of its folder. All but offramp's have one more function.
    fn runtime(&self, folder: &str, release: &str) -> String {
        let soname = format!("libomptarget.so.{release}");
        let added = if folder == "lib64" { "" } else { "void ompx_get_team_procs(void) {}" };
        let source = format!("const char *whose(void) {{ return \"{folder}\"; }} {added}");
        let link = format!("-Wl,--version-script=versions,-soname,{soname}");
        self.cc(&source, &format!("-shared -fPIC {link} -o {folder}/{soname}"));
        format!("{folder}/{soname}")
    }

    fn run(&self, args: &[&str]) -> Command {
        let mut offramp = Command::new(self.path("bin/offramp"));
        offramp.current_dir(&self.0).env_clear().env("PATH", "/usr/bin:/bin").arg("run").args(args);
        offramp.env("XDG_CACHE_HOME", self.path("cache"));
        offramp
    }
}

/// The exit code, standard output and standard error.
fn outcome(command: &mut Command) -> (Option<i32>, String, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    (status.code(), String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap())
}

#[track_caller]
fn assert_refused(command: &mut Command, code: i32, phrase: &str) {
    let (status, _, stderr) = outcome(command);
    assert!(stderr.contains("offramp: error: ") && stderr.contains(phrase), "{stderr}");
    assert_eq!(status, Some(code));
}

#[test]
fn offramp_wins_over_every_kind_of_search_path() {
    let prefix = Prefix::install();
    let llvm = prefix.runtime("llvm", "19.1");
    symlink("../program", prefix.path("bin/link")).unwrap();
    for tags in ["--disable-new-dtags", "--enable-new-dtags"] {
        prefix.cc(PROGRAM, &format!("{llvm} -Wl,{tags},-rpath,$ORIGIN/llvm -o program"));
        assert_eq!(outcome(&mut Command::new(prefix.path("program"))).1, "llvm\n");
        for name in ["./program", "bin/link"] {
            assert_eq!(outcome(&mut prefix.run(&[name])), (Some(0), "lib64\n".into(), "".into()));
        }
    }
    assert_eq!(outcome(prefix.run(&["./program"]).env("LD_LIBRARY_PATH", "llvm")).1, "lib64\n");
}

/// A program that, like Python, links no runtime and opens a module that does.
fn module_and_opener(prefix: &Prefix, release: &str) {
    let llvm = prefix.runtime("llvm", release);
    let module = PROGRAM.replace("main", "speak");
    let rpath = "-Wl,--disable-new-dtags,-rpath,$ORIGIN/llvm";
    prefix.cc(&module, &format!("-shared -fPIC {llvm} {rpath} -o module.so"));
    let opener = r#"#include <dlfcn.h>
        int main(void) { ((int (*)(void))dlsym(dlopen("./module.so", RTLD_NOW), "speak"))(); }"#;
    prefix.cc(opener, "-ldl -o opener");
    assert_eq!(outcome(Command::new(prefix.path("opener")).current_dir(&prefix.0)).1, "llvm\n");
}

#[test]
fn a_module_with_an_rpath_gets_offramp_also_in_a_child() {
    let prefix = Prefix::install();
    module_and_opener(&prefix, "19.1");
    for command in [&["./opener"][..], &["sh", "-c", "LD_LIBRARY_PATH=llvm ./opener"]] {
        let (status, stdout, stderr) = outcome(&mut prefix.run(command));
        assert_eq!((status, &*stdout), (Some(0), "lib64\n"));
        assert!(!stderr.contains("not on offramp"), "{stderr}");
    }
}

#[test]
fn a_build_that_is_no_release_is_served_whatever_its_search_path() {
    let prefix = Prefix::install();
    for version in OTHER_BUILDS {
        let llvm = prefix.runtime("llvm", version);
        for search in ["--disable-new-dtags,-rpath,$ORIGIN/llvm", "-rpath,$ORIGIN/llvm", "-O1"] {
            prefix.cc(PROGRAM, &format!("{llvm} -Wl,{search} -o program"));
            let served = (Some(0), "lib64\n".into(), "".into());
            assert_eq!(outcome(&mut prefix.run(&["./program"])), served, "{version} {search}");
        }
    }
    let mut no_cache = prefix.run(&["./program"]);
    assert_refused(no_cache.env("XDG_CACHE_HOME", prefix.path("program")), 126, "XDG_CACHE_HOME");
}

#[test]
fn a_module_of_such_a_build_is_served_if_it_is_named_or_on_the_library_path() {
    let prefix = Prefix::install();
    for version in OTHER_BUILDS {
        module_and_opener(&prefix, version);
        let soname = format!("libomptarget.so.{version}");
        let (_, stdout, stderr) = outcome(&mut prefix.run(&["./opener"]));
        assert!(stdout == "llvm\n" && stderr.contains(&format!("--soname {soname}")), "{stderr}");

        let mut named = prefix.run(&["--soname", &soname, "sh", "-c", "LD_LIBRARY_PATH= ./opener"]);
        let mut on_path = prefix.run(&["./opener"]);
        for command in [&mut named, on_path.env("LD_LIBRARY_PATH", "absent:llvm")] {
            let (status, stdout, stderr) = outcome(command);
            assert_eq!((status, &*stdout), (Some(0), "lib64\n"));
            assert!(!stderr.contains("not on offramp"), "{stderr}");
        }
    }
    // A build that is only on the path does not make a run depend on the cache.
    let mut no_cache = prefix.run(&["true"]);
    no_cache.env("LD_LIBRARY_PATH", "llvm").env_remove("XDG_CACHE_HOME");
    assert_eq!(outcome(&mut no_cache).0, Some(0));
    for soname in ["libomptarget.so.99.0git", "libomptarget.so.22/../x", "libc.so.6"] {
        assert_refused(&mut prefix.run(&["--soname", soname, "true"]), 126, "knows only");
    }
}

#[test]
fn a_function_that_offramp_lacks_is_named_before_the_program_starts() {
    let prefix = Prefix::install();
    let caller = "void ompx_get_team_procs(void); void later(void) { ompx_get_team_procs(); }";
    for version in ["19.1", "22.0git"] {
        let llvm = prefix.runtime("llvm", version);
        prefix.cc(caller, &format!("-shared -fPIC {llvm} -o libcaller.so"));
        for tags in ["--disable-new-dtags", "--enable-new-dtags"] {
            let link = format!("{llvm} -Wl,{tags},-rpath,$ORIGIN/llvm:$ORIGIN -o program");
            let in_program = (format!("{PROGRAM} {caller}"), "-O0");
            for (source, library) in [in_program, (PROGRAM.into(), "-Wl,--no-as-needed,-lcaller")] {
                prefix.cc(&source, &format!("-L. {library} {link}"));
                assert_eq!(outcome(&mut Command::new(prefix.path("program"))).1, "llvm\n");
                assert_refused(
                    &mut prefix.run(&["./program"]),
                    126,
                    "imports ompx_get_team_procs ",
                );
            }
        }
    }
}

#[test]
fn offload_code_from_gcc_is_called_that() {
    let prefix = Prefix::install();
    let said = |program: &str| {
        let mut inspect = Command::new(prefix.path("bin/offramp"));
        inspect.env("OFFRAMP_BACKENDS", "host").arg("inspect").arg(prefix.path(program));
        let (ran, inspected) = (outcome(&mut prefix.run(&[program])), outcome(&mut inspect));
        assert_eq!((ran.0, inspected.0), (Some(0), Some(1)));
        [ran.2, inspected.2]
    };
    let source = |directive| {
        format!("int main(void) {{\n#pragma omp {directive}\n{{ volatile int x = 1; }} }}")
    };
    prefix.cc(&source("target"), "-fopenmp -o direct");
    prefix.cc(&source("target").replace("main", "work"), "-fopenmp -shared -fPIC -o libwork.so");
    prefix.cc(
        "int work(void); int main(void) { work(); }",
        "-L. -lwork -Wl,-rpath,$ORIGIN -o indirect",
    );
    for message in ["./direct", "./indirect"].into_iter().flat_map(said) {
        assert!(message.contains("has offload code from GCC"), "{message}");
    }
    prefix.cc(&source("parallel"), "-fopenmp -o threads");
    for message in said("./threads") {
        assert!(message.contains("has no offload code"), "{message}");
    }
}

#[test]
fn another_runtime_does_not_go_unnoticed() {
    let prefix = Prefix::install();
    module_and_opener(&prefix, "99.1");
    let llvm = prefix.runtime("llvm", "19.1");
    prefix.cc(PROGRAM, &format!("{llvm} -Wl,--disable-new-dtags,-rpath,$ORIGIN/llvm -o program"));
    for (command, runtime) in [(&["./opener"][..], "so.99.1"), (&["env", "./program"], "so.19.1")] {
        let (_, stdout, stderr) = outcome(&mut prefix.run(command));
        let warning = stderr.lines().find(|line| line.contains("not on offramp"));
        assert!(stdout == "llvm\n" && warning.is_some_and(|it| it.contains(runtime)), "{stderr}");
    }
}

#[test]
fn arguments_library_path_status_and_signals_pass_through() {
    let prefix = Prefix::install();
    let ours = prefix.path("lib64").canonicalize().unwrap().display().to_string();
    let script = r#"echo "$LD_LIBRARY_PATH|$LD_PRELOAD|$0|$1"; exit 7"#;
    let mut run = prefix.run(&["sh", "-c", script, "--help", "a b"]);
    let (status, stdout, stderr) = outcome(&mut run);
    assert_eq!((status, stdout), (Some(7), format!("{ours}|{ours}/{PRELOAD}|--help|a b\n")));
    assert!(stderr.starts_with("offramp: warning: sh has no offload code"), "{stderr}");
    assert!(outcome(run.env("LD_LIBRARY_PATH", "/a:/b")).1.starts_with(&format!("{ours}:/a:/b|")));

    let killed = prefix.run(&["sh", "-c", "kill -PIPE $$"]).output().unwrap();
    assert_eq!(killed.status.signal(), Some(13));
}

#[test]
fn a_static_program_runs_once() {
    let prefix = Prefix::install();
    let source = "#include <stdio.h>\nint main(void) { fputs(\"ran\", fopen(\"log\", \"a\")); }";
    for kind in ["-static", "-static-pie"] {
        prefix.cc(source, &format!("{kind} -o program"));
        assert_eq!(outcome(&mut prefix.run(&["./program"])).0, Some(0));
        assert_eq!(fs::read_to_string(prefix.path("log")).unwrap(), "ran");
        fs::remove_file(prefix.path("log")).unwrap();
    }
}

#[test]
fn the_local_rank_comes_from_the_innermost_launcher() {
    let prefix = Prefix::install();
    let mut run = prefix.run(&["--bind-device", "printenv", "OFFRAMP_LOCAL_RANK"]);
    assert!(outcome(&mut run).2.contains("found no local rank"));
    assert_eq!(outcome(run.env("SLURM_LOCALID", "0")).1, "0\n");
    assert_eq!(outcome(run.env("MPI_LOCALRANKID", "3")).1, "3\n");
    assert_refused(run.env("OMPI_COMM_WORLD_LOCAL_RANK", "x"), 126, "OMPI_COMM_WORLD_LOCAL_RANK");
}

#[test]
fn what_cannot_run_on_offramp_is_refused_with_the_reason() {
    let prefix = Prefix::install();
    let future = prefix.runtime("llvm", "99.1");
    prefix.cc(PROGRAM, &format!("{future} -Wl,-rpath,$ORIGIN/llvm -o program"));
    assert_refused(&mut prefix.run(&["./program"]), 126, "needs libomptarget.so.99.1");
    assert_refused(&mut prefix.run(&["./absent"]), 127, "there is no program ./absent");
    assert_refused(&mut prefix.run(&["program"]), 127, "write ./program");
    assert_refused(&mut prefix.run(&["./source.c"]), 126, "Permission denied");
    assert_refused(&mut prefix.run(&["--trace", "absent/t.json", "true"]), 126, "no folder");
    assert_refused(&mut prefix.run(&["--trace", "bin", "true"]), 126, "needs a regular file");
    fs::remove_file(prefix.path("share/offramp/libdir")).unwrap();
    assert_refused(&mut prefix.run(&["true"]), 126, "cannot find offramp's libraries");
}
