//! A GPU driver that compiles kernels with g++ and runs them at once on this thread.

use std::alloc::{Layout, alloc, dealloc};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::{CStr, c_char};
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

use spillway_gpu::amd::{Architecture, Hiprtc};
use spillway_gpu::driver::{Driver, Event, Function, Graph, Launch, Resource, Stream, Target};
use spillway_gpu::{Nvrtc, aot};
use spillway_ir::{Error, Result};

const CUDA_SHIM: &str = concat!(include_str!("fibers.h"), include_str!("cuda.h"));
const AMD_SHIM: &str = concat!(include_str!("fibers.h"), include_str!("amd.h"));
const FLAGS: &str = include_str!("flags");

pub const ONLY_COMPILED: &str = "the kernels were only compiled";

pub type Entry = unsafe extern "C" fn(*const u32, u32, u32, *const u8, u32) -> *const c_char;

#[derive(Clone)]
enum Queued {
    Launch(Launch, Vec<u64>),
    AwaitWord(u64, u32),
}

#[derive(Default)]
pub struct State {
    allocations: HashMap<u64, Layout>,
    pub pins: HashMap<usize, usize>,
    capturing: Option<Vec<Queued>>,
    graphs: Vec<Vec<Queued>>,
    /// Pinning is refused beyond this many ranges.
    pub max_pins: Option<usize>,
    /// If set, kernels get copies of the pinned ranges, which meet the host's only between launches.
    pub shadows: Option<HashMap<usize, memmap2::MmapMut>>,
    /// The source files of the kernels loaded.
    pub files: BTreeSet<String>,
    /// What runs in place of a kernel whose source holds all of these texts.
    pub broken: Option<(Vec<&'static str>, Entry)>,
    /// What hiprtc made of each source.
    pub code_objects: BTreeMap<String, Vec<u8>>,
}

impl State {
    pub fn allocated(&self) -> usize {
        self.allocations.values().map(Layout::size).sum()
    }

    pub fn pinned(&self) -> usize {
        self.pins.values().sum()
    }

    fn reconcile_shadows(&mut self, to_device: bool) {
        for (&start, shadow) in self.shadows.iter_mut().flatten() {
            let (host, device) = (start as *mut u8, shadow.as_mut_ptr());
            let (to, from) = if to_device { (device, host) } else { (host, device) };
            // SAFETY: the range is pinned, and its shadow is as long.
            unsafe { to.copy_from(from, shadow.len()) };
        }
    }
}

enum Compiler {
    /// g++, once the kernel has compiled for a real card too.
    Cuda(Nvrtc),
    /// g++ alone.
    Amd(Architecture),
    /// hiprtc alone. Nothing can run, so a program fails once its kernels are loaded.
    Hiprtc(Hiprtc),
}

pub struct Emulator {
    target: Target,
    compiler: Compiler,
    pub state: Mutex<State>,
}

impl Emulator {
    /// Stands in for a card of an architecture, with its shared memory.
    pub fn new(architecture: u32, shared_memory: usize) -> Self {
        let nvrtc = Nvrtc::open(architecture, i32::MAX).expect("tests/run installs NVRTC");
        let target = Target {
            name: format!("emulated sm_{architecture}"),
            compiler: nvrtc.identity() + CUDA_SHIM + FLAGS,
            memory_bandwidth: 1e9,
            free_memory: 8 << 30,
            ..aot::Architecture::new(architecture, shared_memory).target(4)
        };
        Self { target, compiler: Compiler::Cuda(nvrtc), state: Mutex::default() }
    }

    /// Stands in for an AMD card. All such cards share their compiled kernels.
    pub fn amd(architecture: Architecture) -> Self {
        Self::of_amd(
            [AMD_SHIM, FLAGS, &architecture.program("")].concat(),
            &architecture,
            Compiler::Amd(architecture.clone()),
        )
    }

    /// Only compiles for an AMD card.
    pub fn hiprtc(architecture: Architecture) -> Self {
        let hiprtc = Hiprtc::open(architecture.clone(), [6, 3, 0]).expect("tests/run installs hiprtc");
        Self::of_amd(hiprtc.identity() + "with its source", &architecture, Compiler::Hiprtc(hiprtc))
    }

