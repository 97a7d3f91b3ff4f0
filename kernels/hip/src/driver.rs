//! Memory, streams, modules and graphs.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{null_mut, without_provenance_mut};

use hip_sys::hiprt::{self, hipError_t, hipStreamCaptureMode};
use spillway_gpu::amd::{AWAIT_WORD, Hiprtc};
use spillway_gpu::driver::{Driver, Event, Function, Graph, Launch, Resource, Stream, Target};
use spillway_ir::Result;

use crate::call::{call, check, status};

/// The markers in a launch's `extra`, which are macros in C. The last differs from CUDA's.
const BUFFER_POINTER: *mut c_void = without_provenance_mut(1);
const BUFFER_SIZE: *mut c_void = without_provenance_mut(2);
const END: *mut c_void = without_provenance_mut(3);

pub struct Hip {
    /// The runtime's number for the card.
    ordinal: c_int,
    target: Target,
    compiler: Hiprtc,
    version: String,
    /// Stands in for `hipStreamWaitValue32`, which is documented only for signal memory.
    await_word: Function,
}

impl Hip {
    pub(crate) fn new(ordinal: c_int, target: Target, compiler: Hiprtc, version: String) -> Result<Self> {
        let hip = Self { ordinal, target, compiler, version, await_word: Function(0) };
        // A module cannot be loaded while a graph is captured.
        Ok(Self { await_word: hip.load(&hip.compile(AWAIT_WORD)?, c"await_word")?, ..hip })
    }

    /// Makes the card current on this thread, which every other call needs.
    fn bind(&self) -> Result<()> {
        // SAFETY: the call takes no pointers.
        unsafe { call!(hipSetDevice(self.ordinal)) }
    }
}

/// ROCm does not lock the pages that it registers, and stops all queues whenever one is swapped out or merged into a
/// huge page. Where the system declines, that is left to chance.
///
/// # Safety
/// The range must be mapped.
unsafe fn keep_in_place(start: *mut u8, bytes: usize) {
    let skipped = start.align_offset(4096).min(bytes);
    // SAFETY: both calls leave the range's contents alone.
    unsafe {
        libc::mlock(start.cast(), bytes);
        libc::madvise(start.add(skipped).cast(), bytes - skipped, libc::MADV_NOHUGEPAGE);
    }
}

impl Driver for Hip {
    fn target(&self) -> &Target {
        &self.target
    }

    fn version(&self) -> Option<String> {
        Some(self.version.clone())
    }

    fn compile(&self, source: &str) -> Result<Vec<u8>> {
        self.compiler.compile(source)
    }

