//! Experts that are spread over VRAM, RAM and the disk.

use std::sync::Arc;

use spillway_gpu::GpuDevice;
use spillway_ir::{
    BackendConfig, Batch, Choices, Device, ExpertSettings, Op, Placement, Program, SampleRequest, Sampling, Sequence,
    Stats, Strategy, Token,
};
use spillway_kernels::device_query::sample_program;

use crate::driver::Emulator;

const STEPS: usize = 40;

fn program(placement: Option<Placement>) -> Arc<Program> {
    let mut program = sample_program();
    let routed = program.ops.iter_mut().map(Op::matrices_mut).flat_map(|[_, routed]| routed);
    routed.for_each(|matrix| matrix.placement = placement);
    Arc::new(program)
}

/// A prompt, decode steps with two in flight, and a second prompt. Returns a log-probability from each.
fn run(emulator: Emulator, program: Arc<Program>, experts: ExpertSettings, deterministic: bool) -> (Vec<f32>, Stats) {
    let config = BackendConfig { max_num_batched_tokens: 12, pages: 1, elastic_pages: 0, ..crate::elastic_kv::CONFIG };
    let (emulator, config) = (Arc::new(emulator), BackendConfig { experts, deterministic, ..config });
    let mut backend = GpuDevice::new(emulator.clone()).load(program, &config, &Choices::default(), &|_, _| ()).unwrap();
    let (mut position, mut scores) = (0, Vec::new());
    for (step, rows) in [12].into_iter().chain([1; STEPS]).chain([12]).enumerate() {
        let tokens = (position..position + rows).map(|at| Token::Id((at * at + 3 * at) as u32 % 61)).collect();
        let sequences = vec![Sequence { rows, position, pages: vec![0], ..Sequence::default() }];
        let (row, sampling, forced) = (rows - 1, Sampling::GREEDY, Some(3));
        let sample_requests = vec![SampleRequest { row, sampling, forced, token_slot: None, top_logprobs: 0 }];
        backend.launch(&Batch { tokens, sequences, sample_requests, ..Batch::default() }).unwrap();
        scores.extend((step > 0).then(|| backend.collect().unwrap()[0].logprob));
        position += rows;
    }
    scores.push(backend.collect().unwrap()[0].logprob);
    let stats = backend.stats();
    drop(backend);
    assert_eq!(emulator.state.lock().unwrap().pinned(), 0, "memory was left pinned");
    (scores, stats)
}

#[test]
fn results_do_not_depend_on_the_tier_and_vram_and_ram_add_up() {
    let (card, tiered) = (|| Emulator::new(86, 99 << 10), program(Some(Placement::Tiered)));
    let (count, bytes) = (tiered.expert_count(), tiered.moes().next().unwrap().experts[0].packed_layout().1);
    let settings = |strategy, cache_slots, in_ram: usize| ExpertSettings {
        strategy,
        cache_slots,
        pin_limit: None,
        ram_bytes: (in_ram * bytes) as u64,
    };
    let resident = settings(Strategy::Resident, 0, 0);
    let (wanted, _) = run(card(), program(None), resident, false);
    let agrees = |emulator, experts| {
        let (found, stats) = run(emulator, tiered.clone(), experts, false);
        assert!(found.iter().zip(&wanted).all(|(a, b)| (a - b).abs() < 0.05), "{experts:?}: {found:?} for {wanted:?}");
        println!("{count} {experts:?}: {stats:?}");
        stats
    };

    let together = agrees(card(), settings(Strategy::Offload, count / 2, count / 2 + count / 4));
    assert!(together.expert_fetches > STEPS as u64, "the cache did not move: {together:?}");
    assert_eq!(together.disk_read_bytes, 0, "neither holds all experts, but together they do");

    let cramped = settings(Strategy::Hybrid, count / 4, count / 4);
    assert!(agrees(card(), cramped).disk_read_bytes > 0);
    agrees(card(), ExpertSettings { pin_limit: Some(0), ..cramped });
    agrees(card(), settings(Strategy::Cpu, 0, 0));
    let refusing = card();
    refusing.state.lock().unwrap().max_pins = Some(1);
    agrees(refusing, cramped);

    let exact = |program, experts| run(card(), program, experts, true).0;
    assert_eq!(exact(tiered.clone(), settings(Strategy::Offload, 2, 2)), exact(program(None), resident));
}
