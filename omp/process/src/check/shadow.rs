//! The checker's records of one device's mappings.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

use offramp_core::hal::Address;
use offramp_core::memory::RangeMap;
use offramp_omp::Device;
use offramp_omp::check::Mapped;

use super::blocks::{Block, block_size};
use super::finding::{Ending, Key, Origin, Place, Side, Subject, Variable};
use super::heap;
use super::pattern::{Mark, Marks};

/// How many of the latest mappings are remembered after they have ended.
const REMEMBERED: usize = 256;

/// A GPU's driver hands memory out in pages of this size, so a guard can cost a whole one.
const DRIVER_PAGE: usize = 2 << 20;
/// What guards may always take: this much for each mapping, and this much in all.
const FREE_PER_MAPPING: usize = 2 << 10;
const FREE_IN_ALL: usize = 32 << 20;

/// How much of a GPU's memory an allocation takes. Small ones share a page if they fit in it whole.
fn footprint(size: usize) -> usize {
    match DRIVER_PAGE / size.max(1) {
        0 => size.next_multiple_of(DRIVER_PAGE),
        per_page => DRIVER_PAGE / per_page,
    }
}

/// What the checker knows about one mapping.
pub(super) struct Shadow {
    pub(super) host: usize,
    pub(super) device: Address,
    /// Tells it from a later mapping of the same bytes.
    pub(super) number: u64,
    pub(super) origin: Origin,
    /// If several members of a structure were named in making it, the offsets and the name of each.
    pub(super) members: Vec<(Range<usize>, Variable)>,
    pub(super) blocks: Vec<Block>,
    /// The mark in its unwritten bytes.
    pub(super) mark: Mark,
    /// The size and the mark of the guard before it and of that after it.
    pub(super) guards: [(usize, Mark); 2],
    pub(super) has_gaps: bool,
    /// It is a Fortran descriptor, which the compiler keeps up to date and not the programmer.
    pub(super) is_descriptor: bool,
    /// The [time](Shadows::clock) of the last upload, if there has been one.
    pub(super) sent_at: Option<u64>,
    /// It has been copied in either direction.
    pub(super) was_copied: bool,
    /// Nothing is known to have written any of it.
    pub(super) is_blank: bool,
    /// A construct whose `to` copied nothing although the host had changed the data.
    pub(super) idle_to: Option<Place>,
    /// A construct whose `from` copied nothing, since the last copy back.
    pub(super) idle_from: Option<Place>,
    pub(super) last_region: Option<Place>,
    /// How many checked regions are using it now.
    pub(super) running: u32,
    /// What [`Shadows::skipped_regions`] was when the guards were last known to be whole.
    pub(super) skipped_regions: u64,
    /// The offset and the value of each host pointer that has been sent in it.
    pub(super) host_pointers: Vec<(usize, u64)>,
    /// The same for device addresses that the program has put there itself.
    pub(super) device_pointers: Vec<(usize, u64)>,
    /// The findings that hold until its next copy. A later region only repeats them.
    pub(super) standing: Vec<Key>,
    /// Its host memory has gone, and no construct has used it since.
    pub(super) ending: Option<Ending>,
}

impl Shadow {
    pub(super) fn new(mapped: &Mapped, origin: Origin) -> Self {
        let range = mapped.range;
        Self {
            host: range.host,
            device: range.device,
            number: mapped.number,
            origin,
            members: Vec::new(),
            blocks: vec![Block::UNKNOWN; range.size.div_ceil(block_size(range.size))],
            mark: Mark::SHARED,
            guards: [(0, Mark::SHARED); 2],
            has_gaps: mapped.has_gaps,
            is_descriptor: range.name.is_descriptor(),
            sent_at: None,
            was_copied: false,
            is_blank: false,
            idle_to: None,
            idle_from: None,
            last_region: None,
            running: 0,
            skipped_regions: 0,
            host_pointers: Vec::new(),
            device_pointers: Vec::new(),
            standing: Vec::new(),
            ending: None,
        }
    }

