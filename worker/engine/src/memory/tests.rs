//! The memory planner, on the footprint of a large MoE model.

use proptest::option;
use proptest::prelude::{Just, prop_assert, prop_assert_eq, prop_oneof, proptest};
use proptest::strategy::Strategy as _;

use super::*;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const EXPERTS: usize = 10_240;

/// About what Qwen3.6-35B-A3B-FP8 takes on a GPU, or on a CPU if `device` is the host.
fn footprint(backend_config: &BackendConfig, device: Place) -> Footprint {
    let resident = backend_config.experts.strategy == Strategy::Resident;
    let (slots, token_bytes) = (backend_config.experts.cache_slots, 160 * 1024);
    let unlent =
        (3 * MIB * slots as u64).saturating_sub(20 * 1024 * (PAGE_TOKENS * backend_config.elastic_pages) as u64);
    let max_loan = unlent.min(3 * MIB * slots.min(EXPERTS - slots) as u64 / 2);
    let borrows = token_bytes * backend_config.max_num_batched_tokens as u64 <= max_loan;
    let tokens = if borrows { backend_config.fixed_tokens() } else { backend_config.max_num_batched_tokens };
    let lines = [
        (UseKind::Weights, device, 4 * GIB),
        (UseKind::Experts, if resident { device } else { Place::Host }, 3 * MIB * EXPERTS as u64),
        (UseKind::Experts, device, 3 * MIB * backend_config.experts.cache_slots as u64),
        (UseKind::KvCache, device, 20 * 1024 * (PAGE_TOKENS * backend_config.fixed_pages()) as u64),
        (UseKind::RecurrentState, device, 62 * MIB * backend_config.state_slots as u64),
        (UseKind::Activations, device, token_bytes * tokens as u64),
    ];
    Footprint(lines.map(|(kind, place, bytes)| Use { kind, place, bytes }).into())
}

fn plan_on(device_memory: Option<u64>, host_memory: u64, flags: MemoryConfig) -> Result<Plan> {
    plan_under(None, device_memory, host_memory, flags)
}

fn plan_under(limit: Option<u64>, device_memory: Option<u64>, host_memory: u64, flags: MemoryConfig) -> Result<Plan> {
    let device = if device_memory.is_some() { Place::Device } else { Place::Host };
    let facts = Facts {
        footprint: &|backend_config| footprint(backend_config, device),
        device_memory,
        is_unified: false,
        host_memory: Some(host_memory),
        host_limit: limit,
        ram_limit: None,
        has_tiered_experts: false,
        commit_left: None,
        max_context: flags.max_model_len.unwrap_or(usize::MAX).min(262_144),
        experts: EXPERTS,
        expert_bytes: 3 * MIB,
    };
    plan(&flags, &facts)
}

fn refusal(result: Result<Plan>) -> (String, String) {
    let Err(Error::Unavailable { reason, remedy }) = result else { panic!("not refused: {result:?}") };
    (reason, remedy)
}

#[test]
fn a_large_gpu_holds_everything() {
    let plan = plan_on(Some(79 * GIB), 16 * GIB, MemoryConfig::default()).unwrap();
    let backend_config = plan.backend_config;
    assert_eq!(
        (backend_config.experts.strategy, backend_config.max_num_batched_tokens, backend_config.sequences),
        (Strategy::Resident, 8192, 64)
    );
    assert_eq!(plan.context, 262_144);
}

#[test]
fn unified_memory_is_counted_once() {
    let plan_with = |host_memory, moe_strategy| {
        let facts = Facts {
            footprint: &|backend_config| footprint(backend_config, Place::Device),
            device_memory: Some(120 * GIB),
            is_unified: true,
            host_memory: Some(host_memory),
            host_limit: None,
            ram_limit: None,
            has_tiered_experts: false,
            commit_left: None,
            max_context: 262_144,
            experts: EXPERTS,
            expert_bytes: 3 * MIB,
        };
        plan(&MemoryConfig { moe_strategy, ..MemoryConfig::default() }, &facts)
    };
    for (free, asked, strategy) in [
        (39, None, Strategy::Resident),
        (110, None, Strategy::Resident),
        (50, Some(Strategy::Hybrid), Strategy::Hybrid),
    ] {
        let plan = plan_with(free * GIB, asked).unwrap();
        assert_eq!(plan.backend_config.experts.strategy, strategy);
        assert!(plan.footprint.total(Place::Device) + plan.footprint.total(Place::Host) <= free * GIB, "{plan:?}");
    }
    let (reason, _) = refusal(plan_with(32 * GIB, None));
    assert!(reason.contains("of host memory (weights 4.0"), "{reason}");
}

