//! The engine against the fake back end.

mod fairness;
mod fake;
mod prefix_cache;
mod speculation;
mod tiers;
mod windows;

use std::collections::{BTreeMap, HashSet};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::strategy::Strategy;
use proptest::test_runner::TestCaseResult;
use spillway_proto::{
    Admit, Budget, Cancel, Drain, FinishReason, Penalties, Preempt, Request, Sampling, ThinkingBudget,
};

use self::fake::{Call, Fake, IDS, POISON, answer, setup};
use super::*;
use crate::kv_cache::ELASTIC_TTL;
use crate::spec_decode::MAX_DRAFTS;

/// What a client receives: (position, id, logprob) for scored and generated tokens alike, and the ending.
type Outcome = (Vec<(usize, u32, f32)>, Option<FinishReason>);

/// The outcome by definition, one token at a time.
pub fn expected(request: &Request) -> Outcome {
    let (mut tokens, mut seen) = (request.prompt.clone(), Vec::new());
    let first = request.score_prompt_from.map_or(tokens.len(), |from| from as usize);
    for position in first..request.prompt.len() + request.max_tokens as usize {
        let given = request.prompt.get(position).copied();
        let output = &tokens[request.prompt.len()..];
        // The block is open from the start, and its closer is sampled only when it is forced.
        let closing =
            request.thinking.as_ref().and_then(|it| it.closing.get(output.len().checked_sub(it.tokens as usize)?));
        let push = request.penalties.as_ref().map_or(0.0, |it| -it.frequency * output.len() as f32);
        let (token, logprob) =
            answer(&tokens[..position], request.sampling.unwrap().seed, push, given.or(closing.copied()));
        if logprob.is_nan() {
            return (seen, Some(FinishReason::Failed));
        }
        seen.push((position, token, logprob));
        tokens.extend(given.is_none().then_some(token));
        if given.is_none() && request.stop_token_ids.contains(&token) {
            return (seen, Some(FinishReason::Stop));
        }
    }
    (seen, Some(FinishReason::Length))
}

pub fn request(prompt_len: usize, max_tokens: u32) -> Request {
    Request { prompt: vec![1; prompt_len], max_tokens, sampling: Some(Sampling::default()), ..Default::default() }
}

pub fn admit(id: u64, attempt: u32, request: Request) -> Kind {
    Kind::Admit(Admit { request_id: id, attempt, rank: id, request: Some(request) })
}

pub fn apply(engine: &mut Engine, kind: Kind) {
    engine.apply(Change { number: engine.last_change + 1, kind: Some(kind) });
}

fn any_request() -> impl Strategy<Value = Request> {
    let poison = proptest::option::weighted(0.1, any::<prop::sample::Index>());
    // Prompts are runs of few tokens, so that many share a prefix.
    let prompt = vec((0..2u32, prop_oneof![Just(64), Just(128), 1..70usize]), 1..4);
    let (echo, rare) = (prop::bool::weighted(0.2), prop::bool::weighted(0.3));
    let processors = (rare, proptest::option::weighted(0.3, 0..20u32), vec(0..400u32, 0..5));
    let parts = (prompt, 0..90u32, any::<u64>(), vec(0..POISON, 0..2), echo, poison, processors);
    parts.prop_map(|(runs, max_tokens, seed, stop_token_ids, echo, poison, (penalized, budget, mut reuse_points))| {
        let mut prompt: Vec<u32> = runs.into_iter().flat_map(|(token, count)| vec![token; count]).collect();
        let penalties = penalized.then(|| Penalties { frequency: 1.0, ..Default::default() });
        let thinking = budget.map(|tokens| ThinkingBudget {
            tokens,
            opener: vec![],
            closer: vec![POISON],
            closing: vec![3, 4, 5],
        });
        reuse_points.sort_unstable();
        if let Some(index) = poison {
            *index.get_mut(&mut prompt) = POISON;
        }
        let (sampling, score_prompt_from) = (Some(Sampling { seed, ..Default::default() }), echo.then_some(1));
        Request {
            prompt,
            max_tokens,
            sampling,
            stop_token_ids,
            score_prompt_from,
            penalties,
            thinking,
            reuse_points,
            tenant: (seed % 3).to_string(),
            cache_scope: vec![u8::from(seed % 5 == 0)],
            prefix_retention: if seed % 5 == 0 { (seed % 3) as i32 } else { 0 },
            ..Default::default()
        }
    })
}