    fn of_amd(identity: String, architecture: &Architecture, compiler: Compiler) -> Self {
        let target = Target {
            family: "hip",
            name: format!("emulated {}", architecture.name),
            compiler: identity,
            multiprocessors: 4,
            shared_memory: 64 << 10,
            amd: Some(architecture.clone()),
            memory_bandwidth: 1e9,
            free_memory: 8 << 30,
            ..Target::default()
        };
        Self { target, compiler, state: Mutex::default() }
    }

    fn submit(&self, work: Queued) -> Result<()> {
        if let Some(graph) = &mut self.state.lock().unwrap().capturing {
            graph.push(work);
            return Ok(());
        }
        match work {
            Queued::Launch(launch, args) => {
                if launch.shared_bytes as usize > self.target.shared_memory {
                    return Err(Error::Failed(format!("{} bytes of shared memory are too many", launch.shared_bytes)));
                }
                self.state.lock().unwrap().reconcile_shadows(true);
                // SAFETY: the function came from `load`, and whoever launched it vouched for the arguments. Each load
                // is a separate copy of the library, and a device is used by one thread.
                let fault = unsafe {
                    let wave = self.target.amd.as_ref().map_or(32, |amd| amd.wave as u32);
                    let entry = std::mem::transmute::<usize, Entry>(launch.function.0);
                    entry(launch.grid.as_ptr(), launch.threads, launch.shared_bytes, args.as_ptr().cast(), wave)
                        .as_ref()
                };
                self.state.lock().unwrap().reconcile_shadows(false);
                fault.map_or(Ok(()), |fault| {
                    // SAFETY: faults are string literals.
                    Err(Error::Failed(unsafe { CStr::from_ptr(fault) }.to_string_lossy().into()))
                })
            }
            Queued::AwaitWord(address, value) => {
                // SAFETY: whoever queued the wait keeps the word pinned.
                while unsafe { AtomicU32::from_ptr(address as _) }.load(Ordering::Acquire) != value {
                    std::thread::yield_now();
                }
                Ok(())
            }
        }
    }
}

/// The name in a source's `KERNEL`.
fn entry_of(source: &str) -> &str {
    source.lines().find_map(|line| line.strip_prefix("KERNEL(")?.split(',').next()).expect("the source has a kernel")
}

fn for_cpu(text: String) -> Result<Vec<u8>> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("kernel.cpp"), text).unwrap();
    let arguments = FLAGS.split_whitespace().chain(["kernel.cpp", "-o", "kernel.so"]);
    let output = Command::new("g++").args(arguments).current_dir(&folder).output().expect("g++ is installed");
    if !output.status.success() {
        return Err(Error::Failed(String::from_utf8_lossy(&output.stderr).into()));
    }
    Ok(std::fs::read(folder.path().join("kernel.so")).unwrap())
}

impl Driver for Emulator {
    fn target(&self) -> &Target {
        &self.target
    }

    /// An image is the source, a zero, and a shared library or a code object.
    fn compile(&self, source: &str) -> Result<Vec<u8>> {
        let code = match &self.compiler {
            Compiler::Cuda(nvrtc) => nvrtc.compile(source).and_then(|_| for_cpu(format!("{CUDA_SHIM}{source}"))),
            Compiler::Amd(amd) => {
                for_cpu(format!("{AMD_SHIM}{}EXPORT_KERNEL({})", amd.program(source), entry_of(source)))
            }
            Compiler::Hiprtc(hiprtc) => hiprtc.compile(source),
        };
        Ok([source.as_bytes(), &[0], &code?].concat())
    }

    fn load(&self, image: &[u8], entry: &CStr) -> Result<Function> {
        let source = CStr::from_bytes_until_nul(image).unwrap().to_str().unwrap();
        assert_eq!(entry.to_str(), Ok(entry_of(source)), "the module has no such kernel");
        let code = &image[source.len() + 1..];
        let files = source.lines().filter_map(|line| line.strip_prefix("#line 1 "));
        self.state.lock().unwrap().files.extend(files.map(|name| name.trim_matches('"').to_owned()));
        if let Compiler::Hiprtc(_) = self.compiler {
            self.state.lock().unwrap().code_objects.insert(source.into(), code.into());
            return Ok(Function(0));
        }
        if let Some((texts, entry)) = &self.state.lock().unwrap().broken
            && texts.iter().all(|text| source.contains(text))
        {
            return Ok(Function(*entry as usize));
        }
        let file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        std::fs::write(&file, code).unwrap();
        // SAFETY: the library is ours, has no initializers, and is never unloaded; `launch` has this type.
        unsafe {
            let library = Box::leak(Box::new(libloading::Library::new(file.path().as_os_str()).unwrap()));
            Ok(Function(*library.get::<Entry>(b"launch".as_slice()).unwrap() as usize))
        }
    }

