//! A region that runs again with the same items sees whatever has changed since its plan was saved.

use offramp_omp::{Item, MapType};

use crate::fixture::ConstructKind::{Enter, Exit, Target};
use crate::fixture::{Fixture, MODELS, Script, TO_FROM, padding, pointee, scrambling, whole};

const DESCRIPTOR: MapType = MapType::ALWAYS.union(MapType::TO).union(MapType::PARAMETER);

/// Runs a region and returns the word that it has read.
fn read(fixture: &Fixture, script: Script, items: &[Item]) -> u64 {
    let items = [items, &padding()].concat();
    Target.complete(&mut fixture.region(&script, &items).unwrap()).unwrap();
    script.seen.into_inner()[0]
}

/// Runs a region often enough for its plan to be saved and reused.
fn warm(fixture: &Fixture, items: &[Item]) {
    let items = [items, &padding()].concat();
    for _ in 0..4 {
        Target.complete(&mut fixture.region(&Script::default(), &items).unwrap()).unwrap();
    }
}

#[test]
fn a_descriptor_is_uploaded_with_its_new_bounds_and_pointer() {
    for model in MODELS {
        let fixture = Fixture::new(model, &[]);
        let (mut descriptor, mut a, mut b) = ([0, 5], [10, 11], [20]);
        let data = pointee(&mut descriptor, &mut a, TO_FROM);
        let items = [whole(&mut descriptor, DESCRIPTOR), data];
        let words = items[0].begin as *mut u64;
        fixture.run(Enter, &[items[0], data, whole(&mut b, MapType::TO)]).unwrap();
        warm(&fixture, &items);
        // The first of these kernels writes the device's bounds, which the next upload restores.
        assert_eq!([0; 2].map(|_| read(&fixture, scrambling(None, 1), &items)), [5, 5]);
        // SAFETY: these are the descriptor's words.
        unsafe { words.add(1).write(6) };
        assert_eq!(read(&fixture, scrambling(None, 1), &items), 6);

        // Another construct attaches the pointer elsewhere, and the region has to attach it again.
        let upload_nothing = [Item::new(data.base, data.base, 16, MapType::PARAMETER), data];
        warm(&fixture, &upload_nothing);
        let other = Item::new(data.base, b.as_ptr() as usize, 8, data.map_type);
        fixture.run(Enter, &[other]).unwrap();
        assert_eq!(read(&fixture, scrambling(Some(0), 0), &upload_nothing), 10);

        // Only the host's pointer changes, as it does when an array gets another lower bound.
        warm(&fixture, &items);
        // SAFETY: the same.
        unsafe { words.write(data.begin as u64 + 8) };
        assert_eq!(read(&fixture, scrambling(Some(0), 0), &items), 11);
    }
}

#[test]
fn data_that_is_unmapped_or_mapped_anew_is_found_where_it_is_now() {
    for model in MODELS {
        let fixture = Fixture::new(model, &[("OFFRAMP_POOL_LIMIT", "0")]);
        let (mut a, mut b) = ([1], [2]);
        let items = [whole(&mut a, MapType::TO | MapType::PARAMETER)];
        fixture.run(Enter, &items).unwrap();
        warm(&fixture, &items);
        fixture.run(Exit, &items).unwrap();
        // This entry takes the index that the saved plan names.
        fixture.run(Enter, &[whole(&mut b, MapType::TO)]).unwrap();
        assert_eq!([0; 3].map(|_| read(&fixture, scrambling(None, 0), &items)), [1; 3]);
        assert_eq!(fixture.device().mappings()[0].references, Some(1));
    }
}

#[test]
fn a_pointer_that_matched_nothing_is_looked_up_again() {
    let fixture = Fixture::new(MODELS[1], &[]);
    let mut a = [1];
    let array = whole(&mut a, MapType::TO);
    let items = [Item::new(array.base, array.begin, 0, MapType::PARAMETER)];
    warm(&fixture, &items);
    fixture.run(Enter, &[array]).unwrap();
    read(&fixture, scrambling(None, 0), &items);
    assert_eq!(fixture.on_device(array.begin), 4);
}

#[test]
fn each_run_gets_its_own_literals() {
    let fixture = Fixture::new(MODELS[1], &[]);
    let mut words = [7u64, 8, 9, 10];
    for (word, expected) in words.iter_mut().zip(7..) {
        let address = std::ptr::from_mut(word) as usize;
        let literal = Item::new(address, address, 8, MapType::LITERAL | MapType::PARAMETER);
        assert_eq!(read(&fixture, scrambling(None, 0), &[literal]), expected);
    }
}
