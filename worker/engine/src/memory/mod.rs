//! The memory planner: turns the flags into a [`BackendConfig`] that fits. Flags are honoured or refused; the rest is
//! sized.

mod display;
pub mod host;
mod overrides;
#[cfg(any(windows, test))]
mod page_file;
pub mod placement;
pub mod prefix_cache;
pub mod sharing;
#[cfg(test)]
mod tests;

use spillway_ir::{
    BackendConfig, Error, ExpertSettings, Footprint, PAGE_TOKENS, Place, Result, Strategy, Use, UseKind,
};

use crate::MemoryConfig;
pub use display::{capacity, size};
pub use overrides::Overrides;

pub const DEFAULT_MEMORY_RATIO: f64 = 0.9;
const MIN_KV_TOKENS: usize = 1024;
/// The context that a coding agent needs.
pub const AGENT_CONTEXT: usize = 65_536;
/// State slots that no request runs in hold snapshots, of prefixes and before drafts. This many slots serve two agents,
/// and this many more stay free of requests when all run.
const STATE_SLOTS: usize = 12;
const SPARE_STATE_SLOTS: usize = 4;
/// An expert cache smaller than this many pages gives no elastic pages, as rounding could leave it short.
const MIN_ELASTIC_CACHE: u64 = 128;
/// A step of this many tokens keeps a GPU busy. A longer one pays only by streaming experts less often.
const GPU_STEP_TOKENS: usize = 8192;
const ELASTIC_STEP_TOKENS: usize = 16_384;
/// Where a longer step can borrow from the expert cache, memory for more tokens than this serves better as cache.
const FIXED_STEP_TOKENS: usize = 2048;

/// What a plan is made for.
pub struct Facts<'a> {
    pub footprint: &'a dyn Fn(&BackendConfig) -> Footprint,
    /// Free bytes on a device with memory of its own.
    pub device_memory: Option<u64>,
    /// Those bytes come out of `host_memory`.
    pub is_unified: bool,
    pub host_memory: Option<u64>,
    /// The cgroup's limit, where that is what leaves only `host_memory`.
    pub host_limit: Option<u64>,
    /// `--ram-limit`, where that is what does.
    pub ram_limit: Option<u64>,
    /// Experts will take all the host memory that the plan leaves.
    pub has_tiered_experts: bool,
    /// The most that device and host memory may take together.
    pub commit_left: Option<u64>,
    pub max_context: usize,
    /// Routed experts over all layers, and the bytes of the largest.
    pub experts: usize,
    pub expert_bytes: u64,
}

impl Facts<'_> {
    fn free_on_device(&self) -> Option<u64> {
        self.device_memory.map(|own| own.min(self.host_memory.filter(|_| self.is_unified).unwrap_or(own)))
    }

    /// The lines of a footprint that count against the memory of a place.
    fn lines_in<'a>(&self, footprint: &'a Footprint, place: Place) -> impl Iterator<Item = &'a Use> {
        let is_shared = self.is_unified && place == Place::Host;
        footprint.0.iter().filter(move |line| line.place == place || is_shared && line.place == Place::Device)
    }

    fn bytes_in(&self, footprint: &Footprint, place: Place) -> u64 {
        self.lines_in(footprint, place).map(|line| line.bytes).sum()
    }

    /// The commit charge of a footprint and what is left for it, if that is too little.
    fn overcommit(&self, footprint: &Footprint) -> Option<(u64, u64)> {
        let charge = footprint.total(Place::Device) + footprint.total(Place::Host);
        self.commit_left.filter(|&left| charge > left).map(|left| (charge, left))
    }
}

#[derive(Debug, Clone)]
pub struct Plan {
    pub backend_config: BackendConfig,
    /// The most prompt tokens in a step.
    pub prefill_tokens: usize,
    /// The longest prompt plus output.
    pub context: usize,
    pub footprint: Footprint,
    /// Bytes of host memory for evicted prefixes.
    pub prefix_cache_ram: u64,
    /// Flags that have no effect here, or less than they ask for.
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy)]
enum Figure {
    /// Those with memory of their own, and all of them.
    StepTokens,
    ElasticStepTokens,
    Sequences,
    StateSlots,
    KvTokens,
    CacheSlots,
}

