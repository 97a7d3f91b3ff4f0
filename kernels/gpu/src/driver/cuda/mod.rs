//! The [`Driver`] for NVIDIA cards.

mod architecture;
mod call;
mod discover;
#[cfg(windows)]
mod wddm;

use std::ffi::CStr;
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUfunction_attribute as FunctionAttribute, CUresult};
use spillway_ir::Result;

pub use self::architecture::Architecture;
use self::call::{call, check, status};
pub use self::discover::{context_memory, device_count, start, version_text};
use crate::compile::cuda_compiler::Compiler;
use crate::driver::{Driver, Event, Function, Graph, Launch, Resource, Stream, Target};

pub struct Cuda {
    /// The device's primary context, which is kept for the life of the process.
    context: usize,
    target: Target,
    version: String,
    compiler: Compiler<'static>,
    overlaps_kernels: bool,
}

impl Cuda {
    /// Makes the context current on this thread, which every other call needs.
    fn bind(&self) -> Result<()> {
        // SAFETY: the context is never released.
        unsafe { call!(cuCtxSetCurrent(self.context as _)) }
    }
}

impl Driver for Cuda {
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
        let (mut module, mut function, mut fixed) = (null_mut(), null_mut(), 0);
        // SAFETY: the image is a whole cubin or PTX that ends in a zero, and the other pointers are to locals.
        unsafe {
            call!(cuModuleLoadData(&mut module, image.as_ptr().cast()))?;
            call!(cuModuleGetFunction(&mut function, module, entry.as_ptr()))?;
            call!(cuFuncGetAttribute(&mut fixed, FunctionAttribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))?;
            let dynamic = FunctionAttribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            call!(cuFuncSetAttribute(function, dynamic, self.target.shared_memory as i32 - fixed))?;
        }
        Ok(Function(function as usize))
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        self.bind()?;
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuMemAlloc_v2(&mut address, bytes)) }.map(|()| address)
    }

    unsafe fn pin(&self, start: *mut u8, bytes: usize) -> Result<u64> {
        self.bind()?;
        let mut address = 0;
        // SAFETY: the caller keeps the range mapped.
        unsafe {
            call!(cuMemHostRegister_v2(start.cast(), bytes, sys::CU_MEMHOSTREGISTER_DEVICEMAP))?;
            call!(cuMemHostGetDevicePointer_v2(&mut address, start.cast(), 0))
                .inspect_err(|_| self.release(Resource::Pinned(start as usize)))?;
        }
        Ok(address)
    }

    fn stream(&self) -> Result<Stream> {
        self.bind()?;
        let mut stream = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))? };
        Ok(Stream(stream as usize))
    }

    fn event(&self) -> Result<Event> {
        self.bind()?;
        let mut event = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))? };
        Ok(Event(event as usize))
    }

    unsafe fn release(&self, resource: Resource) {
        // SAFETY: the caller is done with the resource. A failure means the context is lost, and the resource with it.
        let _ = self.bind().and_then(|()| unsafe {
            match resource {
                Resource::Memory(address) => call!(cuMemFree_v2(address)),
                Resource::Pinned(start) => call!(cuMemHostUnregister(start as _)),
                Resource::Stream(stream) => call!(cuStreamDestroy_v2(stream.0 as _)),
                Resource::Event(event) => call!(cuEventDestroy_v2(event.0 as _)),
                Resource::Graph(graph) => call!(cuGraphExecDestroy(graph.0 as _)),
            }
        });
    }

    unsafe fn upload(&self, to: u64, from: &[u8]) -> Result<()> {
        self.bind()?;
        // SAFETY: the caller vouches for the destination, and the call is done with the source when it returns.
        unsafe { call!(cuMemcpyHtoD_v2(to, from.as_ptr().cast(), from.len())) }
    }

    unsafe fn download(&self, to: &mut [u8], from: u64) -> Result<()> {
        self.bind()?;
        // SAFETY: the caller vouches for the source.
        unsafe { call!(cuMemcpyDtoH_v2(to.as_mut_ptr().cast(), from, to.len())) }
    }

    unsafe fn copy_in(&self, stream: Stream, to: u64, from: &[u8]) -> Result<()> {
        self.bind()?;
        // SAFETY: the caller vouches for both ends until the copy is done.
        unsafe { call!(cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), stream.0 as _)) }
    }

    unsafe fn launch(&self, stream: Stream, launch: &Launch, args: &[u8]) -> Result<()> {
        self.bind()?;
        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: launch.grid[0],
            gridDimY: launch.grid[1],
            gridDimZ: launch.grid[2],
            blockDimX: launch.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes,
            hStream: stream.0 as _,
            attrs: &mut overlap,
            numAttrs: (launch.overlap && self.overlaps_kernels).into(),
        };
        let mut parameters = [args.as_ptr().cast_mut().cast(), (&raw const launch.ended).cast_mut().cast()];
        // SAFETY: the caller vouches for the arguments, which the driver copies before it returns.
        unsafe { call!(cuLaunchKernelEx(&config, launch.function.0 as _, parameters.as_mut_ptr(), null_mut())) }
    }

    unsafe fn await_word(&self, stream: Stream, address: u64, value: u32) -> Result<()> {
        self.bind()?;
        let equal = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_EQ as u32;
        // SAFETY: the caller keeps the word pinned.
        unsafe { call!(cuStreamWaitValue32_v2(stream.0 as _, address, value, equal)) }
    }

    fn record(&self, stream: Stream, event: Event) -> Result<()> {
        self.bind()?;
        // SAFETY: both handles are live.
        unsafe { call!(cuEventRecord(event.0 as _, stream.0 as _)) }
    }

    fn await_event(&self, stream: Stream, event: Event) -> Result<()> {
        self.bind()?;
        // SAFETY: both handles are live.
        unsafe { call!(cuStreamWaitEvent(stream.0 as _, event.0 as _, 0)) }
    }

    fn is_done(&self, event: Event) -> Result<bool> {
        self.bind()?;
        // SAFETY: the handle is live.
        unsafe {
            match status!(cuEventQuery(event.0 as _)) {
                status if status == CUresult::CUDA_ERROR_NOT_READY as u32 => Ok(false),
                status => check("a kernel or copy on the GPU", status).map(|()| true),
            }
        }
    }

    fn synchronize(&self) -> Result<()> {
        self.bind()?;
        // SAFETY: the call takes no arguments.
        unsafe { call!(cuCtxSynchronize()) }
    }

    fn begin_capture(&self, stream: Stream) -> Result<()> {
        self.bind()?;
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the handle is live.
        unsafe { call!(cuStreamBeginCapture_v2(stream.0 as _, mode)) }
    }

    fn end_capture(&self, stream: Stream) -> Result<Graph> {
        self.bind()?;
        let (mut graph, mut ready) = (null_mut(), null_mut());
        // SAFETY: the handle is live, the pointers are to locals, and an instantiated graph does not need its source.
        unsafe {
            call!(cuStreamEndCapture(stream.0 as _, &mut graph))?;
            let made = call!(cuGraphInstantiateWithFlags(&mut ready, graph, 0));
            call!(cuGraphDestroy(graph)).and(made)?;
        }
        Ok(Graph(ready as usize))
    }

    fn replay(&self, stream: Stream, graph: Graph) -> Result<()> {
        self.bind()?;
        // SAFETY: both handles are live.
        unsafe { call!(cuGraphLaunch(graph.0 as _, stream.0 as _)) }
    }
}
