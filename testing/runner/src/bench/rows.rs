//! The benchmarks, their rows, and each row's floor: what the same work costs through the driver
//! alone.

use std::collections::BTreeMap;

/// A program that prints `row value` lines, in the order of `rows`, for the rows named to it.
pub(super) struct Benchmark {
    pub(super) program: &'static str,
    /// Whether it is run only once, whatever the number of rounds. Such a program is long, and
    /// takes its own medians.
    pub(super) once: bool,
    pub(super) rows: &'static [Row],
}

pub(super) struct Row {
    pub(super) name: &'static str,
    pub(super) unit: &'static str,
    pub(super) llvm: Llvm,
    pub(super) floor: Option<Floor>,
    /// Whether the row is left out on the CPU, where it means nothing.
    pub(super) needs_gpu: bool,
    pub(super) is_fortran: bool,
}

/// Where LLVM's runtime runs a row. Elsewhere it would take minutes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Llvm {
    Everywhere,
    OnTheHost,
    Nowhere,
}

/// A sum of multiples of the rows of `floor.c`, or of other rows as offramp runs them.
pub(super) struct Floor {
    terms: &'static [(u8, &'static str)],
    /// Whether the kernel's own time, which `floor.c` does not measure, is much of the row.
    pub(super) lacks_kernel: bool,
}

impl Floor {
    pub(super) fn value(&self, measured: &BTreeMap<String, f64>) -> Option<f64> {
        self.terms.iter().map(|&(times, term)| Some(f64::from(times) * measured.get(term)?)).sum()
    }

    pub(super) fn formula(&self) -> String {
        let term = |&(times, term): &(u8, &str)| match times {
            1 => format!("\"{term}\""),
            _ => format!("{times} x \"{term}\""),
        };
        let kernel = self.lacks_kernel.then(|| "the kernel (not measured)".to_owned());
        self.terms.iter().map(term).chain(kernel).collect::<Vec<_>>().join(" + ")
    }
}

const fn row(name: &'static str) -> Row {
    Row {
        name,
        unit: "us",
        llvm: Llvm::Everywhere,
        floor: None,
        needs_gpu: false,
        is_fortran: false,
    }
}

const fn fortran(name: &'static str) -> Row {
    Row { is_fortran: true, ..row(name) }
}

impl Row {
    const fn floor(self, terms: &'static [(u8, &'static str)]) -> Self {
        Self { floor: Some(Floor { terms, lacks_kernel: false }), ..self }
    }

    const fn kernel_and(self, terms: &'static [(u8, &'static str)]) -> Self {
        Self { floor: Some(Floor { terms, lacks_kernel: true }), ..self }
    }

    const fn per_element(self) -> Self {
        Self { unit: "us/element", ..self }
    }

    const fn gpu_only(self) -> Self {
        Self { needs_gpu: true, ..self }
    }

    /// Only offramp serves the calls of `offramp/rpc.h`.
    const fn rpc_only(self) -> Self {
        self.gpu_only().llvm(Llvm::Nowhere)
    }

    const fn llvm(self, llvm: Llvm) -> Self {
        Self { llvm, ..self }
    }
}

const LAUNCH: (u8, &str) = (1, "launch + synchronize");
const SCALAR: (u8, &str) = (1, "scalar, in mapped host memory");

pub(super) const OVERHEAD: Benchmark = Benchmark {
    program: "overhead",
    once: false,
    rows: &[
        row("launch").floor(&[LAUNCH]),
        row("scalar").floor(&[SCALAR]),
        row("small_maps").floor(&[(1, "8 KiB up, 2 KiB down, packed")]),
        row("reduction").kernel_and(&[SCALAR]),
        row("update").floor(&[LAUNCH, (2, "4 KiB down + synchronize")]),
        row("temporary").kernel_and(&[LAUNCH]),
        row("big_maps").floor(&[(2, "128 MiB up, pinned"), (1, "128 MiB down, pinned")]),
        row("deep_copy"),
        row("strided").floor(&[(1, "face of 128^3 as one 2D copy")]),
        row("triad").kernel_and(&[LAUNCH]),
        row("contended").kernel_and(&[(1, "scalar, pinned copies")]),
        row("threads").floor(&[(1, "launch, no wait")]),
        row("nowait_chain").floor(&[LAUNCH]),
    ],
};

