//! Workers that are lost, leave or misbehave.

use super::*;

/// Worker 0 dies and comes back.
fn kill(core: &mut Core) -> Commands {
    let mut commands = set(core, 0, Condition::Absent);
    commands.extend(set(core, 0, Condition::Serving(LARGE)));
    commands
}

#[test]
fn tokens_out_of_order_fail_the_request() {
    for generated in [&[1][..], &[0, 0], &[0, 1, 2, 3, 4]] {
        let mut core = core(Config::default(), &[SMALL]);
        submit(&mut core, 0, 1);
        let cancel = Command::Change { worker: 0, number: 3, change: Change::Cancel(0) };
        assert_eq!(
            report(&mut core, 0, 1, generated, Outcome::Running),
            [cancel, Command::Fail(0, Failure::OutOfOrder)]
        );
    }
}

#[test]
fn old_and_new_requests_wait_for_a_lost_worker_but_not_for_ever() {
    let mut core = core(Config::default(), &[SMALL]);
    submit(&mut core, 0, 1);
    assert_eq!(set(&mut core, 0, Condition::Absent), [Command::Requeued(0, Cause::Lost)]);
    assert_eq!(tick(&mut core, 1000), []);
    assert_eq!(submit(&mut core, 1, 1), [Command::Accept(1)]);
    assert_eq!(tick(&mut core, 1119), []);
    assert_eq!(tick(&mut core, 1120), [Command::Fail(0, Failure::TimedOut)]);
    assert_eq!(admitted(&set(&mut core, 7, Condition::Serving(SMALL))), [(1, 7)]);
}

#[test]
fn nothing_waits_for_a_worker_that_came_back_unavailable() {
    let mut core = core(Config::default(), &[SMALL, Serving { model: 1, ..SMALL }]);
    submit(&mut core, 0, 1);
    set(&mut core, 0, Condition::Absent);
    assert_eq!(set(&mut core, 0, Condition::Loading), []);
    assert_eq!(set(&mut core, 0, Condition::Unavailable), [Command::Fail(0, Failure::Unavailable)]);
}

#[test]
fn a_lost_worker_may_come_back_unavailable_under_a_new_id_but_an_old_failure_fails_nothing_fast() {
    let mut core = core(Config::default(), &[SMALL]);
    set(&mut core, 1, Condition::Unavailable);
    submit(&mut core, 0, 1);
    assert_eq!(set(&mut core, 0, Condition::Absent), [Command::Requeued(0, Cause::Lost)]);
    assert_eq!(set(&mut core, 2, Condition::Loading), []);
    assert_eq!(set(&mut core, 2, Condition::Unavailable), [Command::Fail(0, Failure::Unavailable)]);
}

#[test]
fn a_lone_request_that_keeps_losing_workers_fails_though_each_gives_it_a_token() {
    let mut core = core(Config::default(), &[LARGE]);
    submit(&mut core, 0, 1);
    for attempt in 1..3 {
        assert_eq!(admitted(&kill(&mut core)), [(0, 0)]);
        report(&mut core, 0, attempt + 1, &[attempt - 1], Outcome::Running);
    }
    assert_eq!(set(&mut core, 0, Condition::Absent), [Command::Fail(0, Failure::LostWorkers(3))]);
}

#[test]
fn suspects_run_alone_until_they_are_cleared() {
    let mut core = core(Config::default(), &[LARGE]);
    (0..2).for_each(|id| _ = send(&mut core, request(id, 1, 100)));
    assert_eq!(admitted(&kill(&mut core)), [(0, 0), (1, 0)]);
    assert_eq!(admitted(&kill(&mut core)), [(0, 0)]);
    report(&mut core, 0, 3, &Vec::from_iter(0..15), Outcome::Running);
    assert_eq!(tick(&mut core, 1), []);
    report(&mut core, 0, 3, &[15], Outcome::Running);
    assert_eq!(changes(&tick(&mut core, 1)), [(0, Change::Preempt(0))]);
    assert_eq!(admitted(&report(&mut core, 0, 3, &[], Outcome::Preempted)), [(1, 0)]);
    assert_eq!(admitted(&kill(&mut core)), [(1, 0)]);
    let commands = kill(&mut core);
    assert_eq!((&commands[0], admitted(&commands)), (&Command::Fail(1, Failure::LostWorkers(4)), vec![(0, 0)]));
}

#[test]
fn a_drain_is_never_held_against_a_request() {
    let mut core = core(Config::default(), &[SMALL]);
    submit(&mut core, 0, 1);
    for worker in 0..10 {
        set(&mut core, worker, Condition::Serving(Serving { draining: true, ..SMALL }));
        assert_eq!(set(&mut core, worker, Condition::Absent), [Command::Requeued(0, Cause::Drained)]);
        assert_eq!(admitted(&set(&mut core, worker + 1, Condition::Serving(SMALL))), [(0, worker + 1)]);
    }
}
