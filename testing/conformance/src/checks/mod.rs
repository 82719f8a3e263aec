//! The checks, by subject.

mod copies;
mod device;
mod fault;
mod gate;
mod kernels;
mod order;
mod rects;
mod replay;
mod typed;

pub(crate) use fault::fault;

use crate::report::Verdict;
use crate::rig::{HostKind, Rig};

pub(crate) type Check = (&'static str, fn(&Rig<'_>) -> Verdict);

pub(crate) const DEVICE: &[Check] = &[
    ("description", device::description),
    ("allocations", device::allocations),
    ("exhaustion", device::exhaustion),
    ("damaged image", device::damaged_image),
    ("foreign images", device::foreign_images),
    ("kernel on pinned memory", |rig| device::kernel_on(rig, HostKind::Pinned)),
    ("kernel on locked memory", |rig| device::kernel_on(rig, HostKind::Locked)),
    ("kernel on managed memory", |rig| device::kernel_on(rig, HostKind::Managed)),
    ("kernel on pageable memory", |rig| device::kernel_on(rig, HostKind::Pageable)),
    ("peer copies", copies::from_peer),
    ("repeated launches", replay::repeated),
    ("repeated launches across frees", replay::across_frees),
];

pub(crate) const COPIES: &[Check] = &[
    ("copies of pageable memory", |rig| copies::sizes(rig, HostKind::Pageable)),
    ("copies of pinned memory", |rig| copies::sizes(rig, HostKind::Pinned)),
    ("copies of locked memory", |rig| copies::sizes(rig, HostKind::Locked)),
    ("copies of managed memory", |rig| copies::sizes(rig, HostKind::Managed)),
    ("copies within the device", copies::within),
    ("many unfinished copies", copies::unfinished),
    ("joined pieces", copies::joined),
    ("separate pieces", copies::separate),
    ("fills", copies::fills),
    ("rects of pageable memory", |rig| rects::transfers(rig, HostKind::Pageable)),
    ("rects of pinned memory", |rig| rects::transfers(rig, HostKind::Pinned)),
    ("rects within the device", rects::within),
];

pub(crate) const ORDER: &[Check] = &[
    ("order of random operations", order::random),
    ("order through host memory", order::through_host),
    ("growth past the stream depth", order::growth),
    ("events across streams", order::events),
    ("polling and dropping", order::polling_and_dropping),
    ("many threads", order::threads),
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
