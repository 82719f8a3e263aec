//! A warm launch allocates nothing, on the host or on the device.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use offramp_omp::{Item, MapType};
use offramp_testing_support::mock::Mock;

use crate::fixture::{ConstructKind, Fixture, MODELS, Script, TO_FROM, whole};

thread_local! {
    /// The mock in use, whose own allocations are not the runtime's.
    static WATCHED: Cell<Option<&'static Mock>> = const { Cell::new(None) };
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if WATCHED.get().is_some_and(|mock| !mock.0.is_locked()) {
            ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        }
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(address, layout) }
    }
}

/// The allocations on the host and on the device that ten launches make.
fn allocations(fixture: &'static Fixture, items: &[Item]) -> [usize; 2] {
    let script = Script::default();
    let before = fixture.mock.state().allocations;
    WATCHED.set(Some(&fixture.mock));
    for _ in 0..10 {
        ConstructKind::Target.complete(&mut fixture.region(&script, items).unwrap()).unwrap();
    }
    WATCHED.set(None);
    [ALLOCATIONS.take(), fixture.mock.state().allocations - before]
}

#[test]
fn a_warm_launch_allocates_nothing() {
    let mut resident = [0; 1000];
    let mut small = [[0; 100]; 8];
    let resident = whole(&mut resident, TO_FROM | MapType::PARAMETER);
    let types = [TO_FROM, MapType::TO, MapType::FROM, MapType::PRIVATE | MapType::TO];
    let small = small.iter_mut().zip(types.into_iter().cycle());
    let small: Vec<_> = small.map(|(words, it)| whole(words, it | MapType::PARAMETER)).collect();
    for model in MODELS {
        for items in [&[][..], &[resident], &small[..1], &small] {
            let fixture = Box::leak(Box::new(Fixture::new(model, &[])));
            fixture.run(ConstructKind::Enter, &[resident]).unwrap();
            assert!(allocations(fixture, items)[0] > 0, "a cold launch looks its kernel up");
            assert_eq!(allocations(fixture, items), [0, 0], "{model:?} with {} items", items.len());
        }
    }
}
