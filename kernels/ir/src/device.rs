//! The two traits that a device family implements.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::{
    BackendConfig, Batch, Buf, CacheBlock, CachePool, Error, Footprint, Op, Program, Result, SampledToken, Tile, ensure,
};

/// The variant that every kernel has on every device.
pub const PORTABLE: &str = "portable";
/// The variant of a [fusion](Device::fusions) that runs its ops as one.
pub const FUSED: &str = "fused";

/// An operation on a weight format: the unit of kernel selection.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct KernelKey {
    pub op: &'static str,
    /// Format names, joined by `+` when an op mixes them.
    pub format: String,
}

/// Sets a vision tower's kernels apart from the language model's, before their format.
const TOWER: &str = "tower-";

impl KernelKey {
    pub fn in_tower(self) -> Self {
        Self { format: format!("{TOWER}{}", self.format), ..self }
    }
}

const HOST: KernelKey = KernelKey { op: "host", format: String::new() };

/// One way to run an op.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Candidate {
    pub variant: &'static str,
    /// Why this hardware or this shape rules it out, which is no fault.
    pub unsuited: Option<String>,
}

/// A kernel that spans several ops.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Fusion {
    pub key: KernelKey,
    pub ops: usize,
}

/// The variant to use for each kernel.
#[derive(Debug, Clone, Default)]
pub struct Choices(pub BTreeMap<KernelKey, &'static str>);

impl Choices {
    /// The variant for an op; [`PORTABLE`] if none was chosen.
    pub fn variant(&self, op: &Op) -> &'static str {
        self.0.get(&op.key()).copied().unwrap_or(PORTABLE)
    }

    /// Holds the CPU to this variant in all that it does for a GPU.
    pub fn for_host(variant: &'static str) -> Self {
        Self([(HOST, variant)].into())
    }

    /// `None` leaves the CPU to take its fastest.
    pub fn host_variant(&self) -> Option<&'static str> {
        self.0.get(&HOST).copied()
    }

    /// Those for the ops of the program's vision tower.
    pub fn of_tower(&self) -> Self {
        let own = |key: &KernelKey| Some(KernelKey { op: key.op, format: key.format.strip_prefix(TOWER)?.into() });
        Self(self.0.iter().filter_map(|(key, &variant)| Some((own(key)?, variant))).collect())
    }

    /// Whether a [fusion](Device::fusions) was chosen.
    pub fn fuses(&self, fusion: &KernelKey) -> bool {
        self.0.get(fusion) == Some(&FUSED)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeviceInfo {
    /// As `--device` spells it: `cpu`, `cuda:0`.
    pub id: String,
    /// The first part of its kernels' names: `cpu`, `cuda`.
    pub family: &'static str,
    pub name: String,
    /// Device memory that was free on opening, plus what opening took. `None` for a device that computes in host
    /// memory.
    pub memory: Option<u64>,
    /// That memory is taken from the host's RAM, as on a DGX Spark.
    pub is_unified: bool,
}

/// Bytes a second.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Bandwidths {
    /// The device reading its own memory.
    pub memory: f64,
    /// Copies from the host, for a device with memory of its own.
    pub pcie: Option<f64>,
}

/// One kernel's part of a step.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct KernelTime {
    pub name: String,
    pub nanoseconds: u64,
}

/// Called with bytes loaded and bytes in all.
pub type Progress<'a> = &'a (dyn Fn(u64, u64) + Sync);

/// An opened device. It may load many programs, as kernel selection does.
pub trait Device: Send {
    fn info(&self) -> DeviceInfo;

    /// Ways to run the op, fastest first and [`PORTABLE`] last.
    fn candidates(&self, op: &Op) -> Vec<Candidate>;

    /// The kernels that can run the leading ones of these neighbouring ops as one, given their variants, longest first.
    /// Going through a program, the device takes the first of them that is chosen too.
    fn fusions(&self, _ops: &[Op], _choices: &Choices) -> Vec<Fusion> {
        Vec::new()
    }

    /// Names the code that loading a program would compile, where that depends on its shapes: one name for each
    /// specialization of a kernel.
    fn compiled_forms(&self, _program: &Program, _config: &BackendConfig, _choices: &Choices) -> BTreeSet<String> {
        BTreeSet::new()
    }

    /// What [`Device::load`] would take. It is cheap, and never shrinks as a figure of the config grows.
    fn footprint(&self, program: &Program, config: &BackendConfig) -> Footprint;

