//! The sums and the findings of the profiler's report.

use std::thread;
use std::time::Duration;

use offramp_omp::MapType;
use offramp_omp::observe::Activity;

use super::fixture::{Fixture, Setup, USUAL, item, site};

const PROFILED: Setup = Setup { variables: &[("OFFRAMP_PROFILE", "1")], ..USUAL };
const RESENT: &str = "The same unchanged bytes";
const REMAPPED: &str = "The same data was mapped afresh";
const STILL_MAPPED: &str = "Still mapped";
/// The number of words in 1 KiB.
const KIB: usize = 128;

fn report(process: &'static Fixture) -> String {
    let mut text = Vec::new();
    process.profiler.get().unwrap().finish(process.runtime().known_devices(), &mut text);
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
    [row[0], row[3], row[4]]
}

/// The rows of the table whose heading starts with `heading`.
fn findings<'a>(report: &'a str, heading: &str) -> Vec<Vec<&'a str>> {
    let table = report.lines().skip_while(|line| !line.starts_with(heading)).skip(2);
    table.take_while(|line| !line.is_empty()).map(cells).collect()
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
    assert_eq!(findings(&report, REMAPPED), [large, small]);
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
