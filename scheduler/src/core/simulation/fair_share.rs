//! Tenants whose replies last for minutes, on a worker that cannot hold them all.

use super::*;

/// At 20 rounds a second, a request that fills it prefills for 3 s, and a reply of 2,000 tokens takes 100 s.
const CAPACITY: Capacity =
    Capacity { pages: 512, page_tokens: 16, max_running: 8, max_prefill_tokens: 128, max_model_len: 8192 };

fn ask(world: &mut World, tenant: TenantId, prompt: u64, max_tokens: u64) -> usize {
    let lengths = Lengths { prompt, generated: 0, max_tokens };
    world.submit(Submission { tenant, lengths, ..Submission::default() }, None);
    world.clients.len() - 1
}

fn run(world: &mut World, seconds: u64) {
    let end = world.now + Duration::from_secs(seconds);
    while world.now < end {
        world.round();
    }
}

#[test]
fn a_prompt_of_any_length_is_answered_within_seconds_whatever_another_tenant_holds() {
    for_seeds(100, |rng| {
        let mut world = World::new(Config::default(), vec![kind(0, CAPACITY)]);
        let (choices, held) = (rng.u64(1..12), rng.u64(4200..6000));
        (0..choices).for_each(|_| _ = ask(&mut world, 0, held / choices.min(8), 2000));
        run(&mut world, rng.u64(0..5));
        let (prompt, max_wait) = if rng.bool() { (rng.u64(1..4000), 10) } else { (rng.u64(4000..8000), 25) };
        let other = ask(&mut world, 1, prompt, 10);
        run(&mut world, max_wait);
        assert_eq!(world.clients[other].end_state, Some(EndState::Finished), "{:?}", world.clients[other]);
    });
}

#[test]
fn tenants_that_cannot_run_side_by_side_all_advance_and_lose_under_half_the_time() {
    for_seeds(20, |rng| {
        let capacity = Capacity { max_running: rng.usize(1..4), ..CAPACITY };
        let mut world = World::new(Config::default(), vec![kind(0, capacity)]);
        let tenants = rng.u64(2..5);
        (0..tenants).for_each(|tenant| _ = ask(&mut world, tenant, rng.u64(2000..7000), 1000));
        // One after another, each would take 53 s at most.
        run(&mut world, 2 * 53 * tenants);
        for client in &world.clients {
            assert_eq!(client.end_state, Some(EndState::Finished), "{client:?}");
            assert!(client.longest_wait < Duration::from_secs(16 * tenants), "it starved: {client:?}");
            assert!(client.preemptions <= 12, "it thrashed: {client:?}");
        }
        world.run_to_completion();
    });
}

#[test]
fn a_flood_of_prompts_that_fill_the_worker_and_a_stream_of_small_ones_both_get_on() {
    for_seeds(10, |rng| {
        let mut world = World::new(Config::default(), vec![kind(0, CAPACITY)]);
        let large = Vec::from_iter((0..20).map(|_| ask(&mut world, 0, rng.u64(7800..8100), 60)));
        let mut small = Vec::new();
        for _ in 0..120 {
            small.push(ask(&mut world, rng.u64(1..3), rng.u64(1..300), rng.u64(1..100)));
            run(&mut world, 1);
        }
        assert!(
            large.iter().filter(|&&id| world.clients[id].end_state.is_some()).count() >= 4,
            "the large ones starved"
        );
        world.run_to_completion();
        for client in small.into_iter().map(|id| &world.clients[id]) {
            assert!(client.longest_wait < Duration::from_secs(15), "a small one was stalled: {client:?}");
        }
        assert!(
            world.clients.iter().all(|client| client.end_state == Some(EndState::Finished) && client.preemptions <= 4)
        );
    });
}
