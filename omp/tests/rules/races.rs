//! A construct lets go of the table while it allocates and copies. These tests do what other
//! threads might just then.

use std::sync::mpsc;

use offramp_core::hal::QueueModel;
use offramp_omp::{Construct, Item, MapType};

use crate::mock::MODELS;
use crate::rig::{Rig, Script, TO_FROM, Verb, pointee, stir, stirring, whole};

/// Without a pool, every new mapping calls the driver.
fn rig(model: QueueModel) -> &'static Rig {
    Box::leak(Box::new(Rig::new(model, &[("OFFRAMP_POOL_LIMIT", "0")])))
}

/// Runs a region. While it allocates, `first` happens and then an `enter data` of `entering` begins.
fn interrupted(
    rig: &'static Rig,
    (script, items): (&Script, &[Item]),
    first: impl FnOnce() + Send + 'static,
    entering: Item,
) {
    let (sender, receiver) = mpsc::channel::<Construct<'static>>();
    rig.mock.state().interruption = Some(Box::new(move || {
        first();
        let mut enter = rig.construct(&[entering]).unwrap();
        Verb::Enter.start(&mut enter).unwrap();
        sender.send(enter).unwrap();
    }));
    Verb::Target.complete(&mut rig.region(script, items).unwrap()).unwrap();
    receiver.try_recv().unwrap().finish().unwrap();
}

#[test]
fn a_region_that_has_to_wait_keeps_the_references_that_it_took() {
    for rig in MODELS.map(rig) {
        let (mut results, mut structure, mut ours, mut theirs) = ([5], [0], [0], [0]);
        let shared = whole(&mut results, TO_FROM | MapType::PARAMETER);
        rig.run(Verb::Enter, &[shared, whole(&mut structure, MapType::TO)]).unwrap();
        Verb::Target.complete(&mut rig.region(&stirring(None, 0), &[shared]).unwrap()).unwrap();

        // The exit copies nothing back, since the region has a reference by then.
        let exit = move || rig.run(Verb::Exit, &[shared]).unwrap();
        let entering = pointee(&mut structure, &mut theirs, MapType::TO);
        let items = [shared, pointee(&mut structure, &mut ours, MapType::TO)];
        interrupted(rig, (&stirring(None, 0), &items), exit, entering);
        assert_eq!(results, [stir(stir(5))]);
    }
}

#[test]
fn a_region_waits_for_another_to_attach_the_same_pointer() {
    for rig in MODELS.map(rig) {
        let (mut structure, mut data, mut new) = ([0], [5], [0]);
        let member = pointee(&mut structure, &mut data, MapType::empty());
        let both = [whole(&mut structure, MapType::TO), whole(&mut data, MapType::TO)];
        rig.run(Verb::Enter, &both).unwrap();

        let items = [whole(&mut structure, MapType::PARAMETER), member, whole(&mut new, TO_FROM)];
        interrupted(rig, (&stirring(Some(0), 0), &items), || (), member);
        assert_eq!((rig.on_device(member.begin), data), (stir(5), [5]));
    }
}

#[test]
fn an_update_that_outlives_its_mapping_disturbs_no_other() {
    for rig in MODELS.map(|model| Rig::new(model, &[])) {
        // Two words that are aligned to eight bytes and no more, so that they need the same room.
        let mut words = [0; 4];
        let at = usize::from(words.as_ptr().addr().is_multiple_of(16));
        (words[at], words[at + 2]) = (1, 2);
        let [old, new] = [at, at + 2].map(|at| whole(&mut words[at..=at], MapType::TO));
        rig.run(Verb::Enter, &[old]).unwrap();
        let address = rig.device().mapped_address(old.begin).unwrap();
        let mut update = rig.construct(&[old]).unwrap();
        Verb::Update.start(&mut update).unwrap();
        rig.run(Verb::Exit, &[old]).unwrap();
        rig.run(Verb::Enter, &[new]).unwrap();
        update.finish().unwrap();
        assert_eq!(rig.on_device(new.begin), 2);
        // Only now is its memory free for another.
        rig.run(Verb::Enter, &[old]).unwrap();
        assert_eq!(rig.device().mapped_address(old.begin).unwrap(), address);
    }
}
