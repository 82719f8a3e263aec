//! A small HSA client. Every argument and result of the calls it makes fits an integer register.

use std::ffi::{CString, c_void};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

use crate::image;

pub(crate) const FINE: u64 = 2;
pub(crate) const KERNARG: u64 = 3;
pub(crate) const COARSE: u64 = 4;
pub(crate) const LESS: u64 = 2;
pub(crate) const SYSTEM_FENCES: u32 = 2 << 9 | 2 << 11;

/// What the queues' error callback last got.
pub(crate) static QUEUE_ERROR: AtomicU64 = AtomicU64::new(0);

pub(crate) type Packet = [u32; 16];

/// The simulator's handles and addresses are only ever plain integers here.
pub(crate) fn address<T: ?Sized>(value: &T) -> u64 {
    std::ptr::from_ref(value).cast::<u8>() as u64
}

/// A word of host memory that the scenario allocated and never frees.
pub(crate) fn word(address: u64) -> &'static AtomicU32 {
    // SAFETY: see above; one scenario passes device memory in order to be stopped.
    unsafe { AtomicU32::from_ptr(address as *mut u32) }
}

fn quad(address: u64) -> u64 {
    u64::from(word(address).load(SeqCst)) | u64::from(word(address + 4).load(SeqCst)) << 32
}

fn set_quad(words: &mut [u32], value: u64) {
    (words[0], words[1]) = (value as u32, (value >> 32) as u32);
}

