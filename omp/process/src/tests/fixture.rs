//! A front end with its own list of exit handlers, which logs what it is asked to do.

use std::cell::Cell;
use std::ffi::CStr;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicI64, Ordering};
use std::{fmt, mem};

use offramp_core::hal::{Backend, QueueModel};
use offramp_core::image::Machine;
use offramp_core::sync::Mutex;
use offramp_core::{ErrorKind, Result, Settings, error};
use offramp_omp::observe::{Activity, Event, Observer, Site};
use offramp_omp::{
    Device, Discover, Entry, EntryKind, Item, Library, MapType, Request, Requirements, Source,
};
use offramp_testing_support::mock::{self, Mock, MockBackend};

use crate::{Caller, ExitStep, FrontEnd, OffloadPolicy, Process};

const MACHINE: u8 = offramp_core::image::Target::HOST_ELF_MACHINE as u8;

/// An ELF header for this CPU, with nothing after it.
static IMAGE: [u8; 64] = {
    let mut header = [0; 64];
    (header[0], header[1], header[2], header[3]) = (0x7f, b'E', b'L', b'F');
    (header[4], header[5], header[6], header[16], header[18]) = (2, 1, 1, 3, MACHINE);
    header
};

/// The identity of the first library, and of its one region.
pub(super) const PROGRAM: usize = 1;

pub(super) type Fixture = Process<Simulated>;

thread_local! {
    /// Discovery and a driver's exit handlers are plain functions, which find their process here.
    static CURRENT: Cell<Option<&'static Fixture>> = const { Cell::new(None) };
}

fn current() -> &'static Fixture {
    CURRENT.get().expect("this thread made a fixture")
}

/// What the simulated process is like.
#[derive(Clone, Copy)]
pub(super) struct Setup {
    pub(super) policy: OffloadPolicy,
    /// How many devices the driver finds, or why it fails.
    pub(super) devices: std::result::Result<usize, ErrorKind>,
    /// False stands for `dlopen`, after which exit handlers cannot be intercepted.
    pub(super) is_linked: bool,
    pub(super) variables: &'static [(&'static str, &'static str)],
}

pub(super) const USUAL: Setup =
    Setup { policy: OffloadPolicy::Default, devices: Ok(2), is_linked: true, variables: &[] };

impl Setup {
    /// A process in which one library has registered.
    pub(super) fn start(self) -> &'static Fixture {
        let mock = Mock::default();
        mock.state().kernel = Some(|_| {});
        let process = Box::leak(Box::new(Process::new(Simulated {
            setup: self,
            mock,
            default_device: AtomicI64::new(0),
            handlers: Mutex::default(),
            log: Box::leak(Box::default()),
        })));
        CURRENT.set(Some(process));
        process.load_library(PROGRAM);
        process
    }
}

#[derive(Default)]
struct Log(Mutex<Vec<String>>);

impl Observer for Log {
    fn observe(&self, _: &Site, event: &Event<'_>) {
        if let Event::Unloaded(library) = event {
            self.0.lock().push(format!("unloaded {library}"));
        }
    }
}

enum Handler {
    Step(ExitStep),
    Other(Box<dyn FnOnce() + Send>),
}

pub(super) struct Simulated {
    setup: Setup,
    pub(super) mock: Mock,
    pub(super) default_device: AtomicI64,
    /// Stands for the C library's list, oldest first.
    handlers: Mutex<Vec<Handler>>,
    log: &'static Log,
}

impl Simulated {
    fn note(&self, line: impl fmt::Display) {
        self.log.0.lock().push(line.to_string());
    }
}

/// Starts like a GPU's driver, which registers two exit handlers.
fn start_driver() -> Result<Box<dyn Backend>> {
    extern "C" fn shut_down(part: usize) {
        current().note(format_args!("driver {part}"));
    }
    let process = current();
    let Simulated { setup, mock, .. } = &process.front_end;
    let count = setup.devices.map_err(|kind| match kind {
        ErrorKind::Unavailable => error!(Unavailable, "no GPU"),
        _ => error!(Driver, "the driver is broken"),
    })?;
    for part in [1, 2] {
        // SAFETY: the handler only writes to the log.
        if !(setup.is_linked && unsafe { process.defer_exit_handler(shut_down, part) }) {
            process.add_handler(move || shut_down(part));
        }
    }
    Ok(Box::new(MockBackend(mock.clone(), vec![mock::info(QueueModel::InOrder); count])))
}

/// The panic by which the simulated front end stops the program.
struct Stopped(String);

impl FrontEnd for Simulated {
    const DISCOVER: Discover = |machine, _| match machine {
        Machine::HOST => current().start_driver(Machine::Nvptx, start_driver),
        _ => Err(error!(Unavailable, "no such back end")),
    };

    fn settings(&self) -> Settings {
        Settings::parse(self.setup.variables.iter().copied()).unwrap()
    }

