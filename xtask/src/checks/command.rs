//! The `offramp` command, as a user meets it: from the distribution, on programs built by clang.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::openmp::{Builder, Source, Target};
use crate::toolchain::Clang;
use crate::{dist, drivers, shell, workspace};

pub(super) fn check() -> Result<()> {
    let dist = dist::folder()?;
    for clang in Clang::available(&Clang::RELEASES)? {
        // The hardest case: a DT_RPATH outranks LD_LIBRARY_PATH.
        let mut saxpy = Source::named(&workspace::root().join("examples/openmp"), "saxpy")?;
        saxpy.flags.push(format!("-Wl,--disable-new-dtags,-rpath,{}", clang.libraries.display()));
        let program = Builder::new("command", &clang, Target::Host)?.build(&saxpy)?;
        runs_on_offramp(Command::new(dist.join("bin/offramp")), &program)?;
        let phrases =
            [&format!("clang version {}.", clang.release), "runs on host 0", "kernel in main"];
        expect(offramp(&dist, "inspect").arg(&program), &phrases)?;
        println!("clang {}: ok", clang.release);
    }
    runs_modules(&dist)?;
    checks_mappings(&dist)?;
    demangles_kernels(&dist)?;
    describes_gpus(&dist)
}

/// Checks that `inspect` names C++ kernels as the source does.
fn demangles_kernels(dist: &Path) -> Result<()> {
    let source = Source::named(&workspace::root().join("testing/programs"), "cxx_captures")?;
    let program = Builder::new("programs", &Clang::main()?, Target::Host)?.build(&source)?;
    let printed = shell::output(offramp(dist, "inspect").arg(program))?;
    let is_readable = printed.contains("::") && !printed.contains(" _Z");
    ensure!(is_readable, "inspect did not demangle the kernels:\n{printed}");
    Ok(())
}

/// `--check` and `--check-json`, on a program that exits with 0 after a certain mistake.
fn checks_mappings(dist: &Path) -> Result<()> {
    let mut source =
        Source::named(&workspace::root().join("testing/programs/libraries"), "overrun")?;
    let clang = Clang::main()?;
    let plain = Builder::new("command", &clang, Target::Host)?.build(&source)?;
    source.flags.push("-g".into());
    let labelled = Builder::new("command-labelled", &clang, Target::Host)?.build(&source)?;
    let scratch = tempfile::tempdir()?;
    let run = |args, program: &Path| {
        let output =
            offramp(dist, args).arg(program).current_dir(&scratch).env("PMI_RANK", "2").output()?;
        anyhow::Ok((output.status.code(), String::from_utf8(output.stderr)?))
    };
    ensure!(run("run", &plain)? == (Some(0), String::new()), "it was checked unasked");

    let (status, printed) = run("run --check", &plain)?;
    let phrases =
        ["error: the region at line 4 of main writes past the end of list item 1", "with -g"];
    ensure!(
        status == Some(1) && phrases.iter().all(|it| printed.contains(it)),
        "{status:?}:\n{printed}"
    );

    let (status, printed) = run("run --check-json found.json", &labelled)?;
    let json: Value =
        serde_json::from_slice(&shell::read(&scratch.path().join("found.rank2.json"))?)?;
    let (finding, variable) = (&json["findings"][0], &json["findings"][0]["variables"][0]);
    let facts = json!([
        json["errors"],
        json["complete"],
        finding["kind"],
        finding["at"]["line"],
        finding["count"],
        variable["name"],
        variable["offset"]
    ]);
    ensure!(
        facts == json!([1, true, "write-out-of-bounds", 4, 3, "x[0:4]", 16]),
        "wrong facts in {json}"
    );
    let is_same = finding["message"].as_str().is_some_and(|it| printed.contains(it));
    ensure!(status == Some(1) && is_same, "{status:?}:\n{printed}");

    shell::write(&scratch.path().join("notes.txt"), "mine")?;
    let (_, printed) = run("run --check-json notes.txt", &plain)?;
    ensure!(
        printed.contains("would overwrite notes.txt"),
        "a user's file was accepted:\n{printed}"
    );
    Ok(())
}

