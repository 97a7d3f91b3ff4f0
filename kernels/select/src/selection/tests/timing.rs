//! Timing, on a device whose clock follows a script.

use std::path::Path;
use std::sync::{Arc, Mutex};

use spillway_gpu::GpuDevice;
use spillway_gpu::aot::Architecture;
use spillway_ir::{
    Backend, Batch, Buf, DeviceInfo, Footprint, Format, Fusion, KernelTime, Linear, Noise, Norm, Progress, SampledToken,
};

use crate::Reference;
use crate::catalog::tests::dry::DryRunDriver;
use crate::probe::alone;
use crate::selection::timer::CONFIG;
use crate::selection::*;

const VARIANTS: [&str; 3] = ["first", "second", PORTABLE];

/// Microseconds for one token, for several streams and for a prompt, by variant.
type Speeds = [[u64; 3]; 3];
const FIRST_IS_BEST: Speeds = [[20, 30, 500], [21, 29, 510], [90, 200, 9000]];
const SECOND_IS_BEST: Speeds = [[50, 60, 500], [20, 30, 510], [90, 200, 9000]];

#[derive(Clone)]
struct Clocked {
    identity: &'static str,
    speeds: Speeds,
    /// The variant that gives wrong numbers.
    wrong: &'static str,
    /// Whether all variants launch the same kernels for a decode step.
    same_decode: bool,
    /// What a step takes more, by the number of timed loads and of timed steps before it.
    noise: fn(usize, usize) -> u64,
    /// Those two counts.
    timed: Arc<Mutex<(usize, usize)>>,
}

fn clocked(speeds: Speeds) -> Clocked {
    Clocked { identity: "card", speeds, wrong: "", same_decode: false, noise: |_, _| 0, timed: Arc::default() }
}

impl Device for Clocked {
    fn info(&self) -> DeviceInfo {
        DeviceInfo { family: "test", ..Reference.info() }
    }

    fn identity(&self) -> Option<String> {
        Some(self.identity.into())
    }

    fn candidates(&self, _: &Op) -> Vec<Candidate> {
        VARIANTS.map(|variant| Candidate { variant, unsuited: None }).into()
    }

    /// It takes the speed of the first variant, and running apart that of the second.
    fn fusions(&self, ops: &[Op], _: &Choices) -> Vec<Fusion> {
        let fusion = Fusion { key: KernelKey { op: "triple", format: "f32".into() }, ops: 3 };
        Vec::from_iter(matches!(ops, [Op::Norm(_), Op::Linear(_), Op::Norm(_), ..]).then_some(fusion))
    }

    fn footprint(&self, _: &Program, _: &BackendConfig) -> Footprint {
        Footprint::default()
    }

    fn load(
        &self,
        program: Arc<Program>,
        config: &BackendConfig,
        choices: &Choices,
        p: Progress,
    ) -> Result<Box<dyn Backend>> {
        let variant = match self.fusions(&program.ops, choices).pop() {
            Some(fusion) => VARIANTS[usize::from(!choices.fuses(&fusion.key))],
            None => choices.variant(&program.ops[0]),
        };
        let inner = Reference.load(program.clone(), config, &Choices::default(), p)?;
        Ok(Box::new(Loaded { device: self.clone(), program, inner, variant, profiling: false, step: 0 }))
    }
}

struct Loaded {
    device: Clocked,
    program: Arc<Program>,
    inner: Box<dyn Backend>,
    variant: &'static str,
    profiling: bool,
    step: usize,
}

impl Backend for Loaded {
    fn launch(&mut self, batch: &Batch) -> Result<()> {
        self.step = if batch.sequences[0].rows > 1 { 2 } else { usize::from(batch.sequences.len() > 1) };
        if self.profiling {
            batch.check(&self.program, &CONFIG, &self.program.windows())
        } else {
            self.inner.launch(batch)
        }
    }

    fn collect(&mut self) -> Result<Vec<SampledToken>> {
        self.device.timed.lock().unwrap().1 += usize::from(self.profiling);
        if self.profiling { Ok(Vec::new()) } else { self.inner.collect() }
    }

    fn write(&mut self, buf: Buf, values: &[f32]) -> Result<()> {
        self.inner.write(buf, values)
    }

    fn read(&mut self, buf: Buf, rows: usize) -> Result<Vec<f32>> {
        let factor = if self.variant == self.device.wrong { 2.0 } else { 1.0 };
        Ok(self.inner.read(buf, rows)?.into_iter().map(|value| factor * value).collect())
    }

    fn set_profiling(&mut self, on: bool) {
        self.profiling = on;
        self.device.timed.lock().unwrap().0 += 1;
    }

    fn kernel_times(&self) -> Vec<KernelTime> {
        let Clocked { speeds, same_decode, noise, .. } = self.device;
        let (loads, steps) = *self.device.timed.lock().unwrap();
        let micros = speeds[VARIANTS.iter().position(|&it| it == self.variant).unwrap()][self.step];
        let name = if same_decode && self.step < 2 { "shared" } else { self.variant };
        vec![KernelTime { name: name.into(), nanoseconds: 1000 * (micros + noise(loads, steps)) }]
    }
}

