//! Code objects, arguments, stacks and limits.

use offramp_core::ErrorKind::{IncompatibleImage, InvalidArgument, NotFound, Unsupported};
use offramp_core::hal::Launch;
use offramp_core::image::Image;
use offramp_core::typed::{Buffer, Grid, Module};

use crate::compile;
use crate::fixture::{Fixture, assert_fails, env_number, image, open, simulate};

#[test]
fn narrow_and_hidden_arguments_arrive_in_every_version() {
    simulate(&["VERSION=4", "VERSION=5", "VERSION=6", "VERSION=4 OFFRAMP_SIM_ROCR=5.2"], || {
        let fixture = Fixture::new();
        let arguments = [fixture.shared, !0xfe, !0xffff_fffd, !0xfffc, u64::MAX];
        let words =
            fixture.run(&Launch::new(&*fixture.kernel("narrow"), &arguments, 1, 1)).unwrap();
        assert_eq!(words[..4], [1, 2, 3, u64::MAX]);

        let kernel = fixture.kernel("shape");
        let mut launch = Launch::new(&*kernel, &arguments[..1], 1, 1);
        launch.groups = [3, 1, 2];
        launch.threads = [5, 4, 3];
        assert_eq!(fixture.run(&launch).unwrap()[..6], [5, 4, 3, 15, 4, 6]);
    });
}

#[test]
fn a_recursive_kernel_gets_a_stack() {
    let runs = [
        "DEPTH=40",
        "DEPTH=40 OFFRAMP_SIM_ROCR=5.2",
        "DEPTH=40 VERSION=4",
        "DEPTH=200 LIBOMPTARGET_STACK_SIZE=100001",
        "DEPTH=200 LIBOMPTARGET_STACK_SIZE=100001 VERSION=4",
        // More than the hardware has.
        "DEPTH=400 LIBOMPTARGET_STACK_SIZE=200000",
    ];
    simulate(&runs, || {
        let fixture = Fixture::new();
        let depth = env_number("DEPTH").unwrap();
        let words =
            fixture.run(&Launch::new(&*fixture.kernel("recurse"), &[fixture.shared, depth], 1, 1));
        assert_eq!(words.unwrap()[0], depth * (depth + 1) / 2);
    });
}

#[test]
fn a_launch_beyond_the_limits_is_refused_and_harms_nothing() {
    simulate(&["", "OFFRAMP_SIM_ROCR=7"], || {
        let fixture = Fixture::new();
        let other = Fixture::start(1).unwrap();
        let small = fixture.kernel("small");
        let arguments = [fixture.shared];
        assert_eq!(small.max_threads(), 128);
        let launch = |groups, threads| Launch::new(&*small, &arguments, groups, threads);
        for (groups, threads) in [(1, 129), (1, 0), (0, 1), (1 << 25, 128)] {
            assert_fails(fixture.run(&launch(groups, threads)), InvalidArgument, "kernel small");
        }
        let mut oversized = launch(1, 1);
        oversized.shared_bytes = fixture.context.info().max_shared_bytes + 1;
        assert_fails(fixture.run(&oversized), InvalidArgument, "shared memory");
        assert_fails(fixture.run(&Launch::new(&*small, &[], 1, 1)), InvalidArgument, "0 arguments");
        assert_fails(other.run(&launch(1, 1)), InvalidArgument, "another device");
        oversized.shared_bytes -= 1;
        assert_eq!(fixture.run(&oversized).unwrap()[0], 1);
    });
}

#[test]
fn a_tall_grid_runs_whatever_the_runtime_reports() {
    simulate(&["OFFRAMP_SIM_ROCR=7"], || {
        let context = open(0).unwrap();
        let image = image();
        // SAFETY: the image is the test's own, and its constructors are sound.
        let corner =
            unsafe { Module::load(&context, &[&image]) }.unwrap().kernel("corner").unwrap();
        let run = |groups, threads| {
            let last = Buffer::from_slice(&context, &[0u64; 2])?;
            let mut grid = Grid::new(1, 1);
            grid.groups = groups;
            grid.threads = threads;
            // SAFETY: the kernel writes two words.
            context.scope(|stream| unsafe { stream.launch(&corner, grid, (&last,)) })?;
            last.to_vec()
        };
        assert_eq!(run([1, 1100, 1], [1, 64, 1]).unwrap(), [70_399, 0]);
        assert_eq!(run([1, 2, 1100], [1, 1, 64]).unwrap(), [1, 70_399]);
        assert_fails(run([1, 1 << 26, 1], [1, 64, 1]), InvalidArgument, "67108863");
        assert_eq!(corner.grid_for(usize::MAX).groups[0], u32::MAX / 256);
    });
}

#[test]
fn what_cannot_be_loaded_or_found_says_why() {
    simulate(&["OFFRAMP_SIM_ROCR=5.2"], || {
        let fixture = Fixture::new();
        let load = |processor, version| {
            // SAFETY: the image is the test's own, and its constructors are sound.
            unsafe {
                fixture.context.device().load(&Image::parse(&compile::kernels(processor, version))?)
            }
        };
        assert_fails(load("gfx90a", 6), IncompatibleImage, "-mcode-object-version=5");
        assert_fails(load("gfx942", 5), IncompatibleImage, "--offload-arch=gfx90a");
        assert_fails(load("gfx90a:xnack+", 5), IncompatibleImage, "xnack-");
        assert_fails(fixture.module.kernel("wide"), Unsupported, "16 bytes");
        assert_fails(fixture.module.kernel("table"), NotFound, "table");
        assert_fails(fixture.module.global("add"), NotFound, "add");
        assert_fails(fixture.module.global("add.kd"), NotFound, "add.kd");
        assert_eq!(fixture.module.global("table").unwrap().size, 32);
    });
}
