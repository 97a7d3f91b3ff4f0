//! The engine against a back end whose every answer is a hash of all that it was fed.

use std::collections::{BTreeMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex};

use proptest::collection::vec;
use proptest::prelude::*;
use spillway_backend::{Buf, Embed, ExpertSettings, Format, Matrix, Op, PAGE_TOKENS, Picked, Program, Sample, Token};
use spillway_proto::{Budget, Cancel, Drain, Preempt, Request, Sampling};

use super::*;

const IDS: u32 = 40;
/// A context that holds this token has NaN logits. It is never drawn.
const POISON: u32 = IDS - 1;

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn fold(state: u64, token: &u32) -> u64 {
    state.wrapping_mul(1_000_003).wrapping_add(u64::from(*token) + 1)
}

/// The token after `context`, and its log-probability.
fn answer(context: &[u32], seed: u64, forced: Option<u32>) -> (u32, f32) {
    let state = context.iter().fold(0, fold);
    let token = forced.unwrap_or(hash((state, seed)) as u32 % POISON);
    (token, if context.contains(&POISON) { f32::NAN } else { -((hash((state, token)) % 1000) as f32) })
}

#[derive(Debug, PartialEq)]
enum Call {
    /// The rows of each sequence.
    Launch(Vec<usize>),
    Collect,
}

struct Fake {
    program: Program,
    layout: Layout,
    ahead: bool,
    /// Steps run only when collected, as late as a GPU might.
    queue: VecDeque<Batch>,
    cache: Vec<u32>,
    states: Vec<u64>,
    lanes: Vec<u32>,
    calls: Arc<Mutex<Vec<Call>>>,
}

fn setup(pages: usize, sequences: usize, prefill_tokens: usize, ahead: bool) -> (Fake, Limits) {
    let experts = ExpertSettings { strategy: spillway_backend::Strategy::Resident, cache_slots: 0, pin_limit: None };
    let step_tokens = prefill_tokens.max(sequences);
    let layout =
        Layout { step_tokens, sequences, state_slots: sequences, pages, lendable_pages: 0, experts, cpu_threads: None };
    let table = Matrix::new(Format::F32, IDS as usize, 1, vec![0; 4 * IDS as usize].into(), [].into()).unwrap();
    let sample = Sample { input: Buf(0), head: table.clone(), scale: 1.0, vocabulary: IDS as usize };
    let ops = vec![Op::Embed(Embed { table, scale: 1.0, out: Buf(0) }), Op::Sample(sample)];
    let fake = Fake {
        program: Program { buffers: vec![], ops },
        layout,
        ahead,
        queue: VecDeque::new(),
        cache: vec![POISON; pages * PAGE_TOKENS],
        states: vec![7; sequences],
        lanes: vec![POISON; sequences],
        calls: Arc::default(),
    };
    (fake, Limits { layout, prefill_tokens, context: pages * PAGE_TOKENS, vocabulary: IDS as usize })
}