    pub(super) fn size(&self) -> usize {
        self.origin.size
    }

    pub(super) fn host_bytes(&self) -> Range<usize> {
        self.host..self.host + self.size()
    }

    pub(super) fn device_bytes(&self) -> Range<Address> {
        self.device..self.device + self.size() as u64
    }

    pub(super) fn subject(&self) -> Subject {
        Subject::mapping(self.origin)
    }

    /// The subject for the byte at `offset`. It goes by the name of its member if there is one, and
    /// otherwise by `variable`.
    pub(super) fn subject_at(&self, offset: usize, variable: Variable) -> Subject {
        let members = self.members.iter().filter(|it| it.0.contains(&offset));
        self.subject().called(members.min_by_key(|it| it.0.len()).map_or(variable, |it| it.1))
    }

    /// The subject for bytes that differ between the two sides.
    pub(super) fn changed(&self, bytes: Range<usize>, variable: Variable) -> Subject {
        self.subject_at(bytes.start, variable).about(bytes)
    }

    pub(super) fn is_variable(&self) -> bool {
        self.origin.at == Place::DECLARE_TARGET
    }

    pub(super) fn is_of(&self, mapped: &Mapped) -> bool {
        let range = mapped.range;
        (self.host, self.device, self.number) == (range.host, range.device, mapped.number)
    }

    /// The table's mapping, unless it has ended or is ending.
    pub(super) fn mapping(&self, device: &Device) -> Option<Mapped> {
        device.mapping_of(self.host).filter(|it| self.is_of(it))
    }

    /// The offset and the device's value of each attached pointer.
    pub(super) fn attached(&self, device: &Device) -> Vec<(usize, u64)> {
        let pointers = device.attached_pointers(self.host_bytes()).into_iter();
        pointers.filter_map(|(at, value)| Some((at.checked_sub(self.host)?, value))).collect()
    }

    /// What its guards cost on a GPU, beyond what any mapping's may.
    fn guard_cost(&self) -> usize {
        let guarded = footprint(self.size() + self.guards[0].0 + self.guards[1].0);
        guarded.saturating_sub(footprint(self.size()) + FREE_PER_MAPPING)
    }

    /// A guard's offset from the start of the mapping, its size and its mark.
    pub(super) fn guard(&self, side: Side) -> (isize, usize, Mark) {
        let (size, mark) = self.guards[usize::from(side == Side::After)];
        (if side == Side::After { self.size() as isize } else { -(size as isize) }, size, mark)
    }

    pub(super) fn note_upload(&mut self, time: u64) {
        (self.sent_at, self.is_blank, self.idle_to) = (Some(time), false, None);
        self.was_copied = true;
        self.standing.clear();
    }

    /// Forgets what the two sides had in `bytes`.
    pub(super) fn forget(&mut self, bytes: &Range<usize>) {
        let size = block_size(self.size());
        self.blocks[bytes.start / size..bytes.end.div_ceil(size)].fill(Block::UNKNOWN);
    }
}

/// A mapping that has ended.
pub(super) struct Ended {
    pub(super) host: Range<usize>,
    pub(super) device: Range<Address>,
    pub(super) origin: Origin,
    pub(super) at: Place,
    pub(super) time: u64,
}

/// The shadows of one device.
///
/// A mapping that an unchecked construct has made has no shadow. And a few mappings end in ways
/// that the checker does not see, so a shadow counts only while the table has [its
/// mapping](Shadow::mapping).
#[derive(Default)]
pub(super) struct Shadows {
    pub(super) by_host: BTreeMap<usize, Shadow>,
    /// The host address of the shadow that has these device bytes.
    by_device: RangeMap<usize>,
    /// The sums of the shadows' sizes, and of what their guards cost.
    bytes: usize,
    guard_cost: usize,
    /// The host addresses of the `declare target` variables.
    pub(super) variables: BTreeSet<usize>,
    pub(super) variables_version: u64,
    pub(super) marks: Marks,
    /// The oldest comes first.
    pub(super) ended: VecDeque<Ended>,
    /// Counts the steps, to tell which came first.
    pub(super) clock: u64,
    /// How many regions have run unchecked.
    pub(super) skipped_regions: u64,
    /// The host memory of some mapping has gone at some time.
    pub(super) any_left_behind: bool,
}

