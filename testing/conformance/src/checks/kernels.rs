//! Launches, arguments and a module's symbols.

use offramp_core::hal::{Kernel, Launch, Module};
use offramp_core::{ErrorKind, Result};

use crate::memory::{Random, WORD, to_bytes, transformed};
use crate::report::{Stop, Verdict, ensure, refused, same};
use crate::rig::Rig;

fn finish(rig: &Rig<'_>, launch: &Launch<'_>) -> Result<()> {
    let mut lane = rig.lane()?;
    lane.launch(launch)?;
    lane.stream.synchronize()
}

fn bump(rig: &Rig<'_>, kernel: &dyn Kernel) -> Result<()> {
    finish(rig, &Launch::new(kernel, &[], 1, 1))
}

fn counter(rig: &Rig<'_>, module: &dyn Module) -> Result<Vec<u64>> {
    rig.fetch_words(Rig::global(module, "counter")?)
}

/// The points of a box with `x` changing fastest, each packed into three bytes.
fn points([x, y, z]: [u32; 3]) -> impl Iterator<Item = u64> + Clone {
    (0..x * y * z).map(move |i| u64::from((i % x) | (i / x % y) << 8 | (i / x / y) << 16))
}

pub(super) fn geometry(rig: &Rig<'_>) -> Verdict {
    if rig.is_cpu() {
        let kernel = rig.module.kernel("bump")?;
        let mut launch = Launch::new(&*kernel, &[], 1, 1);
        (launch.groups, launch.threads) = ([3, 2, 4], [5, 3, 2]);
        finish(rig, &launch)?;
        return same("a CPU kernel is called once", &counter(rig, &*rig.module)?, &[42]);
    }
    let kernel = rig.module.kernel("locate")?;
    for (groups, threads) in [
        ([1, 1, 1], [1, 1, 1]),
        ([7, 1, 1], [65, 1, 1]),
        ([2, 5, 1], [1, 9, 1]),
        ([1, 1, 3], [4, 1, 1]),
        ([1, 1, 1], [1, 1, 6]),
        ([3, 2, 4], [5, 3, 7]),
    ] {
        let depth = u64::from(groups[2]) << 48;
        let of_group = |group: u64| points(threads).map(move |thread| thread | group << 24 | depth);
        // One more word, which no thread may touch.
        let expected: Vec<_> = points(groups).flat_map(of_group).chain([0]).collect();
        let to = rig.device(&vec![0; expected.len() * WORD])?;
        let arguments = [to.address];
        let mut launch = Launch::new(&*kernel, &arguments, 1, 1);
        (launch.groups, launch.threads) = (groups, threads);
        finish(rig, &launch)?;
        same(format_args!("{groups:?} groups of {threads:?}"), &rig.fetch_words(to)?, &expected)?;
    }
    Ok(())
}

pub(super) fn largest_group(rig: &Rig<'_>) -> Verdict {
    let words = Random(10).words(5000);
    let data = rig.device(&to_bytes(&words))?;
    let mut lane = rig.lane()?;
    lane.transform_on(data, data, 1, 2, rig.transform.max_threads() as usize)?;
    lane.stream.synchronize()?;
    let expected: Vec<_> = words.iter().map(|&word| transformed(word, 1)).collect();
    same("the result", &rig.fetch_words(data)?, &expected)
}

pub(super) fn shared_memory(rig: &Rig<'_>) -> Verdict {
    // The kernel has a little static shared memory too.
    let most = (rig.context.info().max_shared_bytes as usize).saturating_sub(256);
    if most == 0 {
        return Err(Stop::Skip("no shared memory"));
    }
    let (kernel, mut random) = (rig.module.kernel("reverse")?, Random(11));
    for count in [1, 100, most / WORD, 300] {
        let mut words = random.words(count);
        let data = rig.device(&to_bytes(&words))?;
        let arguments = [data.address, count as u64];
        let mut launch = Launch::new(&*kernel, &arguments, 1, kernel.max_threads().min(192));
        launch.shared_bytes = (count * WORD) as u32;
        finish(rig, &launch)?;
        words.reverse();
        same(format_args!("{count} words"), &rig.fetch_words(data)?, &words)?;
    }
    Ok(())
}

/// One array serves every launch, since arguments are read before the call returns.
pub(super) fn many_arguments(rig: &Rig<'_>) -> Verdict {
    const COUNT: usize = 40;
    const LAUNCHES: usize = 50;
    let (kernel, words) = (rig.module.kernel("spread")?, Random(12).words(COUNT * LAUNCHES));
    let to = rig.device(&[0; COUNT * LAUNCHES * WORD])?;
    let (mut arguments, mut lane) = ([0; 1 + COUNT], rig.lane()?);
    for (index, words) in words.chunks(COUNT).enumerate() {
        arguments[0] = to.words(index * COUNT, COUNT).address;
        arguments[1..].copy_from_slice(words);
        lane.launch(&Launch::new(&*kernel, &arguments, 1, 1))?;
    }
    arguments.fill(0);
    lane.stream.synchronize()?;
    same("the arguments", &rig.fetch_words(to)?, &words)
}

pub(super) fn globals(rig: &Rig<'_>) -> Verdict {
    let (module, kernel) = (&*rig.module, rig.module.kernel("bump")?);
    let zeros = Rig::global(module, "zeros")?;
    same("`zeros` at first", &rig.fetch_words(zeros)?, &[0; 4])?;
    same("`counter` at first", &counter(rig, module)?, &[41])?;
    bump(rig, &*kernel)?;
    same("a kernel's write", &counter(rig, module)?, &[42])?;
    rig.store(zeros.words(3, 1), &to_bytes(&[100]))?;
    bump(rig, &*kernel)?;
    same("a kernel's read", &counter(rig, module)?, &[143])
}

pub(super) fn reloads(rig: &Rig<'_>) -> Verdict {
    let device = rig.context.device();
    for round in 0..10 {
        // The module must not borrow from its image.
        let mut bytes = rig.image.bytes().to_vec();
        let module = device.load(&offramp_core::image::Image::parse(&bytes)?)?;
        bytes.fill(0);
        let kernel = module.kernel("bump")?;
        bump(rig, &*kernel)?;
        same(format_args!("load {round}"), &counter(rig, &*module)?, &[42])?;
        // A kernel keeps its module loaded.
        drop(module);
        bump(rig, &*kernel)?;
    }
    same("a module loaded all along", &counter(rig, &*rig.module)?, &[41])
}

pub(super) fn missing_symbols(rig: &Rig<'_>) -> Verdict {
    for name in ["absent", "", "bump\0", "malloc"] {
        refused(&format!("kernel {name:?}"), rig.module.kernel(name), ErrorKind::NotFound)?;
        refused(&format!("variable {name:?}"), rig.module.global(name), ErrorKind::NotFound)?;
    }
    refused("a variable as a kernel", rig.module.kernel("counter"), ErrorKind::NotFound)?;
    let message = rig.module.kernel("absent").err().map(|error| error.to_string());
    ensure!(message.as_ref().is_some_and(|it| it.contains("absent")), "no name in {message:?}");
    Ok(())
}
