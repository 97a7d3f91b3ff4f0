//! How tenants share a worker's KV pages.

use super::*;

/// A worker of 100 pages, of which tenant 0's request holds this many and has a token.
fn holding(pages: u64) -> Core {
    let capacity = Capacity { pages: 100, max_running: 8, max_model_len: 400, ..CAPACITY };
    let mut core = core(Config::default(), &[Serving { capacity, ..SMALL }]);
    ask(&mut core, 0, 0, pages);
    free(&mut core, 100 - pages, update(0, 1, &[0], Outcome::Running));
    core
}

fn ask(core: &mut Core, tenant: TenantId, id: RequestId, pages: u64) -> Commands {
    send(core, Submission { tenant, ..request(id, 4 * pages - 3, 3) })
}

#[test]
fn a_tenant_that_holds_most_pages_is_preempted_and_then_gets_a_time_slice_back() {
    let mut core = holding(70);
    assert_eq!(admitted(&ask(&mut core, 1, 1, 80)), []);
    assert_eq!(changes(&tick(&mut core, 1)), [(0, Change::Preempt(0))]);
    assert_eq!(admitted(&free(&mut core, 100, update(0, 1, &[], Outcome::Preempted))), [(1, 0)]);

    // The time slice starts with the first token, and is as long as the prefill.
    assert_eq!(tick(&mut core, 31), []);
    free(&mut core, 20, update(1, 1, &[0], Outcome::Running));
    assert_eq!(tick(&mut core, 60), []);
    assert_eq!(changes(&tick(&mut core, 61)), [(0, Change::Preempt(1))]);
    assert_eq!(admitted(&free(&mut core, 100, update(1, 1, &[], Outcome::Preempted))), [(0, 0)]);
}

#[test]
fn a_request_for_most_pages_lets_other_tenants_pass_until_it_has_waited_a_while() {
    let mut core = holding(20);
    (1..9).for_each(|id| _ = ask(&mut core, 1, id, 95));
    ask(&mut core, 1, 9, 1);
    ask(&mut core, 2, 10, 1);
    assert_eq!(admitted(&tick(&mut core, 1)), [(10, 0)]);
    free(&mut core, 80, update(10, 1, &[0], Outcome::Ended));
    assert_eq!(tick(&mut core, 9), []);
    assert_eq!(changes(&tick(&mut core, 10)), [(0, Change::Preempt(0))]);
    assert_eq!(admitted(&ask(&mut core, 2, 11, 1)), []);
    assert_eq!(admitted(&free(&mut core, 100, update(0, 1, &[], Outcome::Preempted)))[0], (1, 0));
}

#[test]
fn a_tenant_that_waits_for_its_own_pages_preempts_nobody_and_holds_up_nobody() {
    let mut core = holding(60);
    ask(&mut core, 0, 1, 60);
    assert_eq!(tick(&mut core, 100), []);
    assert_eq!(admitted(&ask(&mut core, 1, 2, 5)), [(2, 0)]);
    free(&mut core, 35, update(2, 1, &[0], Outcome::Running));
    assert_eq!(tick(&mut core, 200), []);
    assert_eq!(admitted(&ask(&mut core, 1, 3, 5)), [(3, 0)]);
}
