//! AMD's kernels: run on the CPU at both wave sizes, and compiled by hiprtc for five architectures.

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::Arc;

use spillway_gpu::GpuDevice;
use spillway_gpu::amd::{Architecture, Hiprtc};
use spillway_kernels::parity::{self, Options};

use crate::driver::{Emulator, ONLY_COMPILED};
use crate::{assert_all_used, check};

const CARDS: [(&str, usize); 5] = [("gfx1201", 32), ("gfx1100", 32), ("gfx1030", 32), ("gfx90a", 64), ("gfx942", 64)];

/// Each kernel but the tuned GEMMs on a case or two, and each format's decoder.
const EVERY_KERNEL: &[&str] = &[
    "hip.embed.*/cell*",
    "hip.norm.*/odd",
    "hip.sparse-attention.*/after-nan",
    "hip.gated-delta.*.portable/interleaved-odd",
    "hip.gated-delta.*.wave/dim64",
    "hip.carry.*/odd",
    "hip.sample.bf16.wave/cell",
    "hip.mix.f32.portable/odd",
    "hip.ngram.fp8-block.*/odd",
    "hip.ngram-gate.*.vector/after-nan",
    "hip.post-norm.*.vector/odd-write",
    "hip.cast.*.vector/odd",
    "hip.mamba2.*/state32",
    "hip.attention.*.wave/across-heads",
    "hip.sample.bf16.wave/softcap",
    "hip.sparse-attention.*.wave/by-head-odd",
    "hip.head-linear.fp8-block.wave/cell",
    "hip.latent-attention.*/odd-sparse",
    "hip.token-indexer.*/odd",
    "hip.image-embed.*",
    "hip.layer-norm.*",
    "hip.gelu.*",
    "hip.patch-pool.*",
];

/// More of what those kernels do.
const MORE_CASES: &[&str] = &["hip.linear.q6_k.portable/cell-odd", "hip.attention.*/window5-sinks-dim16"];

/// Both tuned GEMMs: on experts, on a dense layer, and on a format of blocks. `??ma` is `wmma` or `mfma`.
const EXPERTS: &str = "hip.experts.fp8-block.??ma/cell/hybrid-half-pinned";
const DENSE: &str = "hip.linear.fp8-block.??ma/cell";
const BLOCKS: &str = "hip.linear.q4_k.??ma/cell";

/// The sources that need NVIDIA's tensor cores.
const NVIDIAS: &[&str] = &[
    "attention/flash_attention.cu",
    "attention/flash_latent.cu",
    "attention/token_indexer_score.cu",
    "linear_attn/delta_chunks.cuh",
    "linear_attn/delta_gated_norm.cu",
    "linear_attn/delta_chunk_prepare.cu",
    "linear_attn/delta_chunk_scan.cu",
    "attention/flash_attention_f16.cu",
    "attention/flash_attention_wgmma.cu",
    "attention/flash_attention_wide.cu",
    "attention/flash_tiles.cuh",
    "attention/kv_copies.cuh",
    "platform/warp_specialization.cuh",
    "hyper_connection/hyper_pre.cuh",
    "hyper_connection/hyper_pre_down.cu",
    "hyper_connection/hyper_pre_up.cu",
    "gemm/gemv.cu",
    "gemm/gemm_mma.cu",
    "gemm/gemm_tiles.cuh",
    "gemm/gemm_epilogue.cuh",
    "gemm/gemm_wgmma.cu",
    "gemm/work_list_wgmma.cu",
    "gemm/gemv_tma.cu",
    "gemm/gemv_elements.cuh",
    "gemm/gemv_block_quant.cuh",
];

fn card(name: &str) -> Architecture {
    let (name, wave) = CARDS.into_iter().find(|(known, _)| *known == name).expect("the card is one of CARDS");
    Architecture { name: name.into(), wave, tick: 10 }
}

/// The same checks, for a card that has no matrix cores.
fn for_card(name: &str, filter: &str) -> String {
    if card(name).cores().is_some() { filter.into() } else { filter.replace("??ma", "wave") }
}

fn assert_every_source(mut used: Vec<String>) {
    used.extend(NVIDIAS.iter().map(|file| file.to_string()));
    assert_all_used(|_| true, &used);
}

#[test]
fn every_kernel_and_format_agrees_with_the_reference_at_both_wave_sizes() {
    for name in ["gfx1100", "gfx90a"] {
        assert_every_source(check(
            Emulator::amd(card(name)),
            &[EVERY_KERNEL, MORE_CASES, &[EXPERTS, DENSE, BLOCKS]].concat(),
        ));
    }
    // It differs from gfx1100 in its matrix cores and in converting FP8.
    check(Emulator::amd(card("gfx1201")), &[EXPERTS, DENSE]);
    check(Emulator::amd(card("gfx1030")), &[&for_card("gfx1030", DENSE)]);
}

#[test]
fn every_format_has_tuned_kernels_and_each_card_only_its_own() {
    for (name, wanted) in [("gfx1201", "wmma wave"), ("gfx1030", "wave"), ("gfx942", "mfma wave")] {
        let device = GpuDevice::new(Arc::new(Emulator::amd(card(name))));
        let gaps = parity::run(&device, &Options { filter: Some("*.tuned/cell".into()), full: false }, &mut |_| ());
        assert!(gaps.checks.is_empty(), "{:#?}", gaps.checks);
        let program = spillway_kernels::device_query::sample_program();
        let op = program.ops.iter().find(|op| op.key().op == "experts").unwrap();
        let suited = spillway_ir::Device::candidates(&device, op).into_iter().filter(|it| it.unsuited.is_none());
        assert_eq!(Vec::from_iter(suited.map(|it| it.variant)).join(" "), format!("{wanted} portable"));
    }
}

