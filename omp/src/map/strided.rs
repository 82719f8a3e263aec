//! Which elements a strided section names.
//!
//! For each dimension clang gives the lower bound as an index, and the distance between chosen
//! elements in bytes. It does not give the size of one index, which is the distance divided by the
//! step. In the last dimension that is the element's size. Further out it has to be worked out:
//! from the section's text if the program has it, and else as the smallest step that fits, with
//! a warning if another fits too.

use alloc::vec::Vec;
use core::sync::atomic::{AtomicBool, Ordering};

use offramp_core::hal::{Address, Rows};
use offramp_core::platform::{self, Level};
use offramp_core::stream::Rect;
use offramp_core::{Result, error};

use crate::{Dimension, Item};

/// Steps beyond this are not tried.
const LARGEST_GUESSED_STEP: usize = 1 << 12;
/// Nor are more combinations of steps than this.
const GUESSES: usize = 1 << 12;

/// A strided section of the array at `item.begin`, whose elements have `item.size` bytes.
pub(crate) struct Section {
    pub(crate) item: Item,
    /// Outermost first.
    pub(crate) dimensions: Vec<Dimension>,
}

impl Section {
    /// The host address of the first element, for the likeliest reading whose first and last byte
    /// `fits` accepts.
    pub(crate) fn first_byte(
        &self,
        mut fits: impl FnMut(usize, usize) -> bool,
    ) -> Result<Option<usize>> {
        static WARNED: AtomicBool = AtomicBool::new(false);
        let Some(first) = self.likeliest(&mut fits)? else { return Ok(None) };
        if !WARNED.load(Ordering::Relaxed)
            && self.could_start_elsewhere(first, &mut fits)?
            && !WARNED.swap(true, Ordering::Relaxed)
        {
            let message = format_args!(
                "clang does not say whether an outer dimension of a strided update of {} has a \
                 step, so the smallest that fits is taken, which is right if it has none. To be \
                 sure, write any such step as a number and build with -gline-tables-only",
                self.item.name
            );
            platform::current().log(Level::Warning, message);
        }
        Ok(Some(first))
    }

    fn could_start_elsewhere(
        &self,
        first: usize,
        fits: &mut dyn FnMut(usize, usize) -> bool,
    ) -> Result<bool> {
        // A step moves the start only along with a lower bound.
        let has_outer_bound = self.dimensions.iter().rev().skip(1).any(|it| it.first != 0);
        Ok(has_outer_bound
            && self.likeliest(&mut |begin, end| begin != first && fits(begin, end))?.is_some())
    }

    fn likeliest(&self, fits: &mut dyn FnMut(usize, usize) -> bool) -> Result<Option<usize>> {
        let extent = self.dimensions.iter().try_fold(self.item.size, |extent, dimension| {
            extent.checked_add(dimension.count.saturating_sub(1).checked_mul(dimension.stride)?)
        });
        let extent = extent.filter(|&extent| extent <= isize::MAX as usize).ok_or_else(|| {
            error!(InvalidArgument, "the strided section {} is larger than memory", self.item.name)
        })?;
        let mut search = Search { section: self, steps: self.written_steps(), budget: GUESSES };
        let mut accept = |offset: usize| {
            let begin = self.item.begin.checked_add(offset)?;
            fits(begin, begin.checked_add(extent)?).then_some(begin)
        };
        Ok(search.resolve(self.dimensions.len(), self.item.size, self.item.size, 0, &mut accept))
    }

    /// The section as a copy that starts at these addresses.
    pub(crate) fn rect(&self, to: Address, from: Address) -> Result<Rect> {
        let mut rect = Rect::new(to, from, self.item.size);
        for &Dimension { count, stride, .. } in self.dimensions.iter().rev() {
            rect.repeat(Rows { count, to_pitch: stride, from_pitch: stride })?;
        }
        Ok(rect)
    }

    /// The step of each dimension, innermost first, where the text has a number or none at all.
    fn written_steps(&self) -> Vec<Option<usize>> {
        let mut steps = Vec::new();
        let (mut depth, mut colons, mut step_from) = (0usize, 0, 0);
        let text = self.item.name.expression().unwrap_or_default();
        for (at, character) in text.char_indices() {
            match character {
                '[' | '(' => {
                    colons = if depth == 0 { 0 } else { colons };
                    depth += 1;
                }
                ':' if depth == 1 => (colons, step_from) = (colons + 1, at + 1),
                ']' if depth == 1 => {
                    let written = if colons == 2 { text[step_from..at].trim() } else { "" };
                    let step = if written.is_empty() { Some(1) } else { written.parse().ok() };
                    // `?:` or `::` in a bound would be counted too.
                    steps.push(step.filter(|_| colons <= 2 && !text.contains('?')));
                    depth = 0;
                }
                ']' | ')' => depth = depth.saturating_sub(1),
                _ => {}
            }
        }
        steps.reverse();
        steps
    }
}

