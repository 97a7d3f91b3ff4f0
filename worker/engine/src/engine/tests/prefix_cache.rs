//! The prefix cache: what later requests find of earlier ones, and the elastic pages that it is kept in.

use spillway_ir::PAGE_TOKENS;
use spillway_proto::{ExtraKeys, PrefixRetention, Request, prefix_hashes};

use super::fake::{Call, Fake, POISON, setup};
use super::*;
use crate::kv_cache::ELASTIC_TTL;

fn machine(recurrent: bool, state_slots: usize, pages: usize, elastic_pages: usize) -> (Fake, Limits) {
    let (mut fake, limits) = setup(pages, 2, 1024, true);
    let backend_config = BackendConfig { state_slots, elastic_pages, ..limits.backend_config };
    (fake.backend_config, fake.recurrent) = (backend_config, recurrent);
    (fake, Limits { backend_config, recurrent, ..limits })
}

pub fn ask(prompt: &[&[u32]], reuse_points: &[u32], max_tokens: u32) -> Request {
    Request { prompt: prompt.concat(), reuse_points: reuse_points.into(), ..request(0, max_tokens) }
}

/// Runs requests side by side, and checks their outputs. Returns the cached tokens of each, and the first one's output.
pub fn run<const N: usize>(engine: &mut Engine, requests: [Request; N]) -> ([u32; N], Vec<u32>) {
    (0..).zip(&requests).for_each(|(id, request)| apply(engine, admit(id, 1, request.clone())));
    let (mut cached, mut outputs) = ([u32::MAX; N], [(); N].map(|()| Vec::new()));
    while !engine.is_idle() {
        for update in engine.step().unwrap().updates {
            let id = update.request_id as usize;
            cached[id] = update.cached_tokens.unwrap_or(cached[id]);
            outputs[id].extend(update.tokens.iter().map(|token| token.id));
        }
    }
    for (request, output) in requests.iter().zip(&outputs) {
        let generated = expected(request).0.into_iter().filter(|&(position, ..)| position >= request.prompt.len());
        assert_eq!(*output, Vec::from_iter(generated.map(|(_, token, _)| token)));
    }
    (cached, std::mem::take(&mut outputs[0]))
}

#[test]
fn an_agent_pays_only_from_its_edit() {
    for recurrent in [false, true] {
        let (mut fake, limits) = machine(recurrent, 8, 200, 0);
        let engine = &mut Engine::new(&mut fake, limits);
        let (system, question) = (&[1; 200][..], &[2; 300][..]);
        let mut history = [system, question].concat();
        // Each round appends the reply and a tool's result, and resumes within a page of the reply's end.
        for round in 0..12 {
            let ([cached], reply) = run(engine, [ask(&[&history], &[200, 500, history.len() as u32], 150)]);
            let computed = if round == 0 { 0 } else { history.len() as u32 - 91 };
            assert_eq!(cached, computed / 64 * 64, "round {round}");
            history.extend(reply.into_iter().chain([3; 90]));
        }
        assert_eq!(run(engine, [ask(&[system, question, &[4; 70]], &[200], 1)]).0, [448], "old reasoning was stripped");
        assert_eq!(run(engine, [ask(&[system, &[5; 70]], &[], 1)]).0, [192], "a new conversation");
    }
}

#[test]
fn the_same_prompt_resumes_before_its_last_token_and_its_first_score() {
    for recurrent in [false, true] {
        let (mut fake, limits) = machine(recurrent, 8, 40, 0);
        let engine = &mut Engine::new(&mut fake, limits);
        let prompt = ask(&[&[1; 512]], &[], 2);
        assert_eq!(run(engine, [prompt.clone(), prompt.clone()]).0, [0, 448], "the second waits for the first");
        assert_eq!(run(engine, [ask(&[&[1; 576]], &[], 2)]).0, [512]);
        assert_eq!(run(engine, [Request { score_prompt_from: Some(1), ..prompt }]).0, [0]);
    }
}

#[test]
fn scopes_share_no_page_and_no_snapshot_and_do_not_wait_for_each_other() {
    for recurrent in [false, true] {
        let (mut fake, limits) = machine(recurrent, 12, 60, 0);
        let calls = fake.calls.clone();
        let engine = &mut Engine::new(&mut fake, limits);
        let scoped = |scope: u8| Request { cache_scope: vec![scope; 32], ..ask(&[&[1; 500]], &[], 1) };
        assert_eq!(run(engine, [scoped(1), scoped(2)]).0, [0, 0]);
        assert_eq!(calls.lock().unwrap()[0], Call::Launch(vec![500, 500]));
        assert_eq!(run(engine, [scoped(3)]).0, [0]);
        assert_eq!(engine.cache.counts()[1], 3 * 7, "equal pages of two scopes were merged");
        assert_eq!(run(engine, [scoped(2), scoped(1)]).0, [448, 448]);
    }
}

