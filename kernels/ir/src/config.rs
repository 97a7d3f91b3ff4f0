//! A back end's cache and batch configuration, and the memory that it takes.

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
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BackendConfig {
    /// Rows in a batch: the token budget of chunked prefill.
    pub max_num_batched_tokens: usize,
    /// Sequences in a batch, and last-token slots.
    pub sequences: usize,
    pub state_slots: usize,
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
    /// Pages that always have memory.
    pub fn fixed_pages(&self) -> usize {
        self.pages.saturating_sub(self.elastic_pages)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Device,
    Host,
    /// Read from the checkpoint while serving, and so counted against no memory.
    Disk,
}

/// One line of a memory plan.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Use {
    pub name: &'static str,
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
