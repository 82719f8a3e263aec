//! Threads that map the same data at once. Mostly for ThreadSanitizer; the soak does far more.

use std::thread;

use offramp_omp::MapType;

use crate::rig::{MODELS, Rig, TO_FROM, Verb, pointee, stir, stirring, whole};

#[test]
fn no_threads_result_is_lost() {
    const THREADS: usize = 4;
    const ROUNDS: usize = 200;
    for rig in MODELS.map(|model| Rig::new(model, &[])) {
        // A pointer and then a word for each thread; and a word for each behind the pointer.
        let (mut structure, mut payload) = ([0; 1 + THREADS], [0; THREADS]);
        let member = pointee(&mut structure, &mut payload, TO_FROM);
        let items = [whole(&mut structure, TO_FROM | MapType::PARAMETER), member];
        let work = |me: isize| {
            for _ in 0..ROUNDS {
                let (direct, indirect) = (stirring(None, 1 + me), stirring(Some(0), me));
                Verb::Target.complete(&mut rig.region(&direct, &items[..1]).unwrap()).unwrap();
                Verb::Target.complete(&mut rig.region(&indirect, &items).unwrap()).unwrap();
            }
        };
        thread::scope(|scope| {
            (0..THREADS as isize).for_each(|me| _ = scope.spawn(move || work(me)))
        });
        let expected = [(0..ROUNDS).fold(0, |word, _| stir(word)); THREADS];
        assert_eq!(
            (structure[0], &structure[1..], payload),
            (member.begin as u64, &expected[..], expected)
        );
    }
}
