//! The same random sequences of constructs under offramp and under LLVM's own runtime.
//!
//! The model and the stand-ins were written with the runtime, and share its assumptions. LLVM's
//! runtime does not, and it is the one that users' programs were tested on.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use offramp_runner::{Backend, Launch, Runtime, parallel};

use super::Arguments;
use crate::openmp::{Builder, Source, Target};
use crate::toolchain::Clang;
use crate::{dist, shell, workspace};

const RELEASES: [u32; 2] = [19, 22];

/// What comparing some sequences found.
#[derive(Default)]
struct Agreement {
    steps: usize,
    /// How many sequences came to differ under each rule.
    differences: BTreeMap<String, usize>,
}

pub(super) fn check(arguments: &Arguments) -> Result<()> {
    let manual = shell::read_text(&workspace::root().join("docs/compatibility.md"))?;
    let ours = dist::libraries()?;
    let compilers = Clang::available(&RELEASES)?;
    let source = Source::named(&workspace::root().join("testing/differential"), "sequences")?;
    let compare_with = |clang: &Clang| -> Result<Agreement> {
        let program = Builder::new("differential", clang, Target::Host)?.build(&source)?;
        let print = |runtime: Runtime| {
            let mut launch = Launch::new(&program, Backend::Host, Some(runtime));
            launch.args =
                [arguments.first_seed, arguments.sequences].map(|it| it.to_string()).into();
            launch.library_path.extend((runtime == Runtime::Offramp).then(|| ours.clone()));
            launch.library_path.push(clang.libraries.clone());
            launch.set("TEST_ANY_RUNTIME", u8::from(runtime == Runtime::Llvm));
            let run = launch
                .run(workspace::root(), Duration::from_secs(120 + arguments.sequences / 4))?;
            run.fault().map_or(Ok(run.stdout), |fault| bail!("under {runtime:?}: {fault}"))
        };
        compare(&print(Runtime::Llvm)?, &print(Runtime::Offramp)?)
    };
    let results = parallel::map(&compilers, arguments.options.jobs, compare_with);
    for (Clang { release, .. }, result) in compilers.iter().zip(results) {
        let Agreement { steps, differences } = result.with_context(|| format!("LLVM {release}"))?;
        println!("LLVM {release}: {steps} steps agree; accepted differences: {differences:?}");
        // A sequence has 40 steps or more, and few should end early.
        ensure!(steps as u64 >= 20 * arguments.sequences, "too few steps were compared");
        for rule in differences.keys() {
            let is_listed = manual.contains(&format!("\n| {rule} |"));
            ensure!(is_listed, "docs/compatibility.md has no row for `{rule}`");
        }
    }
    Ok(())
}

/// Compares each sequence up to its first difference. A difference is accepted if this step or an
/// earlier one names a rule from `docs/compatibility.md`. Earlier steps count because one may
/// change only a reference count, which shows later.
fn compare(llvm: &str, ours: &str) -> Result<Agreement> {
    let mut agreement = Agreement::default();
    let [llvm, ours] = [llvm, ours].map(|text| text.split("seed ").collect::<Vec<&str>>());
    ensure!(llvm.len() == ours.len(), "the runs have different numbers of sequences");
    for (llvm, ours) in llvm.into_iter().zip(ours) {
        let mut rule = None;
        let mut history = String::new();
        for (theirs, own) in llvm.lines().zip(ours.lines()) {
            let step = theirs.split_once(" |").map_or(theirs, |(step, _)| step);
            let named = step.strip_suffix(']').and_then(|step| step.rsplit_once(" ["));
            rule = named.map(|(_, rule)| rule).filter(|rule| !rule.is_empty()).or(rule);
            history += &format!("{step}\n");
            ensure!(!own.contains("FAIL "), "seed {history}{own}");
            if theirs == own {
                agreement.steps += 1;
                continue;
            }
            // No rule lets offramp crash where LLVM's runtime does not.
            let Some(rule) = rule.filter(|_| !own.ends_with("crashed")) else {
                bail!("seed {history}LLVM:    {theirs}\nofframp: {own}");
            };
            *agreement.differences.entry(rule.into()).or_default() += 1;
            break;
        }
    }
    Ok(agreement)
}

#[cfg(test)]
mod tests {
    use super::compare;

    #[test]
    fn a_difference_is_accepted_only_after_a_rule() {
        let run = |rule, state| format!("seed 1\nenter a[0:1] [{rule}] | 1/1\nexit [] | {state}\n");
        assert!(compare(&run("", "1/-"), &run("", "1/1")).is_err());
        assert!(compare(&run("Aliases", "1/-"), &run("Aliases", "crashed")).is_err());
        let agreement = compare(&run("Aliases", "1/-"), &run("Aliases", "1/1")).unwrap();
        assert_eq!((agreement.steps, agreement.differences["Aliases"]), (2, 1));
    }
}