    /// Measures how fast weights can be read, in some tens of milliseconds and with little memory. No step may be in
    /// flight. `None` if the device cannot say.
    fn bandwidths(&self) -> Option<Bandwidths> {
        None
    }

    /// Names all that its kernels' speed depends on: the hardware, its driver and the kernels' version. `None` if its
    /// candidates are not to be timed.
    fn identity(&self) -> Option<String> {
        None
    }

    /// Whether a fault has left the device useless to this process, so that only a new process can go on. No step may
    /// be in flight.
    fn is_lost(&self) -> bool {
        false
    }

    fn load(
        &self,
        program: Arc<Program>,
        config: &BackendConfig,
        choices: &Choices,
        progress: Progress<'_>,
    ) -> Result<Box<dyn Backend>>;
}

/// Running totals since loading.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Stats {
    /// Experts that a layer needed and found on the device.
    pub expert_hits: u64,
    /// Experts copied to the device while serving.
    pub expert_fetches: u64,
    /// Experts that the CPU computed for a GPU.
    pub expert_cpu_runs: u64,
    pub fetched_bytes: u64,
    pub cpu_bytes: u64,
    /// Of the tiered experts that were read from their files.
    pub disk_read_bytes: u64,
}

fn no_block_copies() -> Error {
    Error::Invalid("this back end cannot copy its pages and state slots".into())
}

/// A loaded program.
pub trait Backend: Send {
    /// Starts a step. At most two may be in flight; they run in order.
    fn launch(&mut self, batch: &Batch) -> Result<()>;

    /// Waits for the oldest step in flight and returns one answer per sample request.
    fn collect(&mut self) -> Result<Vec<SampledToken>>;

    /// Whether `launch` returns before the step is done, so that launching ahead gains time.
    fn runs_ahead(&self) -> bool {
        false
    }

    /// Sets the leading rows of a buffer for the next step. No step may be in flight.
    fn write(&mut self, buf: Buf, values: &[f32]) -> Result<()>;

    /// The leading rows of a buffer after the last step. No step may be in flight.
    fn read(&mut self, buf: Buf, rows: usize) -> Result<Vec<f32>>;

    /// Takes a tile through the next passes of the program's [tower](Program::tower): as many as last no longer than a
    /// step of prefill. Steps may be in flight.
    fn encode(&mut self, _tile: &mut Tile) -> Result<()> {
        Err(Error::Invalid("this device runs no vision tower".into()))
    }

    fn stats(&self) -> Stats {
        Stats::default()
    }

    /// Gives the first `count` of the elastic KV pages memory for the steps launched from now on, and the rest of it
    /// back to the expert cache. At first none has any. If this fails, nothing has changed.
    fn set_elastic_pages(&mut self, count: usize) -> Result<()> {
        ensure!(count == 0, "this device has no expert cache to take elastic KV pages from");
        Ok(())
    }

    /// The size of a pool's blocks, as they are saved.
    fn block_bytes(&mut self, _pool: CachePool) -> Result<usize> {
        Err(no_block_copies())
    }

    /// Starts to copy blocks out, as the steps launched so far leave them.
    fn save_blocks(&mut self, _blocks: &[CacheBlock]) -> Result<()> {
        Err(no_block_copies())
    }

    /// The next of those copies, in order: all if it is to `wait`, and otherwise those that have ended.
    fn take_saved(&mut self, _wait: bool) -> Result<Vec<Vec<u8>>> {
        Err(no_block_copies())
    }

    /// Gives blocks bytes that were saved from their pools, for the steps launched from now on.
    fn restore_blocks(&mut self, _blocks: &[(CacheBlock, &[u8])]) -> Result<()> {
        Err(no_block_copies())
    }

    /// For each layer with routed experts, which of them are in device memory. This is `Some` about once a second while
    /// steps run, on a device with memory of its own.
    fn take_residency(&mut self) -> Option<Vec<Vec<bool>>> {
        None
    }

    /// Turns the timing of kernels on or off. While it is on, steps do not run ahead. No step may be in flight.
    fn set_profiling(&mut self, _on: bool) {}

    /// One entry for each launch of the step last collected, while profiling. The times add up to the step's.
    fn kernel_times(&self) -> Vec<KernelTime> {
        Vec::new()
    }

    /// What did not go as planned while loading but still works, such as pinning that was refused.
    fn warnings(&self) -> Vec<String> {
        Vec::new()
    }
}
