//! The list of observers, and sending an event to all of them.

use alloc::vec::Vec;
use core::sync::atomic::{AtomicBool, Ordering};

use offramp_core::stream::{TimeRequest, Timing};
use offramp_core::{Stream, platform};

use crate::info::InfoLog;
use crate::observe::{Event, Observer, Overhead, Site};

/// All observers of one runtime.
#[derive(Default)]
pub(crate) struct Observers {
    /// The built-in observer behind `LIBOMPTARGET_INFO`, which can be turned on at any time.
    pub(crate) info: InfoLog,
    pub(crate) others: Vec<&'static dyn Observer>,
    /// None of `others` is listening.
    pub(crate) none_listening: AtomicBool,
}

impl Observers {
    fn all(&self) -> impl Iterator<Item = &dyn Observer> {
        let info: Option<&dyn Observer> = self.info.is_on().then_some(&self.info);
        info.into_iter().chain(self.others.iter().copied())
    }

    /// Whether anyone may be listening. If not, events need not be made at all.
    #[inline]
    pub(crate) fn any(&self) -> bool {
        self.info.is_on() || !self.none_listening.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn notify(&self, site: &Site, event: &Event<'_>) {
        if self.any() {
            self.notify_all(site, event);
        }
    }

    #[cold]
    fn notify_all(&self, site: &Site, event: &Event<'_>) {
        self.all().for_each(|observer| observer.observe(site, event));
        if matches!(event, Event::Started(_)) && !self.others.iter().any(|it| it.is_listening()) {
            self.none_listening.store(true, Ordering::Relaxed);
        }
    }

    /// The requests for the times of the launch or copy that `event` begins.
    pub(crate) fn time_requests(
        &self,
        site: &Site,
        event: &Event<'_>,
    ) -> impl Iterator<Item = TimeRequest> {
        let asked = if self.any() { &self.others[..] } else { &[] };
        asked.iter().filter_map(|observer| observer.time_step(site, event))
    }

    /// Calls `issue`, and has the stream time its work for the observers that ask.
    #[inline]
    pub(crate) fn timing<T>(
        &self,
        site: &Site,
        event: &Event<'_>,
        stream: &mut dyn Stream,
        issue: impl FnOnce(&mut dyn Stream) -> T,
    ) -> T {
        let is_observed = self.any();
        if is_observed {
            self.time_requests(site, event).for_each(|request| stream.start_timing(request));
        }
        let result = issue(stream);
        if is_observed {
            stream.stop_timing();
        }
        result
    }

    /// Calls `work`, and reports the time that it took.
    #[inline]
    pub(crate) fn spending<T>(&self, site: &Site, on: Overhead, work: impl FnOnce() -> T) -> T {
        let start = self.any().then(|| platform::current().now());
        let result = work();
        if let Some(start) = start {
            self.notify_all(site, &Event::Spent(on, Timing::new(start..platform::current().now())));
        }
        result
    }

    pub(crate) fn allow_chains(&self) -> bool {
        self.all().all(|observer| observer.allows_chains() || !observer.is_listening())
    }

    pub(crate) fn want_timing(&self) -> bool {
        self.all().any(|observer| observer.wants_timing())
    }

    pub(crate) fn want_table(&self) -> bool {
        self.all().any(|observer| observer.wants_table())
    }
}
