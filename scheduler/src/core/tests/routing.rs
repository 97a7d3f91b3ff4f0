//! Which worker gets a request, and when.

use super::*;

fn cache(core: &mut Core, worker: WorkerId, added: impl IntoIterator<Item = u64>, dropped: &[u64]) {
    let (prefixes_added, prefixes_dropped) = (added.into_iter().collect(), dropped.to_vec());
    let report = Report::<()> { worker, free_pages: 4000, prefixes_added, prefixes_dropped, ..Report::default() };
    core.handle(Event::Report(report));
}

/// Where a request of 200 pages goes, whose prefixes are named 0 to 199.
fn route(core: &mut Core, id: RequestId) -> WorkerId {
    let prefixes = Prefixes { page_tokens: 4, hashes: (0..200).collect() };
    admitted(&send(core, Submission { prefixes, ..request(id, 800, 4) }))[0].1
}

#[test]
fn routes_to_the_least_loaded_healthy_worker_and_then_to_a_degraded_one() {
    let mut core = core(Config::default(), &[SMALL, Serving { degraded: true, ..SMALL }, SMALL, SMALL]);
    set(&mut core, 0, Condition::Unavailable);
    let routes: Vec<_> = (0..7).flat_map(|id| admitted(&submit(&mut core, id, 1))).collect();
    assert_eq!(routes, [(0, 2), (1, 3), (2, 2), (3, 3), (4, 1), (5, 1)]);
    assert_eq!(core.stats(0).queued, 1);
}

#[test]
fn the_longest_cached_prefix_wins_until_load_outweighs_it() {
    let mut core = core(Config::default(), &[LARGE, LARGE, LARGE, Serving { degraded: true, ..LARGE }]);
    cache(&mut core, 1, 0..20, &[]);
    // A model with recurrent state lists a prefix without the shorter ones.
    cache(&mut core, 2, [198], &[]);
    cache(&mut core, 3, 0..200, &[]);
    assert_eq!([0, 1, 2].map(|id| route(&mut core, id)), [2, 2, 1]);
}

#[test]
fn a_prefix_is_forgotten_when_it_is_dropped_or_its_worker_is_lost() {
    let mut core = core(Config::default(), &[LARGE; 3]);
    cache(&mut core, 1, 0..200, &[]);
    cache(&mut core, 2, [199], &[]);
    cache(&mut core, 2, [], &[199]);
    set(&mut core, 1, Condition::Absent);
    set(&mut core, 1, Condition::Serving(LARGE));
    assert_eq!(route(&mut core, 0), 0);
}

#[test]
fn the_index_holds_no_more_prefixes_of_a_worker_than_it_has_pages() {
    let mut core = core(Config::default(), &[SMALL]);
    cache(&mut core, 0, 0..7, &[]);
    cache(&mut core, 0, 0..1000, &[]);
    assert_eq!(core.pools[&0].replicas.prefixes().len() as u64, CAPACITY.pages);
}

#[test]
fn a_worker_with_a_long_prompt_to_prefill_counts_as_busy() {
    let mut core = core(Config::default(), &[LARGE; 2]);
    let routes = [(0, 3000), (1, 1), (2, 1), (3, 1)].map(|(id, prompt)| admitted(&submit(&mut core, id, prompt))[0].1);
    assert_eq!(routes, [0, 1, 1, 1]);
    report(&mut core, 0, 1, &[0], Outcome::Running);
    assert_eq!(admitted(&submit(&mut core, 4, 1)), [(4, 0)]);
}

#[test]
fn models_share_neither_workers_nor_a_queue() {
    let mut core =
        core(Config { max_queued_requests: 1, ..Config::default() }, &[SMALL, Serving { model: 1, ..SMALL }]);
    let routes: Vec<_> = (0..3).flat_map(|id| admitted(&submit(&mut core, id, 1))).collect();
    assert_eq!(routes, [(0, 0), (1, 0)]);
    assert_eq!(submit(&mut core, 3, 1), [Command::Fail(3, Failure::QueueFull)]);
    assert_eq!(admitted(&send(&mut core, Submission { model: 1, ..request(4, 1, 4) })), [(4, 1)]);
}

#[test]
fn admission_waits_for_pages_to_be_reported_free() {
    let mut core = core(Config::default(), &[SMALL]);
    submit(&mut core, 0, 1);
    free(&mut core, 2, Vec::new());
    assert_eq!(submit(&mut core, 1, 4), [Command::Accept(1)]);
    assert_eq!(admitted(&free(&mut core, 3, Vec::new())), [(1, 0)]);
}

#[test]
fn a_worker_gets_its_chunked_prefill_budget_and_one_drain() {
    for (limit, budget) in [(None, 64), (Some(16), 16), (Some(100), 64)] {
        let mut core = core(Config { max_prefill_tokens: limit, ..Config::default() }, &[]);
        let mut serve =
            |degraded, draining| set(&mut core, 0, Condition::Serving(Serving { degraded, draining, ..SMALL }));
        let change = |number, change| [Command::Change { worker: 0, number, change }];
        assert_eq!(serve(false, false), change(1, Change::Budget(budget)));
        assert_eq!(serve(false, true), change(2, Change::Drain));
        assert_eq!(serve(true, true), []);
    }
}
