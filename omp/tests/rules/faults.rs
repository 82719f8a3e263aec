//! What a construct leaves behind when a driver call fails.

use offramp_omp::MapType;

use crate::rig::{MODELS, Rig, TO_FROM, Verb, pointee, stirring, whole};

/// Calls `attempt` on a fresh rig with each number of calls to fail after, until it says that
/// nothing failed.
fn at_each_call(attempt: impl Fn(&Rig, &dyn Fn()) -> bool) {
    for model in MODELS {
        let fails = |&ahead: &usize| {
            let rig = Rig::new(model, &[]);
            attempt(&rig, &|| {
                let mut state = rig.mock.state();
                state.failing_call = Some(state.calls + ahead);
            })
        };
        assert!((1..).take_while(fails).count() > 0);
    }
}

/// Or the host would run it a second time.
#[test]
fn a_region_that_ran_says_so_whatever_fails_afterwards() {
    at_each_call(|rig, arm| {
        // Too large to be read ahead, so that it is copied back after the kernel has ended.
        let (mut data, script) = (vec![0; 20_000], stirring(None, 0));
        let items = [whole(&mut data, TO_FROM | MapType::PARAMETER)];
        let mut region = rig.region(&script, &items).unwrap();
        arm();
        let failed = Verb::Target.complete(&mut region).is_err();
        let launched = region.has_launched();
        drop(region);
        assert!(launched || script.seen.lock().is_empty());
        assert!(rig.device().mappings().is_empty());
        failed
    });
}

#[test]
fn a_failed_region_leaves_no_pointer_to_its_data() {
    at_each_call(|rig, arm| {
        let (mut structure, mut data, script) = ([0; 2], [0; 4], stirring(Some(0), 0));
        let member = pointee(&mut structure, &mut data, TO_FROM);
        rig.run(Verb::Enter, &[whole(&mut structure, MapType::TO)]).unwrap();
        let items = [whole(&mut structure, MapType::PARAMETER), member];
        let mut region = rig.region(&script, &items).unwrap();
        arm();
        let failed = Verb::Target.complete(&mut region).is_err();
        rig.mock.state().failing_call = None;
        drop(region);
        rig.run(Verb::Exit, &[whole(&mut structure, MapType::FROM)]).unwrap();
        assert_eq!(structure[0], member.begin as u64);
        failed
    });
}
