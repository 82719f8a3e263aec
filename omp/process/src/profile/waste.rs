//! Follows each mapping through its life, and finds the copies and allocations that were not needed.
//!
//! The profiler cannot see what a kernel reads. So data counts as used whenever a kernel runs that
//! could reach it, and some waste goes unnoticed.

use std::collections::BTreeMap;

use offramp_core::hal::Direction;
use offramp_omp::observe::{Activity, Range};
use rustc_hash::FxHashMap;

use super::bounded_map::BoundedMap;
use super::labels::{self, Interned};
use super::record::{ConstructId, LARGEST_SCALAR, Work};

/// The limit on the findings of all kinds together.
const MOST_FINDINGS: usize = 1 << 14;
/// The most uploads to one mapping that are remembered as not yet used.
const MOST_UPLOADS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    /// An upload of the same bytes as were last copied, in either direction.
    RepeatedUpload,
    /// A download of such bytes.
    RepeatedDownload,
    /// An upload that another replaced before it could be used.
    OverwrittenUpload,
    /// An upload whose mapping ended, or was left at exit, before it could be used.
    UnusedUpload,
    UnusedAllocation,
    /// A new mapping of data that the same construct has mapped before.
    RepeatedMapping,
    MappedAtExit,
}

/// Identifies a list item by its name, or by its size if the program has no names.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Variable {
    Named(Interned),
    Unnamed(usize),
}

/// A variable of one construct.
type Blamed = (ConstructId, Variable);

/// Bytes that a construct has copied, or with `None` has allocated or freed. Their time is known
/// only at the end, as a share of all such work of that construct's.
pub(super) type Charge = (ConstructId, Option<Work>, u64);

#[derive(Default)]
pub(super) struct Finding {
    pub(super) times: u64,
    pub(super) bytes: u64,
    pub(super) charges: Vec<Charge>,
}

#[derive(Default)]
pub(super) struct Findings(pub(super) FxHashMap<(Kind, Blamed), Finding>);

impl Findings {
    fn entry(&mut self, key: (Kind, Blamed)) -> Option<&mut Finding> {
        let has_room = self.0.len() < MOST_FINDINGS || self.0.contains_key(&key);
        has_room.then(|| self.0.entry(key).or_default())
    }

    /// Counts one case, in which the blamed construct did `work` for `bytes`.
    fn add(&mut self, kind: Kind, blamed: Blamed, work: Option<Work>, bytes: usize) {
        if let Some(finding) = self.entry((kind, blamed)) {
            finding.times += 1;
            finding.bytes += bytes as u64;
        }
        self.charge(kind, blamed, (blamed.0, work, bytes as u64));
    }

    fn charge(&mut self, kind: Kind, blamed: Blamed, (construct, work, bytes): Charge) {
        let Some(Finding { charges, .. }) = self.entry((kind, blamed)) else { return };
        match charges.iter_mut().find(|it| (it.0, it.1) == (construct, work)) {
            Some(charge) => charge.2 += bytes,
            None => charges.push((construct, work, bytes)),
        }
    }
}

/// A mapping, or memory that the program has allocated.
struct Block {
    blamed: Blamed,
    range: Range,
    /// The device's `uses` when the block was made.
    made_at: u64,
    /// A region has named it, or a pointer to it may be on the device.
    is_reachable: bool,
    is_exposed: bool,
    is_repeat: bool,
    /// The uploads that came since the device's `uses` was `uploaded_at`, with their host ranges.
    uploads: Vec<(Blamed, std::ops::Range<usize>)>,
    uploaded_at: u64,
}

impl Block {
    fn may_be_used_since(&self, then: u64, uses: u64) -> bool {
        self.is_exposed || (self.is_reachable && uses > then)
    }

    /// Reports what was never used. `ender` is the construct that frees the block, if one does.
    fn judge(&self, uses: u64, ender: Option<ConstructId>, findings: &mut Findings) {
        let Self { blamed, range, .. } = *self;
        if !self.may_be_used_since(self.uploaded_at, uses) {
            for (blamed, bytes) in &self.uploads {
                findings.add(Kind::UnusedUpload, *blamed, Some(Work::Upload), bytes.len());
            }
        }
        let is_unused = may_be_waste(&range) && !self.may_be_used_since(self.made_at, uses);
        if is_unused {
            findings.add(Kind::UnusedAllocation, blamed, None, range.size);
        }
        let Some(freeing) = ender.map(|it| (it, None, range.size as u64)) else { return };
        if is_unused {
            findings.charge(Kind::UnusedAllocation, blamed, freeing);
        }
        if self.is_repeat {
            findings.charge(Kind::RepeatedMapping, blamed, freeing);
        }
    }
}

pub(super) fn may_be_waste(range: &Range) -> bool {
    range.size > LARGEST_SCALAR && !range.name.is_descriptor()
}

fn blame(construct: ConstructId, range: &Range) -> Blamed {
    let name = labels::variable(range.name);
    (construct, if name.is_empty() { Variable::Unnamed(range.size) } else { Variable::Named(name) })
}

/// The memory of one device.
#[derive(Default)]
pub(super) struct DeviceMemory {
    /// Counts the kernels, and the routines' copies.
    pub(super) uses: u64,
    /// The blocks, by their host and device addresses. The program's own have no host address.
    blocks: BTreeMap<(usize, u64), Block>,
    bytes: u64,
    /// The most bytes that it has held.
    pub(super) peak: u64,
    /// Bytes within a thousandth of that, and the construct that reached them. A region that adds
    /// one scalar is thus not blamed for the peak.
    pub(super) near_peak: (u64, ConstructId),
}