#[test]
fn device_and_host_memory_together_keep_to_what_windows_can_commit() {
    let plan_with = |commit_left| {
        let facts = Facts {
            footprint: &|backend_config| footprint(backend_config, Place::Device),
            device_memory: Some(16 * GIB),
            is_unified: false,
            host_memory: Some(32 * GIB),
            host_limit: None,
            ram_limit: None,
            has_tiered_experts: false,
            commit_left: Some(commit_left),
            max_context: 262_144,
            experts: EXPERTS,
            expert_bytes: 3 * MIB,
        };
        plan(&MemoryConfig::default(), &facts)
    };
    let Plan { footprint, backend_config, .. } = plan_with(40 * GIB).unwrap();
    assert!((39 * GIB..=40 * GIB).contains(&(footprint.total(Place::Device) + footprint.total(Place::Host))));
    assert!(backend_config.experts.cache_slots > 1200, "{backend_config:?}");
    let (reason, remedy) = refusal(plan_with(33 * GIB));
    assert!(reason.ends_with("Windows can commit only 33.00 GiB") && remedy.starts_with("enlarge the page file"));
}

#[test]
fn a_small_gpu_gives_most_of_its_spare_memory_to_experts() {
    let plan = plan_on(Some(16 * GIB), 60 * GIB, MemoryConfig::default()).unwrap();
    let backend_config = plan.backend_config;
    assert_eq!(backend_config.experts.strategy, Strategy::Hybrid);
    assert_eq!((backend_config.fixed_tokens(), plan.prefill_tokens), (2048, 16_384));
    assert!((8..24).contains(&backend_config.sequences) && plan.context >= 131_072, "{plan:?}");
    assert!(backend_config.experts.cache_slots > 2600 && backend_config.state_slots >= STATE_SLOTS, "{plan:?}");
}

#[test]
fn an_agents_context_is_served_even_where_it_takes_most_of_the_experts_room() {
    let plan = plan_on(Some(7800 * MIB), 60 * GIB, MemoryConfig::default()).unwrap();
    assert!(
        plan.context == AGENT_CONTEXT && plan.backend_config.elastic_pages > 3 * plan.backend_config.fixed_pages(),
        "{plan:?}"
    );
    // All experts fit this GPU, but not beside that context.
    let plan = plan_on(Some(39 * GIB), 60 * GIB, MemoryConfig::default()).unwrap();
    assert_eq!((plan.backend_config.experts.strategy, plan.context), (Strategy::Hybrid, 262_144));
    assert_eq!(plan_on(None, 60 * GIB, MemoryConfig::default()).unwrap().context, AGENT_CONTEXT);
}

#[test]
fn only_unset_figures_give_way_to_a_vram_limit() {
    let backend_config = |slots, limit| {
        let flags = MemoryConfig {
            moe_cache_size: Some(slots),
            num_tokens: Some(70_000),
            vram_limit: Some(limit),
            ..Default::default()
        };
        let backend_config = plan_on(Some(79 * GIB), 120 * GIB, flags).unwrap().backend_config;
        assert_eq!((backend_config.experts.cache_slots, backend_config.pages), (slots, 1094));
        (backend_config.fixed_tokens(), backend_config.max_num_batched_tokens, backend_config.sequences)
    };
    assert_eq!(backend_config(3072, 18 * GIB), (8192, 16_384, 39));
    assert_eq!(backend_config(3072, 16 * GIB), (7680, 16_384, 8));
    assert_eq!(backend_config(1024, 10 * GIB), (7680, 9216, 8));
}

#[test]
fn refusals_give_the_numbers_and_the_flags_to_change() {
    let flags = MemoryConfig { moe_cache_size: Some(4096), vram_limit: Some(16 * GIB), ..Default::default() };
    let (reason, remedy) = refusal(plan_on(Some(79 * GIB), 120 * GIB, flags));
    assert!(reason.contains("experts 12.00 GiB") && reason.contains("--vram-limit allows 16.00 GiB"), "{reason}");
    assert_eq!(remedy, "lower --moe-cache-size, raise --vram-limit, or serve a smaller model");

    let (reason, remedy) = refusal(plan_on(Some(16 * GIB), 20 * GIB, MemoryConfig::default()));
    assert!(reason.contains("30.00 GiB of host memory") && reason.contains("only 20.00 GiB is free"), "{reason}");
    assert_eq!(remedy, "free some host memory, or serve a smaller model");

    let (reason, remedy) = refusal(plan_under(Some(8 * GIB), None, 7 * GIB, MemoryConfig::default()));
    assert!(reason.ends_with("only 7.00 GiB is free under the cgroup's limit of 8.00 GiB"), "{reason}");
    assert!(remedy.starts_with("raise the container's memory limit"), "{remedy}");
}

#[test]
fn a_context_that_is_asked_for_gets_its_kv_cache_or_a_refusal_by_name() {
    let ask = |tokens, num_tokens| MemoryConfig { max_model_len: Some(tokens), num_tokens, ..Default::default() };
    for device in [None, Some(10 * GIB), Some(79 * GIB)] {
        assert_eq!(plan_on(device, 60 * GIB, ask(200_000, None)).unwrap().context, 200_000);
    }
    let reason = |flags| refusal(plan_on(None, 60 * GIB, flags)).0;
    assert!(reason(ask(262_145, None)).ends_with("the model allows only 262144 tokens"));
    assert!(reason(ask(5000, Some(4096))).ends_with("--num-tokens allows only 4096 tokens"));
    let ceiling = MemoryConfig { max_model_len_is_ceiling: true, ..ask(262_145, None) };
    assert_eq!(plan_on(None, 60 * GIB, ceiling).unwrap().context, 262_144);
    let (_, remedy) = refusal(plan_on(Some(7800 * MIB), 60 * GIB, ask(200_000, None)));
    assert!(remedy.starts_with("lower --max-model-len"), "{remedy}");
}

