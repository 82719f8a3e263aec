//! Takes one construct through the checks that belong to each of its moments.
//!
//! A device's shadows stay locked from before a construct's copies until they have finished. So no
//! check on another thread sees a copy that is half done. Kernels still run side by side.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use offramp_core::Result;
use offramp_core::hal::{Direction, QueueModel};
use offramp_core::sync::{Mutex, MutexGuard};
use offramp_omp::check::{self, Guards, Mapped, Moment, Step, Use, UseKind};
use offramp_omp::observe::{Activity, Site};
use offramp_omp::{Device, Item, MapType};

use super::finding::{Finding, Key, Kind, Origin, Place, Side, Subject};
use super::guards::{self, Occasion};
use super::probe::Probe;
use super::region::{self, Region};
use super::shadow::{Shadow, Shadows};
use super::variables::{self, Variables};
use super::{Checker, copies, items};

/// A construct with more items than this does not spend a page on each one's guard.
const MOST_ITEMS_AT_PAGES: usize = 64;

/// How much of a construct is checked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Depth {
    /// All of it, at any cost.
    Due,
    /// All of it, out of the allowance.
    Optional,
    /// Only as much as keeps the shadows true.
    Skipped,
}

pub(super) struct Examination {
    checker: &'static Checker,
    shadows: &'static Mutex<Shadows>,
    /// The lock, while it is held from one moment to the next.
    held: Option<MutexGuard<'static, Shadows>>,
    /// Identifies the construct among those that are running.
    number: u64,
    site: Site,
    at: Place,
    depth: Depth,
    guards: Option<Guards>,
    /// The items, with the mappings that they had when the construct last looked.
    uses: Vec<Use>,
    /// The offsets that are sent to each new mapping, by its host address.
    created: BTreeMap<usize, Vec<Range<usize>>>,
    /// The planned copies concern a shadow.
    must_wait: bool,
    region: Region,
    reported: BTreeSet<Key>,
}

impl check::Examination for Examination {
    unsafe fn at(&mut self, moment: Moment, step: &mut Step<'_>) -> Result<()> {
        if moment == Moment::KernelEnded && self.depth == Depth::Skipped {
            return Ok(());
        }
        let variables = (moment == Moment::Begun)
            .then(|| Variables::if_changed(step.device, self.shadows))
            .flatten();
        let mut shadows = self.held.take().unwrap_or_else(|| self.shadows.lock());
        let began = Instant::now();
        shadows.clock += 1;
        let facts = Facts { variables, ..Facts::of(moment, step, self, &shadows) };
        let mut probe = Probe::new(step.device, step.stream, self.checker.threads, self.at);
        let outcome = self.examine(moment, facts, &mut probe, &mut shadows);
        let time_comparing = probe.time_comparing;
        let (waited, mut findings, repeats) = probe.finish();
        if self.depth == Depth::Optional {
            self.checker.repeats.spend(began.elapsed().saturating_sub(time_comparing));
        }
        let outcome = outcome.and(waited);
        if outcome.is_err() {
            self.checker.has_refused.store(true, Relaxed);
        }
        self.held =
            Some(shadows).filter(|_| outcome.is_ok() && matches!(moment, Moment::BeforeCopies(_)));
        // Two moments may find the same thing in different ways.
        findings.retain(|it| self.reported.insert(it.key()));
        self.checker.report(findings, &repeats);
        outcome
    }

    fn guards(&self) -> Option<Guards> {
        self.guards
    }
}

/// What the runtime says about a construct at one moment. Only what that moment needs is filled in.
#[derive(Default)]
struct Facts {
    is_zero_copy: bool,
    /// The offsets that are copied, by the host address of their shadow.
    copied: BTreeMap<usize, Vec<Range<usize>>>,
    /// The same for strided copies that are too fine to follow.
    copied_roughly: BTreeMap<usize, Vec<Range<usize>>>,
    /// The device bytes that are copied, for mappings that have no shadow yet.
    copied_to_new: Vec<Range<u64>>,
    created: Vec<(Mapped, [usize; 2])>,
    ending: Vec<Mapped>,
    absent_sections: Vec<Item>,
    variables: Option<Variables>,
}

