//! The names of constructs, as the profile shows them.

use std::fmt;

use offramp_omp::demangle::short_name;
use offramp_omp::observe::{Activity, Site};

use crate::names::describe_code;
pub(super) use crate::names::{Interned, ParseKernel, forget_addresses, intern, variable};

/// Identifies a construct in the program's source. The report has a row for each label.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct ConstructLabel {
    /// The file and line, or without `-g` the kernel's line or the call's address.
    location: Interned,
    function: Interned,
    kind: Interned,
    /// A region's symbol. The instances of a template may differ in nothing else.
    symbol: Interned,
    /// Building with `-g` would give a better label.
    pub(super) lacks_line: bool,
}

/// Making a label may wait for the dynamic loader, so the caller should hold no lock.
impl ConstructLabel {
    /// Labels a site by its source line, or without one by the address to which its call returns.
    /// `routine` is its kind if it is no directive.
    pub(super) fn of(site: &Site, routine: Interned, return_address: usize) -> Self {
        let kind = match site.activity {
            Activity::Target => "target",
            Activity::Enter => "enter data",
            Activity::Exit => "exit data",
            Activity::Update => "update",
            _ => routine,
        };
        let source = site.source;
        let location = match (source.file(), source.line()) {
            (Some(_), Some(_)) => source.to_string(),
            (None, Some(line)) => format!("line {line}"),
            _ if site.activity == Activity::Target => "an unknown line".into(),
            // A return address may belong to the next line. The byte before it is in the call.
            _ => describe_code(return_address.saturating_sub(1)),
        };
        let function = intern(&short_name(source.function().unwrap_or_default()));
        let could_have_line = site.activity != Activity::Routine;
        let lacks_line = could_have_line && source.line().is_none();
        Self { location: intern(&location), function, kind, symbol: "", lacks_line }
    }

    /// Improves the label with the kernel's symbol. The symbol has the line even without `-g`, and
    /// it tells the instances of a template apart.
    pub(super) fn with_kernel(self, symbol: Interned, parse: ParseKernel) -> Self {
        let Some((function, line)) = parse(symbol) else {
            return Self { function: intern(&short_name(symbol)), symbol, ..self };
        };
        let location =
            if self.lacks_line { intern(&format!("line {line}")) } else { self.location };
        Self { location, function: intern(&short_name(function)), symbol, ..self }
    }

    /// The label that all constructs share once there are too many.
    pub(super) const OTHERS: Self = Self {
        location: "other lines",
        function: "",
        kind: "constructs",
        symbol: "",
        lacks_line: false,
    };
}

impl fmt::Display for ConstructLabel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", self.kind, self.location)?;
        if self.function.is_empty() { Ok(()) } else { write!(f, " in {}", self.function) }
    }
}
