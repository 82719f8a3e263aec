//! Reads a target region's function and line out of its kernel's symbol.

/// Where a target region is in the source. The kernel's symbol says so even without `-g`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KernelSymbol<'a> {
    /// The function that holds the region, as the linker names it.
    pub function: &'a str,
    /// The region's line.
    pub line: u32,
}

impl<'a> KernelSymbol<'a> {
    /// Parses `__omp_offloading_DEVICE_FILE_FUNCTION_lLINE`. clang adds `_COUNT` for the second and
    /// later regions on a line. The helper functions of a kernel have other suffixes, and give
    /// `None`.
    pub fn parse(symbol: &'a str) -> Option<Self> {
        offramp_omp::split_kernel(symbol).map(|(function, line)| Self { function, line })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernels_are_told_from_their_helpers() {
        let read = |rest: &str| {
            let symbol = format!("__omp_offloading_fe00_51a_{rest}");
            KernelSymbol::parse(&symbol).map(|it| format!("{}:{}", it.function, it.line))
        };
        assert_eq!(read("main_l12").as_deref(), Some("main:12"));
        assert_eq!(read("solve_l2_norm_l40_1").as_deref(), Some("solve_l2_norm:40"));
        assert_eq!(read("main_l12_omp_outlined"), None);
        assert_eq!(read("main_l12.omp_outlined"), None);
        assert_eq!(read("main_l12_debug__"), None);
    }
}