/// A number in a code object's metadata, which is MessagePack.
fn metadata(code: &[u8], key: &str) -> usize {
    let at = code.windows(key.len()).position(|bytes| bytes == key.as_bytes()).expect(key) + key.len();
    let big_endian = |bytes: usize| code[at + 1..][..bytes].iter().fold(0, |sum, &byte| sum << 8 | byte as usize);
    match code[at] {
        small @ ..0x80 => small.into(),
        wide @ 0xcc..=0xce => big_endian(1 << (wide - 0xcc)),
        other => panic!("{key} has the type {other:#x}"),
    }
}

/// A kernel's file, formats and constants.
fn title(source: &str) -> String {
    let files = source.lines().filter_map(|line| line.strip_prefix("#line 1 \"")?.strip_suffix('"'));
    let formats =
        source.split("namespace ").skip(1).filter_map(|text| text.lines().nth(2)?.strip_prefix("#line 1 \"quant/"));
    let defines = source.lines().map_while(|line| line.strip_prefix("#define ")).map(|it| it.replace(' ', "="));
    let words = files.filter(|file| file.ends_with(".cu")).chain(formats.map(|it| it.trim_end_matches(".cuh\"")));
    Vec::from_iter(words.map(String::from).chain(defines)).join(" ")
}

/// Compiles the kernels of some checks, reports their spills, and returns the source files that they have.
fn compile(name: &str, filters: &[&str]) -> Vec<String> {
    let emulator = Arc::new(Emulator::hiprtc(card(name)));
    let device = GpuDevice::new(emulator.clone());
    for filter in filters {
        let report = parity::run(&device, &Options { filter: Some(for_card(name, filter)), full: false }, &mut |_| ());
        let failures = Vec::from_iter(report.failures().filter_map(|check| check.failure.as_ref()));
        assert!(
            !failures.is_empty() && failures.iter().all(|it| it.contains(ONLY_COMPILED)),
            "{filter}: {failures:#?}"
        );
    }
    let state = emulator.state.lock().unwrap();
    let (mut spills, mut registers) = (BTreeSet::new(), 0);
    for (source, code) in &state.code_objects {
        assert_eq!(metadata(code, ".wavefront_size"), card(name).wave);
        assert!(metadata(code, ".group_segment_fixed_size") <= 64 << 10, "{}", title(source));
        registers = registers.max(metadata(code, ".vgpr_count"));
        let [spilled, scratch] = [".vgpr_spill_count", ".private_segment_fixed_size"].map(|key| metadata(code, key));
        if spilled + scratch > 0 {
            spills.insert(format!("    {}: {spilled} registers spilled, {scratch} bytes of scratch\n", title(source)));
        }
    }
    let (count, list) = (state.code_objects.len(), String::from_iter(spills.iter().map(String::as_str)));
    // Past the harness, which would hide it.
    let summary = format!("{name}: {count} kernels, at most {registers} vector registers, {} spill\n", spills.len());
    std::io::stderr().write_all((summary + &list).as_bytes()).unwrap();
    assert!(!list.contains("_simt.cu") && !list.contains("_staged.cu"), "AMD's tuned kernels must stay in registers");
    state.files.iter().cloned().collect()
}

#[test]
fn every_kernel_and_format_compiles_for_five_architectures() {
    // TQ3_1S's decoder takes the most registers.
    let others = [
        "hip.linear.tq3_1s.wave/cell",
        "hip.feed.fp8-block.??ma/cell",
        "hip.experts.fp8-block.portable/cell/hybrid-half-pinned",
    ];
    for (name, _) in CARDS {
        assert_every_source(compile(name, &[EVERY_KERNEL, &[EXPERTS, DENSE, BLOCKS], &others].concat()));
    }
}

#[test]
fn kernels_also_compile_beside_hiprtcs_own_header() {
    let emulator = Arc::new(Emulator::hiprtc(card("gfx1100")));
    let options = Options { filter: Some("hip.norm.*.vector/odd".into()), full: false };
    parity::run(&GpuDevice::new(emulator.clone()), &options, &mut |_| ());
    let mut hiprtc = Hiprtc::open(card("gfx1100"), [6, 3, 0]).unwrap();
    assert!(!std::mem::replace(&mut hiprtc.needs_header, true));
    let state = emulator.state.lock().unwrap();
    let source = state.code_objects.keys().find(|source| title(source).starts_with("norm/rms_norm.cu")).unwrap();
    assert_eq!(metadata(&hiprtc.compile(source).unwrap(), ".wavefront_size"), 32);
}

/// The checks in `$PARITY`, or else all, and the cards in `$CARDS`, or else all.
fn chosen(each: impl Fn(&str, &[&str]) -> Vec<String>) {
    let filters = std::env::var("PARITY").unwrap_or("*".into());
    let cards = std::env::var("CARDS").unwrap_or(CARDS.map(|(name, _)| name).join(" "));
    cards.split(' ').for_each(|name| drop(each(name, &Vec::from_iter(filters.split(' ')))));
}

#[test]
#[ignore = "takes a few minutes for each card"]
fn compile_everything() {
    chosen(compile);
}

#[test]
#[ignore = "takes hours for each card"]
fn run_everything() {
    chosen(|name, filters| check(Emulator::amd(card(name)), filters));
}
