//! The driver's functions, and shorthand for the usual steps.
//!
//! The functions are declared safe because each scenario has a process to itself, and many
//! misuse them on purpose.

use std::ffi::{CStr, CString, c_char};
use std::ptr::null;
use std::sync::atomic::{AtomicU32, Ordering};

pub(crate) type Handle = usize;

unsafe extern "C" {
    pub(crate) safe fn cuInit(flags: u32) -> i32;
    pub(crate) safe fn cuDeviceGetCount(count: &mut i32) -> i32;
    pub(crate) safe fn cuDeviceGetAttribute(value: &mut i32, attribute: i32, device: i32) -> i32;
    pub(crate) safe fn cuDevicePrimaryCtxRetain(context: &mut Handle, device: i32) -> i32;
    pub(crate) safe fn cuDevicePrimaryCtxRelease_v2(device: i32) -> i32;
    pub(crate) safe fn cuCtxGetCurrent(context: &mut Handle) -> i32;
    pub(crate) safe fn cuCtxSetCurrent(context: Handle) -> i32;
    pub(crate) safe fn cuCtxPushCurrent_v2(context: Handle) -> i32;
    pub(crate) safe fn cuCtxPopCurrent_v2(context: &mut Handle) -> i32;
    pub(crate) safe fn cuCtxSynchronize() -> i32;
    pub(crate) safe fn cuCtxSetLimit(limit: i32, value: usize) -> i32;
    pub(crate) safe fn cuCtxEnablePeerAccess(peer: Handle, flags: u32) -> i32;
    pub(crate) safe fn cuMemAlloc_v2(address: &mut u64, len: usize) -> i32;
    pub(crate) safe fn cuMemAllocHost_v2(address: &mut u64, len: usize) -> i32;
    pub(crate) safe fn cuMemHostAlloc(address: &mut u64, len: usize, flags: u32) -> i32;
    pub(crate) safe fn cuMemFree_v2(address: u64) -> i32;
    pub(crate) safe fn cuMemFreeHost(address: u64) -> i32;
    pub(crate) safe fn cuMemHostRegister_v2(address: u64, len: usize, flags: u32) -> i32;
    pub(crate) safe fn cuMemHostUnregister(address: u64) -> i32;
    pub(crate) safe fn cuMemcpyDtoH_v2(to: u64, from: u64, len: usize) -> i32;
    pub(crate) safe fn cuMemcpyHtoDAsync_v2(to: u64, from: u64, len: usize, stream: Handle) -> i32;
    pub(crate) safe fn cuMemcpyAsync(to: u64, from: u64, len: usize, stream: Handle) -> i32;
    pub(crate) safe fn cuMemcpy2DAsync_v2(request: &[u64; 16], stream: Handle) -> i32;
    pub(crate) safe fn cuMemsetD32Async(to: u64, value: u32, count: usize, stream: Handle) -> i32;
    pub(crate) safe fn cuStreamCreate(stream: &mut Handle, flags: u32) -> i32;
    pub(crate) safe fn cuStreamDestroy_v2(stream: Handle) -> i32;
    pub(crate) safe fn cuStreamQuery(stream: Handle) -> i32;
    pub(crate) safe fn cuStreamSynchronize(stream: Handle) -> i32;
    pub(crate) safe fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32) -> i32;
    pub(crate) safe fn cuStreamWaitValue32_v2(
        stream: Handle,
        at: u64,
        value: u32,
        flags: u32,
    ) -> i32;
    pub(crate) safe fn cuStreamWriteValue32_v2(
        stream: Handle,
        at: u64,
        value: u32,
        flags: u32,
    ) -> i32;
    pub(crate) safe fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) -> i32;
    pub(crate) safe fn cuStreamEndCapture(stream: Handle, graph: &mut Handle) -> i32;
    pub(crate) safe fn cuThreadExchangeStreamCaptureMode(mode: &mut u32) -> i32;
    pub(crate) safe fn cuEventCreate(event: &mut Handle, flags: u32) -> i32;
    pub(crate) safe fn cuEventDestroy_v2(event: Handle) -> i32;
    pub(crate) safe fn cuEventRecord(event: Handle, stream: Handle) -> i32;
    pub(crate) safe fn cuEventQuery(event: Handle) -> i32;
    pub(crate) safe fn cuEventElapsedTime(time: &mut f32, start: Handle, end: Handle) -> i32;
    pub(crate) safe fn cuModuleLoadData(module: &mut Handle, image: *const c_char) -> i32;
    pub(crate) safe fn cuModuleUnload(module: Handle) -> i32;
    pub(crate) safe fn cuModuleGetFunction(
        kernel: &mut Handle,
        module: Handle,
        name: *const c_char,
    ) -> i32;
    pub(crate) safe fn cuFuncSetAttribute(kernel: Handle, attribute: i32, value: i32) -> i32;
    safe fn cuLaunchKernel(
        kernel: Handle,
        x: u32,
        y: u32,
        z: u32,
        threads_x: u32,
        threads_y: u32,
        threads_z: u32,
        shared: u32,
        stream: Handle,
        pointers: *const &u64,
        extra: *const usize,
    ) -> i32;
    pub(crate) safe fn cuGraphCreate(graph: &mut Handle, flags: u32) -> i32;
    pub(crate) safe fn cuGraphDestroy(graph: Handle) -> i32;
    pub(crate) safe fn cuGraphAddKernelNode(
        node: &mut Handle,
        graph: Handle,
        after: &Handle,
        count: usize,
        call: &KernelCall,
    ) -> i32;
    pub(crate) safe fn cuGraphAddMemcpyNode(
        node: &mut Handle,
        graph: Handle,
        after: &Handle,
        count: usize,
        copy: &[u64; 25],
        context: Handle,
    ) -> i32;
    pub(crate) safe fn cuGraphInstantiateWithFlags(
        executable: &mut Handle,
        graph: Handle,
        flags: u64,
    ) -> i32;
    pub(crate) safe fn cuGraphExecKernelNodeSetParams(
        executable: Handle,
        node: Handle,
        call: &KernelCall,
    ) -> i32;
    pub(crate) safe fn cuGraphLaunch(executable: Handle, stream: Handle) -> i32;
}

