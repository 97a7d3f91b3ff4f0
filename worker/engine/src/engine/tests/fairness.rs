//! What one request's size does to the steps of the others.

use spillway_ir::Strategy;
use spillway_proto::{Penalties, Request};

use super::fake::{Call, setup};
use super::*;

fn ask(tenant: &str, token: u32, prompt_len: usize) -> Request {
    Request { tenant: tenant.into(), prompt: vec![token; prompt_len], ..request(0, 1) }
}

/// The requests that get a token in the next step.
fn answered(engine: &mut Engine) -> Vec<u64> {
    let updates = engine.step().unwrap().updates;
    updates.iter().filter(|update| !update.tokens.is_empty()).map(|update| update.request_id).collect()
}

#[test]
fn a_short_prompt_joins_the_next_step_of_a_long_one_whoever_sent_it() {
    for tenant in ["long", "other"] {
        let (mut fake, limits) = setup(80, 4, 512, false);
        let calls = fake.calls.clone();
        let engine = &mut Engine::new(&mut fake, limits);
        apply(engine, admit(0, 1, ask("long", 1, 4000)));
        assert_eq!(answered(engine), [0; 0]);
        apply(engine, admit(1, 1, ask(tenant, 2, 8)));
        assert_eq!(answered(engine), [1]);
        assert_eq!(calls.lock().unwrap()[2], Call::Launch(vec![128, 8]));
    }
}

#[test]
fn many_prompts_of_one_tenant_take_no_more_than_its_share() {
    let (mut fake, limits) = setup(80, 32, 256, false);
    let engine = &mut Engine::new(&mut fake, limits);
    (0..30).for_each(|id| apply(engine, admit(id, 1, ask("many", id as u32, 100))));
    apply(engine, admit(30, 1, ask("other", 30, 120)));
    assert!(answered(engine).contains(&30));
}

#[test]
fn choices_start_together_once_their_prefix_is_computed() {
    let (mut fake, limits) = setup(80, 8, 512, false);
    fake.recurrent = false;
    let engine = &mut Engine::new(&mut fake, Limits { recurrent: false, ..limits });
    (0..8).for_each(|id| apply(engine, admit(id, 1, ask("", 1, 500))));
    assert_eq!([answered(engine), answered(engine)], [vec![0], Vec::from_iter(1..8)]);
}

#[test]
fn slow_steps_are_shortened_on_a_cpu_but_not_on_a_gpu() {
    for (ahead, strategy, chunks) in [
        (false, Strategy::Resident, [64, 128, 128]),
        (true, Strategy::Resident, [512; 3]),
        (false, Strategy::Hybrid, [512; 3]),
    ] {
        let (mut fake, mut limits) = setup(80, 4, 512, ahead);
        limits.backend_config.experts.strategy = strategy;
        let calls = fake.calls.clone();
        let launched = || {
            let rows = |call: &Call| if let Call::Launch(rows) = call { Some(rows[0]) } else { None };
            Vec::from_iter(calls.lock().unwrap().iter().filter_map(rows))
        };
        let engine = &mut Engine::new(&mut fake, limits);
        apply(engine, admit(0, 1, ask("", 1, 4000)));
        for _ in 0..3 {
            engine.set_time(Duration::from_millis(10) * launched().iter().sum::<usize>() as u32);
            engine.step().unwrap();
        }
        assert_eq!(launched()[..3], chunks);
    }
}

#[test]
fn requests_take_turns_when_their_biases_do_not_fit_in_one_step() {
    const VOCABULARY: u32 = 100_000;
    let (mut fake, limits) = setup(8, 2, 16, false);
    let engine = &mut Engine::new(&mut fake, Limits { unpadded_vocab: VOCABULARY as usize, ..limits });
    let penalties = Some(Penalties { bias: (0..VOCABULARY).map(|id| (id, 1.0)).collect(), ..Default::default() });
    (0..2).for_each(|id| apply(engine, admit(id, 1, Request { penalties: penalties.clone(), ..request(5, 9) })));
    assert_eq!([(); 4].map(|()| engine.schedule_rows().unwrap()), [[5, 0], [0, 5], [5, 0], [0, 5]]);
}
