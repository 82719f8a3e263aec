//! The checks, by subject.

mod copies;
mod device;
mod fault;
mod gate;
mod kernels;
mod order;
mod pins;
mod rects;
mod replay;
mod timing;
mod typed;

pub(crate) use fault::fault;

use crate::fixture::{Fixture, HostKind};
use crate::report::CheckResult;

pub(crate) type Check = (&'static str, fn(&Fixture<'_>) -> CheckResult);

pub(crate) const DEVICE: &[Check] = &[
    ("description", device::description),
    ("allocations", device::allocations),
    ("exhaustion", device::exhaustion),
    ("damaged image", device::damaged_image),
    ("foreign images", device::foreign_images),
    ("kernel on pinned memory", |fixture| device::kernel_on(fixture, HostKind::Pinned)),
    ("kernel on locked memory", |fixture| device::kernel_on(fixture, HostKind::Locked)),
    ("kernel on managed memory", |fixture| device::kernel_on(fixture, HostKind::Managed)),
    ("kernel on pageable memory", |fixture| device::kernel_on(fixture, HostKind::Pageable)),
    ("repeated pins", pins::repeated),
    ("overlapping pins", pins::overlapping),
    ("pins through two devices", pins::two_devices),
    ("peer copies", copies::from_peer),
    ("repeated launches", replay::repeated),
    ("repeated launches across frees", replay::across_frees),
    ("repeated launches after scattered uploads", replay::scattered),
];

pub(crate) const COPIES: &[Check] = &[
    ("copies of pageable memory", |fixture| copies::sizes(fixture, HostKind::Pageable)),
    ("copies of pinned memory", |fixture| copies::sizes(fixture, HostKind::Pinned)),
    ("copies of locked memory", |fixture| copies::sizes(fixture, HostKind::Locked)),
    ("copies of managed memory", |fixture| copies::sizes(fixture, HostKind::Managed)),
    ("copies within the device", copies::within),
    ("many unfinished copies", copies::unfinished),
    ("joined pieces", copies::joined),
    ("separate pieces", copies::separate),
    ("fills", copies::fills),
    ("rects of pageable memory", |fixture| rects::transfers(fixture, HostKind::Pageable)),
    ("rects of pinned memory", |fixture| rects::transfers(fixture, HostKind::Pinned)),
    ("rects within the device", rects::within),
];

pub(crate) const ORDER: &[Check] = &[
    ("order of random operations", order::random),
    ("order through host memory", order::through_host),
    ("growth past the stream depth", order::growth),
    ("events across streams", order::events),
    ("polling and dropping", order::polling_and_dropping),
    ("many threads", order::threads),
    ("timed operations", timing::operations),
    ("timing behind a running kernel", timing::behind_kernel),
];

pub(crate) const KERNELS: &[Check] = &[
    ("geometry", kernels::geometry),
    ("largest group", kernels::largest_group),
    ("dynamic shared memory", kernels::shared_memory),
    ("many arguments", kernels::many_arguments),
    ("globals", kernels::globals),
    ("reloads", kernels::reloads),
    ("missing symbols", kernels::missing_symbols),
    ("the safe layer", typed::round_trip),
];