    fn observers(&self) -> Vec<&'static dyn Observer> {
        vec![self.log]
    }

    fn parse_kernel_symbol(symbol: &str) -> Option<(&str, u32)> {
        Some((symbol, 99))
    }

    fn offload_policy(&self) -> Option<OffloadPolicy> {
        Some(self.setup.policy)
    }

    fn default_device(&self) -> i64 {
        self.default_device.load(Ordering::Relaxed)
    }

    fn set_default_device(&self, device: usize) {
        self.default_device.store(device as i64, Ordering::Relaxed);
    }

    fn is_loading_with_program(&self) -> bool {
        self.setup.is_linked
    }

    fn at_exit(&self, step: ExitStep) -> bool {
        let is_begin = |it: &mut Handler| matches!(it, Handler::Step(ExitStep::Begin));
        // `__cxa_finalize` runs the handler that it removes.
        if step == ExitStep::Begin && self.handlers.lock().extract_if(.., is_begin).count() > 0 {
            current().run_exit_step(step);
        }
        self.handlers.lock().push(Handler::Step(step));
        true
    }

    fn finish_tasks(&self) {
        self.note("tasks");
    }

    fn finish_observers(&self) {
        self.note("observers");
    }

    fn warn(&self, message: fmt::Arguments<'_>) {
        self.note(message);
    }

    fn stop(&self, message: fmt::Arguments<'_>) -> ! {
        panic::resume_unwind(Box::new(Stopped(message.to_string())))
    }
}

/// The message with which `work` stops the program.
#[track_caller]
pub(super) fn stop_message<T>(work: impl FnOnce() -> T) -> String {
    let panic = panic::catch_unwind(AssertUnwindSafe(work)).err().expect("the program stops");
    panic.downcast::<Stopped>().expect("the front end stopped it").0
}

/// A site with the text that a compiler would give it.
pub(super) fn site(activity: Activity, location: &'static CStr) -> Site {
    // SAFETY: the text is static, and ends in a NUL.
    Site::new(activity, unsafe { Source::from_ptr(location.as_ptr()) })
}

/// All of `words`, as a list item.
pub(super) fn item(words: &mut [u64], map_type: MapType) -> Item {
    let address = words.as_mut_ptr() as usize;
    Item::new(address, address, size_of_val(words), map_type)
}

impl Fixture {
    /// Does what a library's constructor does: it registers, and adds the handler that undoes that.
    pub(super) fn load_library(&'static self, identity: usize) {
        let entries = vec![Entry::new(EntryKind::Kernel, "solve", identity, 0)];
        // SAFETY: the image is static, and the mock gives it any kernel that is asked for.
        let library = unsafe { Library::new(identity, vec![&IMAGE], entries) };
        self.on_register(library, Requirements::empty());
        self.add_handler(move || {
            self.note(format_args!("unregister {identity}"));
            self.on_unregister(identity);
        });
    }

    /// Stands for `atexit`.
    pub(super) fn add_handler(&self, handler: impl FnOnce() + Send + 'static) {
        self.front_end.handlers.lock().push(Handler::Other(Box::new(handler)));
    }

    /// Runs the exit handlers newest first, including those that are added meanwhile.
    pub(super) fn exit(&'static self) {
        let newest = || self.front_end.handlers.lock().pop();
        while let Some(handler) = newest() {
            match handler {
                Handler::Step(step) => self.run_exit_step(step),
                Handler::Other(handler) => handler(),
            }
        }
    }

    pub(super) fn note(&self, line: impl fmt::Display) {
        self.front_end.note(line);
    }

    /// Empties the log of warnings and exit steps, and returns its lines.
    pub(super) fn take_log(&self) -> Vec<String> {
        mem::take(&mut self.front_end.log.0.lock())
    }

    pub(super) fn device(&'static self, number: i64) -> &'static Device {
        self.construct_device(number, &Site::default()).expect("the device can be used")
    }

    /// Runs a construct on device 0. The items must be made by [`item`], from live data.
    pub(super) fn run(&'static self, site: Site, items: &[Item]) -> Result<()> {
        let _call = self.enter(Caller::Program);
        let mut construct = self.device(0).construct(site)?;
        items.iter().for_each(|&item| construct.list().push(item));
        // SAFETY: the tests' items outlive the construct, and the mock's kernel reads no argument.
        unsafe {
            match site.activity {
                Activity::Target => construct.launch(PROGRAM, &Request::default()),
                Activity::Enter => construct.enter(),
                Activity::Exit => construct.exit(),
                _ => construct.update(),
            }?;
        }
        construct.finish()
    }

    /// Runs a target region that maps nothing.
    pub(super) fn offload(&'static self) -> Result<()> {
        self.run(site(Activity::Target, c";a.c;main;7;1;;"), &[])
    }
}
