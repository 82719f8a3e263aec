//! Pinning host memory in place.

use std::ptr::null_mut;

use hsa_sys::{Api, Status};
use offramp_core::ErrorKind::InvalidArgument;
use offramp_core::hal::MemoryKind;
use offramp_core::platform;
use offramp_core::stream::Piece;

use crate::fixture::{assert_fails, env_number, open, simulate};

#[test]
fn pins_are_seen_by_every_device_until_undone() {
    simulate(&["", "OFFRAMP_SIM_ROCR=5.2", "HSA_USE_SVM=1"], || {
        let contexts = [0, 1].map(|index| open(index).unwrap());
        let mut bytes = vec![0u8; 10_000];
        let device = contexts[0].device();
        let host = bytes.as_mut_ptr();
        let seen = |size| contexts.each_ref().map(|it| it.device().pinned_address(&bytes[8], size));
        // SAFETY: the bytes outlive the pins, and no work uses them.
        unsafe {
            assert_fails(device.unpin(host), InvalidArgument, "is not pinned");
            let address = device.pin(host, 9000).unwrap();
            assert_eq!((seen(8992), seen(8993)), ([Some(address + 8); 2], [None; 2]));
            device.pin(host, 9000).and_then(|_| device.unpin(host)).unwrap();
            assert!(seen(100).iter().all(Option::is_some));
            device.unpin(host).unwrap();
        }
        assert_eq!(seen(100), [None; 2]);
        let own = device.allocate(MemoryKind::Device, 4096).unwrap();
        assert_eq!(device.pinned_address(own as _, 8), None);
    });
}

#[test]
fn a_large_copy_is_pinned_in_place_and_nobody_else_sees_the_pin() {
    let counts = simulate(&[""], || {
        const SIZE: usize = 3 << 20;
        let [near, far] = [0, 1].map(|index| open(index).unwrap());
        let mut bytes = vec![7u8; SIZE];
        let mut back = vec![0u8; SIZE];
        let host = bytes.as_mut_ptr();
        let device = near.allocate(SIZE, 8).unwrap().address();
        let mut stream = near.stream().unwrap();
        // SAFETY: the memory outlives the stream, and both copies are synchronous.
        unsafe {
            stream.upload(&[Piece::new(host, device, SIZE)]).unwrap();
            stream.download(&[Piece::new(back.as_mut_ptr(), device, SIZE)]).unwrap();
            let pinned = near.device().while_pinned(host, SIZE, &mut |_| {
                assert_eq!(far.device().pinned_address(host, 8), None);
                assert!(far.device().while_pinned(host, SIZE / 2, &mut |_| Ok(())).is_none());
                Ok(())
            });
            pinned.unwrap().unwrap();
            far.device().pin(host, 4096).unwrap();
            assert!(near.device().while_pinned(host, SIZE, &mut |_| Ok(())).is_none());
            far.device().unpin(host).unwrap();
        }
        assert!(back == bytes);
    });
    let Some([counts]) = counts.as_deref() else { return };
    assert_eq!((counts["copies"], counts["live_locks"]), (2, 0));
}

#[test]
fn pins_that_start_at_one_address_are_all_undone() {
    let counts = simulate(&[""], || {
        let contexts = [0, 1].map(|index| open(index).unwrap());
        let mut bytes = vec![0u8; 10_000];
        let [near, far] = contexts.each_ref().map(|it| it.device());
        let host = bytes.as_mut_ptr();
        // SAFETY: the bytes outlive the pins, no work uses them, and the library is HSA's.
        unsafe {
            let address = near.pin(host, 9000).unwrap();
            assert_fails(far.pin(host, 9001), InvalidArgument, "only the first 9000");
            assert_eq!(far.pin(host, 100).unwrap(), address);
            assert_fails(far.pin(host, 9001), InvalidArgument, "partly pinned");
            near.unpin(host).and_then(|()| far.unpin(host)).unwrap();

            // Now another library is first.
            let library = platform::current().open_library(hsa_sys::SONAME).unwrap();
            let api = Api::load(|name| library.symbol(name)).unwrap();
            let mut theirs = null_mut();
            let locked = (api.hsa_amd_memory_lock)(host.cast(), 5000, null_mut(), 0, &mut theirs);
            assert_eq!(locked, Status::SUCCESS);
            assert_fails(near.pin(host, 5001), InvalidArgument, "only the first 5000");
            assert_eq!(near.pin(host, 100).unwrap(), theirs as u64);
            assert_eq!((api.hsa_amd_memory_unlock)(host.cast()), Status::SUCCESS);
            near.unpin(host).unwrap();
        }
    });
    let Some([counts]) = counts.as_deref() else { return };
    assert_eq!(counts["live_locks"], 0);
}

#[test]
fn memory_that_was_allocated_pinned_can_be_pinned() {
    simulate(&[""], || {
        let context = open(0).unwrap();
        let device = context.device();
        let start = device.allocate(MemoryKind::Pinned, 8192).unwrap();
        // SAFETY: the memory is never freed, and no work uses it.
        unsafe {
            assert_eq!(device.pin(start as _, 100).unwrap(), start);
            assert_eq!(device.pinned_address(start as _, 8192), Some(start));
            device.unpin(start as _).unwrap();
        }
    });
}

#[test]
fn no_copy_locks_memory_that_kernels_can_use_directly() {
    simulate(&["", "HSA_XNACK=1"], || {
        let context = open(0).unwrap();
        let mut bytes = vec![0u8; 1 << 20];
        let host = bytes.as_mut_ptr();
        let size = bytes.len();
        // SAFETY: the bytes are allocated, and no work uses them.
        let pinned = unsafe { context.device().while_pinned(host, size, &mut |_| Ok(())) };
        assert_eq!(pinned.is_none(), env_number("HSA_XNACK").is_some());
    });
}
