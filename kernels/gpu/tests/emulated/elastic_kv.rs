//! Elastic KV pages: memory that passes between the expert cache and the KV cache while steps run.

use std::sync::Arc;

use spillway_gpu::GpuDevice;
use spillway_ir::{
    Backend, BackendConfig, Batch, Choices, Device, ExpertSettings, SampleRequest, Sampling, Sequence, Strategy, Token,
    UseKind,
};
use spillway_kernels::Reference;
use spillway_kernels::device_query::sample_program;

use crate::driver::Emulator;

pub const CONFIG: BackendConfig = BackendConfig {
    max_num_batched_tokens: 4,
    elastic_tokens: 0,
    sequences: 1,
    state_slots: 1,
    pages: 13,
    elastic_pages: 12,
    deterministic: false,
    experts: ExpertSettings { strategy: Strategy::Offload, cache_slots: 16, pin_limit: None, ram_bytes: 0 },
    cpu_threads: Some(1),
};

/// Runs a short prompt and two further tokens in one page, and returns a log-probability from each step.
pub fn scores(backend: &mut dyn Backend, page: u32) -> spillway_ir::Result<Vec<f32>> {
    let step = |(position, rows): (usize, usize)| {
        let tokens = (position..position + rows).map(|at| Token::Id(7 * at as u32 + page)).collect();
        let sequences = vec![Sequence { rows, position, pages: vec![page], ..Sequence::default() }];
        let sample_request = SampleRequest {
            row: rows - 1,
            sampling: Sampling::GREEDY,
            forced: Some(3),
            token_slot: None,
            top_logprobs: 0,
        };
        backend.launch(&Batch { tokens, sequences, sample_requests: vec![sample_request], ..Batch::default() })?;
        Ok(backend.collect()?[0].logprob)
    };
    [(0, 3), (3, 1), (4, 1)].into_iter().map(step).collect()
}

#[test]
fn elastic_pages_are_taken_and_given_back_with_no_change_in_results() {
    let (program, device) = (Arc::new(sample_program()), GpuDevice::new(Arc::new(Emulator::new(86, 99 << 10))));
    let kv =
        |config| device.footprint(&program, &config).0.into_iter().find(|line| line.kind == UseKind::KvCache).unwrap();
    assert_eq!(13 * kv(CONFIG).bytes, kv(BackendConfig { elastic_pages: 0, deterministic: false, ..CONFIG }).bytes);

    let load = |device: &dyn Device| device.load(program.clone(), &CONFIG, &Choices::default(), &|_, _| ()).unwrap();
    let (mut backend, mut reference) = (load(&device), load(&Reference));
    let mut agrees = |backend: &mut dyn Backend, page| {
        let (found, wanted) = (scores(backend, page).unwrap(), scores(&mut *reference, page).unwrap());
        assert!(found.iter().zip(&wanted).all(|(a, b)| (a - b).abs() < 0.1), "page {page}: {found:?} for {wanted:?}");
    };
    let cached =
        |backend: &mut dyn Backend| backend.take_residency().unwrap().concat().into_iter().filter(|&is| is).count();

    assert!(scores(&mut *backend, 1).unwrap_err().to_string().contains("page 1 has no memory"));
    assert!(backend.set_elastic_pages(13).unwrap_err().to_string().contains("can lend 12 pages, not 13"));
    agrees(&mut *backend, 0);
    assert_eq!((cached(&mut *backend), backend.stats().expert_fetches), (16, 0), "a failed move changed the cache");

    backend.set_elastic_pages(12).unwrap();
    [12, 1, 6].into_iter().for_each(|page| agrees(&mut *backend, page));
    assert!(backend.stats().expert_fetches > 0, "no expert lost its slot");

    backend.set_elastic_pages(0).unwrap();
    agrees(&mut *backend, 0);
    assert!(scores(&mut *backend, 1).is_err());
}
