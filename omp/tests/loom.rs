//! Claims on mappings, under the interleavings and stale reads of the C++ memory model.
//!
//! Run with `RUSTFLAGS="--cfg loom" cargo test -p offramp-omp --test loom`.
#![cfg(loom)]

extern crate alloc;

#[expect(dead_code, reason = "only the planning code uses `Stop`")]
#[path = "../src/map/claim.rs"]
mod claim;

use std::sync::Arc;

use claim::Claim;
use loom::thread;
use offramp_testing_support::mock::SHARED;
use offramp_testing_support::model::{Watched, download, model, on_device, together, upload};

#[test]
fn a_release_publishes_what_the_holder_wrote() {
    model(4, || {
        let shared = Arc::new((Claim::default(), Watched::default()));
        shared.0.begin(1);
        together(2, move |number| {
            let (claim, data) = &*shared;
            if number == 1 {
                claim.wait(1).unwrap();
            }
            assert_eq!(data.increment(), number);
            if number == 0 {
                claim.release();
            }
        });
    });
}

#[test]
fn a_waiter_sees_the_upload_arrive_and_releases_no_later_claim() {
    model(3, || {
        on_device(SHARED, &[], |context| {
            let memory = context.allocate(8, 8).unwrap();
            let address = memory.address();
            let claim = Arc::new(Claim::default());
            let theirs = Arc::clone(&claim);
            let mut owner = context.stream().unwrap();
            let mut other = context.stream().unwrap();
            upload(&mut *other, address, 0);
            other.synchronize().unwrap();
            claim.begin(1);
            upload(&mut *owner, address, 7);
            let waiter = thread::spawn(move || {
                theirs.wait(1).unwrap();
                assert_eq!(download(&mut *other, address), 7);
            });
            claim.release_after(owner.record().unwrap());
            owner.synchronize().unwrap();
            claim.release();
            claim.begin(2);
            waiter.join().unwrap();
            assert!(claim.is_held());
            // SAFETY: both streams are idle.
            unsafe { context.release(memory) };
        });
    });
}