pub fn plan(flags: &MemoryConfig, facts: &Facts<'_>) -> Result<Plan> {
    let mut plan = plan_from(flags, facts, MIN_KV_TOKENS)?;
    let Some(asked) = flags.max_model_len else { return Ok(plan) };
    // The usual plan may reach that context with elastic pages, which leaves the experts more room.
    if plan.context < facts.max_context && flags.num_tokens.is_none() {
        plan = plan_from(flags, facts, asked)?;
    }
    if plan.context < asked {
        let limit = if plan.context < facts.max_context { "--num-tokens" } else { "the model" };
        let allowed = format!("{limit} allows only {} tokens", plan.context);
        if !flags.max_model_len_is_ceiling {
            let remedy = "lower --max-model-len, or leave it out for the longest that fits";
            return Err(Error::unavailable(format!("--max-model-len is {asked}, but {allowed}"), remedy));
        }
        plan.warnings.push(format!("--max-seq-len-override is {asked}, but {allowed}"));
    }
    Ok(plan)
}

/// Unless a flag sizes the KV cache, it has memory of its own for at least `kv_tokens`, or the whole context.
fn plan_from(flags: &MemoryConfig, facts: &Facts<'_>, kv_tokens: usize) -> Result<Plan> {
    let on_gpu = facts.device_memory.is_some();
    let slots_in_bytes = flags.moe_cache_mem.map(|bytes| (bytes / facts.expert_bytes.max(1)) as usize);
    let slots_as_share = flags.moe_cache_rate.map(|share| (share * facts.experts as f64).round() as usize);
    let slots = [flags.moe_cache_size, slots_in_bytes, slots_as_share].into_iter().flatten().min();
    let slots = slots.map(|slots| slots.min(facts.experts));
    let start = |strategy| Sizer::least(flags, facts, strategy, slots, kv_tokens);
    let strategy = match (flags.moe_strategy, slots) {
        _ if !on_gpu || facts.experts == 0 => Strategy::Resident,
        (None | Some(Strategy::Offload | Strategy::Hybrid), Some(0)) => Strategy::Cpu,
        (Some(strategy), _) => strategy,
        (None, Some(slots)) if slots == facts.experts => Strategy::Resident,
        (None, Some(_)) => Strategy::Hybrid,
        (None, None) => {
            let comfortable = start(Strategy::Resident).is_ok_and(|mut sizer| {
                sizer.grow_to_basics() && sizer.grow(Figure::KvTokens, facts.max_context.min(AGENT_CONTEXT), u64::MAX)
            });
            // A cramped resident model still beats one whose experts do not fit in host memory, or lie there twice.
            let only_way = start(Strategy::Resident).is_ok() && (facts.is_unified || start(Strategy::Hybrid).is_err());
            if comfortable || only_way { Strategy::Resident } else { Strategy::Hybrid }
        }
    };
    // The CPU's sums differ from the GPU's in the last bits.
    let strategy = if flags.deterministic && strategy == Strategy::Hybrid { Strategy::Offload } else { strategy };
    let mut sizer = start(strategy)?;
    sizer.grow_to_basics();
    if on_gpu {
        sizer.fill_gpu();
    } else {
        sizer.fill_host();
    }

    let backend_config = sizer.backend_config;
    let context = flags.num_tokens.unwrap_or(backend_config.pages * PAGE_TOKENS).min(facts.max_context);
    let shares = matches!(flags.moe_strategy, Some(Strategy::Hybrid)) || strategy == Strategy::Cpu;
    let idle = [
        (
            on_gpu && flags.deterministic && shares,
            "--deterministic runs every expert on the GPU, whatever the strategy",
        ),
        (!on_gpu && flags.vram_limit.is_some(), "--vram-limit has no effect on the CPU"),
        (!on_gpu && flags.moe_strategy.is_some(), "--moe-strategy has no effect on the CPU"),
        (
            !caches(strategy) && slots.is_some_and(|slots| slots != 0 && (slots < facts.experts || !on_gpu)),
            "the expert cache's size has no effect, as only a GPU's offload and hybrid strategies have one",
        ),
    ];
    Ok(Plan {
        backend_config,
        prefill_tokens: flags.max_prefill_length.unwrap_or(backend_config.max_num_batched_tokens),
        context,
        footprint: (facts.footprint)(&backend_config),
        prefix_cache_ram: 0,
        warnings: idle.into_iter().filter(|&(idle, _)| idle).map(|(_, warning)| warning.into()).collect(),
    })
}