    fn load(&self, image: &[u8], entry: &CStr) -> Result<Function> {
        self.bind()?;
        // The runtime may read a module's image again for as long as the module lives.
        let (image, mut module, mut function) = (image.to_vec(), null_mut(), null_mut());
        // SAFETY: the image is a whole code object that outlives its module, and the other pointers are to locals.
        unsafe {
            call!(hipModuleLoadData(&mut module, image.as_ptr().cast()))?;
            call!(hipModuleGetFunction(&mut function, module, entry.as_ptr()))
                .inspect_err(|_| drop(call!(hipModuleUnload(module))))?;
        }
        image.leak();
        Ok(Function(function as usize))
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        self.bind()?;
        let mut address = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(hipMalloc(&mut address, bytes)) }.map(|()| address as u64)
    }

    /// Without `hipExtHostRegisterCoarseGrained` the memory is coherent while kernels run, as the mailbox needs.
    unsafe fn pin(&self, start: *mut u8, bytes: usize) -> Result<u64> {
        self.bind()?;
        let mut address = null_mut();
        // SAFETY: the caller keeps the range mapped.
        unsafe {
            keep_in_place(start, bytes);
            call!(hipHostRegister(start.cast(), bytes, hiprt::hipHostRegisterMapped))?;
            call!(hipHostGetDevicePointer(&mut address, start.cast(), 0))
                .inspect_err(|_| self.release(Resource::Pinned(start as usize)))?;
        }
        Ok(address as u64)
    }

    fn stream(&self) -> Result<Stream> {
        self.bind()?;
        let mut stream = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(hipStreamCreateWithFlags(&mut stream, hiprt::hipStreamNonBlocking)) }
            .map(|()| Stream(stream as _))
    }

    fn event(&self) -> Result<Event> {
        self.bind()?;
        let mut event = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(hipEventCreateWithFlags(&mut event, hiprt::hipEventDisableTiming)) }.map(|()| Event(event as _))
    }

    unsafe fn release(&self, resource: Resource) {
        // SAFETY: the caller is done with the resource. A failure means the card is lost, and the resource with it.
        let _ = self.bind().and_then(|()| unsafe {
            match resource {
                Resource::Memory(address) => call!(hipFree(address as *mut c_void)),
                Resource::Pinned(start) => call!(hipHostUnregister(start as *mut c_void)),
                Resource::Stream(Stream(stream)) => call!(hipStreamDestroy(stream as _)),
                Resource::Event(Event(event)) => call!(hipEventDestroy(event as _)),
                Resource::Graph(Graph(graph)) => call!(hipGraphExecDestroy(graph as _)),
            }
        });
    }

    unsafe fn upload(&self, to: u64, from: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for the destination. The source is only read, and not after the call returns.
        self.bind().and_then(|()| unsafe { call!(hipMemcpyHtoD(to as _, from.as_ptr().cast_mut().cast(), from.len())) })
    }

    unsafe fn download(&self, to: &mut [u8], from: u64) -> Result<()> {
        // SAFETY: the caller vouches for the source.
        self.bind().and_then(|()| unsafe { call!(hipMemcpyDtoH(to.as_mut_ptr().cast(), from as _, to.len())) })
    }

    unsafe fn copy_in(&self, Stream(stream): Stream, to: u64, from: &[u8]) -> Result<()> {
        self.bind()?;
        // SAFETY: the caller vouches for both ends until the copy is done. The source is only read.
        unsafe { call!(hipMemcpyHtoDAsync(to as _, from.as_ptr().cast_mut().cast(), from.len(), stream as _)) }
    }

    unsafe fn launch(&self, Stream(stream): Stream, launch: &Launch, args: &[u8]) -> Result<()> {
        self.bind()?;
        let Launch { function: Function(function), grid: [x, y, z], threads, shared_bytes, ended, .. } = *launch;
        let mut buffer = args.to_vec();
        buffer.resize(args.len().next_multiple_of(8), 0);
        buffer.extend(ended.to_ne_bytes());
        let mut size = buffer.len();
        let mut extra = [BUFFER_POINTER, buffer.as_mut_ptr().cast(), BUFFER_SIZE, (&raw mut size).cast(), END];
        let (function, stream, extra) = (function as _, stream as _, extra.as_mut_ptr());
        // SAFETY: the caller vouches for the arguments, which the runtime copies before it returns.
        unsafe {
            call!(hipModuleLaunchKernel(function, x, y, z, threads, 1, 1, shared_bytes, stream, null_mut(), extra))
        }
    }

    unsafe fn await_word(&self, stream: Stream, address: u64, value: u32) -> Result<()> {
        let function = self.await_word;
        let launch = Launch { function, grid: [1; 3], threads: 32, shared_bytes: 0, overlap: false, ended: 0 };
        // SAFETY: these are the kernel's arguments, and the caller keeps the word pinned.
        unsafe { self.launch(stream, &launch, [address, value.into()].map(u64::to_ne_bytes).as_flattened()) }
    }

    fn record(&self, Stream(stream): Stream, Event(event): Event) -> Result<()> {
        // SAFETY: both handles are live.
        self.bind().and_then(|()| unsafe { call!(hipEventRecord(event as _, stream as _)) })
    }

    fn await_event(&self, Stream(stream): Stream, Event(event): Event) -> Result<()> {
        // SAFETY: both handles are live.
        self.bind().and_then(|()| unsafe { call!(hipStreamWaitEvent(stream as _, event as _, 0)) })
    }

    fn is_done(&self, Event(event): Event) -> Result<bool> {
        self.bind()?;
        // SAFETY: the handle is live.
        match unsafe { status!(hipEventQuery(event as _)) } {
            status if status == hipError_t::hipErrorNotReady as u32 => Ok(false),
            status => check("a kernel or copy on the GPU", status).map(|()| true),
        }
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the call takes no arguments.
        self.bind().and_then(|()| unsafe { call!(hipDeviceSynchronize()) })
    }

    fn begin_capture(&self, Stream(stream): Stream) -> Result<()> {
        let mode = hipStreamCaptureMode::hipStreamCaptureModeThreadLocal;
        // SAFETY: the handle is live.
        self.bind().and_then(|()| unsafe { call!(hipStreamBeginCapture(stream as _, mode)) })
    }

    fn end_capture(&self, Stream(stream): Stream) -> Result<Graph> {
        self.bind()?;
        let (mut graph, mut ready) = (null_mut(), null_mut());
        // SAFETY: the handle is live, the pointers are to locals, and an instantiated graph does not need its source.
        unsafe {
            call!(hipStreamEndCapture(stream as _, &mut graph))?;
            let made = call!(hipGraphInstantiate(&mut ready, graph, null_mut(), null_mut(), 0));
            let _ = call!(hipGraphDestroy(graph));
            made.map(|()| Graph(ready as usize))
        }
    }

    fn replay(&self, Stream(stream): Stream, Graph(graph): Graph) -> Result<()> {
        // SAFETY: both handles are live.
        self.bind().and_then(|()| unsafe { call!(hipGraphLaunch(graph as _, stream as _)) })
    }
}
