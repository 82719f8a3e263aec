//! Writes the guards around a mapping, and finds what has written over them.

use std::ops::Range;

use offramp_core::Result;

use super::finding::{Finding, Side};
use super::probe::{CHUNK, Probe};
use super::shadow::{Shadow, Shadows};
use super::traps;

const SIDES: [Side; 2] = [Side::Before, Side::After];

/// When the guards are read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Occasion {
    RegionEnded,
    MappingEnds,
}

/// The device bytes of the guard after a mapping.
pub(super) fn after(shadow: &Shadow) -> Range<usize> {
    let end = shadow.device_bytes().end as usize;
    end..end + shadow.guard(Side::After).1
}

pub(super) fn write(probe: &mut Probe<'_>, shadow: &Shadow) -> Result<()> {
    let mut guards = SIDES.into_iter().map(|side| shadow.guard(side)).filter(|it| it.1 > 0);
    guards.try_for_each(|(offset, size, mark)| probe.write_mark(shadow.device, offset, size, mark))
}

/// Reports and repairs the guards of the shadows at these host addresses.
pub(super) fn check(
    probe: &mut Probe<'_>,
    shadows: &mut Shadows,
    mut hosts: &[usize],
    occasion: Occasion,
) -> Result<()> {
    while !hosts.is_empty() {
        let mut ranges = Vec::new();
        let mut total = 0;
        let fits = |shadow: &&Shadow| {
            let has_room = total < CHUNK;
            for (offset, size, _) in
                SIDES.map(|side| shadow.guard(side)).into_iter().filter(|_| has_room)
            {
                ranges.push((shadow.device.wrapping_add_signed(offset as i64), size));
                total += size;
            }
            has_room
        };
        let batch = hosts.iter().map(|host| &shadows.by_host[host]).take_while(fits);
        let hits = Vec::from_iter(batch.map(|shadow| traps::remove(after(shadow))));
        ranges.retain(|it| it.1 > 0);
        let contents = if ranges.is_empty() { Vec::new() } else { probe.read(&ranges)? };
        let mut contents = &contents[..];
        let batch = hosts.split_off(..hits.len()).unwrap_or_default();
        for (host, mut hit) in batch.iter().zip(hits) {
            let Some(shadow) = shadows.by_host.get_mut(host) else { continue };
            let is_sure = shadow.running == 1 && shadow.skipped_regions == shadows.skipped_regions;
            shadow.skipped_regions = shadows.skipped_regions;
            for side in SIDES {
                let (offset, size, mark) = shadow.guard(side);
                let bytes = contents.split_off(..size).unwrap_or_default();
                if mark.fills(bytes, offset as usize) {
                    continue;
                }
                let differs = |&at: &usize| bytes[at] != mark.byte(at.wrapping_add_signed(offset));
                let [first, last] = [(0..size).find(differs), (0..size).rfind(differs)]
                    .map(Option::unwrap_or_default);
                let mut subject = shadow
                    .subject_at(
                        if side == Side::After { shadow.size() - 1 } else { 0 },
                        shadow.origin.variable,
                    )
                    .exactly(offset as i64 + first as i64..offset as i64 + last as i64 + 1);
                if if side == Side::After { last + 8 >= size } else { first < 8 } {
                    subject = subject
                        .noting(format_args!("the guard ends there, so the write may go further"));
                }
                probe.findings.push(match occasion {
                    Occasion::RegionEnded => Finding::stray_write(probe.at, subject, side, is_sure),
                    Occasion::MappingEnds => Finding::late_stray_write(probe.at, subject, side),
                });
                hit.take_if(|_| side == Side::After);
                probe.write_mark(shadow.device, offset, size, mark)?;
            }
            probe.findings.extend(hit);
        }
    }
    probe.wait()
}
