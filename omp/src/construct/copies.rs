//! Gives a construct's planned copies to its stream, and tells the observers of them.

use offramp_core::hal::Direction;
use offramp_core::stream::write_back;
use offramp_core::{Result, Stream};

use super::{Construct, issue_observed};
use crate::device::check::Moment;
use crate::host_memory::{HostSide, download_through_buffer, read_only_error};
use crate::observe::Event;
use crate::workspace::{Workspace, stream_or_new};

impl Construct<'_> {
    /// Issues the planned copies of one direction. Bytes that were read ahead are put in place at
    /// once.
    ///
    /// # Safety
    /// The items' host memory stays valid until the stream has finished.
    pub(super) unsafe fn issue_copies(&mut self, direction: Direction) -> Result<()> {
        self.examine(Moment::BeforeCopies(direction))?;
        let observers = self.observers();
        let site = &self.site;
        let Workspace { stream, plan, read_ahead, writable, .. } = &mut **self.workspace;
        let stream = stream_or_new(stream, self.context)?;
        let device = self.context.device();
        let copies =
            if direction == Direction::Upload { &mut plan.uploads } else { &mut plan.downloads };
        copies.check(|range| writable.classify(device, direction, range))?;
        let issue = |stream: &mut dyn Stream| {
            for piece in &copies.read_ahead {
                let bytes = &read_ahead[(piece.device - plan.likely_results.start) as usize..];
                // SAFETY: the caller keeps the host's bytes valid, and `bytes` is our own buffer.
                unsafe { write_back(piece.host, bytes[..piece.size].as_ptr(), piece.size) };
            }
            for copy in &copies.buffered {
                // SAFETY: the caller keeps the host's bytes valid, and the plan the device's.
                unsafe { download_through_buffer(stream, copy) }?;
            }
            // SAFETY: the caller keeps the host's bytes valid. The device's are kept by the plan's
            // references, its claim or the blocks that it holds.
            unsafe {
                match direction {
                    _ if copies.pieces.is_empty() => Ok(()),
                    Direction::Upload => stream.upload(&copies.pieces),
                    _ => stream.download(&copies.pieces),
                }
            }
        };
        if copies.ranges.is_empty() {
            issue(stream)?;
        } else {
            let event = |edge| Event::Copy(edge, direction, &copies.ranges);
            issue_observed(observers, site, stream, event, issue)?;
            for range in &copies.ranges {
                if writable.classify(device, Direction::Upload, range)? == HostSide::OnDevice {
                    continue;
                }
                // The plan's events are next reported once the stream has finished.
                match direction {
                    Direction::Upload => {
                        observers.notify(site, &Event::Contents(direction, *range))
                    }
                    _ => plan.events.push(Event::Contents(direction, *range)),
                }
            }
        }
        for (_, rect, range) in plan.rects.iter().filter(|(way, ..)| *way == direction) {
            if writable.classify(device, direction, range)? == HostSide::ReadOnly {
                return Err(read_only_error(range));
            }
            // SAFETY: the caller keeps the host's rows valid, and the plan holds the device's
            // block.
            let issue = |stream: &mut dyn Stream| unsafe { stream.copy_rect(direction, rect) };
            let event = |edge| Event::Copy(edge, direction, core::slice::from_ref(range));
            issue_observed(observers, site, stream, event, issue)?;
        }
        self.examine(Moment::AfterCopies(direction))
    }
}
