//! Checks what a target region is given, and afterwards what its kernel has done.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use offramp_core::Result;
use offramp_core::hal::QueueModel;
use offramp_omp::MapType;
use offramp_omp::check::{Use, UseKind};

use super::finding::{Finding, Kind, Reach, Subject, Variable};
use super::guards::{self, Occasion};
use super::pointers::{self, Addresses};
use super::probe::Probe;
use super::shadow::{Shadow, Shadows};
use super::{Checker, copies, items, traps};

/// With sampling, attached pointers are followed to at most this many mappings.
const MOST_REACHED: usize = 4096;
/// The most mappings that the finding for a fault names.
const MOST_SUSPECTS: usize = 16;
/// Comparing this many bytes costs less than deciding whether to.
const ALWAYS_COMPARED: usize = 64 << 10;
const SAMPLES: usize = 6;
const SAMPLE_SIZE: usize = 1024;

/// A mapping that a region can use.
struct Given {
    /// Tells its shadow from that of a later mapping.
    number: u64,
    variable: Variable,
    reach: Reach,
    /// The offsets that the region's items name.
    bytes: Range<usize>,
    /// The region's end will show whether it has been written.
    comes_back: bool,
}

/// A region whose kernel is about to run or is running.
#[derive(Default)]
pub(super) struct Region {
    /// By host address.
    given: BTreeMap<usize, Given>,
    /// The findings about arguments. They wait for the kernel's end, since a fault makes them
    /// errors.
    pub(super) arguments: Vec<Finding>,
    /// The same, for pointers inside private data. A GPU that cannot use host memory shows by not
    /// faulting that the region has not followed them.
    in_private_data: Vec<Finding>,
    /// The guards that have a trap.
    trapped: Vec<Range<usize>>,
}