#[test]
fn a_cache_size_that_cannot_apply_is_said_to_be_idle() {
    let flags = MemoryConfig { moe_cache_size: Some(9), moe_strategy: Some(Strategy::Cpu), ..Default::default() };
    let plan = plan_on(Some(79 * GIB), 120 * GIB, flags).unwrap();
    assert_eq!((plan.backend_config.experts.cache_slots, plan.warnings.len()), (0, 1));
}

#[test]
fn a_cache_rate_is_a_share_of_all_experts() {
    let flags = MemoryConfig { moe_cache_rate: Some(0.25), ..Default::default() };
    assert_eq!(plan_on(Some(79 * GIB), 120 * GIB, flags).unwrap().backend_config.experts.cache_slots, EXPERTS / 4);
}

fn any_flags() -> impl proptest::strategy::Strategy<Value = MemoryConfig> {
    let strategy =
        prop_oneof![Just(Strategy::Resident), Just(Strategy::Offload), Just(Strategy::Hybrid), Just(Strategy::Cpu)];
    let limits = (option::of(0..90 * GIB), option::of(0.01..=1.0));
    let counts = (option::of(2..400_000usize), option::of(1..200usize), option::of(1..20_000usize));
    let experts = (option::of(strategy), option::of(0..12_000usize), option::weighted(0.2, 0..40 * GIB));
    (limits, counts, experts).prop_map(|(limits, counts, experts)| MemoryConfig {
        vram_limit: limits.0,
        memory_ratio: limits.1,
        num_tokens: counts.0,
        max_running_requests: counts.1,
        max_prefill_length: counts.2,
        moe_strategy: experts.0,
        moe_cache_size: experts.1,
        moe_cache_mem: experts.2,
        ..Default::default()
    })
}

proptest! {
    #![proptest_config(crate::seeded(1000))]

    #[test]
    fn a_plan_fits_and_honours_every_flag(
        flags in any_flags(),
        device in option::weighted(0.8, 0..100 * GIB),
        host in 0..200 * GIB,
    ) {
        let Ok(plan) = plan_on(device, host, flags) else {
            prop_assert!(plan_on(device.map(|bytes| bytes / 2), host / 2, flags).is_err(), "less memory was enough");
            return Ok(());
        };
        let backend_config = plan.backend_config;
        let share = |free: u64| (free as f64 * flags.memory_ratio.unwrap_or(0.9)) as u64;
        let allowed = device.map_or(0, |free| flags.vram_limit.unwrap_or(share(free)).min(free));
        prop_assert!(plan.footprint.total(Place::Device) <= allowed);
        prop_assert!(plan.footprint.total(Place::Host) <= device.map_or(share(host), |_| host));

        prop_assert!(2 <= plan.context && plan.context <= (backend_config.pages * PAGE_TOKENS).min(262_144));
        prop_assert!(plan.prefill_tokens.max(backend_config.sequences) <= backend_config.max_num_batched_tokens);
        prop_assert!(backend_config.state_slots >= backend_config.sequences);
        let activations = plan.footprint.0.iter().find(|line| line.kind == UseKind::Activations).unwrap();
        prop_assert_eq!(activations.bytes, 160 * 1024 * backend_config.fixed_tokens() as u64);
        let elastic_bytes = 20 * 1024 * (PAGE_TOKENS * backend_config.elastic_pages) as u64;
        prop_assert!(elastic_bytes <= 3 * MIB * backend_config.experts.cache_slots as u64 / 8 * 7);
        prop_assert!(elastic_bytes == 0 || (flags.moe_cache_size, flags.moe_cache_mem, flags.num_tokens) == (None, None, None));
        prop_assert!(flags.num_tokens.is_none_or(|tokens| tokens.div_ceil(PAGE_TOKENS) == backend_config.pages));
        prop_assert!(flags.max_running_requests.is_none_or(|count| count == backend_config.sequences));
        prop_assert!(flags.max_prefill_length.is_none_or(|count| count == plan.prefill_tokens));

        let ExpertSettings { strategy, cache_slots, .. } = backend_config.experts;
        prop_assert_eq!(caches(strategy), (1..=EXPERTS).contains(&cache_slots));
        let asked = flags.moe_cache_size.into_iter().chain(flags.moe_cache_mem.map(|b| (b / (3 * MIB)) as usize)).min();
        prop_assert!(!caches(strategy) || asked.is_none_or(|slots| slots.min(EXPERTS) == cache_slots));
        prop_assert!(device.is_none() || asked == Some(0) || flags.moe_strategy.is_none_or(|asked| asked == strategy));
    }
}