struct Search<'a> {
    section: &'a Section,
    steps: Vec<Option<usize>>,
    budget: usize,
}

impl Search<'_> {
    /// Tries sizes for one index of the innermost of the first `left` dimensions. One index of the
    /// dimension inside has `inner_unit` bytes, and the section reaches `reach` bytes into it.
    fn resolve(
        &mut self,
        left: usize,
        inner_unit: usize,
        reach: usize,
        offset: usize,
        accept: &mut dyn FnMut(usize) -> Option<usize>,
    ) -> Option<usize> {
        let Some(position) = left.checked_sub(1) else {
            self.budget = self.budget.checked_sub(1)?;
            return accept(offset);
        };
        let dimensions = &self.section.dimensions;
        let Dimension { first, count, stride } = dimensions[position];
        let from_inside = dimensions.len() - left;
        let steps = match self.steps.get(from_inside).copied().flatten() {
            _ if from_inside == 0 => {
                let step = stride / inner_unit.max(1);
                step..=step
            }
            Some(step) if step > 0 && stride.is_multiple_of(step) => step..=step,
            _ => 1..=(stride / reach.max(1)).clamp(1, LARGEST_GUESSED_STEP),
        };
        let only = steps.start() == steps.end();
        for step in steps {
            let unit = if from_inside == 0 { inner_unit } else { stride / step };
            if self.budget == 0
                || !(only || unit * step == stride && unit.is_multiple_of(inner_unit))
            {
                continue;
            }
            let start = first.checked_mul(unit)?;
            let reach = start.checked_add(count.saturating_sub(1) * stride + unit)?;
            let found = self.resolve(position, unit, reach, offset.checked_add(start)?, accept);
            if found.is_some() {
                return found;
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use core::ffi::CStr;

    use super::*;
    use crate::{MapType, Name};

    /// A section of an `int[8][8]` at address 1000.
    fn section(text: Option<&'static CStr>, dimensions: [(usize, usize, usize); 2]) -> Section {
        let mut item = Item::new(1000, 1000, 4, MapType::TO);
        // SAFETY: the text is static.
        item.name = unsafe { Name::from_ptr(text.map_or(core::ptr::null(), CStr::as_ptr)) };
        let dimensions =
            dimensions.map(|(first, count, stride)| Dimension { first, count, stride });
        Section { item, dimensions: dimensions.into() }
    }

    fn fits(_: usize, end: usize) -> bool {
        end <= 1256
    }

    /// The offset of the first element.
    fn first(text: Option<&'static CStr>, dimensions: [(usize, usize, usize); 2]) -> Option<usize> {
        section(text, dimensions).likeliest(&mut fits).unwrap().map(|begin| begin - 1000)
    }

    #[test]
    fn a_guess_is_told_from_a_certainty() {
        let is_guess = |text, dimensions| {
            let start = 1000 + first(text, dimensions).unwrap();
            section(text, dimensions).could_start_elsewhere(start, &mut fits).unwrap()
        };
        assert!(is_guess(None, [(1, 2, 64), (0, 4, 4)]));
        assert!(!is_guess(Some(c";a[1:2:2][0:4];a.c;1;1;;"), [(1, 2, 64), (0, 4, 4)]));
        assert!(!is_guess(None, [(0, 2, 64), (0, 4, 4)]));
        assert!(!is_guess(None, [(1, 2, 32), (1, 6, 4)]));
    }

    #[test]
    fn a_lower_bound_counts_elements_and_not_steps() {
        assert_eq!(first(None, [(1, 2, 32), (2, 3, 8)]), Some(32 + 8));
    }

    #[test]
    fn an_outer_step_is_found_when_only_it_fits() {
        assert_eq!(first(None, [(3, 3, 64), (1, 7, 4)]), Some(3 * 32 + 4));
        assert_eq!(first(None, [(9, 3, 32), (1, 7, 4)]), None);
    }

    #[test]
    fn the_text_settles_what_the_numbers_cannot() {
        let dimensions = [(1, 2, 64), (2, 3, 8)];
        assert_eq!(first(Some(c";a[1:2:2][k[0]:3:2];a.c;1;1;;"), dimensions), Some(32 + 8));
        assert_eq!(first(Some(c";a[1:2][2:3:2];a.c;1;1;;"), dimensions), Some(64 + 8));
    }
}
