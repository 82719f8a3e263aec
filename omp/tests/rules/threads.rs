//! Threads that map the same data at once. Mostly for ThreadSanitizer; the soak does far more.

use std::thread;

use offramp_omp::MapType;

use crate::fixture::{
    ConstructKind, Fixture, MODELS, TO_FROM, pointee, scramble, scrambling, whole,
};

#[test]
fn no_threads_result_is_lost() {
    const THREADS: usize = 4;
    const ROUNDS: usize = 200;
    for fixture in MODELS.map(|model| Fixture::new(model, &[])) {
        // A pointer and then a word for each thread; and a word for each behind the pointer.
        let mut structure = [0; 1 + THREADS];
        let mut payload = [0; THREADS];
        let member = pointee(&mut structure, &mut payload, TO_FROM);
        let items = [whole(&mut structure, TO_FROM | MapType::PARAMETER), member];
        let work = |me: isize| {
            for _ in 0..ROUNDS {
                let direct = scrambling(None, 1 + me);
                let indirect = scrambling(Some(0), me);
                ConstructKind::Target
                    .complete(&mut fixture.region(&direct, &items[..1]).unwrap())
                    .unwrap();
                ConstructKind::Target
                    .complete(&mut fixture.region(&indirect, &items).unwrap())
                    .unwrap();
            }
        };
        thread::scope(|scope| {
            (0..THREADS as isize).for_each(|me| _ = scope.spawn(move || work(me)))
        });
        let expected = [(0..ROUNDS).fold(0, |word, _| scramble(word)); THREADS];
        assert_eq!(
            (structure[0], &structure[1..], payload),
            (member.begin as u64, &expected[..], expected)
        );
    }
}