struct Run {
    width: usize,
    config: BackendConfig,
    disabled: &'static [&'static str],
    afresh: bool,
}

const USUAL: Run = Run { width: 1024, config: CONFIG, disabled: &[], afresh: false };

impl Run {
    /// The winner, the losers with their reasons, and whether anything was timed.
    fn on(&self, device: &Clocked, folder: Option<&Path>) -> (&'static str, Vec<String>, bool) {
        let weight = Noise::new(1).vector(self.width, 1.0, 0.2);
        let program = alone(Op::Norm(Norm { input: Buf::UNSET, weight, eps: 1e-6, out: Buf::UNSET }));
        let tuning = Tuning { folder: folder.map(Path::to_owned), afresh: self.afresh };
        let disabled = Vec::from_iter(self.disabled.iter().map(|glob| glob.to_string()));
        *device.timed.lock().unwrap() = (0, 0);
        let selection = select_with(device, &program, &self.config, &disabled, &tuning).unwrap();
        assert_eq!(selection.degraded().is_some(), device.wrong == "first" || self.disabled.contains(&"first"));
        let kernel = &selection.kernels[0];
        assert_eq!(kernel.chosen, kernel.variant.map(|variant| format!("test.norm.f32.{variant}")));
        let losers = kernel.rejected.iter().map(|lost| format!("{} {}", lost.name, lost.reason));
        (kernel.variant.unwrap(), losers.collect(), device.timed.lock().unwrap().0 > 0)
    }
}

fn winner(device: Clocked) -> &'static str {
    USUAL.on(&device, None).0
}

#[test]
fn a_clearly_faster_candidate_wins_and_the_others_say_why_they_lost() {
    let (winner, losers, _) = USUAL.on(&clocked(SECOND_IS_BEST), None);
    assert_eq!(winner, "second");
    assert_eq!(
        losers[0],
        "test.norm.f32.first slower: 50.0 against 20.0 µs for one token, 60.0 against 30.0 µs for 8 streams, \
         500.0 against 510.0 µs for a prompt"
    );
    assert!(losers[1].starts_with("test.norm.f32.portable slower"));
    let (winner, losers, _) = USUAL.on(&clocked(FIRST_IS_BEST), None);
    assert!(winner == "first" && losers[0].starts_with("test.norm.f32.second no clear gain"), "{losers:?}");
}

#[test]
fn a_fusion_of_three_ops_is_timed_against_running_them_apart() {
    let noise = &mut Noise::new(1);
    let program = Program::isolate([
        Op::Norm(Norm { out: Buf(0), ..noise.norm(1024) }),
        Op::Linear(Linear { input: Buf(0), out: Buf(1), ..noise.linear(&[(Format::F32, 400)], 1024, false, None) }),
        Op::Norm(Norm { input: Buf(1), ..noise.norm(400) }),
    ]);
    for (speeds, chosen, loser) in
        [(FIRST_IS_BEST, "fused", "unfused no clear gain"), (SECOND_IS_BEST, "unfused", "fused slower")]
    {
        let selection =
            select_with(&clocked(speeds), &program, &CONFIG, &[], &Tuning { folder: None, afresh: false }).unwrap();
        let fusion = selection.kernels.last().unwrap();
        assert_eq!(fusion.chosen, Some(format!("test.triple.f32.{chosen}")));
        let lost = format!("{} {}", fusion.rejected[0].name, fusion.rejected[0].reason);
        assert!(lost.starts_with(&format!("test.triple.f32.{loser}")), "{lost}");
        assert_eq!(selection.degraded(), None);
    }
}

#[test]
fn a_gain_must_be_clear_and_outweigh_the_losses() {
    let slow = [900, 900, 90_000];
    for (first, second, wanted) in [
        ([100, 100, 500], [90, 90, 450], "first"),
        ([8, 8, 8], [6, 6, 6], "first"),
        ([30, 30, 500], [20, 30, 5000], "first"),
        ([30, 30, 500], [20, 30, 600], "second"),
        ([30, 30, 5000], [30, 30, 500], "second"),
        ([0, 0, 0], [0, 0, 0], "first"),
    ] {
        assert_eq!(winner(clocked([first, second, slow])), wanted, "{first:?} {second:?}");
    }
}

#[test]
fn noise_demotes_nothing_and_is_not_remembered() {
    let noises: [fn(usize, usize) -> u64; 4] = [
        // A clock that is still rising, and neighbours that take most turns, come and go, or slow all of the first
        // one's.
        |loads, _| if loads == 1 { 400 } else { 0 },
        |_, steps| if steps % 3 == 0 { 0 } else { 2000 },
        |loads, steps| if loads % 2 == 1 { steps as u64 % 7 * 50 } else { 0 },
        |loads, steps| if loads % 2 == 1 { 2000 + steps as u64 % 5 * 700 } else { 0 },
    ];
    for noise in noises {
        let folder = tempfile::tempdir().unwrap();
        let (winner, losers, _) = USUAL.on(&Clocked { noise, ..clocked(FIRST_IS_BEST) }, Some(folder.path()));
        assert!(winner == "first" && losers[0].contains("uneven"), "{losers:?}");
        assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0);
    }
    assert_eq!(winner(Clocked { same_decode: true, ..clocked(SECOND_IS_BEST) }), "first");
}