/// The bytes that a plan may take where the device computes, if that is known.
pub fn budget(flags: &MemoryConfig, device_memory: Option<u64>, host_memory: Option<u64>) -> Option<u64> {
    let share = |free: u64| (free as f64 * flags.memory_ratio.unwrap_or(DEFAULT_MEMORY_RATIO)) as u64;
    let on_device = |free| flags.vram_limit.map_or(share(free), |limit| limit.min(free - free / 50));
    device_memory.map(on_device).or(host_memory.map(share))
}

pub fn caches(strategy: Strategy) -> bool {
    matches!(strategy, Strategy::Offload | Strategy::Hybrid)
}

/// A config whose steps have `fixed` tokens with memory of their own, and `tokens` in all if that is more.
fn with_step(config: BackendConfig, fixed: usize, tokens: usize) -> BackendConfig {
    let max_num_batched_tokens = tokens.max(fixed);
    BackendConfig { max_num_batched_tokens, elastic_tokens: max_num_batched_tokens - fixed, ..config }
}

/// A configuration that fits, and goes on fitting as its unset figures grow.
struct Sizer<'a> {
    flags: &'a MemoryConfig,
    facts: &'a Facts<'a>,
    backend_config: BackendConfig,
    sized_cache: bool,
    /// Where the device computes, and the bytes that it may take there.
    place: Place,
    budget: u64,
}

impl<'a> Sizer<'a> {
    /// The smallest configuration that honours the flags.
    fn least(
        flags: &'a MemoryConfig,
        facts: &'a Facts,
        strategy: Strategy,
        slots: Option<usize>,
        kv_tokens: usize,
    ) -> Result<Self> {
        let sequences = flags.max_running_requests.unwrap_or(1);
        let cache_slots = if caches(strategy) { slots.unwrap_or(1) } else { 0 };
        let backend_config = BackendConfig {
            max_num_batched_tokens: flags.max_prefill_length.unwrap_or(64).max(sequences),
            elastic_tokens: 0,
            sequences,
            state_slots: sequences,
            pages: flags.num_tokens.unwrap_or(facts.max_context.min(kv_tokens)).div_ceil(PAGE_TOKENS),
            elastic_pages: 0,
            deterministic: flags.deterministic,
            experts: ExpertSettings { strategy, cache_slots, pin_limit: flags.pin_limit, ram_bytes: 0 },
            cpu_threads: flags.moe_cpu_threads,
        };
        let place = if facts.device_memory.is_some() { Place::Device } else { Place::Host };
        let budget = budget(flags, facts.free_on_device(), facts.host_memory).unwrap_or(u64::MAX);
        let mut sizer =
            Self { flags, facts, backend_config, sized_cache: caches(strategy) && slots.is_none(), place, budget };
        if !sizer.fits(&backend_config, budget) {
            return Err(sizer.refusal());
        }
        // Shares of the spare memory are to be shares of what can really be had.
        if let Some(left) = facts.commit_left.filter(|_| place == Place::Device) {
            sizer.budget = budget.min(left - (facts.footprint)(&backend_config).total(Place::Host));
        }
        Ok(sizer)
    }

    /// What it takes to serve a few clients well. Returns whether all of it fit.
    fn grow_to_basics(&mut self) -> bool {
        let targets = [
            (Figure::KvTokens, self.facts.max_context.min(4096)),
            (Figure::StepTokens, 256),
            (Figure::Sequences, 8),
            (Figure::KvTokens, self.facts.max_context.min(8192)),
        ];
        targets.map(|(figure, target)| self.grow(figure, target, u64::MAX)) == [true; 4]
    }

