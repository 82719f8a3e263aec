//! Prints the reports of `info` and `inspect`, as text or as JSON.

use std::io::{self, ErrorKind, Write};

use serde::Serialize;

#[derive(clap::Args)]
pub(crate) struct Format {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(crate) trait Report: Serialize {
    fn write_text(&self, out: &mut dyn Write) -> io::Result<()>;

    fn print(&self, format: &Format) -> io::Result<()> {
        let out = &mut io::stdout().lock();
        let written = if format.json {
            writeln!(out, "{}", serde_json::to_string_pretty(self)?)
        } else {
            self.write_text(out)
        };
        // A reader such as `head` may close the pipe early, which is not an error.
        written.or_else(
            |error| if error.kind() == ErrorKind::BrokenPipe { Ok(()) } else { Err(error) },
        )
    }
}

/// Formats a number of bytes in the largest unit of which it has at least one.
pub(crate) fn size(bytes: u64) -> String {
    let units = [("GiB", 1u32 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)];
    match units.into_iter().find(|&(_, unit)| bytes >= unit.into()) {
        Some((name, unit)) => format!("{:.1} {name}", bytes as f64 / f64::from(unit)),
        None => format!("{bytes} bytes"),
    }
}
