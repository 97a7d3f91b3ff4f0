//! That the suite notices what a device lacks.

use std::sync::Arc;

use spillway_gpu::GpuDevice;
use spillway_ir::Activation::Clamped;
use spillway_ir::{Backend, BackendConfig, DeviceInfo, Footprint, Mlp, Noise, Op, Place, Progress, Result};

use super::cells::gaps;
use super::*;
use crate::Reference;
use crate::catalog::Architecture;
use crate::catalog::tests::dry::DryRunDriver;
use crate::selection::timer::CONFIG;

/// The reference with a `fast` variant, where the named kernels decline every op. It changes each op it loads.
struct Lacking(&'static [&'static str], Change);

type Change = fn(&mut Op);

impl Device for Lacking {
    fn info(&self) -> DeviceInfo {
        DeviceInfo { family: "test", ..Reference.info() }
    }

    fn candidates(&self, op: &Op) -> Vec<Candidate> {
        let lacks = |variant| self.0.contains(&kernel_name("test", &op.key(), variant).as_str());
        ["fast", PORTABLE].map(|variant| Candidate { variant, unsuited: lacks(variant).then(String::new) }).into()
    }

    fn footprint(&self, program: &Program, config: &BackendConfig) -> Footprint {
        Reference.footprint(program, config)
    }

    fn load(
        &self,
        program: Arc<Program>,
        config: &BackendConfig,
        _: &Choices,
        p: Progress,
    ) -> Result<Box<dyn Backend>> {
        let mut program = Program::clone(&program);
        program.ops.iter_mut().for_each(self.1);
        Reference.load(program.into(), config, &Choices::default(), p)
    }
}

#[test]
fn a_missing_cell_fails_the_suite() {
    let device = Lacking(&["test.embed.iq2_s.portable", "test.embed.q5_k.fast", "test.embed.tq2_0.fast"], |_| ());
    let report = run(&device, &Options { filter: Some("*.embed.*".into()), full: false }, &mut |_| ());
    let failed: Vec<_> = report.failures().map(|check| &check.name).collect();
    assert_eq!(failed, ["test.embed.iq2_s.portable/cell", "test.embed.q5_k.tuned/cell"]);
}

#[test]
fn a_cell_without_a_case_is_a_gap() {
    let mut cases = cases::quick();
    assert!(gaps(&Lacking(&[], |_| ()), &cases).is_empty());
    cases.retain(|case| case.program.ops[0].key() != KernelKey { op: "feed", format: "iq1_m".into() });
    let missing: Vec<_> = gaps(&Lacking(&[], |_| ()), &cases).into_iter().map(|gap| gap.kernel).collect();
    assert_eq!(missing, ["test.feed.iq1_m.portable"]);
}

fn each_mlp(op: &mut Op, change: fn(&mut Mlp)) {
    match op {
        Op::Ffn(op) => change(&mut op.mlp),
        Op::Moe(op) => op.experts.iter_mut().for_each(change),
        _ => {}
    }
}

#[test]
fn a_kernel_that_gets_one_field_wrong_fails_its_cases() {
    #[rustfmt::skip]
    let flaws: [(&str, Change); 8] = [
        ("*.fast/sigmoid-selection-bias", |op| if let Op::Moe(op) = op { op.router.selection_bias = None }),
        ("*.experts.*.fast/sigmoid*", |op| if let Op::Moe(op) = op { op.router.scale = 1.0 }),
        ("*.fast/window*", |op| if let Op::Attention(op) = op { op.window = op.window.map(|window| window + 1) }),
        ("*.fast/*sinks*", |op| if let Op::Attention(op) = op { op.sinks = None }),
        ("*.fast/interleaved*", |op| if let Op::GatedDelta(op) = op { op.interleaved = false }),
        ("*.fast/clamped-odd", |op| each_mlp(op, |mlp| mlp.activation = Clamped { alpha: 1.702, limit: 7.0 })),
        ("*.fast/biased", |op| each_mlp(op, |mlp| mlp.biases = None)),
        ("*.experts.*.fast/biased", |op| if let Op::Moe(op) = op { op.router.bias = None }),
    ];
    for (filter, flaw) in flaws {
        let options = Options { filter: Some(filter.into()), full: false };
        let report = run(&Lacking(&[], flaw), &options, &mut |_| ());
        let caught = |check: &Check| check.failure.as_ref().is_some_and(|why| why.starts_with("wrong numbers"));
        assert!(!report.checks.is_empty() && report.checks.iter().all(caught), "{:#?}", report.checks);
    }
}

#[test]
fn the_cpu_computes_the_parts_that_a_gpu_refuses_by_name() {
    let noise = &mut Noise::new(1);
    let mut ops = Vec::new();
    for (mut op, value_dim) in
        [(noise.attention([4, 2, 48, 16], true, true), 20), (noise.sparse([2, 1, 16, 4], [2, 8, 4, 5]), 40)]
    {
        op.kv.value_dim = value_dim;
        ops.push((Op::Attention(op), "keys and values of one size"));
    }
    let cpu = spillway_cpu::CpuDevice::open(Some(2)).unwrap();
    let gpu = GpuDevice::new(Arc::new(DryRunDriver::new(Architecture::new(90, 227 << 10).target(132))));
    for (op, refusal) in ops {
        let program = Arc::new(Program::isolate([op]));
        let probe = Probe::new(program.clone(), cases::USUAL).unwrap();
        for choices in [fastest(&cpu, &program), Choices::default()] {
            probe.check(&cpu, &choices, RESIDENT, None).unwrap();
        }
        let refused = probe.check(&gpu, &Choices::default(), RESIDENT, None).unwrap_err().to_string();
        assert!(refused.contains(refusal), "{refused}");
        assert!(gpu.footprint(&program, &CONFIG).total(Place::Device) > 0);
    }
}