impl Facts {
    /// This also brings the examination's `uses` up to date.
    fn of(
        moment: Moment,
        step: &Step<'_>,
        examination: &mut Examination,
        shadows: &Shadows,
    ) -> Self {
        let mut facts = Self { is_zero_copy: step.is_zero_copy(), ..Self::default() };
        let activity = examination.site.activity;
        let is_checked = examination.depth != Depth::Skipped;
        match moment {
            Moment::Begun if is_checked || shadows.any_left_behind => {
                examination.uses = step.uses();
                if activity == Activity::Update {
                    facts.absent_sections = step.absent_sections();
                }
            }
            Moment::BeforeCopies(direction) => {
                match (activity, direction) {
                    (Activity::Update, _) => {}
                    (_, Direction::Download) => facts.ending = step.ending(),
                    _ => {
                        examination.uses = step.uses();
                        facts.created = if is_checked { step.created() } else { Vec::new() };
                    }
                }
                facts.ending.sort_unstable_by_key(|it| it.range.host);
                let ending = |shadow: &Shadow| {
                    let index = facts.ending.binary_search_by_key(&shadow.host, |it| it.range.host);
                    index.is_ok_and(|index| shadow.is_of(&facts.ending[index]))
                };
                let copied = step.copied(direction);
                let is_live = |it: &Shadow| ending(it) || it.mapping(step.device).is_some();
                facts.copied = shadows.share_out(&copied.exact, is_live);
                facts.copied_roughly = shadows.share_out(&copied.roughly, is_live);
                facts.copied_to_new = copied.exact;
            }
            _ => {}
        }
        facts
    }
}

impl Examination {
    pub(super) fn new(
        checker: &'static Checker,
        site: &Site,
        (number, at, depth): (u64, Place, Depth),
    ) -> Self {
        Self {
            checker,
            shadows: checker.shadows_of(site.device),
            held: None,
            number,
            site: *site,
            at,
            depth,
            guards: None,
            uses: Vec::new(),
            created: BTreeMap::new(),
            must_wait: false,
            region: Region::default(),
            reported: BTreeSet::new(),
        }
    }

    fn examine(
        &mut self,
        moment: Moment,
        mut facts: Facts,
        probe: &mut Probe<'_>,
        shadows: &mut Shadows,
    ) -> Result<()> {
        match moment {
            Moment::Begun => self.begin(&facts, probe, shadows),
            Moment::BeforeCopies(direction) => {
                let rough = mem::take(&mut facts.copied_roughly);
                match direction {
                    Direction::Upload => self.before_uploads(facts, probe, shadows)?,
                    _ => self.before_downloads(facts, probe, shadows)?,
                }
                for (host, ranges) in rough {
                    let Some(shadow) = shadows.by_host.get_mut(&host) else { continue };
                    ranges.iter().for_each(|bytes| shadow.forget(bytes));
                    if direction == Direction::Upload {
                        shadow.note_upload(shadows.clock);
                    }
                    self.must_wait = true;
                }
                Ok(())
            }
            Moment::AfterCopies(Direction::Upload) => self.after_uploads(&facts, probe, shadows),
            Moment::KernelEnded => {
                self.checker.running.lock().remove(&self.number);
                self.region.end(self.checker, probe, shadows, facts.is_zero_copy)
            }
            Moment::AfterCopies(_) if self.must_wait => probe.wait(),
            Moment::AfterCopies(_) => Ok(()),
        }
    }

    fn begin(&mut self, facts: &Facts, probe: &mut Probe<'_>, shadows: &mut Shadows) -> Result<()> {
        let activity = self.site.activity;
        if let Some(variables) = &facts.variables {
            variables::start(probe, shadows, variables)?;
        }
        items::find_freed(probe, shadows);
        if self.depth != Depth::Skipped {
            items::find_returned(probe, shadows);
        }
        if shadows.any_left_behind && activity != Activity::Exit {
            let sends =
                |it: &&Use| activity != Activity::Update || it.item.map_type.contains(MapType::TO);
            self.uses
                .iter()
                .filter(sends)
                .for_each(|item| items::check_reuse(probe, shadows, item));
        }
        if self.depth == Depth::Skipped {
            return Ok(());
        }
        let is_host = probe.device.info().queues == QueueModel::Immediate;
        self.guards = Some(Guards {
            may_share_memory: self.checker.may_share_memory && !is_host,
            end_at_page: is_host && self.uses.len() <= MOST_ITEMS_AT_PAGES,
        })
        .filter(|_| is_host || shadows.can_afford_guards());
        if facts.is_zero_copy {
            return Ok(());
        }
        for item in &self.uses {
            variables::note_descriptor(shadows, item);
            items::check_length(probe, item, activity)?;
            if matches!(activity, Activity::Update | Activity::Exit) {
                items::check_mapped(probe, shadows, item, activity);
            } else if activity == Activity::Target {
                let addresses = self.checker.addresses(probe.device);
                let named = (item, items::variable(item));
                self.region.arguments.extend(addresses.dangling_argument(self.at, named, shadows));
            }
        }
        for (index, &item) in facts.absent_sections.iter().enumerate() {
            let variable =
                items::variable(&Use { index, item, kind: UseKind::Data, mapping: None });
            probe.findings.push(Finding::not_mapped(self.at, Subject::item(variable), true, false));
        }
        Ok(())
    }