    /// Memory starts as NaN, so that a read of what was never written shows.
    fn allocate(&self, bytes: usize) -> Result<u64> {
        if let Compiler::Hiprtc(_) = self.compiler {
            return Err(Error::Failed(ONLY_COMPILED.into()));
        }
        let layout = Layout::from_size_align(bytes, 256).unwrap();
        // SAFETY: a program always has some tables, so the size is not 0.
        let memory = unsafe { alloc(layout) };
        // SAFETY: it was just allocated.
        unsafe { memory.write_bytes(0xff, bytes) };
        self.state.lock().unwrap().allocations.insert(memory as u64, layout);
        Ok(memory as u64)
    }

    unsafe fn pin(&self, start: *mut u8, bytes: usize) -> Result<u64> {
        let mut state = self.state.lock().unwrap();
        if state.max_pins == Some(state.pins.len()) {
            return Err(Error::Failed("out of pinnable memory".into()));
        }
        state.pins.insert(start as usize, bytes);
        let Some(shadows) = &mut state.shadows else { return Ok(start as u64) };
        Ok(shadows.entry(start as usize).or_insert(memmap2::MmapMut::map_anon(bytes).unwrap()).as_ptr() as u64)
    }

    fn stream(&self) -> Result<Stream> {
        Ok(Stream(0))
    }

    fn event(&self) -> Result<Event> {
        Ok(Event(0))
    }

    unsafe fn release(&self, resource: Resource) {
        let mut state = self.state.lock().unwrap();
        match resource {
            // SAFETY: the address came from `allocate` with this layout.
            Resource::Memory(address) => unsafe { dealloc(address as _, state.allocations.remove(&address).unwrap()) },
            Resource::Pinned(start) => {
                assert!(state.pins.remove(&start).is_some());
                state.shadows.iter_mut().for_each(|shadows| drop(shadows.remove(&start)));
            }
            Resource::Stream(_) | Resource::Event(_) | Resource::Graph(_) => {}
        }
    }

    unsafe fn upload(&self, to: u64, from: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for the destination.
        unsafe { (to as *mut u8).copy_from(from.as_ptr(), from.len()) };
        Ok(())
    }

    unsafe fn download(&self, to: &mut [u8], from: u64) -> Result<()> {
        // SAFETY: the caller vouches for the source.
        unsafe { to.as_mut_ptr().copy_from(from as _, to.len()) };
        Ok(())
    }

    unsafe fn copy_in(&self, _: Stream, to: u64, from: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for the destination.
        unsafe { self.upload(to, from) }
    }

    unsafe fn launch(&self, _: Stream, launch: &Launch, args: &[u8]) -> Result<()> {
        let mut aligned = vec![0u64; args.len().div_ceil(8)];
        bytemuck::cast_slice_mut(&mut aligned)[..args.len()].copy_from_slice(args);
        aligned.push(launch.ended);
        self.submit(Queued::Launch(*launch, aligned))
    }

    unsafe fn await_word(&self, _: Stream, address: u64, value: u32) -> Result<()> {
        self.submit(Queued::AwaitWord(address, value))
    }

    fn record(&self, _: Stream, _: Event) -> Result<()> {
        Ok(())
    }

    fn await_event(&self, _: Stream, _: Event) -> Result<()> {
        Ok(())
    }

    fn is_done(&self, _: Event) -> Result<bool> {
        assert!(self.state.lock().unwrap().capturing.is_none(), "a graph cannot wait for the host");
        Ok(true)
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn begin_capture(&self, _: Stream) -> Result<()> {
        self.state.lock().unwrap().capturing = Some(Vec::new());
        Ok(())
    }

    fn end_capture(&self, _: Stream) -> Result<Graph> {
        let mut state = self.state.lock().unwrap();
        let graph = state.capturing.take().unwrap();
        state.graphs.push(graph);
        Ok(Graph(state.graphs.len() - 1))
    }

    fn replay(&self, _: Stream, graph: Graph) -> Result<()> {
        let graph = self.state.lock().unwrap().graphs[graph.0].clone();
        graph.into_iter().try_for_each(|work| self.submit(work))
    }
}
