//! Seeded schedules of arrivals, cancellations, delays and faults, run against fake workers that follow the contract.

mod fair_share;
mod fake;
mod world;

use std::{panic::AssertUnwindSafe, time::Duration};

use fastrand::Rng;

use super::*;
use world::{EndState, World};

const CAPACITIES: [Capacity; 3] = [
    Capacity { pages: 12, page_tokens: 4, max_running: 4, max_prefill_tokens: 8, max_model_len: 48 },
    Capacity { pages: 8, page_tokens: 4, max_running: 3, max_prefill_tokens: 16, max_model_len: 32 },
    Capacity { pages: 20, page_tokens: 2, max_running: 5, max_prefill_tokens: 3, max_model_len: 40 },
];
const ROOMY: Capacity =
    Capacity { pages: 1024, page_tokens: 4, max_running: 8, max_prefill_tokens: 64, max_model_len: 512 };

fn kind(model: ModelId, capacity: Capacity) -> Serving {
    Serving { model, capacity, degraded: false, draining: false }
}

/// One to four replicas of different sizes, which take turns at the models. Half are groups of two or three stages.
fn small_world(rng: &mut Rng, models: u64) -> World {
    let kinds = (0..rng.u64(models..=4)).map(|index| kind(index % models, CAPACITIES[index as usize % 3]));
    World::with_stages(Config { max_queued_requests: 8, ..Config::default() }, kinds.collect(), || {
        rng.usize(..4).max(1)
    })
}

fn roomy_world(rng: &mut Rng) -> World {
    World::with_stages(Config::default(), vec![kind(0, ROOMY); rng.usize(1..=3)], || rng.usize(1..=3))
}

/// It has one of three beginnings.
fn request(rng: &mut Rng, prompt: u64, max_tokens: u64) -> Submission {
    let family = rng.u64(..3);
    let prefixes = Prefixes { page_tokens: 4, hashes: (0..prompt / 4).map(|page| family << 32 | page).collect() };
    let lengths = Lengths { prompt, generated: 0, max_tokens };
    Submission { tenant: rng.u64(..3), lengths, prefixes, ..Submission::default() }
}

fn any_request(rng: &mut Rng) -> Submission {
    let (prompt, max_tokens) = (rng.u64(1..24), rng.u64(..24));
    request(rng, prompt, max_tokens)
}

fn for_seeds(seeds: u64, mut run: impl FnMut(&mut Rng)) {
    for seed in 0..seeds {
        let outcome = std::panic::catch_unwind(AssertUnwindSafe(|| run(&mut Rng::with_seed(seed))));
        assert!(outcome.is_ok(), "seed {seed} failed");
    }
}

fn fault(world: &mut World, rng: &mut Rng) {
    let index = rng.usize(..world.workers.len());
    let serving = world.workers[index].serving;
    if !world.later[index].is_empty() && rng.u8(..3) == 0 {
        return stage_fault(world, rng, index);
    }
    match (rng.u8(..20), serving) {
        (0..3, _) if !world.clients.is_empty() => world.cancel(rng.usize(..world.clients.len())),
        (3..5, _) => world.workers[index].frozen ^= true,
        (5..7, _) => world.set(index, Condition::Absent),
        (7, _) => world.set(index, if rng.bool() { Condition::Loading } else { Condition::Unavailable }),
        (8..10, Some(serving)) => world.set(index, Condition::Serving(Serving { draining: true, ..serving })),
        (10, Some(serving)) => world.set(index, Condition::Serving(Serving { degraded: rng.bool(), ..serving })),
        (11, _) => world.pass(Duration::from_secs(rng.u64(..90))),
        (12, _) => {
            world.replace_scheduler();
            (0..world.workers.len()).filter(|_| rng.u8(..4) > 0).for_each(|index| world.restart(index));
        }
        (13, _) => {
            world.kinds[index].model ^= 1;
            world.send(Event::Replaced(world.kinds[index].model ^ 1, rng.bool()));
            world.restart(index);
        }
        (14, None) => {
            world.workers[index].reset(0);
            world.send(Event::ForgetWorker(index as u64));
        }
        _ => world.restart(index),
    }
}

fn stage_fault(world: &mut World, rng: &mut Rng, group: usize) {
    let stage = rng.usize(1..=world.later[group].len());
    match rng.u8(..8) {
        0..2 => world.set_stage(group, stage, Condition::Absent),
        2 => world.set_stage(group, stage, if rng.bool() { Condition::Loading } else { Condition::Unavailable }),
        3..5 => world.set_stage(group, stage, Condition::LaterStage { degraded: rng.bool(), draining: true }),
        _ => world.restart_stage(group, stage),
    }
}

