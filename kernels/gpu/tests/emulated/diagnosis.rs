//! What `spillway inspect` and `doctor` ask of a GPU, and what a worker says when its driver restricts pinned memory.

use std::sync::Arc;

use spillway_gpu::{GpuDevice, Nvrtc, device_query};
use spillway_ir::{
    BackendConfig, Batch, Choices, Device, Error, ExpertSettings, Format, Op, Place, Placement, Sequence, Stats,
    Strategy, Token, UseKind,
};
use spillway_kernels::Reference;
use spillway_kernels::device_query::sample_program;
use spillway_kernels::parity::models;

use crate::driver::Emulator;

const CONFIG: BackendConfig = BackendConfig {
    max_num_batched_tokens: 4,
    elastic_tokens: 0,
    sequences: 1,
    state_slots: 1,
    pages: 1,
    elastic_pages: 0,
    deterministic: false,
    experts: ExpertSettings { strategy: Strategy::Offload, cache_slots: 2, pin_limit: None, ram_bytes: 0 },
    cpu_threads: Some(1),
};

fn refusing_after(pins: usize) -> Arc<Emulator> {
    let emulator = Emulator::new(86, 99 << 10);
    emulator.state.lock().unwrap().max_pins = Some(pins);
    Arc::new(emulator)
}

/// Takes a token through two layers of experts, holds it against the reference, and returns the warnings and counts.
pub fn run_experts(device: &dyn Device, strategy: Strategy) -> (Vec<String>, Stats) {
    let cache_slots = if strategy == Strategy::Cpu { 0 } else { CONFIG.experts.cache_slots };
    let config = BackendConfig { experts: ExpertSettings { strategy, cache_slots, ..CONFIG.experts }, ..CONFIG };
    let mut program = sample_program();
    program.ops.retain(|op| matches!(op, Op::Moe(_)));
    let (input, out) = program.moes().next().map(|moe| (moe.input, moe.out)).unwrap();
    let (width, program) = (program.buffers[input.0].width, Arc::new(program));
    let run = |device: &dyn Device| {
        let mut backend = device.load(program.clone(), &config, &Choices::default(), &|_, _| ()).unwrap();
        backend.write(input, &Vec::from_iter((0..width).map(|i| (i * 5 % 17) as f32 / 8.0 - 1.0))).unwrap();
        backend.write(out, &vec![0.0; width]).unwrap();
        let sequences = vec![Sequence { rows: 1, position: 0, pages: vec![0], ..Sequence::default() }];
        backend.launch(&Batch { tokens: vec![Token::Id(0)], sequences, ..Batch::default() }).unwrap();
        backend.collect().unwrap();
        (backend.read(out, 1).unwrap(), backend.warnings(), backend.stats())
    };
    let (found, warnings, stats) = run(device);
    let (wanted, ..) = run(&Reference);
    let error: f32 = found.iter().zip(&wanted).map(|(found, wanted)| (found - wanted).powi(2)).sum();
    assert!(error.sqrt() < 1.2e-2 * wanted.iter().map(|value| value * value).sum::<f32>().sqrt());
    (warnings, stats)
}

#[test]
fn heads_that_forget_at_once_do_not_fail_a_right_kernel() {
    let mut program = models::hybrid(Format::Bf16);
    program.ops.retain(|op| matches!(op, Op::GatedDelta(_)));
    let Some(Op::GatedDelta(op)) = program.ops.first_mut() else { panic!("the model has no such op") };
    (op.decay, op.dt_bias, op.eps) = (vec![-16.0; op.value_heads].into(), vec![1.0; op.value_heads].into(), 1e-12);
    // With small taps, q and k have no common direction.
    op.conv = op.conv.iter().map(|tap| 0.07 * tap).collect();
    let device = GpuDevice::new(Arc::new(Emulator::new(86, 99 << 10)));
    let selection = spillway_kernels::select(&device, &program, &CONFIG, &[]).unwrap();
    assert_eq!(selection.degraded(), None);
}

#[test]
fn pinning_that_is_refused_partway_is_said_and_changes_no_result() {
    // The transfer buffers and one layer of two.
    let (warnings, stats) = run_experts(&GpuDevice::new(refusing_after(2)), Strategy::Offload);
    assert!(warnings[0].starts_with("only 8 of 16 experts could be pinned (out of pinnable memory)"), "{warnings:?}");
    assert!(stats.expert_cpu_runs > 0, "{stats:?}");
}

#[test]
fn misses_are_copied_where_a_running_kernel_cannot_share_flags_with_the_cpu() {
    for late in [false, true] {
        let emulator = Emulator::new(86, 99 << 10);
        emulator.state.lock().unwrap().shadows = late.then(Default::default);
        let (warnings, stats) = run_experts(&GpuDevice::new(Arc::new(emulator)), Strategy::Cpu);
        assert_eq!(warnings.iter().any(|warning| warning.contains("share flags")), late, "{warnings:?}");
        assert_eq!((stats.expert_cpu_runs == 0, stats.expert_fetches > 0), (late, late), "{stats:?}");
    }
}

#[test]
fn a_table_that_cannot_be_pinned_is_left_to_the_planner_and_takes_no_device_memory() {
    let mut program = sample_program();
    program.ops.truncate(1);
    let emulator = refusing_after(0);
    let device = GpuDevice::new(emulator.clone());
    let mut on_device = |placement| {
        program.ops[0].matrices_mut()[0][0].placement = Some(placement);
        device.footprint(&program, &CONFIG).total(Place::Device)
    };
    let [whole, mapped, pinned] = [Placement::Device, Placement::Mapped, Placement::Pinned].map(&mut on_device);
    let table = program.ops[0].table().unwrap().data.len() as u64;
    assert_eq!([whole - mapped, whole - pinned], [table; 2]);
    let refusal = device.load(program.into(), &CONFIG, &Choices::default(), &|_, _| ()).err();
    assert!(matches!(refusal, Some(Error::Unpinnable(_))), "{refusal:?}");
    assert_eq!(emulator.state.lock().unwrap().allocated(), 0);
}

#[test]
fn a_trial_finds_how_much_can_be_pinned_and_keeps_none() {
    let emulator = refusing_after(3);
    for (asked, pinned, refused) in [(10_000, 10_000, false), (1 << 20, 3 * 4096, true)] {
        let card = device_query::card(&*emulator, asked, 4096);
        assert_eq!((card.pinned, card.refusal.is_some()), (pinned, refused));
        assert_eq!(emulator.state.lock().unwrap().pinned(), 0);
    }
}

#[test]
fn an_hypothetical_card_needs_what_a_real_one_does_but_for_what_its_multiprocessors_size() {
    let needs = |device: &dyn Device| {
        let mut footprint = device.footprint(&sample_program(), &CONFIG);
        footprint.0.retain(|line| ![UseKind::Driver, UseKind::KernelScratch].contains(&line.kind));
        footprint
    };
    let hypothetical = needs(&*device_query::hypothetical(1 << 30));
    assert!(hypothetical.total(Place::Device) > 0 && hypothetical.total(Place::Host) > 0);
    assert_eq!(hypothetical, needs(&GpuDevice::new(refusing_after(0))));
}

#[test]
fn the_kernel_that_injects_faults_compiles() {
    Nvrtc::open(90, i32::MAX).unwrap().compile(device_query::FAULT_KERNEL).unwrap();
}
