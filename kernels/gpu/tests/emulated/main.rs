//! The GPU back end without a GPU: every kernel is compiled by NVRTC, and run on the CPU against the reference.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

mod amd;
mod blocks;
mod cache_groups;
mod diagnosis;
mod driver;
mod elastic_kv;
mod elastic_step;
mod expert_prefetch;
mod self_test;
mod sharing;
mod stage_io;
mod stages;
mod tiers;
mod tower;

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use driver::Emulator;
use spillway_gpu::GpuDevice;
use spillway_gpu::aot::Architecture;
use spillway_kernels::parity::{self, Options};

fn hopper() -> Emulator {
    Emulator::new(90, 227 << 10)
}

/// Runs the parity checks that match any of the filters, and returns the source files that they compiled.
fn check(emulator: Emulator, filters: &[&str]) -> Vec<String> {
    let emulator = Arc::new(emulator);
    let device = GpuDevice::new(emulator.clone());
    for filter in filters {
        let options = Options { filter: Some(filter.to_string()), full: false };
        let began = Instant::now();
        let report = parity::run(&device, &options, &mut |_| ());
        println!("{filter}: {} checks in {:.1?}", report.checks.len(), began.elapsed());
        assert!(report.passed(), "{filter}: {:#?}", report.failures().collect::<Vec<_>>());
    }
    let state = emulator.state.lock().unwrap();
    assert_eq!((state.allocated(), state.pinned()), (0, 0), "memory was left behind");
    state.files.iter().cloned().collect()
}

/// Emulation is slow, so this takes each kernel on a case or two. `spillway parity` runs them all.
#[test]
fn every_kernel_compiles_and_agrees_with_the_reference() {
    let filters = [
        "cuda.embed.bf16.*/odd",
        "cuda.norm.*/odd",
        "cuda.linear.fp8-block.*/tiled-add",
        "cuda.linear.f16.tensor/cell",
        "cuda.feed.fp8-block.tensor/cell",
        "cuda.feed.mxfp4.warpgroup/clamped-tiled",
        "cuda.attention.*/dim16-group2-gated",
        "cuda.attention.*/window5-sinks-dim16",
        "cuda.attention.*/after-nan",
        "cuda.attention.*.tensor/fp8-dim16-gated",
        "cuda.attention.*.tensor/dim64-long",
        "cuda.attention.*.warpgroup/dim64-long",
        "cuda.linear.q4_k.warpgroup/many-tokens",
        "cuda.feed.*.warpgroup/homes-apart*",
        "cuda.gated-delta.*/interleaved-odd",
        "cuda.gated-delta.*.tensor/after-nan",
        "cuda.attention.*/drafts",
        "cuda.attention.*.tensor/rope-offset",
        "cuda.experts.bf16.tensor/shared-ungated/resident",
        "cuda.experts.bf16.tensor/sigmoid*/resident",
        "cuda.carry.*/odd",
        "cuda.sample.bf16.*/few-ids",
        "cuda.experts.fp8-block.warpgroup/cell/*",
        "cuda.experts.q4_0.warpgroup/cell/*",
        "cuda.sparse-attention.*/after-nan",
        "cuda.mix.fp8-block.warpgroup/cell",
        "cuda.ngram.fp8-block.*/odd",
        "cuda.ngram-gate.*.vector/after-nan",
        "cuda.post-norm.*.vector/odd*",
        "cuda.cast.*.vector/odd",
        "cuda.mamba2.*.portable/odd",
        "cuda.mamba2.*.vector/after-nan",
        "cuda.attention.*.tensor/across-heads",
        "cuda.attention.*.tensor/dim512-after-nan",
        "cuda.sample.bf16.tensor/softcap",
        "cuda.sparse-attention.*.tensor/by-head-odd",
        "cuda.head-linear.fp8-block.warpgroup/cell",
        "cuda.latent-attention.*.portable/odd-sparse",
        "cuda.latent-attention.*.tensor/rank64",
        "cuda.latent-attention.*.tensor/after-nan",
        "cuda.token-indexer.*.portable/odd",
        "cuda.token-indexer.*.tensor/after-nan",
        "cuda.attention.*.tensor/images-window",
        "cuda.image-embed.*",
        "cuda.layer-norm.*",
        "cuda.gelu.*",
        "cuda.patch-pool.*",
        "cuda.model.*.fastest/drained/hybrid-evicting",
    ];
    let is_hoppers = |file: &str| !is_format(file) && !file.contains("_amd.") && !BEFORE_AMPERE.contains(&file);
    assert_all_used(is_hoppers, &check(hopper(), &filters));
}

