//! A vision tower in memory that the expert cache lends or that is its own, against the CPU's.

use std::sync::Arc;

use spillway_cpu::CpuDevice;
use spillway_gpu::GpuDevice;
use spillway_ir::{
    Attention, Backend, BackendConfig, Batch, Buf, Choices, Device, ExpertSettings, Format, Gelu, ImageEmbed,
    ImageSpan, LayerNorm, Linear, Moe, Noise, Op, PassKind, Place, PositionTable, Precision, Program, SampleRequest,
    Sampling, Sequence, Tile, Token, Tower, TowerPass, UseKind,
};
use spillway_kernels::device_query::sample_program;

use crate::driver::Emulator;
use crate::elastic_kv;

const WIDTH: usize = 64;
const EXPERTS: usize = 64;
const LENDING: BackendConfig = BackendConfig {
    max_num_batched_tokens: 40,
    pages: 2,
    elastic_pages: 0,
    experts: ExpertSettings { cache_slots: EXPERTS, ..elastic_kv::CONFIG.experts },
    ..elastic_kv::CONFIG
};
const CRAMPED: BackendConfig =
    BackendConfig { experts: ExpertSettings { cache_slots: 4, ..LENDING.experts }, ..LENDING };

/// The patch embedding, attention, and the projector twice.
fn tower(text_width: usize) -> Tower {
    let noise = &mut Noise::new(3);
    let linear = |noise: &mut Noise, [input, out]: [usize; 2], [rows, cols]: [usize; 2]| {
        let op = noise.linear(&[(Format::Bf16, rows)], cols, true, (out == 0).then_some(1.0));
        Op::Linear(Linear { input: Buf(input), out: Buf(out), ..op })
    };
    let pass = |kind, buffers: &[(usize, Precision)], ops| {
        let mut program = Program { ops, ..Program::default() };
        buffers.iter().for_each(|&(width, precision)| _ = program.buffer(width, precision));
        TowerPass { kind, program }
    };
    let (f32, bf16) = (Precision::F32, Precision::Bf16);
    let patches = pass(PassKind::Patches, &[(WIDTH, f32), (WIDTH, bf16)], vec![linear(noise, [1, 0], [WIDTH; 2])]);
    let attention = Attention { input: Buf(2), out: Buf(3), ..noise.attention([4, 4, 16, 12], false, false) };
    let ops = vec![
        Op::LayerNorm(LayerNorm { input: Buf(0), out: Buf(1), ..noise.layer_norm(WIDTH, 1) }),
        linear(noise, [1, 2], [3 * WIDTH, WIDTH]),
        noise.with_images(attention, true),
        linear(noise, [3, 0], [WIDTH; 2]),
    ];
    let block = pass(PassKind::Block, &[(WIDTH, f32), (WIDTH, bf16), (3 * WIDTH, f32), (WIDTH, bf16)], ops);
    let [early, last] = [1, 0].map(|part| {
        let gelu = Op::Gelu(Gelu { input: Buf(0), width: 4 * WIDTH, exact: true, out: Buf(2) });
        let ops = vec![gelu, linear(noise, [2, 1], [text_width, 4 * WIDTH])];
        pass(PassKind::Projector(part), &[(4 * WIDTH, f32), (text_width, f32), (4 * WIDTH, bf16)], ops)
    });
    let positions = PositionTable::Grid { side: 1, rows: vec![0.0; WIDTH].into() };
    Tower { passes: vec![patches, early, block, last], merge: 2, max_patches: 96, positions }
}

fn program() -> Arc<Program> {
    let mut program = sample_program();
    for (seed, op) in (1..).zip(&mut program.ops) {
        if let Op::Moe(moe) = op {
            *moe = Moe {
                input: moe.input,
                out: moe.out,
                ..Noise::new(seed).moe(Format::Bf16, [128, 128, 2, EXPERTS], None)
            };
        }
    }
    let Op::Embed(embed) = &program.ops[0] else { panic!("it starts with no embedding") };
    let (width, out) = (embed.table.cols, embed.out);
    let ops = [(0, Some(tower(width).into())), (1, None)].map(|(part, tower)| ImageEmbed { part, width, tower, out });
    program.ops.splice(1..1, ops.map(Op::ImageEmbed));
    Arc::new(program)
}

fn encode(backend: &mut dyn Backend, [rows, columns]: [usize; 2]) -> Vec<Vec<f32>> {
    let span = ImageSpan { start: 0, len: rows * columns, columns, merge: 2 };
    let [pixels, hidden] = [1, 2].map(|seed| Noise::new(seed).vector(span.len * WIDTH, 0.0, 1.0).to_vec());
    let mut tile = Tile { span, pixels, hidden, next_pass: 0, parts: vec![Vec::new(); 2] };
    while tile.next_pass < 4 {
        backend.encode(&mut tile).unwrap();
    }
    tile.parts
}

/// Three tokens of text, and then any image.
fn prompt(image_rows: Vec<Vec<f32>>, len: usize) -> Batch {
    let images = Vec::from_iter((len > 0).then_some(ImageSpan { start: 3, len, columns: 0, merge: 1 }));
    let sequences = vec![Sequence { rows: 3 + len, pages: vec![0], images, ..Sequence::default() }];
    let sample_request =
        SampleRequest { row: 2 + len, sampling: Sampling::GREEDY, forced: Some(3), token_slot: None, top_logprobs: 0 };
    let tokens = (0..3 + len as u32).map(Token::Id).collect();
    Batch { tokens, sequences, image_rows, sample_requests: vec![sample_request], ..Batch::default() }
}

fn score(backend: &mut dyn Backend, batch: &Batch) -> f32 {
    backend.launch(batch).unwrap();
    backend.collect().unwrap()[0].logprob
}

#[test]
fn a_tower_borrows_its_memory_where_it_can_and_leaves_the_experts_as_they_were() {
    let (program, gpu) = (program(), GpuDevice::new(Arc::new(Emulator::new(86, 99 << 10))));
    let mut cpu =
        CpuDevice::open(Some(1)).unwrap().load(program.clone(), &LENDING, &Choices::default(), &|_, _| ()).unwrap();
    for (config, choices) in [(LENDING, spillway_kernels::fastest(&gpu, &program)), (CRAMPED, Choices::default())] {
        let lines = gpu.footprint(&program, &config).0;
        let has_own_memory = lines.iter().any(|line| (line.kind, line.place) == (UseKind::VisionTower, Place::Device));
        assert_eq!(has_own_memory, config == CRAMPED);
        let backend = &mut *gpu.load(program.clone(), &config, &choices, &|_, _| ()).unwrap();
        let text = prompt(Vec::new(), 0);
        let before = score(backend, &text);
        for grid in [[12, 8], [2, 4]] {
            backend.launch(&text).unwrap();
            let (found, wanted) = (encode(backend, grid), encode(&mut *cpu, grid));
            backend.collect().unwrap();
            for (found, wanted) in found.iter().zip(&wanted) {
                let error: f32 = found.iter().zip(wanted).map(|(found, wanted)| (found - wanted).powi(2)).sum();
                let size: f32 = wanted.iter().map(|wanted| wanted * wanted).sum();
                assert!(found.len() == wanted.len() && (error / size).sqrt() < 1.5e-2, "{grid:?}: {error} of {size}");
            }
            let batch = prompt(wanted, grid[0] * grid[1] / 4);
            let [found, wanted] = [score(backend, &batch), score(&mut *cpu, &batch)];
            assert!((found - wanted).abs() < 0.05, "{grid:?}: {found} is not {wanted}");
        }
        assert!((score(backend, &text) - before).abs() < 0.02);
    }
}
