//! A construct unlocks the table while it allocates and copies. These tests do what other threads
//! might do just then.

use std::sync::mpsc;

use offramp_core::hal::QueueModel;
use offramp_omp::{Construct, Item, MapType};
use offramp_testing_support::mock::MODELS;

use crate::fixture::{
    ConstructKind, Fixture, Script, TO_FROM, pointee, scramble, scrambling, whole,
};

/// Without a pool, every new mapping calls the driver.
fn fixture(model: QueueModel) -> &'static Fixture {
    Box::leak(Box::new(Fixture::new(model, &[("OFFRAMP_POOL_LIMIT", "0")])))
}

/// Runs a region. While it allocates, `first` is called and then an `enter data` of `entering`
/// begins.
fn interrupted(
    fixture: &'static Fixture,
    (script, items): (&Script, &[Item]),
    first: impl FnOnce() + Send + 'static,
    entering: Item,
) {
    let (sender, receiver) = mpsc::channel::<Construct<'static>>();
    fixture.mock.state().interruption = Some(Box::new(move || {
        first();
        let mut enter = fixture.construct(&[entering]).unwrap();
        ConstructKind::Enter.start(&mut enter).unwrap();
        sender.send(enter).unwrap();
    }));
    ConstructKind::Target.complete(&mut fixture.region(script, items).unwrap()).unwrap();
    receiver.try_recv().unwrap().finish().unwrap();
}

#[test]
fn a_region_that_has_to_wait_keeps_the_references_that_it_took() {
    for fixture in MODELS.map(fixture) {
        let mut results = [5];
        let mut structure = [0];
        let mut ours = [0];
        let mut theirs = [0];
        let shared = whole(&mut results, TO_FROM | MapType::PARAMETER);
        fixture.run(ConstructKind::Enter, &[shared, whole(&mut structure, MapType::TO)]).unwrap();
        ConstructKind::Target
            .complete(&mut fixture.region(&scrambling(None, 0), &[shared]).unwrap())
            .unwrap();

        // The exit copies nothing back, since the region has a reference by then.
        let exit = move || fixture.run(ConstructKind::Exit, &[shared]).unwrap();
        let entering = pointee(&mut structure, &mut theirs, MapType::TO);
        let items = [shared, pointee(&mut structure, &mut ours, MapType::TO)];
        interrupted(fixture, (&scrambling(None, 0), &items), exit, entering);
        assert_eq!(results, [scramble(scramble(5))]);
    }
}

#[test]
fn a_region_waits_for_another_to_attach_the_same_pointer() {
    for fixture in MODELS.map(fixture) {
        let mut structure = [0];
        let mut data = [5];
        let mut new = [0];
        let member = pointee(&mut structure, &mut data, MapType::empty());
        let both = [whole(&mut structure, MapType::TO), whole(&mut data, MapType::TO)];
        fixture.run(ConstructKind::Enter, &both).unwrap();

        let items = [whole(&mut structure, MapType::PARAMETER), member, whole(&mut new, TO_FROM)];
        interrupted(fixture, (&scrambling(Some(0), 0), &items), || (), member);
        assert_eq!((fixture.on_device(member.begin), data), (scramble(5), [5]));
    }
}

#[test]
fn an_update_that_outlives_its_mapping_disturbs_no_other() {
    for fixture in MODELS.map(|model| Fixture::new(model, &[])) {
        // Two words that are aligned to eight bytes and no more, so that they need the same room.
        let mut words = [0; 4];
        let at = usize::from(words.as_ptr().addr().is_multiple_of(16));
        words[at] = 1;
        words[at + 2] = 2;
        let [old, new] = [at, at + 2].map(|at| whole(&mut words[at..=at], MapType::TO));
        fixture.run(ConstructKind::Enter, &[old]).unwrap();
        let address = fixture.device().mapped_address(old.begin).unwrap();
        let mut update = fixture.construct(&[old]).unwrap();
        ConstructKind::Update.start(&mut update).unwrap();
        fixture.run(ConstructKind::Exit, &[old]).unwrap();
        fixture.run(ConstructKind::Enter, &[new]).unwrap();
        update.finish().unwrap();
        assert_eq!(fixture.on_device(new.begin), 2);
        // Only now is its memory free for another.
        fixture.run(ConstructKind::Enter, &[old]).unwrap();
        assert_eq!(fixture.device().mapped_address(old.begin).unwrap(), address);
    }
}