    /// Prefill, context and sequences each get a share of the spare memory before the expert cache takes the rest.
    fn fill_gpu(&mut self) {
        let spare = self.budget - self.used(&self.backend_config);
        let share = |parts: u64| if self.sized_cache { spare / parts } else { u64::MAX };
        let (large, small, context) = (share(4), share(16), self.facts.max_context);
        let max_tokens = |sequences| context.saturating_mul(sequences).min(1 << 22);
        self.grow(Figure::KvTokens, context.min(AGENT_CONTEXT), small);
        // Elastic tokens cost only tables and sliding windows' pages.
        let is_elastic = self.sized_cache && self.could_lend(spare / 2) && self.could_lend(spare);
        self.grow(Figure::ElasticStepTokens, ELASTIC_STEP_TOKENS, spare / 8);
        self.grow(Figure::StepTokens, if is_elastic { FIXED_STEP_TOKENS } else { GPU_STEP_TOKENS }, large);
        self.grow(Figure::StateSlots, STATE_SLOTS, small);
        if !self.sized_cache {
            self.grow(Figure::KvTokens, context, spare / 4);
        }
        self.grow(Figure::Sequences, 64, small);
        let kept_back = if is_elastic { spare / 32 } else { 0 };
        let for_cache = (self.budget - self.used(&self.backend_config)).saturating_sub(kept_back);
        if self.grow(Figure::CacheSlots, self.facts.experts, for_cache) {
            self.grow(Figure::StepTokens, GPU_STEP_TOKENS, u64::MAX);
            self.grow(Figure::Sequences, 64, u64::MAX);
            self.grow(Figure::StateSlots, self.backend_config.sequences + SPARE_STATE_SLOTS, u64::MAX);
            // For a batch's drafts.
            let left = self.budget - self.used(&self.backend_config);
            self.grow(Figure::StateSlots, 2 * self.backend_config.sequences, left / 4);
            self.grow(Figure::KvTokens, max_tokens(self.backend_config.sequences), u64::MAX);
        }
        if self.sized_cache && self.flags.num_tokens.is_none() {
            self.add_elastic_pages(max_tokens(self.backend_config.sequences));
        }
        self.grow(Figure::ElasticStepTokens, ELASTIC_STEP_TOKENS, u64::MAX);
        if is_elastic {
            self.grow(Figure::CacheSlots, self.facts.experts, u64::MAX);
        }
    }

    /// Whether an expert cache of this size would lend a step all that it needs to keep the GPU busy.
    fn could_lend(&self, cache_bytes: u64) -> bool {
        let cache_slots = ((cache_bytes / self.facts.expert_bytes.max(1)) as usize).min(self.facts.experts);
        let now = self.backend_config;
        let with_cache = BackendConfig { experts: ExpertSettings { cache_slots, ..now.experts }, ..now };
        self.flags.max_prefill_length.is_none()
            && self.borrows(&with_step(with_cache, now.fixed_tokens(), GPU_STEP_TOKENS))
    }

    /// Whether a config's elastic tokens, if it has any, take no activations of their own.
    fn borrows(&self, config: &BackendConfig) -> bool {
        let activations = |config: &BackendConfig| self.bytes_of(config, UseKind::Activations);
        let fixed = config.fixed_tokens();
        config.elastic_tokens == 0 || activations(config) == activations(&with_step(*config, fixed, fixed))
    }

    fn bytes_of(&self, config: &BackendConfig, kind: UseKind) -> u64 {
        let lines = (self.facts.footprint)(config).0.into_iter();
        lines.filter(|line| (line.kind, line.place) == (kind, self.place)).map(|line| line.bytes).sum()
    }