/// A careless scheduler admits without regard for room, and cancels, preempts and changes the budget at random.
fn run_carelessly(fake: &mut Fake, limits: Limits, requests: &[Request], changes: Vec<(u8, u64)>) -> TestCaseResult {
    run_with_tiers(fake, limits, None, requests, changes)
}

fn run_with_tiers(
    fake: &mut Fake,
    limits: Limits,
    tiers: Option<&mut PrefixTiers>,
    requests: &[Request],
    changes: Vec<(u8, u64)>,
) -> TestCaseResult {
    let backend_config @ BackendConfig { pages, sequences, .. } = limits.backend_config;
    fake.configure(&limits);
    let mut engine = Engine::new(fake, limits).with_tiers(tiers);
    let mut resumable = requests.to_vec();
    let mut outcomes = vec![Outcome::default(); requests.len()];
    let mut queue: VecDeque<u64> = (0..requests.len() as u64).rev().collect();
    let (mut attempts, mut cancelled) = (BTreeMap::new(), HashSet::new());
    let mut changes = changes.into_iter();
    for step in 0.. {
        prop_assert!(step < 100_000, "no progress");
        match changes.next().unwrap_or((0, 0)) {
            (0..4, _) => {
                if let Some(id) = queue.pop_front() {
                    attempts.insert(id, step);
                    apply(&mut engine, admit(id, step, resumable[id as usize].clone()));
                }
            }
            (4, request_id) => {
                cancelled.extend(attempts.remove(&request_id).map(|_| request_id));
                apply(&mut engine, Kind::Cancel(Cancel { request_id }));
            }
            (5 | 6, request_id) => apply(&mut engine, Kind::Preempt(Preempt { request_id })),
            (7, size) => apply(&mut engine, Kind::Budget(Budget { prefill_tokens: (size * size) as u32 })),
            (8.., _) => engine.set_time(ELASTIC_TTL / 4 * step),
        }
        let report = engine.step().unwrap();
        let ids: HashSet<_> = report.updates.iter().map(|update| update.request_id).collect();
        prop_assert_eq!(ids.len(), report.updates.len(), "two updates for one request");
        for update in report.updates {
            let id = update.request_id;
            prop_assert_eq!(attempts.get(&id), Some(&update.attempt), "an update after the end");
            let (request, (seen, finish)) = (&mut resumable[id as usize], &mut outcomes[id as usize]);
            for token in &update.prompt_scores {
                seen.push((token.index as usize, token.id, token.logprob));
                request.score_prompt_from = Some(token.index + 1);
            }
            for token in &update.tokens {
                seen.push((request.prompt.len() + token.index as usize, token.id, token.logprob));
                request.generated.push(token.id);
            }
            if let Some(reason) = update.finish.map(|finish| finish.reason()) {
                attempts.remove(&id);
                if reason == FinishReason::Preempted { queue.push_back(id) } else { *finish = Some(reason) }
            }
        }
        let in_use: HashSet<_> = engine.running.iter().flat_map(|request| &request.block_table.pages).collect();
        prop_assert_eq!(report.free_pages as usize + in_use.len(), pages);
        engine.cache.assert_windows_accounted_for(&Vec::from_iter(engine.running.iter().map(|it| &it.block_table)));
        if engine.is_idle() && queue.is_empty() {
            break;
        }
    }
    prop_assert_eq!((engine.cache.available(), engine.token_slots.count()), (pages, sequences));
    prop_assert_eq!(engine.cache.spare_slots(), backend_config.state_slots);
    for (id, (request, outcome)) in requests.iter().zip(outcomes).enumerate() {
        if cancelled.contains(&(id as u64)) {
            prop_assert!(expected(request).0.starts_with(&outcome.0) && outcome.1.is_none());
        } else {
            prop_assert_eq!(outcome, expected(request));
        }
    }
    engine.persist(|| Ok(())).and_then(|()| engine.close()).unwrap();
    Ok(())
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn each_request_ends_once_with_the_output_it_would_have_alone(
        requests in vec(any_request(), 1..8),
        (pages, sequences, prefill, ahead) in (8..20usize, 1..6usize, 1..300usize, any::<bool>()),
        (recurrent, spare_slots, elastic_pages) in (any::<bool>(), 0..6usize, 0..8usize),
        (lookup, head, depth) in (any::<bool>(), any::<bool>(), proptest::option::weighted(0.8, 1..=MAX_DRAFTS)),
        stages in prop_oneof![Just(1), 2..5usize],
        changes in vec((0..12u8, 0..8u64), 0..120),
    ) {
        let (mut fake, limits) = setup(pages, sequences, prefill, ahead);
        let backend_config = BackendConfig { state_slots: sequences + spare_slots, elastic_pages, ..limits.backend_config };
        let drafting = DraftConfig { lookup, head: head && recurrent, depth };
        let limits = Limits { backend_config, recurrent, drafting, stages, ..limits };
        run_carelessly(&mut fake, limits, &requests, changes)?;
    }
}

