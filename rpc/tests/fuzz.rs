//! Seeded fuzzing of packets and formats. `FUZZ_SECONDS` runs each test for that long.

#[path = "support/inline.rs"]
mod inline;
mod support;

use std::ffi::{CStr, CString};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use inline::Inline;
use offramp_rpc::client::Arg;
use offramp_rpc::{Cause, File, FormatError, Generation, HeapBuffer, Ports, Server};
use support::{Recorder, layout};

struct Random(u64);

impl Random {
    fn word(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        mixed ^ mixed >> 31
    }

    fn below(&mut self, limit: u64) -> u64 {
        self.word() % limit
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u64) as usize]
    }
}

/// Runs `case` on the first `quick` seeds, and on further ones until the time is up.
fn fuzz(quick: u64, mut case: impl FnMut(&mut Random)) {
    let seconds = std::env::var("FUZZ_SECONDS").map_or(0, |text| text.trim().parse().unwrap());
    let end = Instant::now() + Duration::from_secs(seconds);
    let mut seed = 0;
    while seed < quick || Instant::now() < end {
        let run = std::panic::AssertUnwindSafe(|| case(&mut Random(seed)));
        assert!(std::panic::catch_unwind(run).is_ok(), "seed {seed} failed");
        seed += 1;
    }
    println!("{seed} cases");
}

fn snprintf(format: &CStr, arg: Arg) -> String {
    let mut text = [0u8; 8192];
    let to = text.as_mut_ptr().cast();
    let room = text.len();
    let format = format.as_ptr();
    // SAFETY: the format has one conversion, which matches the argument.
    let length = unsafe {
        match arg {
            Arg::Int(value) => libc::snprintf(to, room, format, value),
            Arg::Long(value) => libc::snprintf(to, room, format, value),
            Arg::Double(value) => libc::snprintf(to, room, format, value),
            Arg::Str(value) => libc::snprintf(to, room, format, value.as_ptr()),
            _ => unreachable!(),
        }
    };
    String::from_utf8_lossy(&text[..length as usize]).into()
}

#[test]
fn valid_formats_print_what_the_c_library_does() {
    let buffer = HeapBuffer::new(layout(Generation::Offramp, 1, 1));
    let wave = Inline::new(&buffer, Recorder::default());
    let mut caller = buffer.client().into_caller(&wave);
    fuzz(20_000, |random| {
        let number = (random.word() as i64) >> random.below(64);
        let real = match random.below(4) {
            0 => f64::from_bits(random.word()),
            1 => {
                random.pick(&[0.0, -0.0, 9.5, 1e-4, 1e5, 5e-324, f64::MAX, f64::NAN, f64::INFINITY])
            }
            _ => (number % 4000) as f64 / random.pick(&[1.0, 2.0, 8.0, 1000.0]),
        };
        let (conversions, mut flags, arg): (&[&str], _, _) = match random.below(6) {
            0 => (&["d", "i", "hd", "hhd", "u", "o", "hx", "X"], "-+ #0", Arg::Int(number as i32)),
            1 => (&["ld", "lli", "zu", "jo", "tx", "lX"], "-+ #0", Arg::Long(number)),
            2 => (&["s"], "-", Arg::Str(random.pick(&[c"", c"text", c"%d and %n"]))),
            _ => (&["f", "F", "lf", "e", "E", "g", "G", "a", "A"], "-+ #0", Arg::Double(real)),
        };
        let conversion = random.pick(conversions);
        if conversion.eq_ignore_ascii_case("g") && real.abs() >= 1.0 {
            // glibc drops the zeros that `#` keeps when rounding carries into a new digit.
            flags = "-+ 0";
        }
        let flags: String = flags.chars().filter(|_| random.below(4) == 0).collect();
        let width = random.pick(&["", "", "1", "7", "30"]);
        let precision = random.pick(&["", "", ".", ".0", ".1", ".2", ".3", ".12", ".17", ".400"]);
        let format = CString::new(format!("[%{flags}{width}{precision}{conversion}]%%")).unwrap();

        let length = caller.printf(File::Stdout, &format, [arg]);
        let text = wave.host.borrow_mut().writes.pop().unwrap();
        assert_eq!(String::from_utf8_lossy(&text), snprintf(&format, arg), "{format:?} {arg:?}");
        assert_eq!(length as usize, text.len());
    });
}

#[test]
fn bad_formats_are_refused_and_print_nothing() {
    let buffer = HeapBuffer::new(layout(Generation::Offramp, 1, 1));
    let wave = Inline::new(&buffer, Recorder::default());
    let mut caller = buffer.client().into_caller(&wave);
    let too_many = CString::new("%f".repeat(513)).unwrap();
    for (format, error) in [
        (c"%d%n", FormatError::Conversion(b'n')),
        (c"%ls", FormatError::Conversion(b's')),
        (c"%1$d", FormatError::Conversion(b'$')),
        (c"50%", FormatError::Unfinished),
        (c"%99999999999999999999d", FormatError::FieldTooWide),
        (c"%*%", FormatError::FieldTooWide),
        (c"%d %s", FormatError::MissingArgument),
        (&too_many, FormatError::TooManyArguments),
    ] {
        assert_eq!(caller.printf(File::Stdout, format, [Arg::Int(i32::MIN)]), -1);
        assert_eq!(wave.host.borrow_mut().faults.pop(), Some(error.into()), "{format:?}");
    }
    assert!(wave.host.borrow().writes.is_empty());

    fuzz(10_000, |random| {
        let letters = (0..random.below(14)).map(|_| random.pick(b"%%%%%*.#-049lhLsdfgapcn\xff"));
        let format = CString::new(Vec::from_iter(letters)).unwrap();
        let small = Arg::Int(random.below(8400) as i32 - 4200);
        let args =
            [small, Arg::Long(random.word() as i64), Arg::Str(c"text"), Arg::Double(f64::MAX)];
        let length = caller.printf(File::Stdout, &format, args);
        let mut host = wave.host.borrow_mut();
        let printed = host.writes.pop().map(|text| text.len() as i32);
        assert_eq!(length, printed.unwrap_or(-1));
        assert_eq!(host.faults.pop().is_some(), printed.is_none());
    });
}

