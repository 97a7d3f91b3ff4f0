//! Programs that lack the embedding, the sampling or both, as the stages of a pipeline do.

use std::sync::Arc;

use spillway_gpu::GpuDevice;
use spillway_ir::{
    Backend, BackendConfig, Batch, Buf, Choices, Device, ExpertSettings, Format, Program, SampleRequest, Sampling,
    Sequence, Strategy, Token,
};
use spillway_kernels::parity::models;
use spillway_kernels::{Reference, fastest};

use crate::driver::Emulator;

const CONFIG: BackendConfig = BackendConfig {
    max_num_batched_tokens: 9,
    elastic_tokens: 0,
    sequences: 1,
    state_slots: 1,
    pages: 1,
    elastic_pages: 0,
    deterministic: false,
    experts: ExpertSettings { strategy: Strategy::Hybrid, cache_slots: 3, pin_limit: None, ram_bytes: 0 },
    cpu_threads: Some(1),
};

/// A prefill, a decode step that is captured and one that is replayed. Returns the best log-probabilities of each.
fn scores(stages: &mut [Box<dyn Backend>], passed: &[Buf]) -> Vec<f32> {
    let step = |(position, rows): (usize, usize)| {
        let tokens = (position..position + rows).map(|at| Token::Id(7 * at as u32)).collect();
        let sequences = vec![Sequence { rows, position, pages: vec![0], ..Sequence::default() }];
        let (mut batch, mut hidden) = (Batch { tokens, sequences, ..Batch::default() }, Vec::<Vec<f32>>::new());
        let (last, mut answers) = (stages.len() - 1, Vec::new());
        for (index, stage) in stages.iter_mut().enumerate() {
            let sample_request = SampleRequest {
                row: rows - 1,
                sampling: Sampling::GREEDY,
                forced: Some(3),
                token_slot: None,
                top_logprobs: 4,
            };
            batch.sample_requests.extend((index == last).then_some(sample_request));
            passed.iter().zip(&hidden).for_each(|(&buf, values)| stage.write(buf, values).unwrap());
            stage.launch(&batch).unwrap();
            answers = stage.collect().unwrap();
            hidden = passed.iter().map(|&buf| stage.read(buf, rows).unwrap()).collect();
        }
        Vec::from_iter(answers[0].top.iter().map(|top| top.1).chain([answers[0].logprob]))
    };
    [(0, 9), (9, 1), (10, 1)].into_iter().flat_map(step).collect()
}

#[test]
fn a_model_cut_into_three_stages_agrees_with_the_whole_on_the_reference() {
    let device = GpuDevice::new(Arc::new(Emulator::new(86, 99 << 10)));
    // Each cut parts two ops that would otherwise be one kernel: experts and a norm, or a hyper-connection's post and
    // pre.
    let cases = [(models::hybrid(Format::Fp8Block), &[Buf(0)][..]), (models::streams(Format::Bf16), &[Buf(0), Buf(2)])];
    for (whole, passed) in cases {
        let choices = fastest(&device, &whole);
        let mut stages = [0..7, 7..13, 13..whole.ops.len()].map(|ops| {
            let program = Program { ops: whole.ops[ops].to_vec(), ..whole.clone() };
            device.load(Arc::new(program), &CONFIG, &choices, &|_, _| ()).unwrap()
        });
        let reference = Reference.load(Arc::new(whole.clone()), &CONFIG, &Choices::default(), &|_, _| ()).unwrap();
        let (found, wanted) = (scores(&mut stages, passed), scores(&mut [reference], &[]));
        assert!(found.iter().zip(&wanted).all(|(a, b)| (a - b).abs() < 0.1), "{found:?} for {wanted:?}");
        let misses = |stage: &dyn Backend| stage.stats().expert_fetches + stage.stats().expert_cpu_runs;
        assert_eq!(misses(&*stages[1]) > 0, whole.expert_count() > 0);
    }
}