#[test]
fn speed_excuses_no_wrong_numbers_even_if_it_is_remembered() {
    let folder = tempfile::tempdir().unwrap();
    let wrong = Clocked { wrong: "second", ..clocked(SECOND_IS_BEST) };
    assert_eq!(USUAL.on(&clocked(SECOND_IS_BEST), Some(folder.path())).0, "second");
    let (winner, losers, _) = USUAL.on(&wrong, Some(folder.path()));
    assert!(winner == "first" && losers[0].starts_with("test.norm.f32.second wrong numbers"), "{losers:?}");
    assert_eq!(USUAL.on(&Clocked { wrong: "first", ..clocked(FIRST_IS_BEST) }, Some(folder.path())).0, "second");
}

#[test]
fn nothing_is_timed_for_tiny_ops_or_a_deterministic_config_and_no_disabled_candidate_wins() {
    let (device, folder) = (clocked(SECOND_IS_BEST), tempfile::tempdir().unwrap());
    assert_eq!(USUAL.on(&device, Some(folder.path())).0, "second");
    for run in [Run { width: 512, ..USUAL }, Run { config: BackendConfig { deterministic: true, ..CONFIG }, ..USUAL }] {
        assert_eq!(run.on(&device, Some(folder.path())), ("first", vec![], false));
    }
    assert_eq!(Run { disabled: &["second"], ..USUAL }.on(&device, Some(folder.path())).0, "first");
}

#[test]
fn a_winner_is_remembered_for_its_device_and_shape_until_it_is_tuned_afresh() {
    let folder = tempfile::tempdir().unwrap();
    let folder = Some(folder.path());
    let (winner, losers, timed) = USUAL.on(&clocked(SECOND_IS_BEST), folder);
    assert!(timed);
    let changed = clocked(FIRST_IS_BEST);
    assert_eq!(USUAL.on(&changed, folder), (winner, losers, false));
    assert_eq!(USUAL.on(&Clocked { identity: "new driver", ..changed.clone() }, folder).0, "first");
    assert_eq!(Run { width: 1028, ..USUAL }.on(&changed, folder).0, "first");
    assert_eq!(USUAL.on(&changed, folder).0, "second");
    assert_eq!(Run { afresh: true, ..USUAL }.on(&changed, folder).0, "first");
    assert!(matches!(USUAL.on(&clocked(SECOND_IS_BEST), folder), ("first", _, false)));
}

#[test]
fn a_file_that_is_damaged_or_cannot_be_written_is_timed_around() {
    let (device, folder) = (clocked(SECOND_IS_BEST), tempfile::tempdir().unwrap());
    let timed_again = |folder| matches!(USUAL.on(&device, Some(folder)), ("second", _, true));
    assert!(timed_again(folder.path()));
    let path = std::fs::read_dir(&folder).unwrap().next().unwrap().unwrap().path();
    let sound = std::fs::read_to_string(&path).unwrap();
    for damaged in [
        sound[..sound.len() / 2].to_owned(),
        sound.replace("\"version\": 2", "\"version\": 3"),
        sound.replace("\"winner\": \"second\"", "\"winner\": \"third\""),
        sound.replace("\"card\"", "\"another card\""),
    ] {
        assert_ne!(damaged, sound);
        std::fs::write(&path, damaged).unwrap();
        assert!(timed_again(folder.path()));
        assert_eq!(std::fs::read_to_string(&path).unwrap(), sound);
    }
    // Not even root can make a folder where a file is.
    assert!(timed_again(&path) && timed_again(&path));
}

/// That keeps noise in decode from costing Hopper its faster prefill.
#[test]
fn a_gpu_takes_every_timed_step_and_its_two_fastest_matmuls_tie_in_decode() {
    let device = GpuDevice::new(Arc::new(DryRunDriver::new(Architecture::new(90, 227 << 10).target(132))));
    for ops in by_kernel(&crate::device_query::sample_program()).into_values() {
        let program = timer::program(std::slice::from_ref(ops[0])).unwrap();
        let launched = |candidate: &Candidate| {
            let choices = Choices([(ops[0].key(), candidate.variant)].into());
            timer::time(&device, &program, &choices).unwrap().map(|timing| timing.kernels)
        };
        let candidates = device.candidates(ops[0]);
        let launched = Vec::from_iter(candidates.iter().map(launched));
        assert!(launched.iter().flatten().all(|kernels| kernels.len() > 2), "{launched:?}");
        if candidates[0].variant == "warpgroup" {
            assert_eq!(launched[0][..2], launched[1][..2]);
            // Without a card, no token is routed, and the LM head takes only a prompt's last row.
            assert!(launched[0][2] != launched[1][2] || matches!(ops[0], Op::Moe(_) | Op::Sample(_)));
        }
    }
}
