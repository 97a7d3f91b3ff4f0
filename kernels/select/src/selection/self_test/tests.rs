//! Which forms the probes launch, seen by a driver that runs nothing.

use spillway_gpu::GpuDevice;
use spillway_gpu::driver::Target;
use spillway_ir::Format::{Bf16, Fp8Block, Q4K};
use spillway_ir::{Batch, Buf, HyperLinear, Sample, SampleRequest, Sampling, Sequence, Token};

use super::*;
use crate::catalog::Architecture;
use crate::catalog::tests::dry::DryRunDriver;
use crate::selection::{fastest, timer};

const CONFIG: BackendConfig = BackendConfig { sequences: 128, state_slots: 128, pages: 256, ..timer::CONFIG };

/// An H100, an RTX 3060, a T4, a P100 and a Radeon RX 7900.
fn targets() -> [Target; 5] {
    let nvidia = |name: &str, multiprocessors| name.parse::<Architecture>().unwrap().target(multiprocessors);
    let amd = spillway_gpu::amd::Architecture { name: "gfx1100".into(), wave: 32, tick: 10 };
    let amd =
        Target { family: "hip", multiprocessors: 48, shared_memory: 64 << 10, amd: Some(amd), ..Target::default() };
    [nvidia("sm_90", 132), nvidia("sm_86", 28), nvidia("sm_75", 40), nvidia("sm_60", 56), amd]
}

/// Every size that chooses a form is that of a large model, and the others are small.
fn ops() -> Vec<Op> {
    let noise = &mut Noise::new(1);
    let (norm, weights) = (noise.vector(4 * 512, 1.0, 0.3), noise.matrix(Bf16, 2560, 512));
    vec![
        Op::Attention(noise.attention([8, 1, 32, 16], true, true)),
        noise.windowed([8, 1, 32], Some(128), true),
        Op::Attention(noise.sparse([12, 1, 32, 16], [4, 32, 4, 512])),
        Op::GatedDelta(noise.gated_delta([1, 2, 32, 32], 4)),
        Op::Linear(noise.linear(&[(Fp8Block, 4224), (Bf16, 32)], 512, false, None)),
        Op::Moe(noise.moe(Fp8Block, [128, 128, 8, 256], Some(128))),
        Op::Moe(noise.moe(Bf16, [2048, 64, 10, 257], None)),
        Op::Moe(noise.moe(Q4K, [256, 256, 2, 8], None)),
        Op::Sample(Sample::new(Buf::UNSET, noise.matrix(Bf16, 40_000, 512), 39_000)),
        Op::HyperPre(noise.hyper_pre([Bf16; 2], [4, 256, 128], true)),
        Op::HyperLinear(HyperLinear { input: Buf::UNSET, streams: 4, norm, eps: 1e-6, weights, out: Buf::UNSET }),
    ]
}

/// Steps of 1 to 128 streams and of 1 to 512 rows, at the start and on a long prefix.
fn serving_steps(op: &Op) -> Vec<Batch> {
    let decode = (1..=128).map(|streams| (streams, 1));
    let chunks = (2..=140).chain([512]).map(|rows| (1, rows));
    let shapes = decode.chain(chunks).chain([(16, 8), (4, 4), (3, 30)]);
    let batch = |(streams, rows): (usize, usize), position: usize| {
        let sequence = |request: u32| {
            let pages = (0..(position + rows).div_ceil(PAGE_TOKENS) as u32 - 1).chain([128 + request]).collect();
            Sequence { rows, position, pages, state_from: request, state_to: request, ..Sequence::default() }
        };
        let sample_request =
            |row| SampleRequest { row, sampling: Sampling::GREEDY, forced: None, token_slot: None, top_logprobs: 0 };
        let sample_requests = (0..streams * rows).filter(|_| matches!(op, Op::Sample(_))).map(sample_request).collect();
        let (tokens, sequences) = (vec![Token::Id(0); streams * rows], (0..streams as u32).map(sequence).collect());
        Batch { tokens, sequences, sample_requests, ..Batch::default() }
    };
    shapes.flat_map(|shape| [0, 1024, 4096].map(|position| batch(shape, position))).collect()
}

#[test]
fn the_probes_launch_every_form_that_serving_does() {
    let ops = ops();
    let setups = targets().into_iter().flat_map(|target| [(target.clone(), false), (target, true)]);
    Vec::from_iter(setups).into_par_iter().for_each(|(target, deterministic)| {
        let (driver, config) = (Arc::new(DryRunDriver::new(target)), BackendConfig { deterministic, ..CONFIG });
        let device = GpuDevice::new(driver.clone());
        for op in &ops {
            let program = Arc::new(alone(op.clone()));
            let choices = fastest(&device, &program);
            for case in SelfTests::new(&device, &config, &[], op.key(), Choices::default(), [std::slice::from_ref(op)])
                .prepare()
                .unwrap()
            {
                case.probe.launch_all(&device, &choices).unwrap();
            }
            let probed = driver.take_launched();

            let mut backend = device.load(program, &config, &choices, &|_, _| ()).unwrap();
            for batch in serving_steps(op) {
                backend.launch(&batch).and_then(|()| backend.collect()).unwrap();
            }
            let served = driver.take_launched();
            assert!(served.len() > 1);
            let untested = Vec::from_iter(served.difference(&probed));
            assert!(untested.is_empty(), "{:?} on {:?}, {deterministic}: {untested:#?}", op.shape(), driver.target);
        }
    });
}
