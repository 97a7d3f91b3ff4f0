//! The structs and constants that the host and the kernels share. Their C declarations are generated from here.

use spillway_ir::{MAX_ADJUSTED_LOGIT, MAX_TOP_LOGPROBS, PAGE_TOKENS};

use crate::compile::shared::{Bf16, Ptr, Shared, shared_structs};

/// Marks an absent index.
pub const NONE: u32 = u32::MAX;
/// The mailbox's flag. The device sets it to posted. The host raises it to staged once it has copied an unpinned expert
/// for the cache, if it was to, and to idle once the results are in.
pub const FLAG_POSTED: u32 = 0;
pub const FLAG_STAGED: u32 = 1;
pub const FLAG_IDLE: u32 = 2;
/// A lane keeps each of a token's experts.
pub const MAX_TOP_K: usize = 32;
/// The limits of a block of `gemv_tma.cu`.
pub const GEMV_MAX_STAGES: usize = 8;
pub const GEMV_MAX_CONSUMERS: usize = 16;
pub const DELTA_CHUNK: usize = 32;
/// The heads in a block of `latent_attention_portable.cu`, and the warps in one of `flash_latent.cu`.
pub const LATENT_HEADS: usize = 8;
pub const LATENT_WARPS: usize = 8;
/// A token, its log-probability, and pairs of the same for the likeliest.
pub const ANSWER_WORDS: usize = 2 + 2 * MAX_TOP_LOGPROBS;
/// The most parts of a row of logits. The sampler has a thread for each.
pub const SAMPLER_PARTS: usize = 1024;
/// Ticks of the cache's clock in which an expert's uses decay to half in its LFU score.
pub const HALF_LIFE: u32 = 1024;
/// The most experts that are fetched ahead for a layer, and the marks that the lookahead leaves on its guesses.
pub const MAX_PREFETCHES: usize = 8;
const GUESSED: u32 = 1;
const PREFETCHED: u32 = 2;

/// Programmatic dependent launch (PDL): what a GEMM needs of the kernel launched just before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pdl {
    /// Its work list.
    WaitFirst,
    /// Only its input, so weights are fetched meanwhile.
    PrefetchWeights,
    /// Nothing.
    Independent,
}

/// What a matmul does with its results.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Store {
    F32,
    Add,
    Bf16,
}

/// The C declarations of everything here.
pub fn header() -> String {
    let constants = [
        ("PAGE_TOKENS", PAGE_TOKENS as u32),
        ("FLAG_POSTED", FLAG_POSTED),
        ("FLAG_STAGED", FLAG_STAGED),
        ("FLAG_IDLE", FLAG_IDLE),
        ("MAX_TOP_K", MAX_TOP_K as u32),
        ("GEMV_MAX_STAGES", GEMV_MAX_STAGES as u32),
        ("GEMV_MAX_CONSUMERS", GEMV_MAX_CONSUMERS as u32),
        ("DELTA_CHUNK", DELTA_CHUNK as u32),
        ("LATENT_HEADS", LATENT_HEADS as u32),
        ("LATENT_WARPS", LATENT_WARPS as u32),
        ("ANSWER_WORDS", ANSWER_WORDS as u32),
        ("SAMPLER_PARTS", SAMPLER_PARTS as u32),
        ("HALF_LIFE", HALF_LIFE),
        ("MAX_PREFETCHES", MAX_PREFETCHES as u32),
        ("GUESSED", GUESSED),
        ("PREFETCHED", PREFETCHED),
        ("PDL_WAIT_FIRST", Pdl::WaitFirst as u32),
        ("PDL_PREFETCH_WEIGHTS", Pdl::PrefetchWeights as u32),
        ("PDL_INDEPENDENT", Pdl::Independent as u32),
        ("STORE_ADD", Store::Add as u32),
        ("STORE_BF16", Store::Bf16 as u32),
    ];
    let constants = constants.map(|(name, value)| format!("constexpr u32 {name} = {value};\n")).concat();
    format!("{constants}constexpr float MAX_ADJUSTED_LOGIT = {MAX_ADJUSTED_LOGIT:e}f;\n{}", declarations())
}

