//! Elastic steps: long prompts whose activations lie in slots of the expert cache.

use std::sync::Arc;

use spillway_gpu::GpuDevice;
use spillway_ir::{
    Backend, BackendConfig, Batch, Choices, Device, ExpertSettings, Format, Moe, Noise, Op, Program, SampleRequest,
    Sampling, Sequence, Token, UseKind,
};
use spillway_kernels::device_query::sample_program;

use crate::driver::Emulator;
use crate::elastic_kv;

const EXPERTS: usize = 64;
const FIXED: BackendConfig = BackendConfig {
    max_num_batched_tokens: 200,
    pages: 6,
    elastic_pages: 0,
    experts: ExpertSettings { cache_slots: EXPERTS, ..elastic_kv::CONFIG.experts },
    ..elastic_kv::CONFIG
};
const ELASTIC: BackendConfig = BackendConfig { elastic_tokens: 72, ..FIXED };

/// Two layers of experts, half of which the cache holds.
fn program() -> Arc<Program> {
    let mut program = sample_program();
    for (seed, op) in (1..).zip(&mut program.ops) {
        if let Op::Moe(moe) = op {
            let many = Noise::new(seed).moe(Format::Bf16, [128, 128, 2, EXPERTS], None);
            *moe = Moe { input: moe.input, out: moe.out, ..many };
        }
    }
    Arc::new(program)
}

/// A log-probability from each step: of both elastic sizes, of decode, and of a prompt that borrows nothing.
fn scores(backend: &mut dyn Backend) -> Vec<f32> {
    let mut position = 0;
    let step = |rows: usize| {
        let tokens = (position..position + rows).map(|at| Token::Id((7 * at % 151) as u32)).collect();
        let sequences = vec![Sequence { rows, position, pages: (0..6).collect(), ..Sequence::default() }];
        let sample_request = SampleRequest {
            row: rows - 1,
            sampling: Sampling::GREEDY,
            forced: Some(3),
            token_slot: None,
            top_logprobs: 0,
        };
        position += rows;
        let batch = Batch { tokens, sequences, sample_requests: vec![sample_request], ..Batch::default() };
        backend.launch(&batch).unwrap();
        backend.collect().unwrap()[0].logprob
    };
    [129, 1, 200, 1, 40].map(step).into()
}

#[test]
fn a_long_step_borrows_slots_and_leaves_their_experts_as_they_were() {
    let (program, device) = (program(), GpuDevice::new(Arc::new(Emulator::new(86, 99 << 10))));
    let activations = |config| {
        let lines = device.footprint(&program, &config).0;
        lines.into_iter().find(|line| line.kind == UseKind::Activations).unwrap().bytes
    };
    assert_eq!(activations(ELASTIC), activations(BackendConfig { max_num_batched_tokens: 128, ..FIXED }));
    let too_small = BackendConfig { experts: ExpertSettings { cache_slots: 4, ..FIXED.experts }, ..ELASTIC };
    assert_eq!(activations(too_small), activations(FIXED));

    let [(wanted, unlent), (found, lent)] = [FIXED, ELASTIC].map(|config| {
        let mut backend = device.load(program.clone(), &config, &Choices::default(), &|_, _| ()).unwrap();
        (scores(&mut *backend), backend.stats())
    });
    assert!(wanted.iter().all(|score| score.is_finite()));
    assert_eq!(found, wanted);
    assert!(lent.expert_fetches > unlent.expert_fetches, "no slot was borrowed");
}