pub(super) const ALL: &[Benchmark] = &[
    OVERHEAD,
    Benchmark {
        program: "fortran_overhead",
        once: false,
        rows: &[
            fortran("fortran_launch").floor(&[LAUNCH]),
            fortran("fortran_scalar").floor(&[SCALAR]),
            fortran("fortran_small_maps").floor(&[(1, "8 KiB up, 2 KiB down, packed")]),
            fortran("fortran_resident3").floor(&[LAUNCH]),
            fortran("fortran_resident12").floor(&[LAUNCH]),
            fortran("fortran_dummies12").floor(&[LAUNCH]),
            fortran("fortran_explicit12").floor(&[LAUNCH]),
            fortran("fortran_reduction").kernel_and(&[SCALAR]),
            fortran("fortran_triad").kernel_and(&[LAUNCH]),
        ],
    },
    Benchmark { program: "startup", once: false, rows: &[row("startup").floor(&[(1, "init")])] },
    Benchmark { program: "first_region", once: false, rows: &[row("first_region")] },
    // Only one copy in a process is the first, so each size is a run of its own.
    Benchmark { program: "first_copy", once: false, rows: &[row("first_copy_2m")] },
    Benchmark { program: "first_copy", once: false, rows: &[row("first_copy_16m")] },
    Benchmark {
        program: "first_copy",
        once: false,
        rows: &[row("first_copy_128m").floor(&[(1, "128 MiB up, pinned")])],
    },
    Benchmark {
        program: "first_copy",
        once: false,
        rows: &[row("first_copy_1g").floor(&[(8, "128 MiB up, pinned")])],
    },
    Benchmark { program: "parallel_copies", once: false, rows: &[row("parallel_copies")] },
    Benchmark {
        program: "long_chain",
        once: false,
        rows: &[row("long_chain").gpu_only(), row("long_chain_cpu").gpu_only()],
    },
    Benchmark { program: "cg", once: false, rows: &[row("cg")] },
    Benchmark { program: "stencil", once: false, rows: &[row("stencil")] },
    Benchmark { program: "fortran_wave", once: false, rows: &[fortran("fortran_wave")] },
    Benchmark { program: "batch", once: false, rows: &[row("batch")] },
    Benchmark {
        program: "rpc",
        once: true,
        rows: &[
            row("ping_pong").rpc_only(),
            row("host_call").rpc_only().floor(&[(1, "ping_pong")]),
            row("host_call_48").rpc_only().floor(&[(2, "ping_pong")]),
            Row { unit: "million/s", ..row("call_rate").rpc_only() },
        ],
    },
    Benchmark {
        program: "scale",
        once: true,
        rows: &[
            Row { unit: "bytes", ..row("bytes_per_mapping").llvm(Llvm::OnTheHost) },
            row("lookup_10"),
            row("lookup_10k"),
            row("lookup_1m").llvm(Llvm::OnTheHost),
            row("deep_copy_1k").per_element(),
            row("deep_copy_10k").per_element(),
            row("deep_copy_100k").per_element().llvm(Llvm::Nowhere),
            row("deep_copy_1m").per_element().llvm(Llvm::Nowhere),
        ],
    },
];

/// Reads `name value` lines, adding up repeats. A name may hold spaces; other lines are ignored.
pub(super) fn parse(output: &str) -> BTreeMap<String, f64> {
    let mut values = BTreeMap::new();
    for (name, value) in output.lines().filter_map(|line| line.trim_end().rsplit_once(' ')) {
        if let Ok(value) = value.parse::<f64>() {
            *values.entry(name.trim().to_owned()).or_default() += value;
        }
    }
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_floor_adds_up_its_terms() {
        let floor = OVERHEAD.rows[4].floor.as_ref().unwrap();
        let output = "launch + synchronize    7.5\nnoise\n4 KiB down + synchronize   6.0\n";
        assert_eq!(floor.value(&parse(output)), Some(19.5));
        assert_eq!(floor.value(&parse("launch + synchronize 7.5")), None);
    }

    #[test]
    fn every_term_is_a_row() {
        let source = include_str!("../../../../bench/floor.c");
        let floors = ALL.iter().flat_map(|all| all.rows).filter_map(|row| row.floor.as_ref());
        for (_, term) in floors.flat_map(|floor| floor.terms) {
            let is_ours = ALL.iter().flat_map(|all| all.rows).any(|row| row.name == *term);
            assert!(is_ours || source.contains(&format!("\"{term}\"")), "there is no row {term}");
        }
    }
}