/// The sources that no later NVIDIA card has.
const BEFORE_AMPERE: &[&str] = &[
    "attention/attention_simt.cu",
    "attention/flash_attention_f16.cu",
    "gemm/gemm_staged.cu",
    "gemm/gemv_simt.cu",
    "gemm/weight_runs.cuh",
    "platform/f16_scaling.cuh",
    "platform/matrix_cores_f16.cuh",
    "platform/matrix_cores_fma.cuh",
];

#[test]
fn f16_tensor_cores_take_values_far_outside_their_range() {
    let filters = [
        "cuda.feed.fp8-block.tensor-f16/outliers",
        "cuda.attention.*.tensor-f16/outliers",
        "cuda.gated-delta.*.tensor-f16/dim64",
    ];
    for card in [Emulator::new(75, 64 << 10), Emulator::new(70, 96 << 10)] {
        assert_all_used(|file| BEFORE_AMPERE.contains(&file), &check(card, &filters));
    }
}

#[test]
fn a_card_without_tensor_cores_has_tiled_kernels() {
    check(Emulator::new(60, 48 << 10), &["cuda.linear.q4_k.simt/cell", "cuda.attention.*.simt/dim16-group2-gated"]);
}

/// Matmuls are generic over a format's decoder, which the embedding shows exactly.
#[test]
fn every_format_decodes_and_fills_every_cell() {
    let filters = [
        "cuda.embed.*/cell*",
        "cuda.linear.fp8-row.tensor/cell",
        "cuda.linear.nvfp4.tensor/cell",
        "cuda.feed.int4-g128.tensor/cell",
        "cuda.linear.q6_k.portable/cell-odd",
        "cuda.feed.*q5_k*.portable/mixed",
    ];
    assert_all_used(is_format, &check(hopper(), &filters));

    let options = Options { filter: Some("*.tuned/cell".into()), full: false };
    let gaps = parity::run(&GpuDevice::new(Arc::new(hopper())), &options, &mut |_| ()).checks;
    assert!(gaps.is_empty(), "{gaps:#?}");
}

fn is_format(file: &str) -> bool {
    file.starts_with("quant/")
}

/// Checks that each of the `wanted` files in `csrc/` was compiled. The vendors' headers are the drivers' to add.
fn assert_all_used(wanted: fn(&str) -> bool, compiled: &[String]) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("csrc");
    let entries = |folder: &Path| std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    for path in entries(&root).flat_map(|folder| entries(&folder)) {
        let file = path.strip_prefix(&root).unwrap().to_str().unwrap();
        let is_excused = !wanted(file) || file.starts_with("platform/cuda") || file == "platform/hip.cuh";
        assert!(is_excused || compiled.iter().any(|used| used == file), "{file} was never compiled");
    }
}

/// Runs any checks under the emulator: `PARITY='*.linear.q6_k.* *.embed.*' cargo test --test emulated -- --ignored`.
/// `CARD=sm_75` names another card than Hopper.
#[test]
#[ignore = "takes its checks from $PARITY"]
fn chosen_checks() {
    let card: Architecture = std::env::var("CARD").as_deref().unwrap_or("sm_90").parse().unwrap();
    check(
        Emulator::new(card.number, card.shared_memory),
        &std::env::var("PARITY").unwrap().split(' ').collect::<Vec<_>>(),
    );
}

#[test]
fn a_whole_model_runs_within_a_consumer_cards_shared_memory() {
    check(Emulator::new(86, 99 << 10), &["cuda.model.fp8-block.fastest/hybrid/hybrid-evicting"]);
}

#[test]
fn matrices_can_be_pinned_on_the_cpu_or_mapped() {
    let filters = [
        "cuda.feed.*.tensor/homes-apart*",
        "cuda.model.*.fastest/homes-cpu/hybrid-evicting",
        "cuda.model.*.fastest/homes-few/offload-one-slot",
        "cuda.model.*.fastest/homes-few-resident/offload-one-slot",
        "cuda.model.*.fastest/homes-few-streams-*",
    ];
    check(Emulator::new(86, 99 << 10), &filters);
}

#[test]
fn portable_kernels_need_no_tensor_cores() {
    check(
        Emulator::new(75, 64 << 10),
        &["cuda.model.*.portable/dense", "cuda.experts.f16.portable/odd/hybrid-evicting"],
    );
}

#[test]
fn the_stream_can_wait_for_the_cpu() {
    check(hopper(), &["cuda.experts.fp8-block.tensor-stream-wait/cell/hybrid-one-slot"]);
}

#[test]
fn experts_are_served_where_pinning_is_refused() {
    let emulator = hopper();
    // The transfer buffers come first.
    emulator.state.lock().unwrap().max_pins = Some(1);
    check(emulator, &["cuda.experts.fp8-block.warpgroup/cell/offload-evicting"]);
}