/// The back end's calls while these requests run to their ends.
fn calls(prefill_tokens: usize, requests: &[Request]) -> Vec<Call> {
    calls_over(1, prefill_tokens, requests)
}

fn calls_over(stages: usize, prefill_tokens: usize, requests: &[Request]) -> Vec<Call> {
    let (mut fake, limits) = setup(40, 4, prefill_tokens, true);
    fake.stages = stages;
    let calls = fake.calls.clone();
    let mut engine = Engine::new(&mut fake, Limits { stages, ..limits });
    (0..).zip(requests).for_each(|(id, request)| apply(&mut engine, admit(id, 1, request.clone())));
    apply(&mut engine, Kind::Drain(Drain {}));
    while !engine.is_drained() {
        engine.step().unwrap();
    }
    std::mem::take(&mut calls.lock().unwrap())
}

#[test]
fn decode_runs_one_step_ahead_but_not_past_max_tokens() {
    use Call::{Collect, Launch};
    let wanted = [Launch(vec![5]), Launch(vec![1]), Collect, Launch(vec![1]), Collect, Collect];
    assert_eq!(calls(16, &[request(5, 3)]), wanted);
}

#[test]
fn every_stage_of_a_pipeline_has_a_step_in_prefill_and_under_load() {
    let launches_before_each_collect = |calls: Vec<Call>| {
        let launches = calls.split(|call| *call == Call::Collect).map(|run| {
            Vec::from_iter(run.iter().map(|call| if let Call::Launch(rows) = call { rows.iter().sum() } else { 0 }))
        });
        Vec::from_iter(launches)
    };
    let prefill = launches_before_each_collect(calls_over(3, 64, &[request(300, 2)]));
    assert_eq!(prefill, [&[64, 64, 64][..], &[64], &[44], &[], &[], &[1], &[]]);
    let load = launches_before_each_collect(calls_over(2, 64, &vec![request(5, 4); 4]));
    assert_eq!(load, [&[20][..], &[2, 2], &[2], &[2], &[2], &[2], &[], &[]]);
}

#[test]
fn a_pipeline_starts_a_tokens_step_before_reporting_it_unless_the_report_would_wait() {
    let head = DraftConfig { lookup: false, head: true, depth: Some(1) };
    let long = Request { prompt: vec![2; 200], ..request(0, 1) };
    for (ahead, drafting, other, starts) in [
        (true, DraftConfig::default(), None, true),
        (false, DraftConfig::default(), None, false),
        (true, head, None, false),
        (true, DraftConfig::default(), Some(long), false),
    ] {
        let (mut fake, limits) = setup(40, 4, 16, ahead);
        fake.stages = 2;
        let calls = fake.calls.clone();
        let mut engine = Engine::new(&mut fake, Limits { stages: 2, drafting, ..limits });
        let requests = [request(5, 9)].into_iter().chain(other);
        (0..).zip(requests).for_each(|(id, request)| apply(&mut engine, admit(id, 1, request)));
        assert_eq!(engine.step().unwrap().updates[0].tokens.len(), 1);
        assert_eq!(calls.lock().unwrap().pop(), Some(if starts { Call::Launch(vec![1]) } else { Call::Collect }));
        engine.close().unwrap();
    }
}