#[repr(C)]
pub(crate) struct KernelCall<'a> {
    pub(crate) kernel: Handle,
    pub(crate) grid_and_block: [u32; 6],
    pub(crate) shared: u32,
    pub(crate) pointers: &'a &'a u64,
    pub(crate) extra: usize,
}

pub(crate) const INVALID_VALUE: i32 = 1;
pub(crate) const OUT_OF_MEMORY: i32 = 2;
pub(crate) const INVALID_CONTEXT: i32 = 201;
pub(crate) const NOT_READY: i32 = 600;
pub(crate) const ILLEGAL_ADDRESS: i32 = 700;
pub(crate) const WRITE_COMBINED: u32 = 4;
pub(crate) const POISON: u32 = 0xA5A5_A5A5;

#[track_caller]
pub(crate) fn ok(status: i32) {
    assert_eq!(status, 0);
}

/// The result of a call that must succeed.
#[track_caller]
pub(crate) fn get<T: Default>(call: impl FnOnce(&mut T) -> i32) -> T {
    let mut result = T::default();
    ok(call(&mut result));
    result
}

/// Makes the device's context current.
pub(crate) fn open(device: i32) -> Handle {
    ok(cuInit(0));
    let context = get(|context| cuDevicePrimaryCtxRetain(context, device));
    ok(cuCtxSetCurrent(context));
    context
}

pub(crate) fn new_stream() -> Handle {
    get(|stream| cuStreamCreate(stream, 1))
}

pub(crate) fn allocate(len: usize) -> u64 {
    get(|address| cuMemAlloc_v2(address, len))
}

pub(crate) fn read<T: Default + Clone>(address: u64, count: usize) -> Vec<T> {
    let mut values = vec![T::default(); count];
    ok(cuMemcpyDtoH_v2(values.as_mut_ptr() as u64, address, size_of_val(&values[..])));
    values
}

/// A word of pinned memory, at first zero.
#[derive(Clone, Copy)]
pub(crate) struct Pinned(pub(crate) u64);

impl Pinned {
    pub(crate) fn new() -> Self {
        let word = Self(get(|address| cuMemAllocHost_v2(address, 4)));
        word.set(0);
        word
    }

    /// Holds `stream` back until the word is set to 1.
    pub(crate) fn gate(stream: Handle) -> Self {
        let gate = Self::new();
        ok(cuStreamWaitValue32_v2(stream, gate.0, 1, 0));
        gate
    }

    pub(crate) fn get(self) -> u32 {
        self.word().load(Ordering::Acquire)
    }

    pub(crate) fn set(self, value: u32) {
        self.word().store(value, Ordering::Release);
    }

    /// Waits without a call to the driver.
    pub(crate) fn poll_until(self, value: u32) {
        while self.get() != value {
            std::thread::yield_now();
        }
    }

    fn word(&self) -> &AtomicU32 {
        // SAFETY: the address is of pinned memory, which is aligned.
        unsafe { AtomicU32::from_ptr(self.0 as *mut u32) }
    }
}

/// A kernel whose one argument is in `%arg`, and whose thread's index is in `%thread`.
pub(crate) struct Kernel {
    pub(crate) module: Handle,
    pub(crate) function: Handle,
}

impl Kernel {
    const NAME: &CStr = c"test";

    pub(crate) fn new(body: &str) -> Self {
        Self::with("", body)
    }

    pub(crate) fn with(declarations: &str, body: &str) -> Self {
        let text = format!(
            ".version 8.0\n.target sm_90\n.address_size 64\n{declarations}
            .entry test(.param .u64 argument) .maxntid 256 {{
                .reg .pred %p<4>; .reg .b32 %r<8>, %thread; .reg .b64 %d<8>, %arg;
                ld.param.u64 %arg, [argument];
                mov.u32 %thread, %tid.x;
                {body}
            }}"
        );
        let text = CString::new(text).unwrap();
        let module = get(|module| cuModuleLoadData(module, text.as_ptr()));
        Self {
            module,
            function: get(|kernel| cuModuleGetFunction(kernel, module, Self::NAME.as_ptr())),
        }
    }

    /// The shape is blocks, threads and bytes of dynamic shared memory.
    pub(crate) fn launch(
        &self,
        [blocks, threads, shared]: [u32; 3],
        stream: Handle,
        argument: u64,
    ) -> i32 {
        cuLaunchKernel(
            self.function,
            blocks,
            1,
            1,
            threads,
            1,
            1,
            shared,
            stream,
            &&argument,
            null(),
        )
    }

    pub(crate) fn launch_with_buffer(&self, buffer: &[u8]) -> i32 {
        let len = buffer.len();
        let extra = [1, buffer.as_ptr() as usize, 2, &raw const len as usize, 0];
        cuLaunchKernel(self.function, 1, 1, 1, 1, 1, 1, 0, 0, null(), extra.as_ptr())
    }

    /// Launches, waits, and returns the context's status.
    pub(crate) fn run(&self, shape: [u32; 3], argument: u64) -> i32 {
        ok(self.launch(shape, 0, argument));
        cuCtxSynchronize()
    }
}

pub(crate) const ONE_THREAD: [u32; 3] = [1, 1, 0];
pub(crate) const STORE_SEVEN: &str = "st.u32 [%arg], 7;";
