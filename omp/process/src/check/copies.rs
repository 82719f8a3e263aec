//! Follows the data of a mapping through its copies and its regions, and reports what goes missing.

use std::ops::Range;
use std::slice;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use offramp_core::Result;
use offramp_core::hal::Direction;
use offramp_core::image::Machine;

use super::blocks::{Block, Window};
use super::finding::{Finding, Kind, Loss, Place, Reach, Variable};
use super::host;
use super::pattern::{Marks, WORD};
use super::probe::{Probe, Reader, overlapping};
use super::shadow::Shadow;

/// Reads both sides, and notes what has changed. If the host's side cannot be read, this forgets
/// the window's blocks and returns false.
fn observe(window: &mut Window<'_>, reader: &mut Reader<'_>) -> Result<bool> {
    if !reader.host(window) {
        window.blocks.fill(Block::UNKNOWN);
        return Ok(false);
    }
    reader.device(window)?;
    window.observe_host();
    window.observe_device();
    Ok(true)
}

/// Starts on a new mapping, to which `uploads` are about to be sent.
pub(super) fn start(
    probe: &mut Probe<'_>,
    shadow: &mut Shadow,
    uploads: &[Range<usize>],
) -> Result<()> {
    shadow.is_blank = uploads.is_empty() && !shadow.has_gaps && !shadow.is_descriptor;
    let scan = probe.scan(shadow, slice::from_ref(&(0..shadow.size())), &|window, reader, _| {
        window.start_unwritten();
        if reader.host(window) {
            window.observe_host();
            window.copy(Direction::Upload, overlapping(uploads, &window.bytes()));
        } else {
            window.blocks.fill(Block::UNKNOWN);
        }
        Ok(())
    });
    scan.map(drop)
}

/// Writes the mark in those bytes of a new mapping that were not sent.
pub(super) fn mark_unsent(
    probe: &mut Probe<'_>,
    shadow: &Shadow,
    uploads: &[Range<usize>],
) -> Result<()> {
    let starts = [0].into_iter().chain(uploads.iter().map(|it| it.end));
    let ends = uploads.iter().map(|it| it.start).chain([shadow.size()]);
    let mut gaps = starts.zip(ends).filter(|(start, end)| start < end);
    gaps.try_for_each(|(start, end)| {
        probe.write_mark(shadow.device, start as isize, end - start, shadow.mark)
    })
}

/// Starts on a `declare target` variable whose image has just been loaded.
pub(super) fn start_variable(probe: &mut Probe<'_>, shadow: &mut Shadow) -> Result<()> {
    let is_address =
        |word: u64| (1 << 22..1 << 48).contains(&word) && host::is_readable(word as usize);
    let scan = probe.scan(shadow, slice::from_ref(&(0..shadow.size())), &|window, reader, _| {
        if reader.host(window) {
            reader.device(window)?;
            window.start_variable(&is_address);
        }
        Ok(())
    });
    scan.map(drop)
}

fn report_dropped(
    probe: &mut Probe<'_>,
    shadow: &Shadow,
    bytes: Option<Range<usize>>,
    at: Place,
    loss: Loss,
) {
    let Some(bytes) = bytes.filter(|_| !shadow.is_descriptor && shadow.ending.is_none()) else {
        return;
    };
    let mut subject = shadow.changed(bytes, shadow.origin.variable);
    if let Some(region) = shadow.last_region.filter(|&it| it != at) {
        subject = subject.noting(format_args!("the last region that had it is at {region}"));
    }
    if let Some(from) = shadow.idle_from {
        subject = subject
            .noting(format_args!("the `from` at {from} copied nothing, as the data stayed mapped"));
    }
    probe.findings.push(Finding::dropped(at, subject, loss));
}

/// Examines the `uploads` that are about to go to an existing mapping.
pub(super) fn before_upload(
    probe: &mut Probe<'_>,
    shadow: &mut Shadow,
    uploads: &[Range<usize>],
) -> Result<()> {
    let seen = probe.scan(shadow, uploads, &|window, reader, uploads| {
        if observe(window, reader)? {
            window.copy(Direction::Upload, uploads);
        }
        Ok(())
    })?;
    report_dropped(probe, shadow, seen.dropped.get(), probe.at, Loss::Uploaded);
    Ok(())
}

