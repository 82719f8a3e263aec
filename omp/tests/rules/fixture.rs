//! A runtime with one mock device, and one kernel that does as a script says.

use std::cell::RefCell;

use offramp_core::hal::{Backend, QueueModel};
use offramp_core::image::Machine;
use offramp_core::sync::Mutex;
use offramp_core::{Result, Settings};
use offramp_omp::observe::Site;
use offramp_omp::{Construct, Device, Entry, EntryKind, Item, Library, MapType, Request, Runtime};
use offramp_testing_support::mock::{self, Mock, MockBackend};

pub(crate) const MODELS: [QueueModel; 3] =
    [QueueModel::Immediate, QueueModel::InOrder, mock::SHARED];
pub(crate) const WORD: usize = size_of::<u64>();
pub(crate) const TO_FROM: MapType = MapType::TO.union(MapType::FROM);
const REGION: usize = 1;

/// An ELF header for this CPU, with nothing after it.
pub(crate) static IMAGE: [u8; 64] = {
    let mut header = [0; 64];
    header[0] = 0x7f;
    header[1] = b'E';
    header[2] = b'L';
    header[3] = b'F';
    header[4] = 2;
    header[5] = 1;
    header[6] = 1;
    header[16] = 3;
    header[18] = offramp_core::image::Target::HOST_ELF_MACHINE as u8;
    header
};

/// One word that a kernel reads and then changes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Touch {
    /// Which of the mapped parameters leads to it.
    pub(crate) parameter: usize,
    /// Where a pointer to follow is, in words from the parameter.
    pub(crate) through: Option<isize>,
    /// Where the word is, in words from that pointer or else from the parameter.
    pub(crate) offset: isize,
}

#[derive(Default)]
pub(crate) struct Script {
    pub(crate) touches: Vec<Touch>,
    pub(crate) seen: Mutex<Vec<u64>>,
}

/// What the kernel does to each word that it touches.
pub(crate) fn scramble(word: u64) -> u64 {
    word.wrapping_mul(3).wrapping_add(1)
}

fn kernel(arguments: &[u64]) {
    // SAFETY: `Fixture::region` passes a script first, whose words are the device's.
    unsafe {
        let script = &*(arguments[0] as *const Script);
        for touch in &script.touches {
            let base = arguments[1 + touch.parameter] as *mut u64;
            let base = touch.through.map_or(base, |at| base.wrapping_offset(at).read() as *mut u64);
            let word = base.wrapping_offset(touch.offset);
            script.seen.lock().push(word.replace(scramble(word.read())));
        }
    }
}

thread_local! {
    /// Discovery is a plain function, so this is how it learns which mock is meant.
    static TO_DISCOVER: RefCell<Option<MockBackend>> = const { RefCell::new(None) };
}

fn discover(_: Machine, _: &Settings) -> Result<Box<dyn Backend>> {
    Ok(Box::new(TO_DISCOVER.take().expect("a fixture is being set up")))
}

pub(crate) struct Fixture {
    runtime: Runtime,
    pub(crate) mock: Mock,
}

impl Fixture {
    pub(crate) fn new(model: QueueModel, variables: &[(&str, &str)]) -> Self {
        let mock = Mock::default();
        let mut info = mock::info(model);
        mock.state().kernel = Some(kernel);
        // Low enough for a test's data to take every path of a staged copy.
        info.synchronous_copy_bytes = 256 << 10;
        info.max_pitch = if model == QueueModel::InOrder { 1 << 20 } else { 0 };
        TO_DISCOVER.set(Some(MockBackend(mock.clone(), vec![info])));
        let settings = Settings::parse(variables.iter().copied()).unwrap();
        let runtime = Runtime::new(settings, discover, Vec::new());
        let entries = vec![Entry::new(EntryKind::Kernel, "script", REGION, 0)];
        // SAFETY: the image is static, and the mock gives it any kernel that is asked for.
        runtime.register(unsafe { Library::new(1, vec![&IMAGE], entries) });
        runtime.device(0).unwrap().context().unwrap();
        Self { runtime, mock }
    }

    pub(crate) fn device(&self) -> &Device {
        self.runtime.device(0).unwrap()
    }

    /// A construct with these items, which stay valid until it has finished.
    pub(crate) fn construct(&self, items: &[Item]) -> Result<Construct<'_>> {
        let mut construct = self.device().construct(Site::default())?;
        items.iter().for_each(|&item| construct.list().push(item));
        Ok(construct)
    }

    /// As [`construct`](Self::construct), for a region that will run `script`.
    pub(crate) fn region(&self, script: &Script, items: &[Item]) -> Result<Construct<'_>> {
        let address = std::ptr::from_ref(script) as usize;
        let literal = Item::new(address, address, WORD, MapType::LITERAL | MapType::PARAMETER);
        let mut construct = self.construct(&[literal])?;
        items.iter().for_each(|&item| construct.list().push(item));
        Ok(construct)
    }

    pub(crate) fn run(&self, kind: ConstructKind, items: &[Item]) -> Result<()> {
        kind.complete(&mut self.construct(items)?)
    }

    /// The device's copy of a mapped word.
    pub(crate) fn on_device(&self, host: usize) -> u64 {
        let address = self.device().mapped_address(host).unwrap().expect("the word is mapped");
        // SAFETY: the mock's memory is the host's, and the word is mapped.
        unsafe { (address as *const u64).read() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ConstructKind {
    Enter,
    Exit,
    Update,
    Target,
}

impl ConstructKind {
    pub(crate) fn start(self, construct: &mut Construct<'_>) -> Result<()> {
        // SAFETY: the tests keep their items valid, and a region's first item is its script.
        unsafe {
            match self {
                Self::Enter => construct.enter(),
                Self::Exit => construct.exit(),
                Self::Update => construct.update(),
                Self::Target => construct.launch(REGION, &Request::default()),
            }
        }
    }

    pub(crate) fn complete(self, construct: &mut Construct<'_>) -> Result<()> {
        self.start(construct).and_then(|()| construct.finish())
    }
}

/// An item for all of `words`.
pub(crate) fn whole(words: &mut [u64], map_type: MapType) -> Item {
    let address = words.as_mut_ptr() as usize;
    Item::new(address, address, size_of_val(words), map_type)
}

/// Points the first word of `structure` at `words`, and returns the item that maps them through it.
pub(crate) fn pointee(structure: &mut [u64], words: &mut [u64], map_type: MapType) -> Item {
    let mut item = whole(words, map_type | MapType::POINTER_AND_OBJECT | MapType::MEMBER);
    structure[0] = item.begin as u64;
    item.base = structure.as_mut_ptr() as usize;
    item
}

/// A script that scrambles one word, reached from a region's first parameter.
pub(crate) fn scrambling(through: Option<isize>, offset: isize) -> Script {
    Script { touches: vec![Touch { parameter: 0, through, offset }], ..Script::default() }
}

/// Items that do nothing, and make a region's list long enough for its plan to be saved.
pub(crate) fn padding() -> [Item; 5] {
    [Item::new(0, 0, 0, MapType::LITERAL); 5]
}