    fn before_uploads(
        &mut self,
        facts: Facts,
        probe: &mut Probe<'_>,
        shadows: &mut Shadows,
    ) -> Result<()> {
        let Facts { mut copied, copied_to_new, created, is_zero_copy, .. } = facts;
        self.add_shadows(&created, probe.device, shadows);
        if !created.is_empty() {
            let mut sent =
                shadows.share_out(&copied_to_new, |it| self.created.contains_key(&it.host));
            copied.append(&mut sent);
        }
        self.must_wait = !copied.is_empty() || !created.is_empty();
        for (host, sent) in &mut self.created {
            sent.clone_from(copied.get(host).unwrap_or(&Vec::new()));
            shadows
                .by_host
                .get_mut(host)
                .map_or(Ok(()), |shadow| copies::start(probe, shadow, sent))?;
        }
        let clock = shadows.clock;
        for (host, uploads) in &copied {
            let Some(shadow) = shadows.by_host.get(host) else { continue };
            let pointers = match self.depth == Depth::Skipped || is_zero_copy {
                true => Default::default(),
                false => {
                    self.checker.addresses(probe.device).after_upload(shadow, uploads, shadows)
                }
            };
            let Some(shadow) = shadows.by_host.get_mut(host) else { continue };
            if self.depth == Depth::Skipped {
                uploads.iter().for_each(|bytes| shadow.forget(bytes));
            } else if !self.created.contains_key(host) {
                copies::before_upload(probe, shadow, uploads)?;
            }
            shadow.note_upload(clock);
            [shadow.host_pointers, shadow.device_pointers] = pointers;
        }
        Ok(())
    }

    /// Gives each new mapping a shadow, named after the first item that has a name and refers to
    /// it.
    fn add_shadows(
        &mut self,
        created: &[(Mapped, [usize; 2])],
        device: &Device,
        shadows: &mut Shadows,
    ) {
        let mut variables = BTreeMap::new();
        for item in self.uses.iter().filter(|_| !created.is_empty()) {
            let (Some(mapping), variable) = (item.mapping, items::variable(item)) else { continue };
            let rank = (variable.name().is_none(), item.kind == UseKind::Pointer);
            let best = variables.entry(mapping.range.host).or_insert((rank, variable));
            *best = if rank < best.0 { (rank, variable) } else { *best };
        }
        for (mapped, [before, after]) in created {
            // What no item names is a pointer that the runtime has mapped in order to attach it.
            let Some(&(_, variable)) = variables.get(&mapped.range.host) else { continue };
            let members =
                if mapped.has_gaps { items::members(&self.uses, mapped) } else { Vec::new() };
            let variable =
                if members.is_empty() { variable } else { items::structure_of(variable) };
            let origin = Origin { variable, at: self.at, size: mapped.range.size };
            let mut shadow = Shadow { members, ..Shadow::new(mapped, origin) };
            let [first, inside, last] =
                [Side::Before, Side::Inside, Side::After].map(|it| shadows.marks.get(origin, it));
            (shadow.mark, shadow.guards) = (inside, [(*before, first), (*after, last)]);
            shadow.skipped_regions = shadows.skipped_regions;
            self.created.insert(shadow.host, Vec::new());
            shadows.insert(shadow, device.number());
        }
    }

