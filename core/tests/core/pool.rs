//! The pool of device memory.

use std::collections::BTreeMap;
use std::thread;

use offramp_core::hal::{MemoryKind, QueueModel};
use offramp_core::sync::Mutex;
use offramp_core::{Allocation, Context, ErrorKind};

use crate::fuzz::Random;
use crate::mock::Mock;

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
        let (mut random, mut live) = (Random(seed), Vec::new());
        for _ in 0..3000 {
            if random.below(100) < live.len() {
                give_back(live.swap_remove(random.below(live.len())));
                continue;
            }
            let (scale, align) = (1 << random.below(22), 1 << random.below(9));
            let size = random.below(scale);
            let block = context.allocate(size, align).unwrap();
            let (start, end) = (block.address(), block.address() + block.size() as u64);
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
    let cold = round();
    assert_eq!([round(), round()], [cold; 2]);
}

#[test]
fn past_the_idle_limit_the_oldest_goes_back() {
    let (mock, context) = start(&[("OFFRAMP_POOL_LIMIT", "5M")]);
    let blocks = [MIB, 2 * MIB, 3 * MIB].map(|size| context.allocate(size, 8).unwrap());
    blocks.into_iter().for_each(|block| release(&context, block));
    assert_eq!(held(&mock), 5 * MIB);
    assert!(context.trim() && held(&mock) == 0 && !context.trim());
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
    mock.state().capacity = Some(4096);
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
    for align in [0, 3, 512] {
        assert_eq!(context.allocate(8, align).unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
}