#[test]
fn a_first_token_does_not_wait_for_the_next_prefill() {
    use Call::{Collect, Launch};
    let wanted = [
        Launch(vec![16]),
        Launch(vec![4, 12]),
        Collect,
        Collect,
        Launch(vec![1, 15]),
        Collect,
        Launch(vec![3]),
        Collect,
    ];
    assert_eq!(calls(16, &[request(20, 2), request(30, 1)]), wanted);
}

#[test]
fn a_long_prompt_takes_a_share_of_each_step_while_others_decode() {
    let long = Request { prompt: vec![2; 1100], ..request(0, 1) };
    let launches = calls(513, &[request(5, 3), long]).into_iter().filter(|call| *call != Call::Collect);
    assert_eq!(
        Vec::from_iter(launches),
        [vec![5, 128], vec![1, 128], vec![1, 128], vec![512], vec![204]].map(Call::Launch)
    );
}

#[test]
fn accepted_drafts_save_steps_and_are_counted() {
    let (mut fake, limits) = setup(8, 1, 100, true);
    fake.backend_config.state_slots = 4;
    let drafting = DraftConfig { lookup: false, head: true, depth: Some(3) };
    let mut engine = Engine::new(
        &mut fake,
        Limits { backend_config: BackendConfig { state_slots: 4, ..limits.backend_config }, drafting, ..limits },
    );
    apply(&mut engine, admit(0, 1, request(5, 300)));
    let work = std::iter::from_fn(|| (!engine.is_idle()).then(|| engine.step().unwrap())).last().unwrap().work.unwrap();
    let (decode, drafts) = (work.decode.unwrap(), work.head_drafts.unwrap());
    assert_eq!((decode.steps + drafts.accepted, decode.steps + drafts.drafted), (299, decode.tokens));
    assert!(decode.steps < 150 && drafts.accepted < drafts.drafted, "{work:?}");
}

#[test]
fn the_highest_rank_is_preempted_first() {
    let (mut fake, limits) = setup(3, 4, 200, false);
    let mut engine = Engine::new(&mut fake, limits);
    for (id, prompt_len) in [(1, 10), (2, 10), (0, 64)] {
        apply(&mut engine, admit(id, 1, request(prompt_len, 9)));
    }
    assert!(engine.step().unwrap().updates.iter().all(|update| update.finish.is_none()));
    let ended = engine.step().unwrap().updates.into_iter().filter_map(|u| Some((u.request_id, u.finish?.reason())));
    assert_eq!(ended.collect::<Vec<_>>(), [(2, FinishReason::Preempted)]);
}

#[test]
fn a_request_that_cannot_run_ends_without_a_step() {
    for (request, reason) in [
        (Request { prompt: vec![IDS], ..request(1, 1) }, FinishReason::Invalid),
        (Request { generated: vec![IDS], ..request(1, 2) }, FinishReason::Invalid),
        (Request { top_logprobs: 21, ..request(1, 1) }, FinishReason::Invalid),
        (request(0, 1), FinishReason::Invalid),
        (request(60, 5), FinishReason::TooLong),
        (request(3, 0), FinishReason::Length),
        (Request { generated: vec![1, 1], ..request(3, 1) }, FinishReason::Length),
    ] {
        let (mut fake, limits) = setup(1, 1, 8, true);
        let mut engine = Engine::new(&mut fake, limits);
        apply(&mut engine, admit(0, 1, request));
        let report = engine.step().unwrap();
        assert_eq!((report.updates[0].finish.as_ref().unwrap().reason(), report.free_pages), (reason, 1));
        assert!(fake.calls.lock().unwrap().is_empty());
    }
}

#[test]
fn closing_leaves_no_step_in_flight() {
    let (mut fake, limits) = setup(1, 1, 8, true);
    let mut engine = Engine::new(&mut fake, limits);
    apply(&mut engine, admit(0, 1, request(4, 9)));
    engine.step().unwrap();
    engine.close().unwrap();
    assert!(fake.queue.is_empty());
}