/// A program that links no runtime opens a module whose `DT_RPATH` leads to LLVM's.
fn runs_modules(dist: &Path) -> Result<()> {
    let clang = Clang::main()?;
    let sources = workspace::root().join("testing/programs/libraries");
    let scratch = tempfile::tempdir()?;
    let opener = scratch.path().join("opener");
    shell::run(Command::new("cc").arg(sources.join("opener.c")).args(["-ldl", "-o"]).arg(&opener))?;
    let mut module = Source::named(&sources, "module")?;
    module.flags.push(format!("-Wl,--disable-new-dtags,-rpath,{}", clang.libraries.display()));
    let run = |target| {
        let mut run = offramp(dist, "run");
        run.arg(&opener).arg(Builder::new("command", &clang, target)?.build(&module)?);
        anyhow::Ok(run)
    };
    let on_host = ["on one of 3 devices: 1", "at exit: 1"];
    expect(run(Target::Host)?.env("OFFRAMP_HOST_DEVICES", "3"), &on_host)?;

    // Modules from two releases share a runtime only if the first is in the global scope.
    for other in Clang::available(&[22])? {
        let second = Builder::new("command", &other, Target::Host)?.build(&module)?;
        for is_global in [false, true] {
            let mut both = run(Target::Host)?;
            let ran = both.arg(&second).envs(is_global.then_some(("TEST_GLOBAL", "1"))).output()?;
            let said = String::from_utf8_lossy(&ran.stderr);
            let has_warned = said.contains("modules from different releases");
            ensure!(ran.status.success() && has_warned != is_global, "{both:?} said:\n{said}");
        }
    }

    let mut simulated = run(Target::Amd("gfx90a".into()))?;
    simulated.env("LD_LIBRARY_PATH", drivers::hsa_simulator()?);
    expect(&mut simulated, &["driver started: 1", "at exit: 1"])
}

fn offramp(dist: &Path, args: &str) -> Command {
    let mut command = Command::new(dist.join("bin/offramp"));
    command.args(args.split(' ')).env("OMP_TARGET_OFFLOAD", "mandatory");
    command
}

fn expect(command: &mut Command, phrases: &[&str]) -> Result<()> {
    let printed = shell::output(command)?;
    for phrase in phrases {
        ensure!(printed.contains(phrase), "{command:?} did not print `{phrase}`:\n{printed}");
    }
    Ok(())
}

/// Checks that `offramp run` puts `program` on offramp. LLVM's runtime always has four host
/// devices, so only offramp can answer with three.
pub(super) fn runs_on_offramp(mut run: Command, program: &Path) -> Result<()> {
    run.args(["run", "--bind-device"]).arg(program).env("OMP_TARGET_OFFLOAD", "mandatory");
    run.env("OFFRAMP_HOST_DEVICES", "3").env("OMPI_COMM_WORLD_LOCAL_RANK", "5");
    expect(&mut run, &["on device 2 of 3"])
}

/// Checks `info` and `inspect` with a simulated gfx942 as the only device.
fn describes_gpus(dist: &Path) -> Result<()> {
    let saxpy = Source::named(&workspace::root().join("examples/openmp"), "saxpy")?;
    let clang = Clang::main()?;
    let simulator = drivers::hsa_simulator()?;
    let simulated = |args| {
        let mut command = offramp(dist, args);
        command.env("LD_LIBRARY_PATH", &simulator).env("OFFRAMP_SIM_ARCH", "gfx942");
        command.env("OFFRAMP_BACKENDS", "amdgpu");
        command
    };
    let phrases = ["--offload-arch=gfx942", "cuda: no devices: ", "  OMPX_APU_MAPS="];
    expect(&mut simulated("info"), &phrases)?;
    // AMD's devices are numbered first, so only NVIDIA's show that the GPUs lead.
    let mut nvidia = offramp(dist, "info");
    nvidia.env("LD_LIBRARY_PATH", drivers::cuda_standin()?).env("OFFRAMP_BACKENDS", "cuda,host");
    expect(&mut nvidia, &["\n\ncuda:\n  0: ", "  OFFRAMP_CUDA_GRAPHS="])?;
    for (target, verdict) in [
        (Target::Amd("gfx942".into()), "runs on amdgpu 0"),
        (Target::Amd("gfx90a".into()), "rebuild with --offload-arch=gfx942"),
        (Target::Ptx, "OFFRAMP_BACKENDS"),
    ] {
        let program = Builder::new("programs", &clang, target)?.build(&saxpy)?;
        expect(simulated("inspect").arg(program), &[verdict, "kernel in main"])?;
    }
    Ok(())
}
