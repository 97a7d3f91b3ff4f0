//! The order of the queue, its limit, and preemption.

use super::*;

fn submit_as(core: &mut Core, tenant: TenantId, id: RequestId) -> Commands {
    send(core, Submission { tenant, ..request(id, 1, 4) })
}

fn one_slot() -> Serving {
    Serving { capacity: Capacity { max_running: 1, ..CAPACITY }, ..SMALL }
}

#[test]
fn refusals_are_typed() {
    let mut core = core(Config { max_queued_requests: 1, ..Config::default() }, &[]);
    set(&mut core, 0, Condition::Unavailable);
    assert_eq!(submit(&mut core, 0, 1), [Command::Fail(0, Failure::Unavailable)]);
    set(&mut core, 0, Condition::Serving(SMALL));
    assert_eq!(submit(&mut core, 1, 37), [Command::Fail(1, Failure::TooLong { limit: 40 })]);
    assert_eq!(admitted(&submit(&mut core, 2, 36)), [(2, 0)]);
    assert_eq!(submit(&mut core, 3, 1), [Command::Accept(3)]);
    assert_eq!(submit(&mut core, 4, 1), [Command::Fail(4, Failure::QueueFull)]);
    assert_eq!(send(&mut core, Submission { resumed: true, ..request(5, 1, 4) }), [Command::Accept(5)]);
}

#[test]
fn a_small_request_passes_a_large_one_only_on_another_worker() {
    let mut core = core(Config::default(), &[SMALL]);
    submit(&mut core, 0, 8);
    assert_eq!(submit(&mut core, 1, 28), [Command::Accept(1)]);
    assert_eq!(submit(&mut core, 2, 1), [Command::Accept(2)]);
    let short = Serving { capacity: Capacity { max_model_len: 8, ..CAPACITY }, ..SMALL };
    assert_eq!(admitted(&set(&mut core, 1, Condition::Serving(short))), [(2, 1)]);
    assert_eq!(admitted(&report(&mut core, 0, 1, &[0], Outcome::Ended)), [(1, 0)]);
}

#[test]
fn tenants_go_round_robin_whoever_came_first() {
    let mut core = core(Config::default(), &[one_slot()]);
    for (id, tenant) in (0..).zip([0, 0, 0, 0, 1, 1, 2]) {
        submit_as(&mut core, tenant, id);
    }
    let next = |&id: &RequestId| admitted(&report(&mut core, id, 1, &[], Outcome::Ended)).pop().map(|(id, _)| id);
    assert_eq!(Vec::from_iter(std::iter::successors(Some(0), next)), [0, 1, 4, 6, 2, 5, 3]);
}

#[test]
fn a_queue_that_one_tenant_filled_still_takes_the_share_of_another() {
    let mut core = core(Config { max_queued_requests: 8, ..Config::default() }, &[one_slot()]);
    let mut ids = 0..;
    let mut flood = |tenant| {
        let accepted = |id: &RequestId| submit_as(&mut core, tenant, *id)[0] == Command::Accept(*id);
        ids.by_ref().take(20).filter(accepted).count()
    };
    assert_eq!([0, 1, 0, 2].map(&mut flood), [9, 4, 0, 2]);
    assert_eq!((3..100).map(flood).sum::<usize>(), 4 * 8 - 14);
}

#[test]
fn a_tenant_that_holds_every_slot_gives_up_its_youngest_until_shares_are_equal() {
    let mut core = core(Config::default(), &[LARGE]);
    (0..8).for_each(|id| _ = submit_as(&mut core, id / 5, id));
    assert_eq!(tick(&mut core, 0), []);
    for (victim, preemptor) in [(3, 5), (2, 6)] {
        assert_eq!(changes(&tick(&mut core, 1)), [(0, Change::Preempt(victim))]);
        assert_eq!(tick(&mut core, 1), []);
        assert_eq!(admitted(&report(&mut core, victim, 1, &[], Outcome::Preempted)), [(preemptor, 0)]);
    }
    assert_eq!(tick(&mut core, 100), []);
}

#[test]
fn tenants_get_full_time_slices_of_a_slot_that_cannot_be_shared() {
    let mut core = core(Config::default(), &[one_slot()]);
    (0..2).for_each(|id| _ = submit_as(&mut core, id, id));
    report(&mut core, 0, 1, &[0], Outcome::Running);
    assert_eq!(tick(&mut core, 9), []);
    assert_eq!(changes(&tick(&mut core, 10)), [(0, Change::Preempt(0))]);
    assert_eq!(admitted(&report(&mut core, 0, 1, &[], Outcome::Preempted)), [(1, 0)]);
    assert_eq!(tick(&mut core, 100), [], "it has had no token yet");
}

#[test]
fn a_large_request_counts_towards_the_queue_limit_for_each_mebibyte() {
    let mut core = core(Config { max_queued_requests: 8, ..Config::default() }, &[]);
    let accepted =
        |id: &RequestId| send(&mut core, Submission { bytes: 3 << 20, ..request(*id, 1, 4) }) == [Command::Accept(*id)];
    assert_eq!((0..8).filter(accepted).count(), 2);
}

#[test]
fn a_preempted_request_returns_first_with_its_rank_and_its_old_attempt_is_not_heard() {
    let mut core = core(Config::default(), &[SMALL]);
    (0..3).for_each(|id| _ = submit(&mut core, id, 1));
    let commands = report(&mut core, 1, 1, &[0], Outcome::Preempted);
    assert_eq!(changes(&commands), [(0, Change::Admit { id: 1, attempt: 2, rank: 2 })]);
    assert_eq!(report(&mut core, 1, 1, &[1], Outcome::Ended), []);
    assert_eq!(report(&mut core, 1, 2, &[1], Outcome::Running), [Command::Deliver { id: 1, content: (), last: false }]);
}

#[test]
fn each_eviction_makes_a_request_wait_for_more_room() {
    let mut core =
        core(Config::default(), &[Serving { capacity: Capacity { pages: 1000, ..LARGE.capacity }, ..LARGE }]);
    (0..2).for_each(|id| _ = send(&mut core, request(id, 4, 3996)));
    for (attempt, spare) in [(1, 8), (2, 32), (3, 128), (4, 128)] {
        // Its own page, and the next one of both requests.
        let needed = 3 + spare;
        assert_eq!(admitted(&free(&mut core, needed - 1, update(1, attempt, &[], Outcome::Preempted))), []);
        assert_eq!(admitted(&free(&mut core, needed, Vec::new())), [(1, 0)]);
    }
}
