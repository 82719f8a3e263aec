//! The sums and the findings of the profiler's report.

use std::thread;
use std::time::Duration;

use offramp_core::hal::MemoryKind;
use offramp_omp::observe::{Activity, Site};
use offramp_omp::{Item, MapType, Name};

use super::fixture::{Fixture, Setup, USUAL, item, site};

const PROFILED: Setup = Setup { variables: &[("OFFRAMP_PROFILE", "1")], ..USUAL };
const RESENT: &str = "The same unchanged bytes";
const COPIED_BACK: &str = "Unchanged bytes were copied back";
const OVERWRITTEN: &str = "Uploads were overwritten";
const UNUSED_UPLOAD: &str = "Uploads were never used";
const UNUSED_MEMORY: &str = "Device memory was never used";
const REMAPPED: &str = "The same data was mapped afresh";
const STILL_MAPPED: &str = "Still mapped";
/// The number of words in 1 KiB.
const KIB: usize = 128;

fn report(process: &'static Fixture) -> String {
    let mut text = Vec::new();
    process.profiler.get().unwrap().finish(false, &mut text);
    String::from_utf8(text).unwrap()
}

/// The cells of a row, which at least two spaces separate.
fn cells(row: &str) -> Vec<&str> {
    row.split("  ").map(str::trim).filter(|cell| !cell.is_empty()).collect()
}

/// The cells of the first row that ends in `label`.
fn row<'a>(report: &'a str, label: &str) -> Vec<&'a str> {
    cells(report.lines().find(|line| line.ends_with(label)).expect(report))
}

/// The calls, the bytes to the device and the bytes from it, in the row that ends in `label`.
fn counts<'a>(report: &'a str, label: &str) -> [&'a str; 3] {
    let row = row(report, label);
    [row[0], row[4], row[5]]
}

/// The rows of the table whose heading starts with `heading`, without their cost.
fn findings<'a>(report: &'a str, heading: &str) -> Vec<Vec<&'a str>> {
    let table = report.lines().skip_while(|line| !line.starts_with(heading)).skip(2);
    let mut rows = Vec::from_iter(table.take_while(|line| !line.is_empty()).map(cells));
    rows.retain(|row| row.last() != Some(&"total"));
    // The cost, by which the rows are sorted, differs from run to run.
    rows.iter_mut().filter(|row| row.len() == 4).for_each(|row| _ = row.remove(2));
    rows.sort_by_key(|row| row[2]);
    rows
}

#[test]
fn there_is_no_profiler_unless_it_is_asked_for() {
    assert!(USUAL.start().profiler.get().is_none());
    assert!(report(PROFILED.start()).ends_with("no construct ran on a device\n"));
}

#[test]
fn calls_and_bytes_add_up_for_each_construct_and_in_total() {
    let process = PROFILED.start();
    let mut kept = [1; 4 * KIB];
    let mut input = [2; KIB];
    let mut output = [3; 2 * KIB];
    process
        .run(site(Activity::Enter, c";a.c;main;1;1;;"), &[item(&mut kept, MapType::TO)])
        .unwrap();
    for _ in 0..3 {
        let items = [
            item(&mut kept, MapType::TO | MapType::FROM),
            item(&mut input, MapType::TO),
            item(&mut output, MapType::FROM),
        ];
        process.run(site(Activity::Target, c";a.c;main;2;1;;"), &items).unwrap();
    }
    process
        .run(site(Activity::Exit, c";a.c;main;3;1;;"), &[item(&mut kept, MapType::FROM)])
        .unwrap();

    let report = report(process);
    assert_eq!(counts(&report, "enter data at a.c:1 in main"), ["1", "4.0 KiB", "-"]);
    assert_eq!(counts(&report, "target at a.c:2 in solve"), ["3", "3.0 KiB", "6.0 KiB"]);
    assert_eq!(counts(&report, "exit data at a.c:3 in main"), ["1", "-", "4.0 KiB"]);
    assert_eq!(counts(&report, "total"), ["5", "7.0 KiB", "10.0 KiB"]);
    assert!(!report.contains(STILL_MAPPED), "{report}");
}

#[test]
fn kernel_times_add_up_and_are_not_given_to_data_constructs() {
    let process = PROFILED.start();
    process.front_end.mock.state().kernel = Some(|_| thread::sleep(Duration::from_millis(10)));
    let mut data = [1; KIB];
    process
        .run(site(Activity::Enter, c";a.c;main;1;1;;"), &[item(&mut data, MapType::TO)])
        .unwrap();
    (0..3).for_each(|_| process.offload().unwrap());

    let report = report(process);
    let in_kernels = row(&report, "target at a.c:7 in solve")[2];
    let (number, unit) = in_kernels.split_once(' ').unwrap();
    assert!(unit == "s" || (unit == "ms" && number.parse::<f64>().unwrap() >= 30.0), "{report}");
    assert_eq!(row(&report, "enter data at a.c:1 in main")[2], "-");
    assert_eq!(row(&report, "total")[2], in_kernels);
}