#[test]
fn a_recurrent_model_learns_where_prompts_part() {
    let (mut fake, limits) = machine(true, 8, 40, 0);
    let engine = &mut Engine::new(&mut fake, limits);
    assert_eq!([2, 3, 4].map(|token| run(engine, [ask(&[&[1; 130], &[token; 200]], &[], 1)]).0), [[0], [0], [128]]);
}

#[test]
fn nothing_is_reused_when_that_is_off_or_after_a_failure() {
    let (mut fake, limits) = machine(false, 2, 40, 0);
    let prompt = || [ask(&[&[1; 130]], &[], 1)];
    let engine = &mut Engine::new(&mut fake, Limits { reuses_prefixes: false, ..limits.clone() });
    assert_eq!([run(engine, prompt()).0, run(engine, prompt()).0], [[0], [0]]);

    let engine = &mut Engine::new(&mut fake, limits);
    assert_eq!([run(engine, prompt()).0, run(engine, prompt()).0], [[0], [128]]);
    run(engine, [ask(&[&[1; 130], &[POISON]], &[], 1)]);
    assert_eq!([run(engine, prompt()).0, run(engine, prompt()).0], [[0], [128]]);
}

#[test]
fn what_no_later_request_can_find_pushes_out_no_useful_prefix() {
    for recurrent in [false, true] {
        let (mut fake, limits) = machine(recurrent, 5, 24, 0);
        let engine = &mut Engine::new(&mut fake, limits);
        let useful = || [ask(&[&[1; 500]], &[], 1)];
        let private = |scope, retention: PrefixRetention| Request {
            cache_scope: vec![scope],
            prefix_retention: retention.into(),
            ..ask(&[&[2; 500]], &[], 1)
        };
        run(engine, useful());
        for scope in 0..4 {
            run(engine, [private(scope, PrefixRetention::None)]);
            assert_eq!(engine.cache.counts()[1], 7, "only the useful pages are cached");
        }
        for scope in 4..12 {
            let choices = [(); 2].map(|()| private(scope, PrefixRetention::ForChoices));
            assert_eq!(run(engine, choices).0, [0, 448]);
        }
        assert_eq!(run(engine, useful()).0, [448]);
    }
}

#[test]
fn reports_name_the_prefixes_that_come_and_go() {
    let (mut fake, limits) = machine(false, 2, 3, 0);
    let engine = &mut Engine::new(&mut fake, limits);
    let mut report = |token| {
        apply(engine, admit(0, 1, Request { cache_scope: b"scope".into(), ..ask(&[&[token; 130]], &[], 1) }));
        let report = engine.step().unwrap();
        [report.prefixes_added, report.prefixes_dropped].map(std::collections::BTreeSet::from_iter)
    };
    let hashes = |token| prefix_hashes(&ExtraKeys::of_scope(b"scope"), &[token; 130], PAGE_TOKENS).collect();
    assert_eq!(report(1), [hashes(1), Default::default()]);
    assert_eq!(report(2), [hashes(2), hashes(1)]);
}

fn resizes(fake: &Fake) -> Vec<usize> {
    let resize = |call: &Call| if let Call::SetElasticPages(count) = call { Some(*count) } else { None };
    fake.calls.lock().unwrap().iter().filter_map(resize).collect()
}

#[test]
fn elastic_pages_are_taken_for_running_requests_and_for_prefixes_in_use_and_then_given_back() {
    let (mut fake, limits) = machine(false, 2, 60, 50);
    let engine = &mut Engine::new(&mut fake, limits);
    (1..4).for_each(|token| _ = run(engine, [ask(&[&[token; 600]], &[], 1)]));
    assert_eq!(engine.cache.counts()[2], 10, "prompts that nobody repeats take no elastic pages");

    let conversation = || [ask(&[&[4; 1600]], &[], 1)];
    assert_eq!([run(engine, conversation()).0, run(engine, conversation()).0], [[0], [1536]]);
    run(engine, [ask(&[&[5; 600]], &[], 1)]);
    engine.set_time(ELASTIC_TTL / 2);
    assert_eq!(run(engine, conversation()).0, [1536], "a side request evicted the conversation");
    engine.set_time(ELASTIC_TTL * 2);
    assert_eq!(resizes(&fake), [16, 32, 0]);
}

#[test]
fn a_failure_to_take_elastic_pages_loses_no_request_that_can_do_without() {
    let (mut fake, limits) = machine(false, 2, 60, 50);
    fake.refusals = usize::MAX;
    let engine = &mut Engine::new(&mut fake, limits);
    let conversation = || [ask(&[&[4; 600]], &[], 1)];
    assert_eq!([run(engine, conversation()).0, run(engine, conversation()).0], [[0], [576]]);
    run(engine, [ask(&[&[5; 300]], &[], 1)]);

    apply(engine, admit(0, 1, ask(&[&[6; 1600]], &[], 1)));
    assert_eq!(engine.step().unwrap_err().to_string(), "no elastic pages");
    assert_eq!(engine.cache.counts()[2], 10);
}
