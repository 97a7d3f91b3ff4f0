//! The self-test notices a broken form that only a model's real sizes, or a rare kind of step, would launch.

use std::ffi::c_char;
use std::sync::Arc;

use spillway_gpu::GpuDevice;
use spillway_ir::{BackendConfig, ExpertSettings, Format, Matrix, Op, Program, Strategy};
use spillway_kernels::parity::models;
use spillway_kernels::{Selection, select};

use crate::driver::{Emulator, Entry};
use crate::elastic_kv::CONFIG;

extern "C" fn do_nothing(_: *const u32, _: u32, _: u32, _: *const u8, _: u32) -> *const c_char {
    std::ptr::null()
}

/// For a kernel that writes addresses, which the next one would follow.
extern "C" fn trap(_: *const u32, _: u32, _: u32, _: *const u8, _: u32) -> *const c_char {
    c"it trapped".as_ptr()
}

fn broken(emulator: Emulator, texts: &[&'static str], entry: Entry) -> Emulator {
    emulator.state.lock().unwrap().broken = Some((texts.into(), entry));
    emulator
}

fn select_on(emulator: Emulator, program: &Program, config: &BackendConfig) -> Selection {
    select(&GpuDevice::new(Arc::new(emulator)), program, config, &[]).unwrap()
}

fn assert_rejects(selection: &Selection, kernel: &str, reason: &str) {
    let mut rejected = selection.kernels.iter().flat_map(|kernel| &kernel.rejected);
    assert!(rejected.any(|it| it.name == kernel && it.reason.to_string().starts_with(reason)), "{selection:#?}");
}

fn only(mut program: Program, name: &str) -> Program {
    program.ops = Vec::from_iter(program.ops.into_iter().rfind(|op| op.key().op == name));
    program
}

#[test]
fn disabled_kernels_include_those_that_the_cpu_runs_experts_on() {
    let (device, program) =
        (GpuDevice::new(Arc::new(Emulator::new(86, 99 << 10))), only(models::hybrid(Format::Bf16), "experts"));
    let host = |glob: &str| {
        let selection = select(&device, &program, &CONFIG, &[glob.into()]).unwrap();
        (selection.choices().unwrap().host_variant(), selection.warnings.len())
    };
    let variants = spillway_cpu::ExpertRunner::variants();
    assert_eq!(host(variants[0]), (variants.get(1).copied(), 0));
    assert_eq!(host("cpu.experts.bf16.*"), (Some("portable"), 0));
    assert_eq!(host("cpu.experts.q4_k.*"), (None, 1));
}

#[test]
fn split_kv_for_a_short_turn_on_a_long_prefix_is_probed() {
    let (emulator, program) = (Emulator::new(86, 99 << 10), only(models::dense(Format::Bf16), "attention"));
    let selection = select_on(broken(emulator, &["#define PARTIAL 1"], do_nothing), &program, &CONFIG);
    assert_rejects(&selection, "cuda.attention.f32.tensor", "wrong numbers");
    assert_eq!(selection.kernels[0].chosen.as_deref(), Some("cuda.attention.f32.portable"));
}

#[test]
fn routing_for_the_models_own_number_of_experts_and_the_caches_kernels_are_probed() {
    let mut program = only(models::hybrid(Format::Bf16), "experts");
    let [Op::Moe(op)] = &mut program.ops[..] else { unreachable!() };
    op.router.weights = Matrix::random(Format::Bf16, 256, op.router.weights.cols, 1);
    op.experts = op.experts.iter().cycle().take(256).cloned().collect();
    let config = BackendConfig { experts: ExpertSettings { strategy: Strategy::Hybrid, ..CONFIG.experts }, ..CONFIG };
    let (card, kernel) = (|| Emulator::new(60, 48 << 10), "cuda.experts.bf16.simt");

    assert_eq!(select_on(card(), &program, &config).kernels[0].chosen.as_deref(), Some(kernel));
    for file in [r#""moe/expert_cache_plan.cu""#, r#""moe/router_top_k.cu""#] {
        let selection = select_on(broken(card(), &[file, "#define EXPERTS 256"], trap), &program, &config);
        assert_rejects(&selection, kernel, "failed: it trapped");
    }
    for file in [r#""moe/cpu_dispatch.cu""#, r#""moe/elastic_kv_resize.cu""#] {
        assert_rejects(&select_on(broken(card(), &[file], do_nothing), &program, &config), kernel, "wrong numbers");
    }
}

#[test]
fn fusions_are_probed_and_listed() {
    let pairs = [
        (models::hybrid(Format::Fp8Block), "experts", "cuda.experts-norm.fp8-block.fused"),
        (models::streams(Format::Bf16), "join", "cuda.join-mix.bf16.fused"),
    ];
    for (mut program, first, name) in pairs {
        let at = program.ops.iter().rposition(|op| op.key().op == first).unwrap();
        program.ops = program.ops[at..at + 2].into();
        let config = BackendConfig { elastic_pages: 0, ..CONFIG };
        let selection = select_on(Emulator::new(86, 99 << 10), &program, &config);
        assert_eq!((selection.kernels[2].chosen.as_deref(), selection.degraded()), (Some(name), None));
    }
}
