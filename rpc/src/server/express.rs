//! The server's half of [`express`](crate::wire::express) host calls.

use crate::atomic::Ordering::{Relaxed, Release};
use crate::wire::express::{
    LANES_SHIFT, MAX_ARGUMENT, PENDING, SIZE_SHIFT, TOP_BITS_SHIFT, argument_words,
};
use crate::wire::{MAX_LANES, lanes_of};
use crate::{Cause, Host, Ports};

/// Serves the call that `outbox` announces, or returns `false` if some of it is still on its way.
pub(super) fn serve(
    ports: &Ports,
    port: usize,
    outbox: u32,
    host: &mut impl Host,
) -> Result<bool, Cause> {
    let word = |index, lane| ports.express_word(port, index, lane);
    let Some(mask) = arrived_lanes(ports, port, (outbox >> LANES_SHIFT) as usize)? else {
        return Ok(false);
    };

    let mut results = [0; MAX_LANES];
    for lane in lanes_of(mask) {
        let head = word(0, lane).load(Relaxed);
        let size = argument_size(head)?;
        let mut argument = [[0; 8]; MAX_ARGUMENT / 8];
        for (index, bytes) in argument.iter_mut().enumerate().take(argument_words(size)) {
            let top_bit = head >> (TOP_BITS_SHIFT + index) << 63;
            *bytes = (word(1 + index, lane).load(Relaxed) & !PENDING | top_bit).to_le_bytes();
            if index > 0 {
                word(1 + index, lane).store(0, Relaxed);
            }
        }
        let function = head & ((1 << SIZE_SHIFT) - 1);
        results[lane] = host.call(function, &argument.as_flattened()[..size])?;
    }

    // The client does not look at the inbox, and may reuse the port as soon as it sees its reply.
    // So the port is handed back before the replies are written.
    ports.inbox[port].store(outbox & 1, Relaxed);
    for lane in lanes_of(mask) {
        word(1, lane).store(results[lane] & !PENDING, Relaxed);
        word(0, lane).store(results[lane] >> 63, Release);
    }
    Ok(true)
}

/// The mask of the `expected` calling lanes, or `None` if some of their words have not arrived.
fn arrived_lanes(ports: &Ports, port: usize, expected: usize) -> Result<Option<u64>, Cause> {
    if expected > ports.lanes {
        return Err(Cause::BadHeader);
    }
    let mut mask = 0;
    let mut missing = expected;
    for lane in 0..ports.lanes {
        let load = |index| ports.express_word(port, index, lane).load(Relaxed);
        // Both words are loaded before either is tested, so that the two cache misses overlap.
        let head = load(0);
        let first = load(1);
        if head & first & PENDING == 0 {
            continue;
        }
        if (2..=argument_words(argument_size(head)?)).any(|index| load(index) & PENDING == 0) {
            break;
        }
        mask |= 1 << lane;
        missing -= 1;
        if missing == 0 {
            return Ok(Some(mask));
        }
    }
    Ok(None)
}

fn argument_size(head: u64) -> Result<usize, Cause> {
    let size = usize::from((head >> SIZE_SHIFT) as u8);
    if size <= MAX_ARGUMENT { Ok(size) } else { Err(Cause::BadHeader) }
}