    /// Lets elastic KV pages take memory from the expert cache: up to half of it, or seven eighths for an agent's
    /// context.
    fn add_elastic_pages(&mut self, target: usize) {
        let own = self.backend_config;
        let with_slots = |cache_slots| BackendConfig { experts: ExpertSettings { cache_slots, ..own.experts }, ..own };
        let bare = self.used(&with_slots(0));
        let kv_bytes = |config: &BackendConfig| self.bytes_of(config, UseKind::KvCache);
        // Only the full-attention group has elastic pages.
        let page_bytes @ 1.. = kv_bytes(&own) - kv_bytes(&BackendConfig { elastic_pages: 1, ..own }) else { return };
        let lacking = |tokens: usize| tokens.div_ceil(PAGE_TOKENS).saturating_sub(own.pages);
        // More pages need larger tables, which may cost a few slots.
        let mut candidates = (1..=own.experts.cache_slots).rev().map(with_slots).map_while(|backend_config| {
            let room = Some((self.used(&backend_config) - bare) / page_bytes)
                .filter(|&room| room >= MIN_ELASTIC_CACHE)? as usize;
            let for_agent = lacking(self.facts.max_context.min(AGENT_CONTEXT)).min(room / 8 * 7);
            let elastic_pages = lacking(target).min(room / 2).max(for_agent);
            Some(BackendConfig { pages: own.pages + elastic_pages, elastic_pages, ..backend_config })
        });
        self.backend_config = candidates.find(|backend_config| self.fits(backend_config, self.budget)).unwrap_or(own);
    }

    /// Other programs need host memory too, and a CPU is too slow for a longer context.
    fn fill_host(&mut self) {
        let spare = self.budget - self.used(&self.backend_config);
        self.grow(Figure::StepTokens, 512, spare / 8);
        let spare = if self.facts.has_tiered_experts { spare / 8 } else { spare };
        self.grow(Figure::Sequences, 64, spare / 8);
        self.grow(Figure::StateSlots, STATE_SLOTS.max(self.backend_config.sequences + SPARE_STATE_SLOTS), spare / 16);
        let tokens = self.facts.max_context.saturating_mul(self.backend_config.sequences).min(AGENT_CONTEXT);
        self.grow(Figure::KvTokens, tokens, spare / 2);
    }

    /// Raises a figure that no flag sets toward `target`, for at most `allowance` bytes. False if it stops short.
    fn grow(&mut self, figure: Figure, target: usize, allowance: u64) -> bool {
        let (unset, unit, now) = match figure {
            Figure::StepTokens => (self.flags.max_prefill_length.is_none(), 64, self.backend_config.fixed_tokens()),
            Figure::ElasticStepTokens => {
                let has_lender = self.backend_config.experts.cache_slots > 1;
                let unset = self.flags.max_prefill_length.is_none() && has_lender;
                (unset, 1024, self.backend_config.max_num_batched_tokens)
            }
            Figure::Sequences => (self.flags.max_running_requests.is_none(), 1, self.backend_config.sequences),
            Figure::StateSlots => (true, 1, self.backend_config.state_slots),
            Figure::KvTokens => (self.flags.num_tokens.is_none(), PAGE_TOKENS, self.backend_config.pages * PAGE_TOKENS),
            Figure::CacheSlots => (self.sized_cache, 1, self.backend_config.experts.cache_slots),
        };
        if !unset || now >= target {
            return true;
        }
        let with = |units: usize| {
            let (mut backend_config, value) = (self.backend_config, now.max(units * unit));
            match figure {
                Figure::StepTokens => {
                    backend_config = with_step(backend_config, value, backend_config.max_num_batched_tokens);
                }
                Figure::ElasticStepTokens => {
                    backend_config = with_step(backend_config, backend_config.fixed_tokens(), value);
                }
                Figure::Sequences => backend_config.sequences = value,
                Figure::StateSlots => backend_config.state_slots = value,
                Figure::KvTokens => backend_config.pages = value / PAGE_TOKENS,
                Figure::CacheSlots => backend_config.experts.cache_slots = value,
            }
            let [max_num_batched_tokens, state_slots] =
                [backend_config.max_num_batched_tokens, backend_config.state_slots]
                    .map(|it| it.max(backend_config.sequences));
            BackendConfig { max_num_batched_tokens, state_slots, ..backend_config }
        };
        let budget = self.budget.min(self.used(&self.backend_config).saturating_add(allowance));
        let (mut fitting, mut too_many) = (now / unit, target.div_ceil(unit) + 1);
        while too_many - fitting > 1 {
            let middle = fitting.midpoint(too_many);
            let fits = self.fits(&with(middle), budget)
                && (!matches!(figure, Figure::ElasticStepTokens) || self.borrows(&with(middle)));
            *if fits { &mut fitting } else { &mut too_many } = middle;
        }
        self.backend_config = with(fitting);
        fitting * unit >= target
    }

