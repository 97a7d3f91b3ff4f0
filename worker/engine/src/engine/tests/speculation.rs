//! Speculative decoding on a simulated clock: the depth that is chosen, and what drafts leave in the cache.

use std::sync::{Arc, Mutex};

use spillway_ir::{Batch, Buf, PAGE_TOKENS};

use super::prefix_cache::{ask, run};
use super::*;

/// A machine and a text. Times are in plain steps.
#[derive(Debug, Clone, Copy)]
struct World {
    streams: usize,
    /// Of a draft's row, of having any, and of a pass of the head.
    row: f64,
    entry: f64,
    level: f64,
    /// How far a step's time strays, as when experts miss.
    jitter: f64,
    /// The share of drafts that are all but certain, and the chance of the others.
    easy: f64,
    hard: f64,
}

const RESIDENT: World = World { streams: 1, row: 0.08, entry: 0.02, level: 0.09, jitter: 0.02, easy: 0.6, hard: 0.45 };
const OFFLOADED: World = World { row: 0.52, level: 0.05, jitter: 0.4, ..RESIDENT };
const USELESS_HEAD: World = World { easy: 0.0, hard: 0.0, ..OFFLOADED };

/// The fake, with a head that is right as often as the world says, and surer when it is.
struct Simulated {
    fake: Fake,
    shared: Arc<Mutex<(World, f64)>>,
    rng: fastrand::Rng,
}

impl Backend for Simulated {
    fn launch(&mut self, batch: &Batch) -> Result<()> {
        self.fake.launch(batch)
    }

    fn collect(&mut self) -> Result<Vec<SampledToken>> {
        let (world, now) = &mut *self.shared.lock().unwrap();
        let Batch { drafting, tokens, sequences, .. } = &self.fake.queue[0];
        let (drafting, drafts) = (*drafting, (tokens.len() - sequences.len()) as f64);
        let jitter = 1.0 + world.jitter * (2.0 * self.rng.f64() - 1.0);
        *now +=
            if drafting { world.level } else { jitter * (1.0 + world.entry * drafts.min(1.0) + world.row * drafts) };
        let mut answers = self.fake.collect()?;
        for answer in answers.iter_mut().filter(|_| drafting) {
            let chance = if self.rng.f64() < world.easy { 0.97 } else { world.hard };
            // It is not calibrated.
            answer.logprob = (0.05 + 0.8 * chance as f32).ln();
            answer.token = (answer.token + u32::from(self.rng.f64() >= chance)) % POISON;
        }
        Ok(answers)
    }

    fn runs_ahead(&self) -> bool {
        true
    }

    fn write(&mut self, buf: Buf, values: &[f32]) -> Result<()> {
        self.fake.write(buf, values)
    }

    fn read(&mut self, buf: Buf, rows: usize) -> Result<Vec<f32>> {
        self.fake.read(buf, rows)
    }
}

/// A stream's tokens for the time of a plain step, in each of these worlds in turn.
fn speeds<const N: usize>(worlds: [World; N], depth: Option<usize>) -> [f64; N] {
    const REQUESTS: u32 = 20;
    const TOKENS: u32 = 150;
    let streams = worlds[0].streams;
    let (mut fake, limits) = setup(4 * streams, streams, 128, true);
    let backend_config = BackendConfig { state_slots: 9 * streams, ..limits.backend_config };
    let drafting = DraftConfig { lookup: false, head: true, depth };
    let limits = Limits { backend_config, drafting, reuses_prefixes: false, ..limits };
    fake.configure(&limits);
    fake.head_errs = false;
    let shared = Arc::new(Mutex::new((worlds[0], 0.0)));
    let mut backend = Simulated { fake, shared: shared.clone(), rng: fastrand::Rng::with_seed(1) };
    let clock = shared.clone();
    let now = move || Duration::from_secs_f64(clock.lock().unwrap().1);
    let mut engine = Engine::new(&mut backend, limits).with_stopwatch(now.clone());
    worlds.map(|world| {
        shared.lock().unwrap().0 = world;
        let began = now();
        for _ in 0..REQUESTS {
            (0..streams as u64).for_each(|id| apply(&mut engine, admit(id, 1, request(1, TOKENS))));
            while !engine.is_idle() {
                engine.set_time(now());
                engine.step().unwrap();
            }
        }
        f64::from(REQUESTS * TOKENS) / (now() - began).as_secs_f64()
    })
}

#[test]
fn the_adaptive_depth_matches_the_best_fixed_one_and_loses_nothing_where_none_pays() {
    for world in [
        RESIDENT,
        OFFLOADED,
        USELESS_HEAD,
        World { easy: 1.0, ..RESIDENT },
        World { easy: 0.0, hard: 0.7, ..RESIDENT },
        World { easy: 0.2, ..OFFLOADED },
        World { row: 1.2, ..OFFLOADED },
        World { entry: 2.5, ..RESIDENT },
        World { streams: 16, row: 0.025, level: 0.04, ..RESIDENT },
    ] {
        let ([adaptive], fixed) = (speeds([world], None), [1, 2, 3, 5, 7].map(|depth| speeds([world], Some(depth))[0]));
        let best = fixed.into_iter().fold(0.0, f64::max);
        println!("{adaptive:.3} against {fixed:.3?} in {world:?}");
        assert!(adaptive > 0.97 * best.max(1.0), "{adaptive} against {fixed:?} in {world:?}");
    }
}

#[test]
fn confidence_beats_every_fixed_depth_where_rows_are_dear() {
    let [adaptive] = speeds([OFFLOADED], None);
    assert!((1..=4).all(|depth| adaptive > 1.04 * speeds([OFFLOADED], Some(depth))[0]), "{adaptive}");
}

#[test]
fn drafts_come_back_when_they_pay_again() {
    let [alone] = speeds([RESIDENT], None);
    for bad in [USELESS_HEAD, World { row: 1.5, ..RESIDENT }] {
        let [_, during, _, after] = speeds([RESIDENT, bad, RESIDENT, RESIDENT], None);
        assert!(during > 0.95 && after > 0.96 * alone, "{during}, then {after} of {alone}, in {bad:?}");
    }
}

#[test]
fn drafts_pass_the_end_of_a_page_and_leave_the_snapshot_that_plain_steps_would() {
    let (mut fake, limits) = setup(8, 1, 100, true);
    let backend_config = BackendConfig { state_slots: 12, ..limits.backend_config };
    let drafting = DraftConfig { lookup: false, head: true, depth: Some(6) };
    let limits = Limits { backend_config, drafting, ..limits };
    fake.configure(&limits);
    fake.head_errs = false;
    let calls = fake.calls.clone();
    let engine = &mut Engine::new(&mut fake, limits);
    let prompt = &[1; 5][..];
    let (_, reply) = run(engine, [ask(&[prompt], &[], 1 + 7 * 30)]);
    assert_eq!(calls.lock().unwrap().iter().filter(|call| **call == Call::Launch(vec![7])).count(), 30);
    assert_eq!(engine.cache.snapshot_count(), 1);
    assert_eq!(run(engine, [ask(&[prompt, &reply, &[2; 9]], &[], 1)]).0, [3 * PAGE_TOKENS as u32]);
}