/// Calls `compare` with `bytes` if there is time for them. If not, it does so only if a sample
/// shows that the host has changed them.
pub(super) fn compare_host(
    checker: &Checker,
    probe: &mut Probe<'_>,
    shadow: &mut Shadow,
    bytes: Range<usize>,
    compare: &dyn Fn(&mut Probe<'_>, &mut Shadow) -> Result<bool>,
) -> Result<bool> {
    if bytes.len() <= ALWAYS_COMPARED {
        return compare(probe, shadow);
    }
    if !checker.comparisons.has_time() {
        // Each sample lies elsewhere, apart from the two ends.
        let step = (bytes.len() - SAMPLE_SIZE) / SAMPLES;
        let shift = (checker.count_sample() as usize).wrapping_mul(0x9e37_79b9) % step;
        let starts = (0..SAMPLES)
            .map(|it| bytes.start + it * step + shift)
            .chain([bytes.start, bytes.end - SAMPLE_SIZE]);
        if !copies::has_host_changed(
            probe,
            shadow,
            &Vec::from_iter(starts.map(|it| it..it + SAMPLE_SIZE)),
        )? {
            return Ok(false);
        }
    }
    let began = Instant::now();
    let outcome = compare(probe, shadow);
    checker.comparisons.spend(began.elapsed());
    probe.time_comparing += began.elapsed();
    outcome
}

/// The offsets of an item's bytes in its mapping. A pointer can reach all of it.
pub(super) fn offsets(item: &Use, shadow: &Shadow) -> Range<usize> {
    let start = item.item.begin.saturating_sub(shadow.host).min(shadow.size());
    let end = (item.item.begin.saturating_add(item.item.size))
        .saturating_sub(shadow.host)
        .min(shadow.size());
    if matches!(item.kind, UseKind::Data | UseKind::Container) {
        start..end
    } else {
        0..shadow.size()
    }
}

impl Region {
    /// Checks a region whose data has arrived. `created` has the host addresses of its new
    /// mappings. Returns the findings that would explain a fault of its kernel.
    pub(super) fn begin(
        &mut self,
        checker: &'static Checker,
        probe: &mut Probe<'_>,
        shadows: &mut Shadows,
        (uses, is_zero_copy): (&[Use], bool),
        created: &BTreeMap<usize, Vec<Range<usize>>>,
    ) -> Result<Vec<Finding>> {
        let (at, addresses) = (probe.at, checker.addresses(probe.device));
        self.find_given(shadows, uses, created);
        self.follow_pointers(checker, probe, shadows);
        if !is_zero_copy {
            self.find_host_pointers(probe, addresses, shadows, uses);
        }
        let mut suspects = [&self.arguments[..], &self.in_private_data].concat();
        let holders =
            self.given.iter().map(|(host, given)| (&shadows.by_host[host], given.variable));
        suspects.extend(holders.filter_map(|holder| addresses.dangling_value(at, holder, shadows)));
        let has_traps =
            probe.device.info().queues == QueueModel::Immediate && traps::prepare(checker);
        for (host, given) in &self.given {
            let Some(shadow) = shadows.by_host.get_mut(host) else { continue };
            shadow.running += 1;
            shadow.last_region = Some(at);
            if !is_zero_copy {
                suspects.extend(addresses.in_mapping(at, shadow, given.variable));
            }
            if !created.contains_key(host) && !shadow.is_descriptor && shadow.ending.is_none() {
                let find = |probe: &mut Probe<'_>, shadow: &mut Shadow| {
                    copies::find_stale(
                        probe,
                        shadow,
                        given.bytes.clone(),
                        (given.variable, given.reach),
                    )
                };
                if !compare_host(checker, probe, shadow, given.bytes.clone(), &find)? {
                    probe
                        .repeats
                        .extend(shadow.standing.iter().filter(|it| it.kind == Kind::StaleData));
                }
            }
            if has_traps {
                traps::set(guards::after(shadow), shadow.origin, at);
                self.trapped.push(guards::after(shadow));
            }
        }
        if suspects.is_empty() {
            let direct = self.given.iter().filter(|(_, it)| it.reach == Reach::Direct);
            let subjects = direct
                .take(MOST_SUSPECTS)
                .map(|(host, it)| shadows.by_host[host].subject().called(it.variable));
            suspects.extend(subjects.map(|subject: Subject| Finding::fault(at, subject)));
        }
        Ok(suspects)
    }

    fn find_given(
        &mut self,
        shadows: &mut Shadows,
        uses: &[Use],
        created: &BTreeMap<usize, Vec<Range<usize>>>,
    ) {
        for item in uses {
            let Some(shadow) = item.mapping.and_then(|it| shadows.get(&it)) else { continue };
            let (bytes, variable) = (offsets(item, shadow), items::variable(item));
            let new = || Given {
                number: shadow.number,
                variable,
                reach: Reach::Direct,
                bytes: bytes.clone(),
                comes_back: false,
            };
            let given = self.given.entry(shadow.host).or_insert_with(new);
            given.bytes = given.bytes.start.min(bytes.start)..given.bytes.end.max(bytes.end);
            given.comes_back |=
                item.item.map_type.contains(MapType::FROM) && created.contains_key(&shadow.host);
        }
    }

    /// Adds the `declare target` variables, and the mappings that pointers in mapped data lead to.
    fn follow_pointers(&mut self, checker: &Checker, probe: &mut Probe<'_>, shadows: &mut Shadows) {
        let addresses = checker.addresses(probe.device);
        let mut queue = Vec::from_iter(self.given.keys().copied());
        let variables = shadows.variables.iter().filter_map(|host| shadows.by_host.get(host));
        // Another thread may be unloading a variable's library.
        let variables = variables.filter(|it| it.mapping(probe.device).is_some());
        queue.extend(variables.filter(|it| self.reach(it)).map(|it| it.host));
        while let Some(host) = queue.pop() {
            let (shadow, Given { variable, reach, .. }) =
                (&shadows.by_host[&host], &self.given[&host]);
            // Every region can reach a variable, but few follow a pointer that is left in one.
            let (variable, is_unused) =
                (*variable, *reach == Reach::Indirect && shadow.is_variable());
            let mut dangling = None;
            let attached = shadow.attached(probe.device).into_iter().map(|it| (it, true));
            for (pointer, is_attached) in
                attached.chain(shadow.device_pointers.iter().map(|&it| (it, false)))
            {
                if checker.is_sampling && self.given.len() >= MOST_REACHED {
                    break;
                }
                if is_attached && !is_unused && dangling.is_none() {
                    dangling =
                        addresses.dangling_member(probe.at, (shadow, variable), pointer, shadows);
                }
                let target =
                    shadows.holding(pointer.1).filter(|it| it.mapping(probe.device).is_some());
                queue.extend(target.filter(|it| self.reach(it)).map(|it| it.host));
            }
            if let Some((finding, shadow)) = dangling.zip(shadows.by_host.get_mut(&host)) {
                probe.report_standing(shadow, finding);
            }
        }
    }

    /// Adds a mapping that no item names. Returns whether it is new.
    fn reach(&mut self, shadow: &Shadow) -> bool {
        let is_new = !self.given.contains_key(&shadow.host);
        let (number, variable, bytes) = (shadow.number, shadow.origin.variable, 0..shadow.size());
        self.given.entry(shadow.host).or_insert(Given {
            number,
            variable,
            reach: Reach::Indirect,
            bytes,
            comes_back: false,
        });
        is_new
    }

    fn find_host_pointers(
        &mut self,
        probe: &Probe<'_>,
        addresses: Addresses<'_>,
        shadows: &Shadows,
        uses: &[Use],
    ) {
        let is_private = |address| {
            uses.iter().any(|it| {
                it.kind == UseKind::Private
                    && (it.item.begin..it.item.begin + it.item.size).contains(&address)
            })
        };
        let captures = uses.iter().filter(|it| {
            it.kind == UseKind::Capture && (it.mapping.is_some() || is_private(it.item.begin))
        });
        let captures = Vec::from_iter(captures.map(|it| (it.item.base, it.item.begin as u64)));
        for item in uses {
            let named = (item, items::variable(item));
            let is_argument = item.item.map_type.contains(MapType::PARAMETER);
            if is_argument && !self.arguments.iter().any(|it| it.subject.variable == named.1) {
                self.arguments.extend(addresses.host_argument(probe.at, named, shadows));
            }
            self.in_private_data
                .extend(addresses.in_private_data(probe.at, named, &captures, shadows));
        }
    }

    /// Checks a region whose kernel has ended without a fault.
    pub(super) fn end(
        &mut self,
        checker: &Checker,
        probe: &mut Probe<'_>,
        shadows: &mut Shadows,
        is_zero_copy: bool,
    ) -> Result<()> {
        // Another thread may have ended a mapping meanwhile.
        self.given.retain(|host, given| {
            shadows
                .by_host
                .get(host)
                .is_some_and(|it| it.number == given.number && it.mapping(probe.device).is_some())
        });
        let reaches_host = probe.device.info().unified_memory && !is_zero_copy;
        probe.findings.append(&mut self.arguments);
        probe.findings.extend(self.in_private_data.drain(..).filter(|_| reaches_host));
        guards::check(
            probe,
            shadows,
            &Vec::from_iter(self.given.keys().copied()),
            Occasion::RegionEnded,
        )?;
        self.remove_traps();
        for (host, given) in &self.given {
            let Some(shadow) = shadows.by_host.get_mut(host) else { continue };
            shadow.running = shadow.running.saturating_sub(1);
            if shadow.is_blank
                && given.reach == Reach::Direct
                && !given.comes_back
                && shadow.running == 0
            {
                copies::find_blank(probe, shadow, given.variable)?;
            }
            if reaches_host && !shadow.host_pointers.is_empty() {
                pointers::confirm(probe, shadow.device, &mut shadow.host_pointers)?;
                for finding in
                    checker.addresses(probe.device).in_mapping(probe.at, shadow, given.variable)
                {
                    probe.report_standing(shadow, finding);
                }
            }
            check_saved_addresses(checker, probe, shadows, *host, given.variable)?;
        }
        Ok(())
    }

    pub(super) fn remove_traps(&mut self) {
        self.trapped.drain(..).for_each(|guard| drop(traps::remove(guard)));
    }
}

/// Reports a device address that is still in the mapping at `host`, but no longer in use.
fn check_saved_addresses(
    checker: &Checker,
    probe: &mut Probe<'_>,
    shadows: &mut Shadows,
    host: usize,
    variable: Variable,
) -> Result<()> {
    let (at, addresses) = (probe.at, checker.addresses(probe.device));
    let find = |shadows: &Shadows| {
        addresses.dangling_value(at, (&shadows.by_host[&host], variable), shadows)
    };
    if let Some(shadow) = find(shadows).and(shadows.by_host.get_mut(&host)) {
        pointers::confirm(probe, shadow.device, &mut shadow.device_pointers)?;
        if let Some((finding, shadow)) = find(shadows).zip(shadows.by_host.get_mut(&host)) {
            probe.report_standing(shadow, finding);
        }
    }
    Ok(())
}
