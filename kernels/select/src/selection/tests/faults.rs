//! Kernels that fail, or give wrong numbers.

use std::sync::Arc;

use spillway_ir::{
    Backend, Batch, Buf, DeviceInfo, ExpertSettings, Footprint, Format, Fusion, Progress, SampledToken, Strategy,
};

use crate::Reference;
use crate::parity::{self, models};
use crate::selection::*;

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    None,
    Unsuited,
    NoLoad,
    NoLaunch,
    Panic,
    /// Every value is 3% too large.
    Drift,
    OneNan,
    /// The last value of a decode step with more than 16 sequences is lost.
    LargeDecode,
    /// Recurrent state is always updated in place.
    NoUndo,
    /// Pages are taken to be in rising order.
    SortedPages,
    NoTopP,
    /// Misses fail.
    ResidentOnly,
    NoWindow,
    /// Fused with the norm after it, an op drifts.
    Fusion,
}

/// The reference, with a `fast` variant of one op that has a flaw.
#[derive(Clone, Copy)]
struct Flawed(&'static str, Flaw);

impl Device for Flawed {
    fn info(&self) -> DeviceInfo {
        DeviceInfo { family: "test", memory: Some(1 << 30), ..Reference.info() }
    }

    fn candidates(&self, op: &Op) -> Vec<Candidate> {
        let fast = Candidate { variant: "fast", unsuited: (self.1 == Flaw::Unsuited).then(|| "too old".into()) };
        (op.key().op == self.0).then_some(fast).into_iter().chain(Reference.candidates(op)).collect()
    }

    fn fusions(&self, ops: &[Op], _: &Choices) -> Vec<Fusion> {
        let [first, Op::Norm(_), ..] = ops else { return Vec::new() };
        let fusable = self.1 == Flaw::Fusion && first.name() == self.0;
        Vec::from_iter(fusable.then(|| Fusion { key: KernelKey { op: "pair", ..first.key() }, ops: 2 }))
    }

    fn footprint(&self, program: &Program, config: &BackendConfig) -> Footprint {
        Reference.footprint(program, config)
    }

    fn load(
        &self,
        program: Arc<Program>,
        config: &BackendConfig,
        choices: &Choices,
        p: Progress,
    ) -> Result<Box<dyn Backend>> {
        let flaw = if program.ops.iter().any(|op| choices.variant(op) == "fast") { self.1 } else { Flaw::None };
        let fused = by_fusion(self, &program, choices).keys().any(|key| choices.fuses(key));
        let flaw = if fused { Flaw::Drift } else { flaw };
        let misses =
            config.experts.strategy != Strategy::Resident && config.experts.cache_slots < program.expert_count();
        if flaw == Flaw::NoLoad || flaw == Flaw::ResidentOnly && misses {
            return Err(Error::Failed("no kernel image".into()));
        }
        let mut program = Program::clone(&program);
        for op in &mut program.ops {
            if let (Op::Attention(op), Flaw::NoWindow) = (op, flaw) {
                op.window = None;
            }
        }
        Ok(Box::new(FlawedBackend { inner: Reference.load(program.into(), config, choices, p)?, flaw, sequences: 0 }))
    }
}

struct FlawedBackend {
    inner: Box<dyn Backend>,
    flaw: Flaw,
    sequences: usize,
}

impl Backend for FlawedBackend {
    fn launch(&mut self, batch: &Batch) -> Result<()> {
        let mut batch = batch.clone();
        self.sequences = batch.sequences.len();
        match self.flaw {
            Flaw::NoLaunch => return Err(Error::Failed("illegal instruction".into())),
            Flaw::Panic => panic!("index out of bounds"),
            Flaw::NoUndo => batch.sequences.iter_mut().for_each(|run| run.state_to = run.state_from),
            Flaw::SortedPages => batch.sequences.iter_mut().for_each(|run| run.pages.sort()),
            Flaw::NoTopP => {
                batch.sample_requests.iter_mut().for_each(|sample_request| sample_request.sampling.top_p = 1.0)
            }
            _ => {}
        }
        self.inner.launch(&batch)
    }

    fn collect(&mut self) -> Result<Vec<SampledToken>> {
        let mut answers = self.inner.collect()?;
        match (self.flaw, answers.last_mut()) {
            (Flaw::Drift, Some(last)) => last.logprob *= 1.03,
            (Flaw::OneNan, Some(last)) => last.logprob = f32::NAN,
            _ => {}
        }
        Ok(answers)
    }

    fn write(&mut self, buf: Buf, values: &[f32]) -> Result<()> {
        self.inner.write(buf, values)
    }

    fn read(&mut self, buf: Buf, rows: usize) -> Result<Vec<f32>> {
        let mut values = self.inner.read(buf, rows)?;
        match self.flaw {
            Flaw::Drift => values.iter_mut().for_each(|value| *value *= 1.03),
            Flaw::OneNan => values[0] = f32::NAN,
            Flaw::LargeDecode if self.sequences > 16 => *values.last_mut().unwrap() = 0.0,
            _ => {}
        }
        Ok(values)
    }
}

/// Selects among the ops of a hybrid model that `keep` names.
fn select_for(device: Flawed, keep: &[&str], disabled: &[&str]) -> Selection {
    let mut program = models::hybrid(Format::Bf16);
    program.ops.retain(|op| keep.contains(&op.key().op));
    let disabled: Vec<String> = disabled.iter().map(|glob| glob.to_string()).collect();
    select(&device, &program, &config(), &disabled).unwrap()
}

fn config() -> BackendConfig {
    let experts = ExpertSettings { strategy: Strategy::Hybrid, cache_slots: 12, pin_limit: None, ram_bytes: 0 };
    BackendConfig {
        max_num_batched_tokens: 64,
        elastic_tokens: 0,
        sequences: 4,
        state_slots: 4,
        pages: 4,
        elastic_pages: 0,
        deterministic: false,
        experts,
        cpu_threads: None,
    }
}

#[test]
fn a_sound_fast_kernel_wins_and_is_listed_first() {
    let selection = select_for(Flawed("linear", Flaw::None), &["embed", "norm", "linear"], &[]);
    let chosen: Vec<_> = selection.kernels.iter().map(|kernel| kernel.chosen.as_deref().unwrap()).collect();
    assert_eq!(chosen, ["test.linear.bf16.fast", "test.embed.bf16.portable", "test.norm.f32.portable"]);
    assert_eq!(selection.degraded(), None);
    assert_eq!(selection.choices().unwrap().0[&selection.kernels[0].key], "fast");
}

#[test]
fn a_flawed_kernel_loses_to_the_next_with_the_reason() {
    for (op, flaw, reason) in [
        ("linear", Flaw::NoLoad, "failed: no kernel image"),
        ("linear", Flaw::NoLaunch, "failed: illegal instruction"),
        ("norm", Flaw::Panic, "failed: it panicked"),
        ("experts", Flaw::ResidentOnly, "failed"),
        ("embed", Flaw::Drift, "wrong numbers"),
        ("norm", Flaw::Drift, "wrong numbers"),
        ("experts", Flaw::Drift, "wrong numbers"),
        ("attention", Flaw::Drift, "wrong numbers"),
        ("sample", Flaw::Drift, "wrong numbers"),
        ("linear", Flaw::OneNan, "wrong numbers: error NaN"),
        ("sample", Flaw::OneNan, "wrong numbers: error NaN"),
        ("linear", Flaw::LargeDecode, "wrong numbers"),
        ("gated-delta", Flaw::NoUndo, "wrong numbers"),
        ("attention", Flaw::SortedPages, "wrong numbers"),
        ("sample", Flaw::NoTopP, "wrong numbers: token"),
    ] {
        let selection = select_for(Flawed(op, flaw), &[op], &[]);
        let kernel = &selection.kernels[0];
        assert!(kernel.chosen.as_ref().unwrap().ends_with(".portable"), "{reason}: {kernel:?}");
        assert!(kernel.rejected[0].reason.to_string().starts_with(reason), "{kernel:?}");
        assert!(selection.degraded().unwrap().contains(&kernel.rejected[0].name));
    }
}

#[test]
fn ops_whose_fusion_is_wrong_or_disabled_run_apart() {
    for (disabled, reason) in [(&[][..], "wrong numbers"), (&["fused"], "disabled")] {
        let selection = select_for(Flawed("experts", Flaw::Fusion), &["experts", "norm"], disabled);
        let [experts, _, fusion] = &selection.kernels[..] else { panic!("{selection:?}") };
        assert_eq!(experts.chosen.as_deref(), Some("test.experts.bf16.fast"));
        assert_eq!(fusion.chosen.as_deref(), Some("test.pair.bf16.unfused"));
        assert!(fusion.rejected[0].reason.to_string().starts_with(reason), "{fusion:?}");
        assert!(!selection.choices().unwrap().fuses(&fusion.key));
        assert!(selection.degraded().unwrap().contains("test.pair.bf16.fused") && selection.warnings.is_empty());
    }
}

#[test]
fn an_unsuited_kernel_is_listed_but_is_no_fault() {
    let selection = select_for(Flawed("norm", Flaw::Unsuited), &["norm"], &["fast"]);
    assert_eq!(selection.kernels[0].rejected[0].reason.to_string(), "unsuited: too old");
    assert_eq!(selection.degraded(), None);
}

#[test]
fn globs_match_the_full_name_or_the_variant() {
    for (glob, disables) in [("fast", true), ("f*", true), ("test.norm.*.fast", true), ("norm", false), ("", false)] {
        let selection = select_for(Flawed("norm", Flaw::None), &["norm"], &[glob]);
        assert_eq!(selection.degraded().is_some_and(|reason| reason.contains("disabled")), disables, "{glob}");
        assert_eq!(selection.warnings.is_empty(), disables, "{glob}");
    }
}

#[test]
fn with_none_left_the_reason_and_remedy_are_given() {
    let selection = select_for(Flawed("norm", Flaw::NoLoad), &["norm"], &["portable"]);
    let Err(Error::Unavailable { reason, remedy }) = selection.choices() else { panic!("{selection:?}") };
    assert!(reason.contains("no kernel image") && reason.contains("test.norm.f32.portable"), "{reason}");
    assert!(remedy.contains("--disable-kernels"));
}

#[test]
fn a_long_window_in_a_later_layer_is_tried() {
    let mut program = models::dense(Format::F32);
    let Some(Op::Attention(last)) = program.ops.iter_mut().rfind(|op| matches!(op, Op::Attention(_))) else {
        unreachable!()
    };
    last.window = Some(4096);
    let selection = select(&Flawed("attention", Flaw::NoWindow), &program, &config(), &[]).unwrap();
    assert!(selection.choices().unwrap().0.values().all(|variant| *variant != "fast"));
}

#[test]
fn corrupt_weights_are_not_blamed_on_kernels() {
    let mut program = models::dense(Format::F32);
    let Op::Norm(norm) = &mut program.ops[1] else { unreachable!() };
    norm.weight = vec![f32::NAN; norm.weight.len()].into();
    program.ops.truncate(2);
    let error = select(&Reference, &program, &config(), &[]).unwrap_err();
    assert!(error.to_string().contains("weights give NaN"), "{error}");
}

#[test]
fn parity_reports_failures_and_kernels_that_never_ran() {
    let run = |device: Flawed, filter: &str| {
        parity::run(&device, &parity::Options { filter: Some(filter.into()), full: false }, &mut |_| ())
    };
    let report = run(Flawed("norm", Flaw::Drift), "*.norm.*");
    let failed: Vec<_> = report.failures().map(|check| &check.name).collect();
    assert_eq!(failed, ["test.norm.f32.fast/odd", "test.norm.f32.fast/tiled"]);
    assert_eq!(report.checks.len(), 4);

    let report = run(Flawed("norm", Flaw::Unsuited), "*.norm.*");
    assert!(report.passed());
    assert_eq!(report.untested[0].kernel, "test.norm.f32.fast");

    let report = run(Flawed("experts", Flaw::ResidentOnly), "*.fast/all-chosen/*");
    assert_eq!((report.checks.len(), report.failures().count()), (8, 7));
}
