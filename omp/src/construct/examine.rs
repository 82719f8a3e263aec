//! Shows a construct to the runtime's [checker](crate::check), if there is one.

use offramp_core::Result;

use super::Construct;
use crate::device::check::{Moment, Step};
use crate::workspace::{Workspace, stream_or_new};

impl Construct<'_> {
    /// Begins the construct's examination. `kernel` is the symbol of a region's kernel.
    #[inline]
    pub(super) fn begin_examination(&mut self, kernel: Option<&str>) -> Result<()> {
        let Some(checker) = self.device.checker else { return Ok(()) };
        self.examination = Some(checker.begin(&self.site, kernel));
        self.examine_now(Moment::Begun)?;
        self.workspace.plan.rules.guards = self.examination.as_ref().and_then(|it| it.guards());
        Ok(())
    }

    #[inline]
    pub(super) fn examine(&mut self, moment: Moment) -> Result<()> {
        if self.examination.is_some() { self.examine_now(moment) } else { Ok(()) }
    }

    #[cold]
    fn examine_now(&mut self, moment: Moment) -> Result<()> {
        let Some(examination) = &mut self.examination else { return Ok(()) };
        let Workspace { stream, plan, list, .. } = &mut **self.workspace;
        let stream = stream_or_new(stream, self.context)?;
        // SAFETY: whoever started the construct keeps its items' host memory valid until it ends.
        unsafe { examination.at(moment, &mut Step { device: self.device, stream, plan, list }) }
    }
}