impl Backend for Fake {
    fn launch(&mut self, batch: &Batch) -> Result<()> {
        batch.check(&self.program, &self.layout)?;
        assert!(self.queue.len() < 1 + usize::from(self.ahead), "too many steps in flight");
        self.calls.lock().unwrap().push(Call::Launch(batch.sequences.iter().map(|run| run.rows).collect()));
        self.queue.push_back(batch.clone());
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<Picked>> {
        self.calls.lock().unwrap().push(Call::Collect);
        let batch = self.queue.pop_front().expect("no step in flight");
        let (mut tokens, mut contexts) = (batch.tokens.iter(), Vec::new());
        for run in &batch.sequences {
            let cell = |at: usize| run.pages[at / PAGE_TOKENS] as usize * PAGE_TOKENS + at % PAGE_TOKENS;
            let mut context: Vec<u32> = (0..run.position).map(|at| self.cache[cell(at)]).collect();
            let state = if run.position == 0 { 0 } else { self.states[run.state_from as usize] };
            assert_eq!(state, context.iter().fold(0, fold), "the state and the pages tell different stories");
            for token in tokens.by_ref().take(run.rows) {
                let id = match *token {
                    Token::Id(id) => id,
                    Token::Lane(lane) => self.lanes[lane as usize],
                };
                self.cache[cell(context.len())] = id;
                context.push(id);
                contexts.push(context.clone());
            }
            self.states[run.state_to as usize] = context.iter().fold(0, fold);
        }
        let answers = batch.picks.iter().map(|pick| {
            let (token, logprob) = answer(&contexts[pick.row], pick.sampling.seed, pick.forced);
            if let Some(lane) = pick.lane {
                self.lanes[lane as usize] = token;
            }
            Picked { token, logprob, top: vec![(0, -1.0); pick.top_logprobs] }
        });
        Ok(answers.collect())
    }

    fn runs_ahead(&self) -> bool {
        self.ahead
    }

    fn write(&mut self, _: Buf, _: &[f32]) -> Result<()> {
        unreachable!("the engine touches no buffer")
    }

    fn read(&mut self, _: Buf, _: usize) -> Result<Vec<f32>> {
        unreachable!("the engine touches no buffer")
    }
}

/// What a client receives: (position, id, logprob) for scores and draws alike, and the ending.
type Outcome = (Vec<(usize, u32, f32)>, Option<EndReason>);

/// The outcome by definition, one token at a time.
fn expected(request: &Request) -> Outcome {
    let (mut tokens, mut seen) = (request.prompt.clone(), Vec::new());
    let first = request.score_prompt_from.map_or(tokens.len(), |from| from as usize);
    for position in first..request.prompt.len() + request.max_tokens as usize {
        let forced = request.prompt.get(position).copied();
        let (token, logprob) = answer(&tokens[..position], request.sampling.unwrap().seed, forced);
        if logprob.is_nan() {
            return (seen, Some(EndReason::Failed));
        }
        seen.push((position, token, logprob));
        tokens.extend(forced.is_none().then_some(token));
        if forced.is_none() && request.stop_token_ids.contains(&token) {
            return (seen, Some(EndReason::Stop));
        }
    }
    (seen, Some(EndReason::Length))
}

fn request(prompt_len: usize, max_tokens: u32) -> Request {
    Request { prompt: vec![1; prompt_len], max_tokens, sampling: Some(Sampling::default()), ..Default::default() }
}

fn admit(id: u64, attempt: u32, request: Request) -> Kind {
    Kind::Admit(Admit { request_id: id, attempt, rank: id, request: Some(request) })
}

fn apply(engine: &mut Engine, kind: Kind) {
    engine.apply(Change { number: engine.last_change + 1, kind: Some(kind) });
}

fn any_request() -> impl Strategy<Value = Request> {
    let poison = proptest::option::weighted(0.1, any::<prop::sample::Index>());
    let parts = (vec(0..POISON, 1..90), 0..38u32, any::<u64>(), vec(0..POISON, 0..2), any::<bool>(), poison);
    parts.prop_map(|(mut prompt, max_tokens, seed, stop_token_ids, echo, poison)| {
        if let Some(index) = poison {
            *index.get_mut(&mut prompt) = POISON;
        }
        let (sampling, score_prompt_from) = (Some(Sampling { seed, ..Default::default() }), echo.then_some(1));
        Request { prompt, max_tokens, sampling, stop_token_ids, score_prompt_from, ..Default::default() }
    })
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    /// A careless scheduler admits without regard for room, and cancels, preempts and changes the budget at random.
    #[test]
    fn each_request_ends_once_with_the_output_it_would_have_alone(
        requests in vec(any_request(), 1..8),
        (pages, sequences, prefill, ahead) in (2..8usize, 1..6usize, 1..100usize, any::<bool>()),
        meddling in vec((0..12u8, 0..8u64), 0..120),
    ) {
        let (mut fake, limits) = setup(pages, sequences, prefill, ahead);
        let mut engine = Engine::new(&mut fake, limits);
        let mut resumable = requests.clone();
        let mut outcomes = vec![Outcome::default(); requests.len()];
        let mut queue: VecDeque<u64> = (0..requests.len() as u64).rev().collect();
        let (mut attempts, mut cancelled) = (BTreeMap::new(), HashSet::new());
        let mut meddling = meddling.into_iter();
        for step in 0.. {
            prop_assert!(step < 10_000, "no progress");
            match meddling.next().unwrap_or((0, 0)) {
                (0..4, _) => if let Some(id) = queue.pop_front() {
                    attempts.insert(id, step);
                    apply(&mut engine, admit(id, step, resumable[id as usize].clone()));
                },
                (4, request_id) => {
                    cancelled.extend(attempts.remove(&request_id).map(|_| request_id));
                    apply(&mut engine, Kind::Cancel(Cancel { request_id }));
                }
                (5 | 6, request_id) => apply(&mut engine, Kind::Preempt(Preempt { request_id })),
                (7, size) => apply(&mut engine, Kind::Budget(Budget { prefill_tokens: (size * size) as u32 })),
                _ => {}
            }
            let report = engine.step().unwrap();
            let ids: HashSet<_> = report.updates.iter().map(|update| update.request_id).collect();
            prop_assert_eq!(ids.len(), report.updates.len(), "two updates for one request");
            for update in report.updates {
                let id = update.request_id;
                prop_assert_eq!(attempts.get(&id), Some(&update.attempt), "an update after the end");
                let (request, (seen, ending)) = (&mut resumable[id as usize], &mut outcomes[id as usize]);
                for token in &update.prompt_scores {
                    seen.push((token.index as usize, token.id, token.logprob));
                    request.score_prompt_from = Some(token.index + 1);
                }
                for token in &update.tokens {
                    seen.push((request.prompt.len() + token.index as usize, token.id, token.logprob));
                    request.generated.push(token.id);
                }
                if let Some(reason) = update.ending.map(|ending| ending.reason()) {
                    attempts.remove(&id);
                    if reason == EndReason::Preempted { queue.push_back(id) } else { *ending = Some(reason) }
                }
            }
            let held: usize = engine.running.iter().map(|request| request.pages.len()).sum();
            prop_assert_eq!(report.free_pages as usize + held, pages);
            if engine.is_idle() && queue.is_empty() {
                break;
            }
        }
        prop_assert_eq!((engine.pages.free(), engine.slots.free()), (pages, sequences));
        for (id, (request, outcome)) in requests.iter().zip(outcomes).enumerate() {
            if cancelled.contains(&(id as u64)) {
                prop_assert!(expected(request).0.starts_with(&outcome.0) && outcome.1.is_none());
            } else {
                prop_assert_eq!(outcome, expected(request));
            }
        }
    }
}

/// The back end's calls while these requests run to their ends.
fn calls(prefill_tokens: usize, requests: &[Request]) -> Vec<Call> {
    let (mut fake, limits) = setup(8, 4, prefill_tokens, true);
    let calls = fake.calls.clone();
    let mut engine = Engine::new(&mut fake, limits);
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
fn the_highest_rank_is_evicted_first() {
    let (mut fake, limits) = setup(3, 4, 200, false);
    let mut engine = Engine::new(&mut fake, limits);
    for (id, prompt_len) in [(1, 10), (2, 10), (0, 64)] {
        apply(&mut engine, admit(id, 1, request(prompt_len, 9)));
    }
    assert!(engine.step().unwrap().updates.iter().all(|update| update.ending.is_none()));
    let ended = engine.step().unwrap().updates.into_iter().filter_map(|u| Some((u.request_id, u.ending?.reason())));
    assert_eq!(ended.collect::<Vec<_>>(), [(2, EndReason::Preempted)]);
}

#[test]
fn a_request_that_cannot_run_ends_without_a_step() {
    for (request, reason) in [
        (Request { prompt: vec![IDS], ..request(1, 1) }, EndReason::Invalid),
        (Request { generated: vec![IDS], ..request(1, 2) }, EndReason::Invalid),
        (Request { top_logprobs: 21, ..request(1, 1) }, EndReason::Invalid),
        (request(0, 1), EndReason::Invalid),
        (request(60, 5), EndReason::TooLong),
        (request(3, 0), EndReason::Length),
        (Request { generated: vec![1, 1], ..request(3, 1) }, EndReason::Length),
    ] {
        let (mut fake, limits) = setup(1, 1, 8, true);
        let mut engine = Engine::new(&mut fake, limits);
        apply(&mut engine, admit(0, 1, request));
        let report = engine.step().unwrap();
        assert_eq!((report.updates[0].ending.as_ref().unwrap().reason(), report.free_pages), (reason, 1));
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
