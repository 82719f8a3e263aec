//! The observer that prints the messages of `LIBOMPTARGET_INFO`.

use core::fmt;
use core::sync::atomic::{AtomicU32, Ordering};

use offramp_core::hal::Direction;
use offramp_core::platform::{self, Level};
use offramp_core::settings::Info;

use crate::observe::{Activity, Edge, Event, Launched, Mapping, Observer, Range, Site};
use crate::{Item, MapType};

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
    log_line(site.device, format_args!("{what} at {} with {} arguments", site.source, items.len()));
    for item in items {
        let name = item.name.expression().unwrap_or("unknown");
        let implicit = if item.is(MapType::IMPLICIT) { ", implicit" } else { "" };
        log_line(
            site.device,
            format_args!(
                "  {}({name})[{}] at {:#x}{implicit}",
                clause(item),
                item.size,
                item.begin
            ),
        );
    }
}

fn show_table(device: usize, table: &[Mapping]) {
    log_line(device, format_args!("the mapping table has {} entries", table.len()));
    table.iter().for_each(|mapping| log_line(device, format_args!("  {mapping}")));
}

impl Observer for InfoLog {
    fn observe(&self, site: &Site, event: &Event<'_>) {
        let show = |topic: Info, verb: &str, range: Range| {
            if self.shows(topic) {
                log_line(site.device, format_args!("{verb} {range}"));
            }
        };
        match *event {
            Event::Construct(Edge::Begin, items) if self.shows(Info::ARGUMENTS) => {
                show_construct(site, items);
            }
            Event::Started(info) if self.shows(Info::LAUNCHES) => {
                log_line(site.device, format_args!("started {}", info.name));
            }
            Event::Found(range) => show(Info::EXISTING, "mapping exists for", range),
            Event::Allocated(range) | Event::Associated(range) if range.host != 0 => {
                show(Info::CHANGES, "creating a mapping for", range);
            }
            Event::Released(range) | Event::Disassociated(range) if range.host != 0 => {
                show(Info::CHANGES, "removing the mapping for", range);
            }
            Event::Copy(Edge::Begin, direction, ranges) => {
                let verb = match direction {
                    Direction::Upload => "copying from host to device",
                    _ => "copying from device to host",
                };
                ranges.iter().for_each(|&range| show(Info::COPIES, verb, range));
            }
            Event::CopyFromDevice(Edge::Begin, from, Range { host, device, size, .. })
                if self.shows(Info::COPIES) =>
            {
                let source = format_args!("{host:#x} of device {from}");
                log_line(
                    site.device,
                    format_args!("copying {size} bytes from {source} to {device:#x}"),
                );
            }
            Event::Launch(Edge::Begin, Launched { name, mode, geometry, .. })
                if self.shows(Info::LAUNCHES) =>
            {
                log_line(
                    site.device,
                    format_args!("launching kernel {name} with {geometry} in {mode} mode"),
                );
            }
            Event::Table(table) if self.shows(Info::TABLE) => show_table(site.device, table),
            _ => {}
        }
    }

    fn wants_table(&self) -> bool {
        self.shows(Info::TABLE)
    }
}