#[test]
fn only_uploads_of_unchanged_arrays_count_as_sent_again() {
    let process = PROFILED.start();
    let mut unchanged = [1; KIB];
    let mut changing = [2; 2 * KIB];
    let mut scalar = [3];
    for pass in 0..4 {
        changing[5] = pass;
        let items =
            [&mut unchanged[..], &mut changing, &mut scalar].map(|it| item(it, MapType::TO));
        process.run(site(Activity::Target, c";a.c;main;2;1;;"), &items).unwrap();
    }

    let report = report(process);
    let small = ["3", "3.0 KiB", "an item of 1024 bytes, target at a.c:2 in solve"];
    let large = ["3", "6.0 KiB", "an item of 2048 bytes, target at a.c:2 in solve"];
    assert_eq!(findings(&report, RESENT), [small]);
    assert_eq!(findings(&report, REMAPPED), [small, large]);
}

#[test]
fn mapping_data_twice_is_not_reported_as_a_loop() {
    let process = PROFILED.start();
    let mut data = [1; KIB];
    for _ in 0..2 {
        process
            .run(site(Activity::Target, c";a.c;main;2;1;;"), &[item(&mut data, MapType::TO)])
            .unwrap();
    }
    let report = report(process);
    assert!(report.contains(RESENT) && !report.contains(REMAPPED), "{report}");
}

#[test]
fn data_that_is_never_unmapped_is_listed_with_the_construct_that_mapped_it() {
    let process = PROFILED.start();
    let mut forgotten = [1; KIB];
    let mut removed = [2; 2 * KIB];
    let items = [item(&mut forgotten, MapType::TO), item(&mut removed, MapType::TO)];
    process.run(site(Activity::Enter, c";a.c;main;1;1;;"), &items).unwrap();
    process
        .run(site(Activity::Exit, c";a.c;main;3;1;;"), &[item(&mut removed, MapType::FROM)])
        .unwrap();

    let expected = ["1", "1.0 KiB", "an item of 1024 bytes, enter data at a.c:1 in main"];
    assert_eq!(findings(&report(process), STILL_MAPPED), [expected]);
}

#[test]
fn without_debug_information_the_kernels_symbol_gives_the_line() {
    let process = PROFILED.start();
    process.run(site(Activity::Target, c";unknown;unknown;0;0;;"), &[]).unwrap();
    let report = report(process);
    assert_eq!(counts(&report, "target at line 99 in solve"), ["1", "-", "-"]);
    assert!(report.contains("Build with -g"), "{report}");
}

fn enter(process: &'static Fixture, items: &[Item]) {
    process.run(site(Activity::Enter, c";a.c;main;1;1;;"), items).unwrap();
}

fn region(process: &'static Fixture, items: &[Item]) {
    process.run(site(Activity::Target, c";a.c;main;2;1;;"), items).unwrap();
}

fn update(process: &'static Fixture, items: &[Item]) {
    process.run(site(Activity::Update, c";a.c;main;3;1;;"), items).unwrap();
}

#[test]
fn an_upload_is_wasted_if_another_covers_it_before_a_kernel_runs() {
    let process = PROFILED.start();
    let mut data = [1; 2 * KIB];
    enter(process, &[item(&mut data, MapType::TO)]);
    // The first of these covers the upload above, the second leaves half, and the third is too late.
    for (words, then_runs) in [(2 * KIB, false), (KIB, true), (2 * KIB, true)] {
        data[0] += 1;
        update(process, &[item(&mut data[..words], MapType::TO)]);
        if then_runs {
            region(process, &[item(&mut data, MapType::TO)]);
        }
    }
    data[0] += 1;
    update(process, &[item(&mut data[..KIB], MapType::TO)]);

    let report = report(process);
    let overwritten = ["1", "2.0 KiB", "an item of 2048 bytes, enter data at a.c:1 in main"];
    assert_eq!(findings(&report, OVERWRITTEN), [overwritten]);
    let unused = ["1", "1.0 KiB", "an item of 1024 bytes, update at a.c:3 in main"];
    assert_eq!(findings(&report, UNUSED_UPLOAD), [unused]);
    assert!(!report.contains(UNUSED_MEMORY) && !report.contains(RESENT), "{report}");
}

