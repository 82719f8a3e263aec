//! The pool of device memory.

use std::collections::{BTreeMap, BTreeSet};
use std::thread;
use std::time::{Duration, Instant};

use offramp_core::hal::{MemoryKind, QueueModel};
use offramp_core::sync::Mutex;
use offramp_core::{Allocation, Context, ErrorKind};
use offramp_testing_support::fuzz::Random;
use offramp_testing_support::mock::Mock;

const MIB: usize = 1 << 20;

fn start(variables: &[(&str, &str)]) -> (Mock, Context) {
    let mock = Mock::default();
    let context = mock.context(QueueModel::InOrder, variables).unwrap();
    (mock, context)
}

fn release(context: &Context, allocation: Allocation) {
    // SAFETY: no work ever uses these tests' memory.
    unsafe { context.release(allocation) }
}

fn held(mock: &Mock) -> usize {
    mock.state().held(MemoryKind::Device)
}

#[test]
fn threads_get_aligned_blocks_that_are_apart_and_all_go_back() {
    let (mock, context) = start(&[("OFFRAMP_POOL_LIMIT", "4M")]);
    let ends = Mutex::new(BTreeMap::new());
    let give_back = |allocation: Allocation| {
        ends.lock().remove(&allocation.address());
        release(&context, allocation);
    };
    let work = |seed| {
        let mut random = Random(seed);
        let mut live = Vec::new();
        for _ in 0..3000 {
            if random.below(100) < live.len() {
                give_back(live.swap_remove(random.below(live.len())));
                continue;
            }
            let scale = 1 << random.below(22);
            let align = 1 << random.below(14);
            let size = random.below(scale);
            let block = context.allocate(size, align).unwrap();
            let start = block.address();
            let end = block.address() + block.size() as u64;
            assert!(start.is_multiple_of(align as u64) && block.size() >= size.max(1));
            let driver_end =
                mock.state().blocks.range(..=start).last().map(|(at, it)| at + it.1 as u64);
            assert!(driver_end >= Some(end), "{block:x?} is not the driver's");
            let mut ends = ends.lock();
            assert!(ends.range(..end).next_back().is_none_or(|(_, &other)| other <= start));
            ends.insert(start, end);
            live.push(block);
        }
        live.into_iter().for_each(give_back);
    };
    thread::scope(|scope| (0..4).for_each(|seed| _ = scope.spawn(move || work(seed))));
    assert!((1..=4 * MIB).contains(&held(&mock)), "{} bytes are idle", held(&mock));
    drop(context);
    assert_eq!(held(&mock), 0);
}

#[test]
fn a_warm_pool_leaves_the_driver_alone() {
    let (mock, context) = start(&[]);
    let round = || {
        let blocks = [1, 100, 100, 5000, MIB, 16 * MIB].map(|it| context.allocate(it, 8).unwrap());
        blocks.into_iter().for_each(|block| release(&context, block));
        mock.state().allocations
    };
    // The largest is beyond the reserve, and is kept once it has been asked for again.
    round();
    let cold = round();
    assert_eq!([round(), round()], [cold; 2]);
}

#[test]
fn past_the_reserve_the_oldest_goes_back() {
    // Half of the reserve is for blocks, and the mock's is 8 MiB.
    let (mock, context) = start(&[]);
    let blocks = [2 * MIB, MIB, 3 * MIB, 50 * MIB].map(|size| context.allocate(size, 8).unwrap());
    blocks.into_iter().for_each(|block| release(&context, block));
    assert_eq!(held(&mock), 4 * MIB);
    assert!(context.trim() && held(&mock) == 0 && !context.trim());
}

#[test]
fn a_repeated_size_goes_back_once_it_is_left_unused() {
    let (mock, context) = start(&[]);
    (0..2).for_each(|_| release(&context, context.allocate(20 * MIB, 8).unwrap()));
    assert_eq!(held(&mock), 20 * MIB);
    let started = Instant::now();
    while held(&mock) > 0 {
        assert!(started.elapsed() < Duration::from_secs(60));
        thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn a_large_allocation_is_the_drivers_own_and_of_its_size() {
    let (mock, context) = start(&[]);
    for size in [8193, 100_000, MIB + 1] {
        let block = context.allocate(size, 256).unwrap();
        assert_eq!(mock.state().blocks.get(&block.address()), Some(&(MemoryKind::Device, size)));
        release(&context, block);
    }
}

#[test]
fn exposed_memory_is_reused_only_after_a_wait_for_foreign_work() {
    for size in [64, MIB] {
        let (mock, context) = start(&[]);
        mock.state().foreign_waits = Some(0);
        let mut seen = BTreeSet::new();
        while mock.state().foreign_waits == Some(0) {
            let block = context.allocate(size, 8).unwrap();
            assert!(seen.insert(block.address()) && held(&mock) < 4 * MIB);
            // SAFETY: no work ever uses these tests' memory.
            unsafe { context.release_exposed(block) };
        }
        assert!(seen.len() > 1 && seen.contains(&context.allocate(size, 8).unwrap().address()));
    }
}

#[test]
fn idle_memory_is_given_back_before_exhaustion_is_reported() {
    let (mock, context) = start(&[]);
    mock.state().capacity = Some(10 * MIB);
    let kept = context.allocate(2 * MIB, 8).unwrap();
    release(&context, context.allocate(6 * MIB, 8).unwrap());
    let large = context.allocate(8 * MIB, 8).unwrap();
    for size in [1, MIB, usize::MAX - 7, usize::MAX] {
        assert_eq!(context.allocate(size, 256).unwrap_err().kind(), ErrorKind::OutOfMemory);
    }
    assert!(mock.state().blocks.contains_key(&kept.address()));
    release(&context, large);
    release(&context, context.allocate(1, 8).unwrap());
}

#[test]
fn a_small_block_needs_no_room_for_a_whole_slab() {
    let (mock, context) = start(&[]);
    mock.state().capacity = Some(8192);
    assert!(context.allocate(4000, 8).is_ok());
}

#[test]
fn with_the_pool_off_each_block_is_the_drivers_own() {
    for variable in ["OFFRAMP_POOL_LIMIT", "LIBOMPTARGET_MEMORY_MANAGER_THRESHOLD"] {
        let (mock, context) = start(&[(variable, "0")]);
        let block = context.allocate(100, 8).unwrap();
        assert!(!context.pools_memory() && held(&mock) == 100, "{variable}");
        release(&context, block);
        assert_eq!(held(&mock), 0, "{variable}");
    }
}

#[test]
fn only_sizes_above_the_threshold_bypass_the_pool() {
    let (mock, context) = start(&[("LIBOMPTARGET_MEMORY_MANAGER_THRESHOLD", "8K")]);
    release(&context, context.allocate(8193, 8).unwrap());
    assert_eq!(held(&mock), 0);
    release(&context, context.allocate(8192, 8).unwrap());
    assert!(held(&mock) > 0);
}

#[test]
fn an_alignment_that_cannot_be_kept_is_refused() {
    let (_, context) = start(&[]);
    for align in [0, 3, 1 << 17] {
        assert_eq!(context.allocate(8, align).unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
}
