//! Cache groups: sliding-window layers whose pools are far smaller than the context.

use spillway_ir::PAGE_TOKENS;

use super::prefix_cache::{ask, run};
use super::*;

const PAGES: usize = 100;

/// It is not recurrent.
fn machine(windows: &[usize], sequences: usize, state_slots: usize, prefill_tokens: usize) -> (Fake, Limits) {
    let (mut fake, limits) = setup(PAGES, sequences, prefill_tokens, true);
    let backend_config = BackendConfig { state_slots, ..limits.backend_config };
    let limits = Limits { backend_config, recurrent: false, windows: windows.into(), ..limits };
    fake.configure(&limits);
    (fake, limits)
}

fn any_window() -> impl Strategy<Value = usize> {
    prop_oneof![1..200usize, Just(PAGE_TOKENS), Just(PAGE_TOKENS + 1), Just(2 * PAGE_TOKENS)]
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    /// The fake fails if a row reads a window's page that is not its own, and so does a leak.
    #[test]
    fn windows_survive_reuse_preemption_drafts_and_stages(
        mut requests in vec(any_request(), 1..8),
        common_prefix in prop_oneof![Just(0), 0..500usize],
        windows in proptest::collection::btree_set(any_window(), 1..3),
        (pages, sequences, prefill, ahead) in (16..60usize, 1..5usize, 16..400usize, any::<bool>()),
        (recurrent, spare_slots, elastic_pages) in (prop::bool::weighted(0.3), 0..3usize, 0..12usize),
        (lookup, depth) in (any::<bool>(), 1..=MAX_DRAFTS),
        stages in prop_oneof![Just(1), 2..4usize],
        changes in vec((0..12u8, 0..8u64), 0..120),
    ) {
        for request in &mut requests {
            request.prompt.splice(..0, vec![5; common_prefix]);
        }
        let (mut fake, limits) = setup(pages, sequences, prefill, ahead);
        let backend_config =
            BackendConfig { state_slots: sequences + spare_slots, elastic_pages, ..limits.backend_config };
        let drafting = DraftConfig { lookup, head: recurrent, depth: Some(depth) };
        let windows = windows.into_iter().collect();
        let limits = Limits { backend_config, recurrent, windows, drafting, stages, ..limits };
        run_carelessly(&mut fake, limits, &requests, changes)?;
    }
}

proptest! {
    #![proptest_config(crate::seeded(12))]

    #[test]
    fn the_whole_context_fits_alone_in_the_least_pool(window in any_window(), prefill in 60..600usize) {
        let (mut fake, limits) = machine(&[window], 1, 1, prefill);
        prop_assert!(limits.backend_config.group_pages(Some(window)) < PAGES / 6);
        let prompt = vec![1; limits.context - 70];
        run(&mut Engine::new(&mut fake, limits), [ask(&[&prompt], &[], 70)]);
    }
}

#[test]
fn prompts_that_all_cross_a_page_in_one_step_take_turns() {
    let (mut fake, limits) = machine(&[64], 8, 8, 64);
    let engine = &mut Engine::new(&mut fake, limits);
    run(
        engine,
        [0, 1, 2, 3, 4, 5, 6, 7].map(|token| Request { tenant: token.to_string(), ..ask(&[&[token; 300]], &[], 3) }),
    );
    apply(engine, Kind::Budget(Budget { prefill_tokens: 56 }));
    run(
        engine,
        [8, 9, 10, 11, 12, 13, 14, 15]
            .map(|token| Request { tenant: token.to_string(), ..ask(&[&[token; 300]], &[], 3) }),
    );
}

#[test]
fn windows_at_reuse_points_outlast_a_long_prompt_and_others_come_back_where_prompts_part() {
    let (mut fake, limits) = machine(&[128], 1, 5, 256);
    assert_eq!(limits.backend_config.group_pages(Some(128)), 19);
    let engine = &mut Engine::new(&mut fake, limits);
    let (system, question) = (&[1; 330][..], &[2; 1000][..]);
    let (_, reply) = run(engine, [ask(&[system, question], &[330], 200)]);
    run(engine, [ask(&[&[3; 2500]], &[], 1)]);

    assert_eq!(run(engine, [ask(&[system, question, &reply, &[4; 9]], &[], 1)]).0, [1472], "the next turn");
    assert_eq!(run(engine, [ask(&[system, question, &[5; 9]], &[], 1)]).0, [1280], "the reply was stripped");
    assert_eq!(run(engine, [ask(&[system, &[6; 9]], &[], 1)]).0, [320], "a new conversation");
    let edited = |token| [ask(&[system, &question[..500], &[token; 200]], &[], 1)];
    assert_eq!([run(engine, edited(7)).0, run(engine, edited(8)).0], [[320], [768]]);
}

#[test]
fn a_pool_with_a_page_for_every_token_loses_no_prefix() {
    let (mut fake, limits) = machine(&[4096], 2, 2, 256);
    let engine = &mut Engine::new(&mut fake, limits);
    run(engine, [ask(&[&[1; 6000]], &[], 1)]);
    assert_eq!(run(engine, [ask(&[&[1; 1000], &[2; 9]], &[], 1)]).0, [960]);
}
