//! One scripted case for each rule of the core.

use super::*;

const CAPACITY: Capacity =
    Capacity { pages: 10, page_tokens: 4, max_running: 2, max_prefill_tokens: 64, max_model_len: 40 };

fn serving(degraded: bool, draining: bool) -> Condition {
    Condition::Serving { capacity: CAPACITY, degraded, draining }
}

fn core(config: Config, workers: &[Condition]) -> Core {
    let mut core = Core::new(config);
    for (id, &condition) in (0..).zip(workers) {
        set(&mut core, id, condition);
    }
    core
}

fn set(core: &mut Core, worker: WorkerId, condition: Condition) -> Vec<Command<()>> {
    core.handle(Event::Worker(worker, condition))
}

fn submit(core: &mut Core, id: RequestId, prompt: u64) -> Vec<Command<()>> {
    core.handle(Event::Submit { id, lengths: Lengths { prompt, generated: 0, max_tokens: 4 }, resumed: false })
}

fn report(core: &mut Core, id: RequestId, attempt: u32, drawn: &[u32], outcome: Outcome) -> Vec<Command<()>> {
    let updates = vec![Update { id, attempt, drawn: drawn.to_vec(), outcome, content: () }];
    core.handle(Event::Report { worker: 0, last_change: u64::MAX, free_pages: CAPACITY.pages, updates })
}

fn tick(core: &mut Core, seconds: u64) -> Vec<Command<()>> {
    core.handle(Event::Tick(Duration::from_secs(seconds)))
}

/// Each admission, as (request, worker).
fn admitted(commands: &[Command<()>]) -> Vec<(RequestId, WorkerId)> {
    let admission = |command: &Command<()>| match *command {
        Command::Change { worker, change: Change::Admit { id, .. }, .. } => Some((id, worker)),
        _ => None,
    };
    commands.iter().filter_map(admission).collect()
}

#[test]
fn routes_to_the_least_loaded_healthy_worker_and_then_to_a_degraded_one() {
    let workers = [Condition::Unavailable, serving(true, false), serving(false, false), serving(false, false)];
    let mut core = core(Config::default(), &workers);
    let routes: Vec<_> = (0..7).flat_map(|id| admitted(&submit(&mut core, id, 1))).collect();
    assert_eq!(routes, [(0, 2), (1, 3), (2, 2), (3, 3), (4, 1), (5, 1)]);
    assert_eq!(core.queued_requests(), 1);
}

#[test]
fn refusals_are_typed() {
    let mut core = core(Config { max_queued_requests: 1, ..Config::default() }, &[Condition::Loading]);
    assert_eq!(submit(&mut core, 0, 1), [Command::Fail(0, Failure::Unavailable)]);
    set(&mut core, 0, serving(false, false));
    assert_eq!(submit(&mut core, 1, 37), [Command::Fail(1, Failure::TooLong { limit: 40 })]);
    assert_eq!(admitted(&submit(&mut core, 2, 36)), [(2, 0)]);
    assert_eq!(submit(&mut core, 3, 1), [Command::Accept(3)]);
    assert_eq!(submit(&mut core, 4, 1), [Command::Fail(4, Failure::QueueFull)]);
}

#[test]
fn a_small_request_does_not_pass_a_large_one() {
    let mut core = core(Config::default(), &[serving(false, false)]);
    submit(&mut core, 0, 8);
    assert_eq!(submit(&mut core, 1, 28), [Command::Accept(1)]);
    assert_eq!(submit(&mut core, 2, 1), [Command::Accept(2)]);
    assert_eq!(admitted(&report(&mut core, 0, 1, &[0], Outcome::Ended)), [(1, 0), (2, 0)]);
}

#[test]
fn admission_waits_for_pages_to_be_reported_free() {
    let mut core = core(Config::default(), &[serving(false, false)]);
    submit(&mut core, 0, 1);
    let free = |free_pages| Event::Report { worker: 0, last_change: 2, free_pages, updates: Vec::new() };
    core.handle(free(1));
    assert_eq!(submit(&mut core, 1, 4), [Command::Accept(1)]);
    assert_eq!(admitted(&core.handle(free(2))), [(1, 0)]);
}

#[test]
fn a_preempted_request_returns_first_and_its_old_attempt_is_not_heard() {
    let mut core = core(Config::default(), &[serving(false, false)]);
    for id in 0..3 {
        submit(&mut core, id, 1);
    }
    assert_eq!(admitted(&report(&mut core, 1, 1, &[0], Outcome::Preempted)), [(1, 0)]);
    assert_eq!(report(&mut core, 1, 1, &[1], Outcome::Ended), []);
    assert_eq!(report(&mut core, 1, 2, &[1], Outcome::Running), [Command::Deliver { id: 1, content: (), last: false }]);
}

#[test]
fn tokens_out_of_order_fail_the_request() {
    for drawn in [&[1][..], &[0, 0], &[0, 1, 2, 3, 4]] {
        let mut core = core(Config::default(), &[serving(false, false)]);
        submit(&mut core, 0, 1);
        let cancel = Command::Change { worker: 0, number: 3, change: Change::Cancel(0) };
        assert_eq!(report(&mut core, 0, 1, drawn, Outcome::Running), [cancel, Command::Fail(0, Failure::OutOfOrder)]);
    }
}

#[test]
fn the_wait_for_a_lost_worker_is_bounded() {
    let mut core = core(Config::default(), &[serving(false, false)]);
    submit(&mut core, 0, 1);
    assert_eq!(set(&mut core, 0, Condition::Absent), []);
    assert_eq!(tick(&mut core, 1000), []);
    assert_eq!(tick(&mut core, 1119), []);
    assert_eq!(tick(&mut core, 1120), [Command::Fail(0, Failure::TimedOut)]);
}

#[test]
fn nothing_waits_for_a_worker_that_came_back_unavailable() {
    let mut core = core(Config::default(), &[serving(false, false)]);
    submit(&mut core, 0, 1);
    set(&mut core, 0, Condition::Absent);
    assert_eq!(set(&mut core, 0, Condition::Loading), []);
    assert_eq!(set(&mut core, 0, Condition::Unavailable), [Command::Fail(0, Failure::Unavailable)]);
}

#[test]
fn a_request_that_keeps_losing_workers_fails() {
    let mut core = core(Config::default(), &[serving(false, false)]);
    submit(&mut core, 0, 1);
    for _ in 0..2 {
        set(&mut core, 0, Condition::Absent);
        assert_eq!(admitted(&set(&mut core, 0, serving(false, false))), [(0, 0)]);
    }
    assert_eq!(set(&mut core, 0, Condition::Absent), [Command::Fail(0, Failure::LostWorkers(3))]);
}

#[test]
fn a_worker_gets_its_budget_and_one_drain() {
    for (limit, budget) in [(None, 64), (Some(16), 16), (Some(100), 64)] {
        let mut core = core(Config { max_prefill_tokens: limit, ..Config::default() }, &[]);
        let change = |number, change| [Command::Change { worker: 0, number, change }];
        assert_eq!(set(&mut core, 0, serving(false, false)), change(1, Change::Budget(budget)));
        assert_eq!(set(&mut core, 0, serving(false, true)), change(2, Change::Drain));
        assert_eq!(set(&mut core, 0, serving(true, true)), []);
        assert_eq!(submit(&mut core, 0, 1), [Command::Fail(0, Failure::Unavailable)]);
    }
}