#[test]
fn a_mapping_is_unused_only_if_neither_a_kernel_nor_the_program_can_reach_it() {
    let process = PROFILED.start();
    let (mut unused, mut named, mut exposed) = ([1; KIB], [2; 2 * KIB], [3; 3 * KIB]);
    let (mut attached, mut section) = ([4; 4 * KIB], [5; 6 * KIB]);
    let mut pointer = [attached.as_ptr() as u64];
    let mut pointee = item(&mut attached, MapType::TO | MapType::POINTER_AND_OBJECT);
    pointee.base = pointer.as_ptr() as usize;
    let mut tail = item(&mut section[KIB..], MapType::TO);
    tail.base = section.as_ptr() as usize;
    let plain = [&mut unused[..], &mut named, &mut exposed, &mut pointer];
    enter(process, &[&plain.map(|it| item(it, MapType::TO))[..], &[pointee, tail]].concat());
    process.device(0).mapped_address(exposed.as_ptr() as usize).unwrap();
    region(process, &[item(&mut named[5..5], MapType::empty())]);

    let report = report(process);
    let expected = ["1", "1.0 KiB", "an item of 1024 bytes, enter data at a.c:1 in main"];
    assert_eq!(findings(&report, UNUSED_UPLOAD), [expected]);
    assert_eq!(findings(&report, UNUSED_MEMORY), [expected]);
}

#[test]
fn the_programs_own_memory_counts_towards_the_peak_and_is_unused_if_no_kernel_runs() {
    let process = PROFILED.start();
    let device = process.device(0);
    let (on_device, pinned) = (MemoryKind::Device, MemoryKind::Pinned);
    for (kind, size, runs) in
        [(on_device, 4096, true), (on_device, 2048, false), (pinned, 9000, false)]
    {
        let address = device.allocate(&Site::default(), kind, size).unwrap();
        if runs {
            region(process, &[item(&mut [1; KIB], MapType::TO)]);
        }
        // SAFETY: no work is unfinished.
        unsafe { device.free(&Site::default(), address) }.unwrap();
    }

    let report = report(process);
    let unused = findings(&report, UNUSED_MEMORY);
    assert!(matches!(&unused[..], [row] if row[2].contains("2048 bytes, alloc at")), "{report}");
    assert!(report.contains("): 5.0 KiB of ") && !report.contains(STILL_MAPPED), "{report}");
}

#[test]
fn a_download_is_repeated_only_if_the_devices_bytes_have_not_changed() {
    let process = PROFILED.start();
    let mut data = [1; KIB];
    enter(process, &[item(&mut data, MapType::empty())]);
    let on_device = process.device(0).mapped_address(data.as_ptr() as usize).unwrap().unwrap();
    for value in [7, 7, 8, 8, 8] {
        // SAFETY: the mapping has this size.
        unsafe { process.device(0).fill(on_device, value, size_of_val(&data)) }.unwrap();
        update(process, &[item(&mut data, MapType::FROM)]);
    }
    let expected = ["3", "3.0 KiB", "an item of 1024 bytes, update at a.c:3 in main"];
    assert_eq!(findings(&report(process), COPIED_BACK), [expected]);
}

#[test]
fn a_sample_of_frequent_kernels_is_timed_unless_that_is_turned_off() {
    let all = &[("OFFRAMP_PROFILE", "1"), ("OFFRAMP_PROFILE_SAMPLING", "off")];
    for (setup, is_sampled) in [(PROFILED, true), (Setup { variables: all, ..USUAL }, false)] {
        let process = setup.start();
        (0..3000).for_each(|_| process.offload().unwrap());
        let report = report(process);
        let kernel = row(&report, "  a.c:7 in solve");
        assert_eq!((kernel[0], kernel[1], kernel[2] != "3000"), ("100.0%", "3000", is_sampled));
        assert_eq!(report.contains("were not timed"), is_sampled, "{report}");
    }
}

#[test]
fn a_row_of_copies_says_that_it_has_more_variables_and_leaves_out_folders() {
    let process = PROFILED.start();
    let mut arrays = [[1; KIB]; 4];
    let names = [c";a;a.c;1;1;;", c";b;a.c;1;1;;", c";c;a.c;1;1;;", c";d;a.c;1;1;;"];
    let mut items = arrays.each_mut().map(|it| item(it, MapType::TO));
    for (item, name) in items.iter_mut().zip(names) {
        // SAFETY: the text is static.
        item.name = unsafe { Name::from_ptr(name.as_ptr()) };
    }
    process.run(site(Activity::Enter, c";/src/a.c;operator/;1;1;;"), &items).unwrap();

    let report = report(process);
    let place = "enter data at a.c:1 in operator/";
    assert_eq!(row(&report, &format!(" and more, {place}"))[2], "4.0 KiB");
    assert!(report.contains(&format!("reached by {place}.")), "{report}");
}