/// Examines the `downloads` that are about to be made, and what is lost if the mapping then `ends`.
pub(super) fn before_download(
    probe: &mut Probe<'_>,
    (shadow, marks): (&mut Shadow, &Marks),
    downloads: &[Range<usize>],
    ends: bool,
) -> Result<()> {
    let is_nvidia = probe.device.info().target.machine == Machine::Nvptx;
    let whole = [0..shadow.size(); 1];
    let seen =
        probe.scan(shadow, if ends { &whole } else { downloads }, &|window, reader, _| {
            if observe(window, reader)? {
                let downloads = overlapping(downloads, &window.bytes());
                for bytes in downloads {
                    window.find_marks(
                        bytes.clone(),
                        &|mark| marks.meaning(mark).is_some(),
                        is_nvidia,
                    );
                }
                window.copy(Direction::Download, downloads);
                if ends {
                    window.find_dropped();
                }
            }
            Ok(())
        })?;
    let at = probe.at;
    report_dropped(probe, shadow, seen.dropped.get(), at, Loss::Unmapped);
    if shadow.is_descriptor || shadow.ending.is_some() {
        return Ok(());
    }
    let about = |bytes| shadow.changed(bytes, shadow.origin.variable);
    probe.findings.extend(seen.overwritten.get().map(|it| Finding::overwritten(at, about(it))));
    probe.findings.extend(seen.unwritten.get().map(|it| Finding::unwritten(at, about(it), true)));
    let words = downloads.iter().map(Range::len).sum::<usize>() / WORD;
    if let Some((source, side)) = seen.taint.and_then(|mark| marks.meaning(mark)) {
        probe.findings.push(Finding::tainted(at, shadow.origin.variable, source, side));
    } else if shadow.sent_at.is_none()
        && seen.unwritten.get().is_none()
        && 2 * seen.doubtful_words > words
    {
        probe.findings.push(Finding::unwritten(at, shadow.subject(), false));
    }
    Ok(())
}

/// Reports the results that are still only on the device when the program ends.
pub(super) fn at_exit(probe: &mut Probe<'_>, shadow: &mut Shadow) -> Result<()> {
    let Some(region) = shadow.last_region else { return Ok(()) };
    let seen = probe.scan(shadow, slice::from_ref(&(0..shadow.size())), &|window, reader, _| {
        if observe(window, reader)? {
            window.find_dropped();
        }
        Ok(())
    })?;
    let (at, loss) = match shadow.is_variable() {
        true => (region, Loss::VariableAtEnd),
        false => (shadow.origin.at, Loss::ProgramEnded),
    };
    report_dropped(probe, shadow, seen.dropped.get(), at, loss);
    Ok(())
}

/// Whether the host has changed any block with some of `ranges`, and no region has met that yet.
pub(super) fn has_host_changed(
    probe: &mut Probe<'_>,
    shadow: &mut Shadow,
    ranges: &[Range<usize>],
) -> Result<bool> {
    let has_changed = AtomicBool::new(false);
    // One scan would also read the bytes between the ranges.
    for range in ranges {
        probe.scan(shadow, slice::from_ref(range), &|window, reader, _| {
            has_changed.fetch_or(reader.host(window) && window.observe_host(), Relaxed);
            Ok(())
        })?;
    }
    Ok(has_changed.into_inner())
}

/// Reports the host's changes to the `bytes` that a region has as `variable`. Returns whether there
/// were new ones.
pub(super) fn find_stale(
    probe: &mut Probe<'_>,
    shadow: &mut Shadow,
    bytes: Range<usize>,
    (variable, reach): (Variable, Reach),
) -> Result<bool> {
    let (device, with_unwritten) = (probe.device, !shadow.has_gaps);
    let has_moved = |host: u64, value: u64| {
        let range = device.mapping_of(host as usize).map(|it| it.range);
        range.is_some_and(|it| it.device.wrapping_add(host.wrapping_sub(it.host as u64)) != value)
    };
    let seen = probe.scan(shadow, slice::from_ref(&bytes), &|window, reader, _| {
        if reader.host(window) && window.observe_host() {
            reader.device(window)?;
            window.observe_device();
            window.find_stale(bytes.clone(), with_unwritten, &has_moved);
        }
        Ok(())
    })?;
    let Some(stale) = seen.stale.get() else { return Ok(false) };
    let subject = shadow.changed(stale, variable);
    let was_sent = shadow.was_copied || shadow.is_variable();
    shadow.standing.retain(|it| it.kind != Kind::StaleData);
    shadow.is_blank = false;
    let finding = Finding::stale(probe.at, subject, reach, was_sent, shadow.idle_to);
    probe.report_standing(shadow, finding);
    Ok(true)
}

/// Reports a mapping that a region has had as `variable`, if nothing at all has written to it.
pub(super) fn find_blank(
    probe: &mut Probe<'_>,
    shadow: &mut Shadow,
    variable: Variable,
) -> Result<()> {
    let is_written = AtomicBool::new(false);
    let size = shadow.size();
    // Most regions write the first bytes, or the middle ones.
    for bytes in [size / 2..size / 2 + 1, 0..size] {
        probe.scan(shadow, slice::from_ref(&bytes), &|window, reader, _| {
            if !is_written.load(Relaxed) {
                reader.device(window)?;
                is_written.fetch_or(!window.layout.mark.fills(window.device, 0), Relaxed);
            }
            Ok(())
        })?;
    }
    shadow.is_blank = false;
    if !is_written.into_inner() {
        probe.findings.push(Finding::never_written(probe.at, shadow.subject().called(variable)));
    }
    Ok(())
}