    fn used(&self, backend_config: &BackendConfig) -> u64 {
        (self.facts.footprint)(backend_config).total(self.place)
    }

    fn fits(&self, backend_config: &BackendConfig, budget: u64) -> bool {
        let footprint = (self.facts.footprint)(backend_config);
        self.has_room(&footprint, budget) && self.facts.overcommit(&footprint).is_none()
    }

    fn has_room(&self, footprint: &Footprint, budget: u64) -> bool {
        footprint.total(self.place) <= budget
            && self.facts.host_memory.is_none_or(|free| self.facts.bytes_in(footprint, Place::Host) <= free)
    }

    fn refusal(&self) -> Error {
        let (flags, footprint) = (self.flags, (self.facts.footprint)(&self.backend_config));
        if let Some((charge, left)) =
            self.facts.overcommit(&footprint).filter(|_| self.has_room(&footprint, self.budget))
        {
            let [charge, left] = [charge, left].map(size);
            let reason =
                format!("the model needs {charge} of device and host memory, but Windows can commit only {left}");
            return Error::unavailable(reason, "enlarge the page file, close other programs, or serve a smaller model");
        }
        let place = if footprint.total(self.place) > self.budget { self.place } else { Place::Host };
        let (memory, free) = match place {
            Place::Device => ("device memory", self.facts.free_on_device().unwrap_or(0)),
            Place::Host | Place::Disk => ("host memory", self.facts.host_memory.unwrap_or(0)),
        };
        let needed = self.facts.bytes_in(&footprint, place);
        let limiter = match flags.vram_limit {
            _ if place != self.place || needed > free => None,
            Some(limit) if place == Place::Device => (needed > limit).then_some("--vram-limit"),
            _ => Some("--memory-ratio"),
        };
        let cgroup = self.facts.host_limit.filter(|_| place == Place::Host);
        let ram_limit = self.facts.ram_limit.filter(|_| place == Place::Host);
        let under = cgroup.map(|limit| format!(" under the cgroup's limit of {}", size(limit))).unwrap_or_default();
        let have = match (ram_limit, limiter) {
            (Some(limit), _) => {
                let left = if place == self.place { self.budget } else { free };
                format!("only {} may be taken, of which the process itself leaves {}", size(limit), size(left))
            }
            (_, Some(flag)) => format!("{flag} allows {} of the {} that is free{under}", size(self.budget), size(free)),
            _ => format!("only {} is free{under}", size(free)),
        };
        let lines = self.facts.lines_in(&footprint, place);
        let parts: Vec<_> = lines.map(|line| format!("{} {}", line.kind.name(), size(line.bytes))).collect();
        let reason = format!("the model needs {} of {memory} ({}), but {have}", size(needed), parts.join(", "));

        let experts = self.backend_config.experts;
        let for_experts = place == Place::Device && self.facts.experts > 0;
        let may_spill = for_experts && experts.strategy == Strategy::Resident;
        let remedies = [
            (for_experts && flags.moe_cache_size.is_some(), "lower --moe-cache-size"),
            (for_experts && flags.moe_cache_mem.is_some(), "lower --moe-cache-mem"),
            (for_experts && flags.moe_cache_rate.is_some(), "lower --moe-cache-rate"),
            (may_spill && flags.moe_strategy.is_some(), "use --moe-strategy hybrid"),
            (place == self.place && flags.num_tokens.is_some(), "lower --num-tokens"),
            (place == self.place && flags.max_model_len.is_some(), "lower --max-model-len"),
            (flags.max_running_requests.is_some(), "lower --max-running-requests"),
            (flags.max_prefill_length.is_some(), "lower --max-prefill-length"),
            (cgroup.is_some(), "raise the container's memory limit"),
        ];
        let limiter = ram_limit.map(|_| "--ram-limit").or(limiter);
        let mut remedies: Vec<String> = remedies.iter().filter(|r| r.0).map(|r| r.1.to_owned()).collect();
        remedies.push(limiter.map_or(format!("free some {memory}"), |flag| format!("raise {flag}")));
        Error::unavailable(reason, format!("{}, or serve a smaller model", remedies.join(", ")))
    }
}