pub(crate) fn eventually(condition: impl Fn() -> bool) {
    while !condition() {
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
}

pub(crate) fn with(mut packet: Packet, index: usize, value: u32) -> Packet {
    packet[index] = value;
    packet
}

pub(crate) fn with_quad(mut packet: Packet, index: usize, value: u64) -> Packet {
    set_quad(&mut packet[index..], value);
    packet
}

pub(crate) fn barrier(dependency: u64, completion: u64) -> Packet {
    with_quad(with_quad(with([0; 16], 0, 3), 2, dependency), 14, completion)
}

pub(crate) struct Kernel {
    pub(crate) executable: u64,
    pub(crate) arguments: u64,
    /// One group of 64 work-items, completing `done`.
    pub(crate) packet: Packet,
    pub(crate) done: u64,
}

pub(crate) struct Hsa {
    library: *mut c_void,
    pub(crate) cpu: u64,
    pub(crate) gpu: u64,
    pub(crate) peer: u64,
    /// 64 packets, on `gpu`.
    pub(crate) queue: u64,
}

impl Hsa {
    pub(crate) fn start() -> Self {
        let path = std::env::current_exe().unwrap().with_file_name("libhsa_sim.so");
        let path = CString::new(path.into_os_string().into_encoded_bytes()).unwrap();
        // SAFETY: the path is a C string, and names the library under test.
        let library = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) };
        assert!(!library.is_null(), "cannot load {path:?}");
        let mut hsa = Self { library, cpu: 0, gpu: 0, peer: 0, queue: 0 };
        hsa.ok("init", &[]);
        [hsa.cpu, _, hsa.gpu, hsa.peer] = hsa.collect("iterate_agents", &[]).try_into().unwrap();
        hsa.queue = hsa.new_queue(0);
        hsa
    }

    pub(crate) fn call(&self, name: &str, arguments: &[u64]) -> u64 {
        type Function = extern "C" fn(u64, u64, u64, u64, u64, u64, u64, u64) -> u64;
        let symbol = CString::new(format!("hsa_{name}")).unwrap();
        // SAFETY: the library is open. On x86-64 a callee ignores integer arguments past its own.
        let function: Option<Function> = unsafe {
            std::mem::transmute(libc::dlvsym(self.library, symbol.as_ptr(), c"ROCR_1".as_ptr()))
        };
        let [a, b, c, d, e, f, g, h] =
            std::array::from_fn(|at| arguments.get(at).copied().unwrap_or(0));
        function.expect(name)(a, b, c, d, e, f, g, h)
    }

    pub(crate) fn status(&self, name: &str, arguments: &[u64]) -> u32 {
        self.call(name, arguments) as u32
    }

    pub(crate) fn ok(&self, name: &str, arguments: &[u64]) {
        assert_eq!(self.status(name, arguments), 0, "{name}");
    }

    /// A call whose last argument takes its result.
    pub(crate) fn try_get(&self, name: &str, arguments: &[u64]) -> Result<u64, u32> {
        let result = AtomicU64::new(0);
        match self.status(name, &[arguments, &[address(&result)]].concat()) {
            0 => Ok(result.into_inner()),
            error => Err(error),
        }
    }

    pub(crate) fn get(&self, name: &str, arguments: &[u64]) -> u64 {
        self.try_get(name, arguments).expect(name)
    }

    fn collect(&self, name: &str, arguments: &[u64]) -> Vec<u64> {
        extern "C" fn push(handle: u64, handles: &mut Vec<u64>) -> u32 {
            handles.push(handle);
            0
        }
        let mut handles = Vec::new();
        self.ok(name, &[arguments, &[push as *const () as u64, &raw mut handles as u64]].concat());
        handles
    }

    pub(crate) fn pool(&self, agent: u64, flags: u64) -> u64 {
        let mut pools = self.collect("amd_agent_iterate_memory_pools", &[agent]).into_iter();
        pools.find(|&pool| self.get("amd_memory_pool_get_info", &[pool, 1]) == flags).unwrap()
    }

    /// 256 bytes.
    pub(crate) fn allocate(&self, agent: u64, flags: u64) -> u64 {
        self.get("amd_memory_pool_allocate", &[self.pool(agent, flags), 256, 0])
    }

    pub(crate) fn allow(&self, agent: u64, memory: u64) -> u64 {
        self.ok("amd_agents_allow_access", &[1, address(&agent), 0, memory]);
        memory
    }

    pub(crate) fn device(&self) -> u64 {
        self.allocate(self.gpu, COARSE)
    }

    /// Zeroed, and open to the GPU.
    pub(crate) fn host(&self, flags: u64) -> u64 {
        let memory = self.allow(self.gpu, self.allocate(self.cpu, flags));
        self.ok("amd_memory_fill", &[memory, 0, 64]);
        memory
    }

    pub(crate) fn signal(&self) -> u64 {
        self.get("signal_create", &[1, 0, 0])
    }

    pub(crate) fn store(&self, signal: u64, value: u64) {
        self.call("signal_store_screlease", &[signal, value]);
    }

    pub(crate) fn wait(&self, signal: u64) -> i64 {
        let wait = || self.call("signal_wait_scacquire", &[signal, LESS, 1, u64::MAX]) as i64;
        std::iter::repeat_with(wait).find(|&value| value < 1).unwrap()
    }

    pub(crate) fn copy_into(&self, to: u64, from: u64, size: u64, after: &[u64], done: u64) -> u64 {
        let list = if after.is_empty() { 0 } else { address(after) };
        self.ok(
            "amd_memory_async_copy",
            &[to, self.gpu, from, self.gpu, size, after.len() as u64, list, done],
        );
        done
    }

    pub(crate) fn copy(&self, to: u64, from: u64, after: &[u64]) -> u64 {
        self.copy_into(to, from, 256, after, self.signal())
    }

    pub(crate) fn new_queue(&self, queue_type: u64) -> u64 {
        extern "C" fn on_error(status: u32) {
            QUEUE_ERROR.store(status.into(), SeqCst);
        }
        self.get("queue_create", &[self.gpu, 64, queue_type, on_error as *const () as u64, 0, 0, 0])
    }

    pub(crate) fn reserve(&self, queue: u64) -> u64 {
        self.call("queue_add_write_index_relaxed", &[queue, 1])
    }

    /// Writes the packet's first `words`, the header last.
    pub(crate) fn write(&self, queue: u64, index: u64, words: &[u32]) {
        let slot = quad(queue + 8) + index % 64 * 64;
        for (position, &value) in words.iter().enumerate().rev() {
            word(slot + 4 * position as u64).store(value, SeqCst);
        }
    }

    pub(crate) fn ring(&self, queue: u64, index: u64) {
        self.store(quad(queue + 16), index);
    }

    pub(crate) fn submit(&self, words: &[u32]) {
        let index = self.reserve(self.queue);
        self.write(self.queue, index, words);
        self.ring(self.queue, index);
    }

    /// Holds up the queue until the returned signal is set to 0.
    pub(crate) fn gate(&self) -> u64 {
        let gate = self.signal();
        self.submit(&barrier(gate, 0));
        gate
    }

    /// An executable that is not yet frozen.
    pub(crate) fn load(&self, image: &[u8]) -> Result<u64, u32> {
        let reader = self
            .get("code_object_reader_create_from_memory", &[address(image), image.len() as u64]);
        let executable = self.get("executable_create_alt", &[1, 0, 0]);
        self.try_get("executable_load_agent_code_object", &[executable, self.gpu, reader, 0])?;
        self.ok("code_object_reader_destroy", &[reader]);
        Ok(executable)
    }

    pub(crate) fn symbol(&self, executable: u64) -> u64 {
        self.get(
            "executable_get_symbol_by_name",
            &[executable, address(c"k.kd"), address(&self.gpu)],
        )
    }

    pub(crate) fn kernel(&self, body: &[u32], pointer: u64) -> Kernel {
        let executable = self.load(&image::build(body)).unwrap();
        self.ok("executable_freeze", &[executable, 0]);
        let object = self.get("executable_symbol_get_info", &[self.symbol(executable), 22]);
        let (arguments, done) = (self.host(KERNARG), self.signal());
        for (offset, value) in [(0, pointer as u32), (4, (pointer >> 32) as u32), (8, 1)] {
            word(arguments + offset).store(value, SeqCst);
        }
        let mut packet = [0; 16];
        packet[..8].copy_from_slice(&[
            1 << 16 | SYSTEM_FENCES | 2,
            1 << 16 | 64,
            1,
            64,
            1,
            1,
            1024,
            64,
        ]);
        for (index, value) in [(8, object), (10, arguments), (14, done)] {
            set_quad(&mut packet[index..], value);
        }
        Kernel { executable, arguments, packet, done }
    }

    pub(crate) fn run(&self, kernel: &Kernel) {
        self.submit(&kernel.packet);
        self.wait(kernel.done);
    }
}
