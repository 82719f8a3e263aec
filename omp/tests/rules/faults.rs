//! What a construct leaves behind when a driver call fails.

use offramp_omp::MapType;

use crate::fixture::{ConstructKind, Fixture, MODELS, TO_FROM, pointee, scrambling, whole};

/// Calls `attempt` again and again, each time on a new fixture, until it says that nothing failed.
/// It is given a function that makes a driver call fail: the next call at first, and then one later
/// each time.
fn at_each_call(attempt: impl Fn(&Fixture, &dyn Fn()) -> bool) {
    for model in MODELS {
        let fails = |&ahead: &usize| {
            let fixture = Fixture::new(model, &[]);
            attempt(&fixture, &|| {
                let mut state = fixture.mock.state();
                state.failing_call = Some(state.calls + ahead);
            })
        };
        assert!((1..).take_while(fails).count() > 0);
    }
}

/// Otherwise the region could fall back to the host, and run a second time.
#[test]
fn a_region_that_ran_says_so_whatever_fails_afterwards() {
    at_each_call(|fixture, arm| {
        // Too large to be read ahead, so that it is copied back after the kernel has ended.
        let mut data = vec![0; 20_000];
        let script = scrambling(None, 0);
        let items = [whole(&mut data, TO_FROM | MapType::PARAMETER)];
        let mut region = fixture.region(&script, &items).unwrap();
        arm();
        let failed = ConstructKind::Target.complete(&mut region).is_err();
        let launched = region.has_launched();
        drop(region);
        assert!(launched || script.seen.lock().is_empty());
        assert!(fixture.device().mappings().is_empty());
        failed
    });
}

#[test]
fn a_failed_region_leaves_no_pointer_to_its_data() {
    at_each_call(|fixture, arm| {
        let mut structure = [0; 2];
        let mut data = [0; 4];
        let script = scrambling(Some(0), 0);
        let member = pointee(&mut structure, &mut data, TO_FROM);
        fixture.run(ConstructKind::Enter, &[whole(&mut structure, MapType::TO)]).unwrap();
        let items = [whole(&mut structure, MapType::PARAMETER), member];
        let mut region = fixture.region(&script, &items).unwrap();
        arm();
        let failed = ConstructKind::Target.complete(&mut region).is_err();
        fixture.mock.state().failing_call = None;
        drop(region);
        fixture.run(ConstructKind::Exit, &[whole(&mut structure, MapType::FROM)]).unwrap();
        assert_eq!(structure[0], member.begin as u64);
        failed
    });
}
