//! The observer that prints the messages of `LIBOMPTARGET_INFO`.

use alloc::collections::BTreeSet;
use core::fmt;
use core::sync::atomic::{AtomicU32, Ordering};

use offramp_core::hal::Direction;
use offramp_core::platform::{self, Level};
use offramp_core::settings::Info;

use crate::observe::{Activity, Edge, Event, Launched, Mapping, Observer, Range, Site};
use crate::{Item, MapType, Name};

/// Holds the bits of the topics to print.
#[derive(Default)]
pub(crate) struct InfoLog(AtomicU32);

impl InfoLog {
    pub(crate) fn set(&self, info: Info) {
        self.0.store(info.bits(), Ordering::Relaxed);
    }

    #[inline]
    pub(crate) fn is_on(&self) -> bool {
        self.0.load(Ordering::Relaxed) != 0
    }

    fn shows(&self, topic: Info) -> bool {
        self.0.load(Ordering::Relaxed) & topic.bits() != 0
    }
}

fn log_line(device: usize, line: fmt::Arguments<'_>) {
    platform::current().log(Level::Info, format_args!("device {device}: {line}"));
}

/// The name of the clause or map type that an item came from.
fn clause(item: &Item) -> &'static str {
    match (item.is(MapType::TO), item.is(MapType::FROM)) {
        _ if item.is(MapType::ATTACH) => "attach",
        _ if item.is(MapType::LITERAL) || item.is(MapType::PRIVATE | MapType::TO) => "firstprivate",
        _ if item.is(MapType::PRIVATE) => "private",
        _ if item.is(MapType::DELETE) => "delete",
        (true, true) => "tofrom",
        (true, false) => "to",
        (false, true) => "from",
        _ if item.size == 0 => "use_address",
        (false, false) => "alloc",
    }
}

fn show_construct(site: &Site, items: &[Item]) {
    let what = match site.activity {
        Activity::Target => "entering a target region",
        Activity::Enter => "entering a data region",
        Activity::Exit => "leaving a data region",
        Activity::Update | Activity::Routine => "updating data",
    };
    let Site { device, source, .. } = *site;
    let shown = items.iter().filter(|item| !item.name.is_descriptor());
    log_line(device, format_args!("{what} at {source} with {} arguments", shown.clone().count()));
    for item @ Item { begin, size, name, .. } in shown {
        let clause = clause(item);
        let name = name.expression().unwrap_or("unknown");
        let implicit = if item.is(MapType::IMPLICIT) { ", implicit" } else { "" };
        log_line(device, format_args!("  {clause}({name})[{size}] at {begin:#x}{implicit}"));
    }
}

impl Observer for InfoLog {
    fn observe(&self, site: &Site, event: &Event<'_>) {
        let show = |topic: Info, line: fmt::Arguments<'_>| {
            if self.shows(topic) {
                log_line(site.device, line);
            }
        };
        match *event {
            // A Fortran variable is shown once, by its data.
            Event::Found(range) | Event::Allocated(range) | Event::Released(range)
                if range.name.is_descriptor() => {}
            Event::Construct(Edge::Begin, items) if self.shows(Info::ARGUMENTS) => {
                show_construct(site, items);
            }
            Event::Started(info) => show(Info::LAUNCHES, format_args!("started {}", info.name)),
            Event::Found(range) => show(Info::EXISTING, format_args!("mapping exists for {range}")),
            Event::Allocated(range) | Event::Associated(range) if range.host != 0 => {
                show(Info::CHANGES, format_args!("creating a mapping for {range}"));
            }
            Event::Released(range) | Event::Disassociated(range) if range.host != 0 => {
                show(Info::CHANGES, format_args!("removing the mapping for {range}"));
            }
            Event::Copy(Edge::Begin, direction, ranges) => {
                let is_upload = direction == Direction::Upload;
                let way = if is_upload { "from host to device" } else { "from device to host" };
                for range in ranges.iter().filter(|range| !range.name.is_descriptor()) {
                    show(Info::COPIES, format_args!("copying {way} {range}"));
                }
            }
            Event::CopyFromDevice(Edge::Begin, from, Range { host, device, size, .. }) => {
                let ends = format_args!("from {host:#x} of device {from} to {device:#x}");
                show(Info::COPIES, format_args!("copying {size} bytes {ends}"));
            }
            Event::Launch(Edge::Begin, Launched { name, mode, geometry, .. }) => {
                let line = format_args!("launching kernel {name} with {geometry} in {mode} mode");
                show(Info::LAUNCHES, line);
            }
            Event::Table(table) => {
                // A descriptor gets a row only if its variable's data is not mapped.
                let names: BTreeSet<Name> = table.iter().map(|it| it.range.name).collect();
                let shown = table.iter().filter(|Mapping { range: Range { name, .. }, .. }| {
                    !name.is_descriptor() || !names.contains(&name.with_descriptor(false))
                });
                let count = shown.clone().count();
                show(Info::TABLE, format_args!("the mapping table has {count} entries"));
                shown.for_each(|mapping| show(Info::TABLE, format_args!("  {mapping}")));
            }
            _ => {}
        }
    }

    fn wants_table(&self) -> bool {
        self.shows(Info::TABLE)
    }
}