#[test]
fn every_request_ends_exactly_once_whatever_fails() {
    let failures = [Failure::TimedOut, Failure::Unavailable, Failure::Replaced, Failure::LostWorkers(3)];
    let mut seen: Vec<_> =
        failures.map(EndState::Failed).into_iter().chain([EndState::Finished]).map(|f| (f, 0)).collect();
    let mut released = 0;
    for_seeds(3000, |rng| {
        let models = rng.u64(1..=2);
        let mut world = small_world(rng, models);
        for _ in 0..rng.usize(..200) {
            let index = rng.usize(..world.workers.len());
            match rng.u8(..20) {
                0..3 => {
                    let submission = Submission { model: rng.u64(..models), ..any_request(rng) };
                    world.submit(submission, (rng.u8(..30) == 0).then(|| rng.u64(..4)));
                }
                3..10 => world.step(index),
                10..17 => world.deliver_report(index),
                17 => world.pass(Duration::from_millis(500)),
                _ => fault(&mut world, rng),
            }
        }
        world.run_to_completion();
        seen.iter_mut().for_each(|(end_state, count)| *count += world.count(*end_state));
        released += world.released;
    });
    assert!(released > 50, "the schedules hardly drain a stage");
    assert!(seen.iter().all(|(_, count)| *count > 50), "the schedules hardly reach some endings: {seen:?}");
}

#[test]
fn under_an_endless_flood_no_request_starves_or_thrashes() {
    let mut preemptions = 0;
    for_seeds(30, |rng| {
        let mut world = small_world(rng, 1);
        let longest = CAPACITIES[0].max_model_len;
        for round in 0..1000 {
            let tenant = rng.u64(..3);
            let submission = match round % 100 {
                // Only one worker can hold it, and only with nothing else.
                20 => Submission { resumed: true, ..request(rng, longest - 2, 2) },
                _ if rng.u8(..4) == 0 => any_request(rng),
                _ => request(rng, 2, 6),
            };
            world.submit(Submission { tenant, ..submission }, None);
            world.round();
        }
        world.run_to_completion();
        for client in &world.clients {
            assert!(
                matches!(client.end_state, Some(EndState::Finished | EndState::Failed(Failure::QueueFull))),
                "{client:?}"
            );
            assert!(client.times.1 - client.times.0 < Duration::from_secs(15), "it starved: {client:?}");
            assert!(client.preemptions <= 3, "it thrashed: {client:?}");
            preemptions += client.preemptions;
        }
    });
    assert!(preemptions > 100, "the schedules hardly ran out of pages");
}

#[test]
fn a_poison_request_fails_and_its_neighbours_do_not() {
    for_seeds(200, |rng| {
        let mut world = roomy_world(rng);
        let killer = rng.usize(..12);
        for index in 0..12 {
            let (prompt, max_tokens) = (rng.u64(1..200), rng.u64(30..60));
            world.submit(request(rng, prompt, max_tokens), (index == killer).then(|| rng.u64(..30)));
            (0..rng.u8(..3)).for_each(|_| world.round());
        }
        world.run_to_completion();
        assert!(matches!(world.clients[killer].end_state, Some(EndState::Failed(Failure::LostWorkers(_)))));
        assert_eq!(world.count(EndState::Finished), 11);
        assert!(world.crashes <= 4, "it killed {} workers", world.crashes);
    });
}

#[test]
fn long_requests_outlive_a_kill_every_two_seconds() {
    for_seeds(40, |rng| {
        let mut world = roomy_world(rng);
        (0..10).for_each(|_| world.submit(request(rng, 20, 300), None));
        for _ in 0..30 {
            (0..40).for_each(|_| world.round());
            let index = rng.usize(..world.workers.len());
            match rng.usize(..=world.later[index].len()) {
                0 => world.restart(index),
                stage => world.restart_stage(index, stage),
            }
        }
        world.run_to_completion();
        assert_eq!(world.count(EndState::Finished), 10);
    });
}

#[test]
fn a_large_cluster_outlives_its_scheduler_and_plain_reports_leave_the_queue_alone() {
    const STREAMS: usize = 10_000;
    let rng = &mut Rng::with_seed(0);
    let capacity = Capacity { max_running: 39, max_prefill_tokens: 512, ..ROOMY };
    let mut world = World::new(Config::default(), vec![kind(0, capacity); 256]);
    (0..STREAMS).for_each(|_| world.submit(request(rng, 8, 6), None));
    let stats = Stats { running: 256 * 39, queued: STREAMS - 256 * 39, max_model_len: ROOMY.max_model_len };
    assert_eq!(world.core.stats(0), stats);

    let rounds = world.core.pools[&0].rounds;
    (0..3).for_each(|_| world.round());
    assert_eq!(world.core.pools[&0].rounds, rounds);

    world.replace_scheduler();
    (0..256).for_each(|index| world.restart(index));
    assert_eq!(world.core.stats(0), stats);
    world.run_to_completion();
    assert_eq!(world.count(EndState::Finished), STREAMS);
}
