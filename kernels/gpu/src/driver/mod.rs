//! The driver API that the back end asks of a GPU vendor, and NVIDIA's implementation of it.

pub mod amd;
pub(crate) mod bandwidth;
pub(crate) mod cuda;
pub mod device_query;
pub(crate) mod host_memory;

use std::ffi::CStr;

use spillway_ir::Result;

use crate::driver::amd::Architecture;

/// A generation of NVIDIA's tensor cores.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TensorCores {
    /// f16 only, in a layout of their own.
    Volta,
    /// f16 only.
    Turing,
    /// From Ampere on: bf16 too, and asynchronous copies to shared memory.
    Ampere,
}

/// What a card says of itself. It orders the candidates; only their self-tests are trusted.
#[derive(Debug, Clone, Default)]
pub struct Target {
    /// `cuda` or `hip`, as in `cuda:0`.
    pub family: &'static str,
    pub index: usize,
    pub name: String,
    /// Names the compiler and the instruction set, for the kernel cache. If it is empty, nothing is cached.
    pub compiler: String,
    pub multiprocessors: usize,
    /// Bytes of shared memory that a block may have.
    pub shared_memory: usize,
    pub tensor_cores: Option<TensorCores>,
    /// Whether it has WGMMA, Hopper's asynchronous matmuls by four warps.
    pub warpgroups: bool,
    /// What an AMD card has instead.
    pub amd: Option<Architecture>,
    /// Bytes a second, by its memory's clock and width.
    pub memory_bandwidth: f64,
    /// Device memory free after opening, and what opening is taken to have used.
    pub free_memory: u64,
    pub context_memory: u64,
    /// Its memory is taken from the host's RAM.
    pub is_unified: bool,
    /// The most host memory that it may pin, where the system says.
    pub pin_budget: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Function(pub usize);
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stream(pub usize);
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Event(pub usize);
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Graph(pub usize);

/// Something that a driver handed out and takes back.
#[derive(Debug, Clone, Copy)]
pub enum Resource {
    Memory(u64),
    /// Pinned host memory, by its host address.
    Pinned(usize),
    Stream(Stream),
    Event(Event),
    Graph(Graph),
}

#[derive(Debug, Clone, Copy)]
pub struct Launch {
    pub function: Function,
    pub grid: [u32; 3],
    pub threads: u32,
    pub shared_bytes: u32,
    /// Programmatic dependent launch (PDL): lets the kernel start while the one before it still runs, on hardware that
    /// can.
    pub overlap: bool,
    /// If not 0, the address of a word that is raised to the time at which each block ends.
    pub ended: u64,
}

/// Memory, streams, modules and graphs. Handles must come from the same driver and not have been released.
pub trait Driver: Send + Sync {
    fn target(&self) -> &Target;

    /// The installed driver's version, under which timings are remembered. With `None`, nothing is timed.
    fn version(&self) -> Option<String> {
        None
    }

    /// Compiles source, which the driver prefixes with its definitions of the device primitives.
    fn compile(&self, source: &str) -> Result<Vec<u8>>;

    /// Loads compiled code for good and returns its kernel named `entry`, which takes one struct and [`Launch::ended`].
    fn load(&self, image: &[u8], entry: &CStr) -> Result<Function>;

    fn allocate(&self, bytes: usize) -> Result<u64>;

    /// Pins host memory and returns the address at which the device sees it.
    ///
    /// # Safety
    /// The range must stay mapped until it is released.
    unsafe fn pin(&self, start: *mut u8, bytes: usize) -> Result<u64>;

    fn stream(&self) -> Result<Stream>;

    fn event(&self) -> Result<Event>;

    /// # Safety
    /// No work that uses the resource may be pending or follow.
    unsafe fn release(&self, resource: Resource);

    /// Copies to the device. The copy has landed after the next [`Driver::synchronize`].
    ///
    /// # Safety
    /// The destination must be allocated and not in use.
    unsafe fn upload(&self, to: u64, from: &[u8]) -> Result<()>;

    /// # Safety
    /// The source must be allocated and not being written.
    unsafe fn download(&self, to: &mut [u8], from: u64) -> Result<()>;

    /// Queues a copy to the device.
    ///
    /// # Safety
    /// The destination must be allocated, and `from` must stay as it is until the copy is done.
    unsafe fn copy_in(&self, stream: Stream, to: u64, from: &[u8]) -> Result<()>;

    /// # Safety
    /// `args` must be the kernel's struct, and all that the kernel reaches through it must be allocated.
    unsafe fn launch(&self, stream: Stream, launch: &Launch, args: &[u8]) -> Result<()>;

    /// Holds a stream until a word of pinned memory has a value.
    ///
    /// # Safety
    /// The word must stay pinned while the stream waits.
    unsafe fn await_word(&self, stream: Stream, address: u64, value: u32) -> Result<()>;

    fn record(&self, stream: Stream, event: Event) -> Result<()>;

    /// Holds a stream until the event's latest record is reached.
    fn await_event(&self, stream: Stream, event: Event) -> Result<()>;

    fn is_done(&self, event: Event) -> Result<bool>;

    /// Waits for all work on the device.
    fn synchronize(&self) -> Result<()>;

    /// From now until [`Driver::end_capture`], work on the stream is recorded instead of run.
    fn begin_capture(&self, stream: Stream) -> Result<()>;

    fn end_capture(&self, stream: Stream) -> Result<Graph>;

    fn replay(&self, stream: Stream, graph: Graph) -> Result<()>;
}