impl Shadows {
    pub(super) fn get(&mut self, mapped: &Mapped) -> Option<&mut Shadow> {
        self.by_host.get_mut(&mapped.range.host).filter(|it| it.is_of(mapped))
    }

    /// Whether new mappings on a GPU can have guards, and leave all guards within their share.
    pub(super) fn can_afford_guards(&self) -> bool {
        self.guard_cost <= FREE_IN_ALL + self.bytes / 5
    }

    /// The shadow that has a device address. Its mapping may have ended.
    pub(super) fn holding(&self, address: Address) -> Option<&Shadow> {
        self.by_host.get(self.by_device.holding(address)?.1)
    }

    /// Adds the shadow of a mapping on the device with this number, in place of any that it
    /// overlaps.
    pub(super) fn insert(&mut self, shadow: Shadow, device: usize) {
        loop {
            let below = self.by_host.range(..shadow.host_bytes().end).next_back();
            let on_host = below.filter(|(_, it)| it.host_bytes().end > shadow.host).map(|it| it.0);
            let on_device = self.by_device.overlapping(shadow.device_bytes()).map(|it| it.1);
            let Some(&old) = on_host.or(on_device) else { break };
            self.remove(old, device);
        }
        self.bytes += shadow.size();
        self.guard_cost += shadow.guard_cost();
        heap::set_watched(shadow.host, device, true);
        self.by_device.insert(shadow.device_bytes(), shadow.host);
        self.by_host.insert(shadow.host, shadow);
    }

    pub(super) fn remove(&mut self, host: usize, device: usize) -> Option<Shadow> {
        let shadow = self.by_host.remove(&host)?;
        self.by_device.remove(shadow.device);
        self.bytes -= shadow.size();
        self.guard_cost -= shadow.guard_cost();
        heap::set_watched(host, device, false);
        Some(shadow)
    }

    /// Removes the shadow of a mapping that the construct at `at` ends.
    pub(super) fn end(&mut self, host: usize, device: usize, at: Place) {
        let Some(shadow) = self.remove(host, device) else { return };
        if self.ended.len() == REMEMBERED {
            self.ended.pop_front();
        }
        let (host, device) = (shadow.host_bytes(), shadow.device_bytes());
        self.ended.push_back(Ended { host, device, origin: shadow.origin, at, time: self.clock });
    }

    /// Sorts device bytes, which are in order, by the host address of their shadow. They become
    /// offsets, and neighbours are joined. `is_live` leaves out shadows whose mapping has gone.
    pub(super) fn share_out(
        &self,
        ranges: &[Range<Address>],
        is_live: impl Fn(&Shadow) -> bool,
    ) -> BTreeMap<usize, Vec<Range<usize>>> {
        let mut shares = BTreeMap::<usize, Vec<Range<usize>>>::new();
        for range in ranges.iter().filter(|it| !it.is_empty()) {
            let shadow = self.holding(range.start);
            let Some(shadow) = shadow.filter(|it| shares.contains_key(&it.host) || is_live(it))
            else {
                continue;
            };
            let [start, end] =
                [range.start, range.end].map(|it| shadow.size().min((it - shadow.device) as usize));
            let share = shares.entry(shadow.host).or_default();
            match share.last_mut() {
                Some(last) if start <= last.end => last.end = last.end.max(end),
                _ => share.push(start..end),
            }
        }
        shares
    }
}