shared_structs! {
    /// One token of a step.
    Row { token: u32, token_slot: u32, position: u32, sequence: u32 }

    /// A position in it plus `row_offset`, wrapping around, is an index into the step's image rows.
    ImageSpan { start: u32, len: u32, columns: u32, merge: u32, rope_lag: u32, row_offset: u32 }

    /// A long sequence, or one row of a short one. Ops with state take the whole of a short one at its first row.
    Sequence {
        /// Addresses of state slots.
        state_from: u64,
        state_to: u64,
        /// For every `snapshot_stride` rows, the slot that keeps the state after them, or 0. Null if none does.
        snapshots: Ptr<u64>,
        images: Ptr<ImageSpan>,
        image_count: u32,
        snapshot_stride: u32,
        first_row: u32,
        /// The sequence's rows from this one on, and before it.
        rows: u32,
        offset: u32,
        position: u32,
        /// Where its page addresses start in the step's table.
        first_page: u32,
        /// Where its records start in the chunked delta rule.
        first_chunk: u32,
        /// Added to a position for RoPE, wrapping around.
        rope_offset: u32,
    }

    /// The kernel leaves the model's own logit in `penalty`.
    LogitAdjustment { id: u32, penalty: f32, bias: f32 }

    SampleRequest {
        seed: u64,
        /// A bit for each id; null allows all.
        allowed: Ptr<u32>,
        adjustments: Ptr<LogitAdjustment>,
        adjustment_count: u32,
        min_p: f32,
        row: u32,
        position: u32,
        temperature: f32,
        top_k: u32,
        top_p: f32,
        forced: u32,
        token_slot: u32,
        top_logprobs: u32,
    }

    /// One problem of a grouped GEMM: a set of weights and the tokens to run through it.
    Work {
        weights: Ptr<u8>,
        /// If set, the weights are first copied from here.
        source: Ptr<u8>,
        scales: Ptr<f32>,
        /// Output rows are `pairs[first..][..count]`, or that range itself if this is null.
        pairs: Ptr<u32>,
        first: u32,
        count: u32,
    }

    /// Where a matrix, its scales and its bias start, in bytes from a work item's `weights` and `scales`. These may
    /// wrap.
    Part { weights: u64, scales: u64, bias: u64 }

    GemmArgs {
        /// One entry for each row of the grid; null for a dense GEMM.
        list: Ptr<Work>,
        dense: Work,
        first: Part,
        second: Part,
        input: Ptr<Bf16>,
        out: Ptr<u8>,
        fetches_ended: Ptr<u64>,
        /// If set, `items` is read from here.
        list_length: Ptr<u32>,
        rows: u32,
        cols: u32,
        out_stride: u32,
        outputs_per_input: u32,
        scale: f32,
        store: u32,
        pdl: u32,
        biased: u32,
        /// The activation; see `activate` in `gemm.cuh`.
        alpha: f32,
        limit: f32,
        shift: f32,
        cubic: f32,
        /// Whether the result of one matrix passes a squared ReLU.
        squared_relu: u32,
        /// For persistent blocks: the work items, and the tokens of each in a dense GEMM.
        items: u32,
        item_tokens: u32,
    }

    /// A stage has the rows of a tile `pitch` bytes apart, by whether they are among its upper or its lower 8.
    TmaGemvArgs { gemm: GemmArgs, stages: u32, stage_bytes: u32, upper_pitch: u32, lower_pitch: u32 }

    EmbedArgs { rows: Ptr<Row>, token_slots: Ptr<u32>, table: Ptr<u8>, scales: Ptr<f32>, out: Ptr<f32>, width: u32, scale: f32 }

    CopyArgs {
        to: Ptr<u8>,
        /// If `to` is null, the address is read from here, and 0 means not to copy.
        to_at: Ptr<u64>,
        /// The mailbox's flag, if the copy must wait for it to say staged.
        flag: Ptr<u32>,
        from: Ptr<u8>,
        bytes: u64,
    }

    /// A (token, expert) pair's weight, and its row in the mailbox if the CPU computes it.
    Routed { weight: f32, cpu_row: u32 }

    Combine {
        routes: Ptr<Routed>,
        results: Ptr<Bf16>,
        cpu_results: Ptr<f32>,
        /// If set, the kernel itself waits for the CPU.
        flag: Ptr<u32>,
        /// If set, it notes here when it had all results.
        combined: Ptr<u64>,
        shared: Ptr<Bf16>,
        shared_gate: Ptr<f32>,
        gate_stride: u32,
        top_k: u32,
        scale: f32,
    }

    NormArgs { combine: Combine, residual: Ptr<f32>, weight: Ptr<f32>, out: Ptr<Bf16>, width: u32, eps: f32 }

    PostNormArgs { input: Ptr<f32>, weight: Ptr<f32>, out: Ptr<f32>, width: u32, adds: u32, eps: f32, scale: f32 }

    CastArgs { input: Ptr<f32>, out: Ptr<Bf16>, width: u32 }

    ImageEmbedArgs { rows: Ptr<Row>, sequences: Ptr<Sequence>, image_rows: Ptr<f32>, out: Ptr<f32>, width: u32, adds: u32 }

    /// For LayerNorm, whose `out` is bf16, and for pooling.
    AffineArgs { input: Ptr<f32>, weight: Ptr<f32>, bias: Ptr<f32>, out: Ptr<u8>, width: u32, patches: u32, eps: f32 }

    GeluArgs { input: Ptr<f32>, terms: Ptr<f32>, out: Ptr<Bf16>, width: u32 }

    AttentionArgs {
        rows: Ptr<Row>,
        sequences: Ptr<Sequence>,
        pages: Ptr<u64>,
        input: Ptr<f32>,
        query_norm: Ptr<f32>,
        key_norm: Ptr<f32>,
        /// If set, the norms span all heads, and each row's factors for its queries and its keys are left here.
        norm_factors: Ptr<f32>,
        frequencies: Ptr<f32>,
        /// M-RoPE's axis for each frequency; null for none.
        axes: Ptr<u8>,
        /// Times log₂ e; null for none.
        sinks: Ptr<f32>,
        queries: Ptr<Bf16>,
        partials: Ptr<f32>,
        /// If set, the op is sparse, and a launch takes the rows from `first_row` on. For each, these are the addresses
        /// of the first key of up to `budget` + 1 groups of `group` tokens, or of each page of a longer group.
        chosen: Ptr<u64>,
        out: Ptr<Bf16>,
        page_offset: u64,
        input_width: u32,
        heads: u32,
        kv_heads: u32,
        /// Of a value in the KV cache.
        cached_bytes: u32,
        head_dim: u32,
        gated: u32,
        /// In a row of the input: from one query head or its gates to the next, and where the first of each kind starts.
        query_stride: u32,
        gate_start: u32,
        key_start: u32,
        value_start: u32,
        normalizes_values: u32,
        temperature_period: u32,
        /// 0 for no temperature.
        temperature_beta: f32,
        rotated_pairs: u32,
        splits: u32,
        decode_rows: u32,
        /// At most 2³¹, which stands for none.
        window: u32,
        drafts: u32,
        bidirectional: u32,
        first_row: u32,
        group: u32,
        budget: u32,
        /// 1 if each key head has its own groups.
        by_head: u32,
        eps: f32,
        rotary_scale: f32,
        /// Includes log₂ e.
        scale: f32,
    }

    IndexArgs {
        attention: AttentionArgs,
        query_norm: Ptr<f32>,
        key_norm: Ptr<f32>,
        queries: Ptr<f32>,
        /// `max_groups` for each choice of the launch's `count` rows.
        scores: Ptr<f32>,
        page_offset: u64,
        heads: u32,
        dim: u32,
        max_groups: u32,
        count: u32,
    }

    /// In `attention`, the head is the latent, `input` the queries, and `queries` their rotary parts once turned.
    LatentArgs {
        attention: AttentionArgs,
        absorbed: Ptr<Bf16>,
        latents: Ptr<f32>,
        /// Null for dense attention.
        selection: Ptr<f32>,
        interleaved: u32,
        /// Whether a launch takes the rows from `first_row` on, each alone, and not entries of the table of sequences.
        by_row: u32,
    }

    TokenIndexArgs {
        attention: AttentionArgs,
        keys: Ptr<f32>,
        bias: Ptr<f32>,
        /// `max_tokens` for each of the launch's `count` rows.
        scores: Ptr<u32>,
        chosen: Ptr<f32>,
        max_tokens: u32,
        interleaved: u32,
        count: u32,
    }

    HeadListArgs {
        input: Ptr<u8>,
        /// Null if the GEMM reads the input itself.
        copy: Ptr<Bf16>,
        weights: Ptr<u8>,
        scales: Ptr<f32>,
        list: Ptr<Work>,
        pairs: Ptr<u32>,
        head_bytes: u64,
        head_scales: u32,
        heads: u32,
        stride: u32,
        cols: u32,
        is_f32: u32,
        item_tokens: u32,
    }

    HyperStreamArgs {
        streams: Ptr<f32>,
        /// If set, it joins the streams: by `gates`, or in their place if that is null.
        result: Ptr<f32>,
        gates: Ptr<f32>,
        norm: Ptr<f32>,
        normed: Ptr<Bf16>,
        width: u32,
        eps: f32,
    }

    HyperPreArgs {
        from: HyperStreamArgs,
        down: Ptr<u8>,
        down_scales: Ptr<f32>,
        up: Ptr<u8>,
        up_scales: Ptr<f32>,
        /// The gates' weights; null, like `gates`, if there are none.
        inject: Ptr<f32>,
        /// The first matmul and the gates' matmuls, whole or by slice.
        records: Ptr<f32>,
        low: Ptr<Bf16>,
        logits: Ptr<Bf16>,
        gates: Ptr<f32>,
        out: Ptr<Bf16>,
        tokens: u32,
        rank: u32,
        /// Columns in a slice.
        slice: u32,
    }

    NgramHead { first: u32, rows: u32 }

    NgramArgs {
        rows: Ptr<Row>,
        sequences: Ptr<Sequence>,
        token_slots: Ptr<u32>,
        multipliers: Ptr<u64>,
        heads: Ptr<NgramHead>,
        hashes: Ptr<u64>,
        table: Ptr<u8>,
        scales: Ptr<f32>,
        out: Ptr<Bf16>,
        state_offset: u64,
        tokens: u32,
        depth: u32,
        boundary: u32,
        width: u32,
    }

    NgramGateArgs {
        rows: Ptr<Row>,
        sequences: Ptr<Sequence>,
        input: Ptr<f32>,
        key_norm: Ptr<f32>,
        query_norm: Ptr<f32>,
        conv_norm: Ptr<f32>,
        conv: Ptr<f32>,
        normed: Ptr<f32>,
        streams: Ptr<f32>,
        state_offset: u64,
        width: u32,
        channels: u32,
        dilation: u32,
        eps: f32,
    }

    DeltaArgs {
        sequences: Ptr<Sequence>,
        input: Ptr<f32>,
        conv: Ptr<f32>,
        decay: Ptr<f32>,
        dt_bias: Ptr<f32>,
        norm: Ptr<f32>,
        key_records: Ptr<u8>,
        value_records: Ptr<u8>,
        out: Ptr<Bf16>,
        state_offset: u64,
        input_width: u32,
        key_heads: u32,
        value_heads: u32,
        key_dim: u32,
        value_dim: u32,
        taps: u32,
        interleaved: u32,
        sigmoid_gate: u32,
        eps: f32,
    }

    MambaArgs {
        rows: Ptr<Row>,
        sequences: Ptr<Sequence>,
        input: Ptr<f32>,
        conv: Ptr<f32>,
        conv_bias: Ptr<f32>,
        decay: Ptr<f32>,
        dt_bias: Ptr<f32>,
        skip: Ptr<f32>,
        norm: Ptr<f32>,
        /// Each row's channels after the convolution, and its results before the gate.
        mixed: Ptr<f32>,
        results: Ptr<f32>,
        out: Ptr<Bf16>,
        state_offset: u64,
        heads: u32,
        head_dim: u32,
        groups: u32,
        state_dim: u32,
        taps: u32,
        eps: f32,
    }

    RouteArgs {
        scores: Ptr<f32>,
        routes: Ptr<Routed>,
        /// `[expert][tokens]`: the pairs that each expert was given.
        pairs: Ptr<u32>,
        counts: Ptr<u32>,
        /// Null if experts are chosen by their logits.
        selection_bias: Ptr<f32>,
        /// Null if all are 1.
        expert_scales: Ptr<f32>,
        score_stride: u32,
        tokens: u32,
        experts: u32,
        top_k: u32,
        normalize: u32,
        is_sigmoid: u32,
        /// 0 unless the choice is limited to the best `kept_groups`.
        groups: u32,
        kept_groups: u32,
        scale: f32,
    }

    ReportArgs { counts: Ptr<u32>, host_counts: Ptr<u32>, experts: u32 }

    /// Host memory through which the device gives the CPU work.
    Mailbox {
        flag: Ptr<u32>,
        /// The layer, the number of tasks, whether to stage the first one's expert, and whether the host planned it.
        job: Ptr<u32>,
        /// Each task's expert and number of rows.
        tasks: Ptr<u32>,
        /// Which of `inputs` each row reads.
        input_rows: Ptr<u32>,
        inputs: Ptr<Bf16>,
        outputs: Ptr<f32>,
        staged: Ptr<u8>,
    }

    PostArgs {
        mailbox: Mailbox,
        /// Each row's place in `pairs`.
        places: Ptr<u32>,
        pairs: Ptr<u32>,
        routes: Ptr<Routed>,
        input: Ptr<Bf16>,
        posted: Ptr<u32>,
        tokens: u32,
        width: u32,
        top_k: u32,
    }

    /// The expert cache's tables. Experts are numbered across layers, and the number after the last owns empty slots.
    Cache {
        slot_of: Ptr<u32>,
        /// Each expert's address in pinned host memory, or 0.
        sources: Ptr<u64>,
        addresses: Ptr<u64>,
        owners: Ptr<u32>,
        /// For each expert, cached or not; see `eviction.cuh`.
        lfu_score: Ptr<u32>,
        /// The host may have no copy of an expert that has no source, so such a one is evicted last.
        is_exclusive: u32,
    }

    /// A class has the slots from `class_first` to `end`, and those before `first` hold elastic KV pages. The search
    /// for a slot to evict starts `hand` after `first`.
    EvictionWindow { hand: u32, first: u32, end: u32, class_first: u32 }

    ElasticArgs { cache: Cache, windows: Ptr<EvictionWindow>, taken_at: Ptr<u32>, classes: u32, no_owner: u32, pages: u32 }

    /// What the host tells the planner with each step. Times are nanoseconds, as last observed.
    Costs {
        /// The time of the device's share of a layer, if it fetches: a constant, and a rate for fetched and cached bytes.
        fetch_start: f32,
        fetch_byte: f32,
        hit_byte: f32,
        /// That of the CPU's: a constant, and a rate for an expert's first token and for each further one.
        cpu_start: f32,
        cpu_byte: f32,
        cpu_extra_byte: f32,
        /// The least share of misses that enters the cache.
        fill_share: f32,
        /// The cache's clock.
        now: u32,
    }

    /// Wrapping sums over timed jobs, for a least-squares fit of the nanoseconds `t` to two sizes `x` and `y` in KiB.
    Moments { jobs: u64, x: u64, y: u64, xx: u64, xy: u64, yy: u64, t: u64, xt: u64, yt: u64 }

    /// The jobs that are timed are the layers that fetch, and their sizes are of fetched and of cached experts.
    Totals { hits: u64, fetches: u64, fetched_bytes: u64, timed: Moments }

    /// What `expert_prefetch_plan.cu` goes by. Times are nanoseconds.
    PrefetchState {
        /// When the last layer that was planned should have its results, and PCIe be free of its fetches.
        layer_ends: u64,
        pcie_free: u64,
        /// When the prefetch for the next layer should begin.
        copy_began: u64,
        /// When a layer was last combined.
        combined: u64,
        /// How long that prefetch should take, or 0.
        copy_time: f32,
        /// Moving averages: the time from a combine to the next plan, and the share of guesses that were wrong.
        between_layers: f32,
        wrong_share: f32,
    }

    /// The copy starts no sooner than the time `after`, and ends at the first expert whose source is null.
    PrefetchedExpert { slot: Ptr<u8>, source: Ptr<u8>, after: u64 }

    PrefetchCopyArgs { list: Ptr<PrefetchedExpert>, bytes: u64 }

    PlanState {
        totals: Totals,
        prefetch: PrefetchState,
        /// When the last layer that fetched had computed those experts.
        fetches_ended: u64,
        /// The slot that the staged expert goes to, or 0.
        fill: u64,
        fetches_began: u64,
        fetched_kib: u32,
        hit_kib: u32,
        /// Fills that the misses of pinned experts have earned, and those of unpinned ones.
        pinned_credit: f32,
        unpinned_credit: f32,
    }

    PlanArgs {
        route: RouteArgs,
        cache: Cache,
        mailbox: Mailbox,
        state: Ptr<PlanState>,
        costs: Ptr<Costs>,
        window: Ptr<EvictionWindow>,
        list: Ptr<Work>,
        scales: Ptr<f32>,
        input: Ptr<Bf16>,
        /// For each of the layer's experts, the lookahead's mark or 0. The plan clears them.
        guesses: Ptr<u32>,
        scales_per_expert: u32,
        list_length: u32,
        /// The most tokens in an entry of the list.
        item_tokens: u32,
        layer: u32,
        first_expert: u32,
        width: u32,
        hybrid: u32,
        /// Whether there are experts outside the cache.
        evicts: u32,
        /// Whether the flag must have reached the host before the kernel ends.
        flush_flag: u32,
        expert_bytes: f32,
    }

    /// The layer before, whose experts are running, has those from `running_first` to the plan's first.
    PrefetchPlanArgs { plan: PlanArgs, list: Ptr<PrefetchedExpert>, running_first: u32 }

    WorkListArgs {
        counts: Ptr<u32>,
        pairs: Ptr<u32>,
        /// From the layer's first expert on.
        slot_of: Ptr<u32>,
        addresses: Ptr<u64>,
        scales: Ptr<f32>,
        state: Ptr<PlanState>,
        list: Ptr<Work>,
        length: Ptr<u32>,
        experts: u32,
        scales_per_expert: u32,
        item_tokens: u32,
        tokens: u32,
    }

    TokenShiftArgs {
        rows: Ptr<Row>,
        sequences: Ptr<Sequence>,
        /// In bf16 if `is_bf16`, else in f32.
        input: Ptr<u8>,
        out: Ptr<f32>,
        state_offset: u64,
        width: u32,
        is_bf16: u32,
    }

    GatherArgs { sample_requests: Ptr<SampleRequest>, input: Ptr<Bf16>, out: Ptr<Bf16>, width: u32 }

    SoftcapArgs { logits: Ptr<f32>, width: u32, cap: f32 }

    /// One part of a row of logits.
    Summary {
        /// The best unfiltered sample.
        best: u64,
        /// Of the model's own logits. The mass is relative to the largest.
        largest: f32,
        mass: f32,
        largest_unpadded: f32,
        /// Of those that the logits processors leave.
        largest_processed: f32,
        tempered_mass: f32,
    }

    SampleArgs {
        sample_requests: Ptr<SampleRequest>,
        logits: Ptr<f32>,
        summaries: Ptr<Summary>,
        answers: Ptr<u32>,
        token_slots: Ptr<u32>,
        width: u32,
        vocabulary: u32,
        parts: u32,
        part_length: u32,
    }
}