/// One port of two lanes in offramp's layout, as words.
mod word {
    pub(crate) const OUTBOX: usize = 16;
    pub(crate) const MASK: usize = 32;
    pub(crate) const OPCODE: usize = 33;
    pub(crate) const PACKETS: usize = 48;
    pub(crate) const EXPRESS: usize = 64;
    pub(crate) const END: usize = 72;
}

fn with_raw_port(test: impl FnOnce(&[AtomicU64], Ports)) {
    let layout = layout(Generation::Offramp, 1, 2);
    let words = [const { AtomicU64::new(0) }; word::END];
    assert_eq!(size_of_val(&words), layout.buffer_bytes());
    // SAFETY: the size is right, and one thread takes turns between the two views.
    test(&words, unsafe { Ports::from_raw(&layout, words.as_ptr().cast_mut().cast()) });
}

#[test]
fn a_call_that_cannot_go_on_is_one_fault() {
    for (mask, opcode, first_word, cause) in [
        (0, 0x6300_0000, 0, Cause::BadHeader),
        (4, 0x6300_0000, 0, Cause::BadHeader),
        (1, 0x6300_001e, 0, Cause::UnknownOpcode),
        (1, 0x6300_0002, u64::MAX, Cause::TooLarge(u64::MAX)),
        (1, 0x6300_0002, 1 << 30, Cause::TooLarge(1 << 30)),
    ] {
        with_raw_port(|words, ports| {
            let mut server = Server::on_heap(ports);
            let mut host = Recorder::default();
            words[word::MASK].store(mask, Relaxed);
            words[word::OPCODE].store(opcode, Relaxed);
            words[word::PACKETS].store(first_word, Relaxed);
            words[word::OUTBOX].store(1, Relaxed);
            assert_eq!(server.poll(&mut host).unwrap_err().cause, cause);
            assert_eq!((server.poll(&mut host), server.abandon()), (Ok(0), 1));
        });
    }
}

#[test]
fn any_packets_leave_a_server_that_works_once_abandoned() {
    let mut finished_writes = 0;
    fuzz(3000, |random| {
        with_raw_port(|words, ports| {
            let mut server = Server::on_heap(ports);
            let mut host = Recorder::default();
            server.set_memory_limit(1 << 16);
            for step in 1..random.below(40) {
                for (at, word) in words[word::PACKETS..].iter().enumerate() {
                    let text = u64::from_le_bytes([0; 8].map(|_| random.pick(b"%%sd*.9f\0")));
                    let wild = [random.word(), text, text, random.below(200), 1 << 63];
                    let is_length = at % 8 == 0 && random.below(16) != 0;
                    word.store(
                        if is_length { random.below(90) } else { random.pick(&wild) },
                        Relaxed,
                    );
                }
                let libc = 0x6300_0000 + random.below(31);
                words[word::OPCODE].store(random.pick(&[libc, libc, 0x7200_0000]), Relaxed);
                words[word::MASK].store(1 + random.below(3), Relaxed);
                let express = if random.below(16) == 0 { random.below(4) << 8 } else { 0 };
                words[word::OUTBOX].store(express | step & 1, Relaxed);
                if server.poll(&mut host).is_err() {
                    break;
                }
            }
            finished_writes += host.writes.len();

            server.abandon();
            words[word::OPCODE].store(0x6300_0002, Relaxed);
            words[word::MASK].store(1, Relaxed);
            words[word::PACKETS].store(1, Relaxed);
            words[word::PACKETS + 1].store(b'!'.into(), Relaxed);
            words[word::OUTBOX].store(1, Relaxed);
            assert_eq!(server.poll(&mut host), Ok(1));
            assert_eq!(host.writes.last().unwrap(), b"!");
        });
    });
    assert!(finished_writes > 500, "the packets rarely got far: {finished_writes}");
}

#[test]
fn an_express_call_waits_for_its_last_word_and_leaves_none_pending() {
    const PENDING: u64 = 1 << 63;
    for late in 0..4 {
        with_raw_port(|words, ports| {
            let mut server = Server::on_heap(ports);
            let mut host = Recorder::default();
            let second_lane = |index: usize| &words[word::EXPRESS + index * 2 + 1];
            let send = |index| {
                let head = 24 << 48 | 77;
                second_lane(index).store(PENDING | if index == 0 { head } else { 0 }, Relaxed);
            };
            words[word::OUTBOX].store(1 << 8 | 1, Relaxed);
            (0..4).filter(|&index| index != late).for_each(send);
            assert_eq!(server.poll(&mut host), Ok(0));
            send(late);
            assert_eq!(server.poll(&mut host), Ok(1));
            let [top, low, rest @ ..] = [0, 1, 2, 3].map(|index| second_lane(index).load(Relaxed));
            assert_eq!(top << 63 | low, support::digest(77, &[0; 24]));
            assert_eq!(((top | low) & PENDING, rest), (0, [0, 0]));
        });
    }
}
