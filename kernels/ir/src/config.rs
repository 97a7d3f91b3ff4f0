//! A back end's cache and batch configuration, and the memory that it takes.

use crate::PAGE_TOKENS;

/// Where routed experts run. These are settings of one mechanism; a CPU device ignores them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Strategy {
    /// Every expert is in device memory, and none in host memory.
    Resident,
    /// A miss is fetched into the cache. Only one that cannot be (it is unpinned, or no slot is free) goes to the CPU.
    Offload,
    /// Misses are split between PCIe and the CPU by their measured rates.
    Hybrid,
    /// There is no cache, and the CPU computes every expert of a decode step.
    Cpu,
}

impl Strategy {
    pub fn name(self) -> &'static str {
        match self {
            Self::Resident => "resident",
            Self::Offload => "offload",
            Self::Hybrid => "hybrid",
            Self::Cpu => "cpu",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ExpertSettings {
    pub strategy: Strategy,
    /// Experts cached on the device, over all layers, for `Offload` and `Hybrid`.
    pub cache_slots: usize,
    /// Bytes of host memory that may be pinned.
    pub pin_limit: Option<u64>,
    /// Bytes of host memory that cache the [tiered](crate::Placement::Tiered) experts. A CPU device heeds this too.
    pub ram_bytes: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BackendConfig {
    /// Rows in a batch: the token budget of chunked prefill.
    pub max_num_batched_tokens: usize,
    /// The last this many of those rows are elastic: a step that has any may borrow the memory for its activations from
    /// the expert cache. A back end that cannot lend as much gives them memory of their own.
    pub elastic_tokens: usize,
    /// Sequences in a batch, and last-token slots.
    pub sequences: usize,
    /// Each holds a recurrent state, and a window of each sliding-window cache group.
    pub state_slots: usize,
    /// Of the full-attention cache group. [`Self::group_pages`] gives those of the others.
    pub pages: usize,
    /// The last this many of `pages` are elastic, and have memory only while the expert cache gives it up: see
    /// [`Backend::set_elastic_pages`](crate::Backend::set_elastic_pages).
    pub elastic_pages: usize,
    pub experts: ExpertSettings,
    /// A token's arithmetic must depend on nothing but its sequence's tokens: not on the batch, on how the sequence is
    /// cut into steps, or on where its experts are.
    pub deterministic: bool,
    /// Threads that compute on the CPU; `None` lets the back end choose.
    pub cpu_threads: Option<usize>,
}

impl BackendConfig {
    /// Rows that always have memory.
    pub fn fixed_tokens(&self) -> usize {
        self.max_num_batched_tokens.saturating_sub(self.elastic_tokens)
    }

    /// Pages that always have memory.
    pub fn fixed_pages(&self) -> usize {
        self.pages.saturating_sub(self.elastic_pages)
    }

    /// The pages of the cache group with this window. A sliding window's pool has, for each state slot, a window and
    /// the page being written, and beside those the pages of one step's rows. None of them is elastic.
    pub fn group_pages(&self, window: Option<usize>) -> usize {
        let Some(window) = window else { return self.pages };
        let windows = self.state_slots.max(self.sequences).saturating_mul(pages_behind(window) + 1);
        self.pages.min(windows.saturating_add(self.max_num_batched_tokens.div_ceil(PAGE_TOKENS)))
    }
}

/// How many pages before its own a token with this window may read.
pub fn pages_behind(window: usize) -> usize {
    window.div_ceil(PAGE_TOKENS)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Device,
    Host,
    /// Read from the checkpoint while serving, and so counted against no memory.
    Disk,
}

/// What a line of a memory plan is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum UseKind {
    Weights,
    DenseWeights,
    PinnedWeights,
    Embedding,
    NgramTable,
    /// On a device, the expert cache.
    Experts,
    ResidentExperts,
    ExpertStaging,
    /// Of all cache groups.
    KvCache,
    RecurrentState,
    /// Evicted pages and snapshots, in host memory.
    PrefixCache,
    Activations,
    KernelScratch,
    Tables,
    VisionTower,
    TransferBuffers,
    Driver,
}

impl UseKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Weights => "weights",
            Self::DenseWeights => "dense weights",
            Self::PinnedWeights => "pinned weights",
            Self::Embedding => "embedding",
            Self::NgramTable => "n-gram table",
            Self::Experts => "experts",
            Self::ResidentExperts => "resident experts",
            Self::ExpertStaging => "expert staging",
            Self::KvCache => "KV cache",
            Self::RecurrentState => "recurrent state",
            Self::PrefixCache => "prefix cache",
            Self::Activations => "activations",
            Self::KernelScratch => "kernel scratch",
            Self::VisionTower => "vision tower",
            Self::Tables => "tables",
            Self::TransferBuffers => "transfer buffers",
            Self::Driver => "driver",
        }
    }
}

/// One line of a memory plan.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Use {
    pub kind: UseKind,
    pub place: Place,
    pub bytes: u64,
}

/// All the memory that a program would take with some [`BackendConfig`].
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Footprint(pub Vec<Use>);

impl Footprint {
    pub fn total(&self, place: Place) -> u64 {
        self.0.iter().filter(|line| line.place == place).map(|line| line.bytes).sum()
    }
}
