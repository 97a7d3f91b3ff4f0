//! Cache groups: a sliding window's small pool of pages beside full attention, over prefill, graphs and two sequences.

use std::sync::Arc;

use spillway_gpu::GpuDevice;
use spillway_ir::{
    BackendConfig, Batch, Choices, Device, Op, PAGE_TOKENS, Program, SampleRequest, Sampling, Sequence, Token,
    WindowTable,
};
use spillway_kernels::Reference;
use spillway_kernels::device_query::sample_program;

use crate::driver::Emulator;

const WINDOW: usize = 20;
/// The window's group has 6 pages, of which each sequence turns over 3.
const CONFIG: BackendConfig = BackendConfig {
    max_num_batched_tokens: 2 * PAGE_TOKENS,
    elastic_tokens: 0,
    sequences: 2,
    state_slots: 2,
    pages: 10,
    elastic_pages: 0,
    ..crate::elastic_kv::CONFIG
};

/// Two layers of attention and nothing else. The first slides.
fn program() -> Program {
    let mut program = sample_program();
    let at = program.ops.iter().position(|op| matches!(op, Op::Attention(_))).unwrap();
    let (full, end) = (&program.ops[at - 2..at + 2], program.ops.len() - 2);
    let mut sliding = full.to_vec();
    if let Op::Attention(op) = &mut sliding[2] {
        op.window = Some(WINDOW);
    }
    program.ops = [&program.ops[..1], &sliding, full, &program.ops[end..]].concat();
    program
}

/// The log-probability of a token after each sequence's last row, in each step.
fn scores(device: &dyn Device, config: &BackendConfig, keeps_only_windows: bool) -> Vec<f32> {
    let mut backend = device.load(Arc::new(program()), config, &Choices::default(), &|_, _| ()).unwrap();
    let (mut positions, mut scores) = ([0; 2], Vec::new());
    // The first sequence decodes across the end of its third page, in one graph, and so reuses its first.
    for step in [[100, 9], [89, 1], [1, 1], [1, 1], [1, 1], [1, 1], [3, 80], [1, 1]] {
        let mut batch = Batch::default();
        for (slot, (rows, position)) in (0..).zip(step.into_iter().zip(&mut positions)) {
            let pages = (0..5).map(|index| 2 * index + slot).collect();
            let mut sequence =
                Sequence { rows, position: *position, pages, state_from: slot, state_to: slot, ..Sequence::default() };
            if keeps_only_windows {
                let seen = sequence.pages_seen(Some(WINDOW));
                let pages = seen.clone().map(|index| 5 - 3 * slot - index as u32 % 3).collect();
                sequence.window_tables.push(WindowTable { window: WINDOW, first: seen.start, pages });
            }
            batch.tokens.extend((*position..*position + rows).map(|at| Token::Id((at * at) as u32 % 61 + slot)));
            batch.sequences.push(sequence);
            batch.sample_requests.push(SampleRequest {
                row: batch.tokens.len() - 1,
                sampling: Sampling::GREEDY,
                forced: Some(3),
                token_slot: None,
                top_logprobs: 0,
            });
            *position += rows;
        }
        backend.launch(&batch).unwrap();
        scores.extend(backend.collect().unwrap().iter().map(|sampled| sampled.logprob));
    }
    scores
}

#[test]
fn keeping_only_the_window_changes_no_bit_and_agrees_with_the_reference() {
    let device = GpuDevice::new(Arc::new(Emulator::new(86, 99 << 10)));
    let roomy = BackendConfig { state_slots: 5, ..CONFIG };
    assert_eq!([CONFIG, roomy].map(|config| config.group_pages(Some(WINDOW))), [6, 10]);

    let (found, wanted) = (scores(&device, &CONFIG, true), scores(&Reference, &roomy, false));
    assert_eq!(found, scores(&device, &roomy, false));
    assert!(found.iter().zip(&wanted).all(|(a, b)| (a - b).abs() < 0.1), "{found:?} for {wanted:?}");
    let error = device.load(Arc::new(program()), &CONFIG, &Choices::default(), &|_, _| ()).unwrap().launch(&Batch {
        tokens: vec![Token::Id(0)],
        sequences: vec![Sequence { rows: 1, pages: vec![6], ..Sequence::default() }],
        ..Batch::default()
    });
    assert!(error.unwrap_err().to_string().contains("stray page in a window"));
}
