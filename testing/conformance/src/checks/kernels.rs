//! Launches, arguments and a module's symbols.

use offramp_core::hal::{Kernel, Launch, Module};
use offramp_core::{ErrorKind, Result};

use crate::fixture::Fixture;
use crate::memory::{Random, WORD, to_bytes, transformed};
use crate::report::{CheckResult, Stop, ensure, ensure_equal, ensure_error};

fn run_and_wait(fixture: &Fixture<'_>, launch: &Launch<'_>) -> Result<()> {
    let mut stream = fixture.stream()?;
    stream.launch(launch)?;
    stream.inner.synchronize()
}

fn run_bump(fixture: &Fixture<'_>, kernel: &dyn Kernel) -> Result<()> {
    run_and_wait(fixture, &Launch::new(kernel, &[], 1, 1))
}

fn counter(fixture: &Fixture<'_>, module: &dyn Module) -> Result<Vec<u64>> {
    fixture.fetch_words(Fixture::global(module, "counter")?)
}

/// The points of a box with `x` changing fastest, each packed into three bytes.
fn points([x, y, z]: [u32; 3]) -> impl Iterator<Item = u64> + Clone {
    (0..x * y * z).map(move |i| u64::from((i % x) | (i / x % y) << 8 | (i / x / y) << 16))
}

pub(super) fn geometry(fixture: &Fixture<'_>) -> CheckResult {
    if fixture.is_cpu() {
        let kernel = fixture.module.kernel("bump")?;
        let mut launch = Launch::new(&*kernel, &[], 1, 1);
        launch.groups = [3, 2, 4];
        launch.threads = [5, 3, 2];
        run_and_wait(fixture, &launch)?;
        return ensure_equal(
            "a CPU kernel is called once",
            &counter(fixture, &*fixture.module)?,
            &[42],
        );
    }
    let kernel = fixture.module.kernel("locate")?;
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
        let to = fixture.device(&vec![0; expected.len() * WORD])?;
        let arguments = [to.address];
        let mut launch = Launch::new(&*kernel, &arguments, 1, 1);
        launch.groups = groups;
        launch.threads = threads;
        run_and_wait(fixture, &launch)?;
        ensure_equal(
            format_args!("{groups:?} groups of {threads:?}"),
            &fixture.fetch_words(to)?,
            &expected,
        )?;
    }
    Ok(())
}

pub(super) fn largest_group(fixture: &Fixture<'_>) -> CheckResult {
    let words = Random(10).words(5000);
    let data = fixture.device(&to_bytes(&words))?;
    let mut stream = fixture.stream()?;
    stream.transform_on(data, data, 1, 2, fixture.transform.max_threads() as usize)?;
    stream.inner.synchronize()?;
    let expected: Vec<_> = words.iter().map(|&word| transformed(word, 1)).collect();
    ensure_equal("the result", &fixture.fetch_words(data)?, &expected)
}

pub(super) fn shared_memory(fixture: &Fixture<'_>) -> CheckResult {
    // The kernel has a little static shared memory too.
    let most = (fixture.context.info().max_shared_bytes as usize).saturating_sub(256);
    if most == 0 {
        return Err(Stop::Skip("no shared memory"));
    }
    let kernel = fixture.module.kernel("reverse")?;
    let mut random = Random(11);
    for count in [1, 100, most / WORD, 300] {
        let mut words = random.words(count);
        let data = fixture.device(&to_bytes(&words))?;
        let arguments = [data.address, count as u64];
        let mut launch = Launch::new(&*kernel, &arguments, 1, kernel.max_threads().min(192));
        launch.shared_bytes = (count * WORD) as u32;
        run_and_wait(fixture, &launch)?;
        words.reverse();
        ensure_equal(format_args!("{count} words"), &fixture.fetch_words(data)?, &words)?;
    }
    Ok(())
}

/// One array serves every launch, since arguments are read before the call returns.
pub(super) fn many_arguments(fixture: &Fixture<'_>) -> CheckResult {
    const COUNT: usize = 40;
    const LAUNCHES: usize = 50;
    let kernel = fixture.module.kernel("spread")?;
    let words = Random(12).words(COUNT * LAUNCHES);
    let to = fixture.device(&[0; COUNT * LAUNCHES * WORD])?;
    let mut arguments = [0; 1 + COUNT];
    let mut stream = fixture.stream()?;
    for (index, words) in words.chunks(COUNT).enumerate() {
        arguments[0] = to.words(index * COUNT, COUNT).address;
        arguments[1..].copy_from_slice(words);
        stream.launch(&Launch::new(&*kernel, &arguments, 1, 1))?;
    }
    arguments.fill(0);
    stream.inner.synchronize()?;
    ensure_equal("the arguments", &fixture.fetch_words(to)?, &words)
}

pub(super) fn globals(fixture: &Fixture<'_>) -> CheckResult {
    let module = &*fixture.module;
    let kernel = fixture.module.kernel("bump")?;
    let zeros = Fixture::global(module, "zeros")?;
    ensure_equal("`zeros` at first", &fixture.fetch_words(zeros)?, &[0; 4])?;
    ensure_equal("`counter` at first", &counter(fixture, module)?, &[41])?;
    run_bump(fixture, &*kernel)?;
    ensure_equal("a kernel's write", &counter(fixture, module)?, &[42])?;
    fixture.store(zeros.words(3, 1), &to_bytes(&[100]))?;
    run_bump(fixture, &*kernel)?;
    ensure_equal("a kernel's read", &counter(fixture, module)?, &[143])
}

pub(super) fn reloads(fixture: &Fixture<'_>) -> CheckResult {
    let device = fixture.context.device();
    for round in 0..10 {
        // The module must not borrow from its image.
        let mut bytes = fixture.image.bytes().to_vec();
        // SAFETY: the suite's caller vouches for the images.
        let module = unsafe { device.load(&offramp_core::image::Image::parse(&bytes)?) }?;
        bytes.fill(0);
        let kernel = module.kernel("bump")?;
        run_bump(fixture, &*kernel)?;
        ensure_equal(format_args!("load {round}"), &counter(fixture, &*module)?, &[42])?;
        // A kernel keeps its module loaded.
        drop(module);
        run_bump(fixture, &*kernel)?;
    }
    ensure_equal("a module loaded all along", &counter(fixture, &*fixture.module)?, &[41])
}

pub(super) fn missing_symbols(fixture: &Fixture<'_>) -> CheckResult {
    for name in ["absent", "", "bump\0", "malloc"] {
        ensure_error(
            &format!("kernel {name:?}"),
            fixture.module.kernel(name),
            ErrorKind::NotFound,
        )?;
        ensure_error(
            &format!("variable {name:?}"),
            fixture.module.global(name),
            ErrorKind::NotFound,
        )?;
    }
    ensure_error("a variable as a kernel", fixture.module.kernel("counter"), ErrorKind::NotFound)?;
    let message = fixture.module.kernel("absent").err().map(|error| error.to_string());
    ensure!(message.as_ref().is_some_and(|it| it.contains("absent")), "no name in {message:?}");
    Ok(())
}