impl DeviceMemory {
    fn mapping_at(&mut self, host: usize) -> Option<&mut Block> {
        let (_, block) = self.blocks.range_mut(..=(host, u64::MAX)).next_back()?;
        let Range { host: start, size, .. } = block.range;
        (start != 0 && host - start <= size).then_some(block)
    }

    /// Notes that kernels may use the mapping with this host address, or perhaps the program may.
    pub(super) fn reach(&mut self, host: usize, is_exposed: bool) {
        if let Some(block) = self.mapping_at(host) {
            block.is_reachable = true;
            block.is_exposed |= is_exposed;
        }
    }
}

/// A range of host memory on one device: the device's number, the first byte and the size.
type Extent = (usize, usize, usize);
/// A construct, what kind it is, and its device's number.
pub(super) type Actor = (ConstructId, Activity, usize);

#[derive(Default)]
pub(super) struct Waste {
    pub(super) devices: Vec<DeviceMemory>,
    /// A hash of the bytes that were last copied, in either direction.
    contents: BoundedMap<Extent, u64>,
    mapped_before: BoundedMap<(ConstructId, Extent), ()>,
    pub(super) findings: Findings,
}

impl Waste {
    pub(super) fn device(&mut self, number: usize) -> &mut DeviceMemory {
        if self.devices.len() <= number {
            self.devices.resize_with(number + 1, DeviceMemory::default);
        }
        &mut self.devices[number]
    }

    pub(super) fn allocated(&mut self, (construct, activity, device): Actor, range: Range) {
        let blamed = blame(construct, &range);
        let key = (construct, (device, range.host, range.size));
        let is_repeat = range.host != 0
            && may_be_waste(&range)
            && self.mapped_before.replace(key, ()).is_some();
        if is_repeat {
            self.findings.add(Kind::RepeatedMapping, blamed, None, range.size);
        }
        let memory = self.device(device);
        let block = Block {
            blamed,
            range,
            made_at: memory.uses,
            is_reachable: activity != Activity::Enter,
            is_exposed: false,
            is_repeat,
            uploads: Vec::new(),
            uploaded_at: memory.uses,
        };
        memory.blocks.insert((range.host, range.device), block);
        memory.bytes += range.size as u64;
        memory.peak = memory.peak.max(memory.bytes);
        if memory.bytes - memory.bytes / 1000 > memory.near_peak.0 {
            memory.near_peak = (memory.bytes, construct);
        }
    }

    /// Returns the size of what was released.
    pub(super) fn released(&mut self, (construct, _, device): Actor, range: Range) -> usize {
        let memory = self.device(device);
        let Some(block) = memory.blocks.remove(&(range.host, range.device)) else { return 0 };
        memory.bytes -= block.range.size as u64;
        block.judge(memory.uses, Some(construct), &mut self.findings);
        block.range.size
    }

    /// Notes a copy whose bytes have this hash.
    pub(super) fn copied(&mut self, actor: Actor, direction: Direction, range: Range, hash: u64) {
        let (construct, activity, device) = actor;
        let Range { host, size, .. } = range;
        let blamed = blame(construct, &range);
        let work = Some(Work::of_copy(direction));
        let is_upload = direction == Direction::Upload;
        if self.contents.replace((device, host, size), hash) == Some(hash) {
            let kind = if is_upload { Kind::RepeatedUpload } else { Kind::RepeatedDownload };
            self.findings.add(kind, blamed, work, size);
        }
        let Some(memory) = self.devices.get_mut(device) else { return };
        let uses = memory.uses;
        // A private copy has the host address of a mapping, but is elsewhere on the device.
        let has_copy =
            |it: &&mut Block| it.range.device + (host - it.range.host) as u64 == range.device;
        let Some(block) = memory.mapping_at(host).filter(has_copy) else { return };
        if block.is_repeat && activity != Activity::Update {
            self.findings.charge(
                Kind::RepeatedMapping,
                block.blamed,
                (construct, work, size as u64),
            );
        }
        if !is_upload {
            return;
        }
        if block.may_be_used_since(block.uploaded_at, uses) {
            block.uploads.clear();
        }
        let is_covered = |(_, old): &mut (_, std::ops::Range<usize>)| {
            host <= old.start && old.end <= host + size
        };
        for (earlier, bytes) in block.uploads.extract_if(.., is_covered) {
            self.findings.add(Kind::OverwrittenUpload, earlier, work, bytes.len());
        }
        if block.uploads.len() < MOST_UPLOADS {
            block.uploads.push((blamed, host..host + size));
        }
        block.uploaded_at = uses;
    }

    /// Reports what is still mapped. After a sudden end the program might yet have used it, so only
    /// an exit that `is_orderly` shows any waste there.
    pub(super) fn close(&mut self, is_orderly: bool) {
        for DeviceMemory { uses, blocks, .. } in self.devices.iter_mut().filter(|_| is_orderly) {
            for block in std::mem::take(blocks).values() {
                block.judge(*uses, None, &mut self.findings);
                let key = (Kind::MappedAtExit, block.blamed);
                if block.range.host != 0
                    && let Some(finding) = self.findings.entry(key)
                {
                    finding.times += 1;
                    finding.bytes += block.range.size as u64;
                }
            }
        }
    }
}