    fn after_uploads(
        &mut self,
        facts: &Facts,
        probe: &mut Probe<'_>,
        shadows: &mut Shadows,
    ) -> Result<()> {
        // An upload may write over the gaps between its pieces, so the marks come after it.
        for (host, sent) in &self.created {
            let Some(shadow) = shadows.by_host.get(host) else { continue };
            guards::write(probe, shadow)?;
            copies::mark_unsent(probe, shadow, sent)?;
        }
        if self.must_wait {
            probe.wait()?;
        }
        let is_region = self.site.activity == Activity::Target;
        if self.depth == Depth::Skipped {
            shadows.skipped_regions += u64::from(is_region);
            for item in self.uses.iter().filter(|_| is_region) {
                item.mapping
                    .and_then(|it| shadows.get(&it))
                    .into_iter()
                    .for_each(|it| it.last_region = Some(self.at));
            }
            return Ok(());
        }
        if self.site.activity != Activity::Update {
            self.note_idle_uploads(probe, shadows)?;
        }
        if is_region {
            let uses = (&self.uses[..], facts.is_zero_copy);
            let suspects = self.region.begin(self.checker, probe, shadows, uses, &self.created)?;
            self.checker.running.lock().insert(self.number, (self.site, suspects));
        }
        Ok(())
    }

    /// Notes each `to` that the program wrote, and that copied nothing although the host has
    /// changed its data. A region compares its data next in any case.
    fn note_idle_uploads(&self, probe: &mut Probe<'_>, shadows: &mut Shadows) -> Result<()> {
        for item in self.uses.iter().filter(|it| is_plain(it, MapType::TO)) {
            let Some(shadow) = item.mapping.and_then(|it| shadows.get(&it)) else { continue };
            let bytes = [region::offsets(item, shadow)];
            let has_changed = |probe: &mut Probe<'_>, shadow: &mut Shadow| {
                copies::has_host_changed(probe, shadow, &bytes)
            };
            if !self.created.contains_key(&shadow.host)
                && (self.site.activity == Activity::Target
                    || region::compare_host(
                        self.checker,
                        probe,
                        shadow,
                        bytes[0].clone(),
                        &has_changed,
                    )?)
            {
                shadow.idle_to = Some(self.at);
            }
        }
        Ok(())
    }

    fn before_downloads(
        &mut self,
        facts: Facts,
        probe: &mut Probe<'_>,
        shadows: &mut Shadows,
    ) -> Result<()> {
        let Facts { mut copied, ending, .. } = facts;
        let ending = Vec::from_iter(ending.iter().filter_map(|it| Some(shadows.get(it)?.host)));
        self.must_wait = !copied.is_empty() || !ending.is_empty();
        for item in self
            .uses
            .iter()
            .filter(|it| is_plain(it, MapType::FROM) && self.site.activity != Activity::Update)
        {
            let shadow = item.mapping.and_then(|it| shadows.get(&it));
            shadow
                .filter(|it| !copied.contains_key(&it.host))
                .into_iter()
                .for_each(|it| it.idle_from = Some(self.at));
        }
        // The guards of a region's own mappings have just been read.
        let older =
            Vec::from_iter(ending.iter().copied().filter(|it| !self.created.contains_key(it)));
        if !older.is_empty() {
            guards::check(probe, shadows, &older, Occasion::MappingEnds)?;
        }
        ending.iter().for_each(|&host| _ = copied.entry(host).or_default());
        for (host, downloads) in copied {
            let Some(shadow) = shadows.by_host.get_mut(&host) else { continue };
            let ends = ending.binary_search(&host).is_ok();
            if !downloads.is_empty() {
                (shadow.was_copied, shadow.idle_from) = (true, None);
                shadow.standing.retain(|it| it.kind != Kind::StaleData);
                items::check_copy_back(probe, shadow)?;
            }
            if self.depth == Depth::Skipped && !ends {
                downloads.iter().for_each(|bytes| shadow.forget(bytes));
            } else {
                copies::before_download(probe, (shadow, &shadows.marks), &downloads, ends)?;
            }
            if ends {
                shadows.end(host, probe.device.number(), self.at);
            }
        }
        Ok(())
    }
}

impl Drop for Examination {
    fn drop(&mut self) {
        self.region.remove_traps();
    }
}

/// Whether the program has written `flag` for the item, without `always`.
fn is_plain(item: &Use, flag: MapType) -> bool {
    let map_type = item.item.map_type;
    item.kind == UseKind::Data
        && map_type.contains(flag)
        && !map_type.intersects(MapType::IMPLICIT | MapType::ALWAYS)
}
