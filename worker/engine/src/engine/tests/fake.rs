//! A back end whose every answer is a hash of all that it was fed.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex};

use spillway_ir::{
    Backend, BackendConfig, Batch, Buf, CacheBlock, CachePool, Embed, ExpertSettings, Format, Matrix, Op, PAGE_TOKENS,
    Program, Result, Sample, SampledToken, Token, ensure,
};

use super::Limits;

pub const IDS: u32 = 40;
/// A context that holds this token has NaN logits. It is never sampled.
pub const POISON: u32 = IDS - 1;

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn fold(state: u64, token: &u32) -> u64 {
    state.wrapping_mul(1_000_003).wrapping_add(u64::from(*token) + 1)
}

/// The token after `context`, and its log-probability. `push` is the sum of the biases.
pub fn answer(context: &[u32], seed: u64, push: f32, forced: Option<u32>) -> (u32, f32) {
    let state = context.iter().fold(0, fold);
    let token = forced.unwrap_or(hash((state, seed, push as i64)) as u32 % POISON);
    (token, if context.contains(&POISON) { f32::NAN } else { -((hash((state, token)) % 1000) as f32) })
}

#[derive(Debug, PartialEq)]
pub enum Call {
    /// The rows of each sequence.
    Launch(Vec<usize>),
    Collect,
    SetElasticPages(usize),
}

pub struct Fake {
    program: Program,
    pub backend_config: BackendConfig,
    pub recurrent: bool,
    elastic_pages: usize,
    /// How many more times taking elastic pages fails.
    pub refusals: usize,
    ahead: bool,
    /// Its draft head is wrong one time in four.
    pub head_errs: bool,
    /// With more than one, it is a pipeline, whose first stage knows no last-token slots.
    pub stages: usize,
    /// Steps run only when collected, as late as a GPU might.
    pub queue: VecDeque<Batch>,
    /// The answers of those that ran ahead of a copy, and copies that have yet to be taken.
    answered: VecDeque<Vec<SampledToken>>,
    saved: Vec<Vec<u8>>,
    cache: Vec<u32>,
    /// For each sliding window, its pages. A cell has the hash of the context up to its token.
    windows: BTreeMap<usize, Vec<u64>>,
    states: Vec<u64>,
    token_slots: Vec<u32>,
    pub calls: Arc<Mutex<Vec<Call>>>,
}

pub fn setup(pages: usize, sequences: usize, prefill_tokens: usize, ahead: bool) -> (Fake, Limits) {
    let experts =
        ExpertSettings { strategy: spillway_ir::Strategy::Resident, cache_slots: 0, pin_limit: None, ram_bytes: 0 };
    let max_num_batched_tokens = prefill_tokens.max(sequences);
    let backend_config = BackendConfig {
        max_num_batched_tokens,
        sequences,
        state_slots: sequences,
        pages,
        elastic_pages: 0,
        elastic_tokens: 0,
        deterministic: false,
        experts,
        cpu_threads: None,
    };
    let table = Matrix::new(Format::F32, IDS as usize, 1, vec![0; 4 * IDS as usize].into(), [].into()).unwrap();
    let sample = Sample::new(Buf(0), table.clone(), IDS as usize);
    let ops = vec![Op::Embed(Embed { table, scale: 1.0, out: Buf(0) }), Op::Sample(sample)];
    let fake = Fake {
        program: Program { ops, ..Program::default() },
        backend_config,
        recurrent: true,
        elastic_pages: 0,
        refusals: 0,
        ahead,
        head_errs: true,
        stages: 1,
        queue: VecDeque::new(),
        answered: VecDeque::new(),
        saved: Vec::new(),
        cache: vec![POISON; pages * PAGE_TOKENS],
        windows: BTreeMap::new(),
        states: vec![7; sequences + 8],
        token_slots: vec![POISON; sequences],
        calls: Arc::default(),
    };
    let (context, vocabulary) = (pages * PAGE_TOKENS, IDS as usize);
    let limits = Limits {
        vision: None,
        backend_config,
        prefill_tokens,
        context,
        vocabulary,
        unpadded_vocab: vocabulary,
        recurrent: true,
        windows: Vec::new(),
        reuses_prefixes: true,
        drafting: Default::default(),
        stages: 1,
    };
    (fake, limits)
}

impl Fake {
    /// Takes on a configuration, and layers with these sliding windows.
    pub fn configure(&mut self, limits: &Limits) {
        (self.backend_config, self.recurrent, self.stages) = (limits.backend_config, limits.recurrent, limits.stages);
        self.states = vec![7; limits.backend_config.state_slots];
        let pool = |&window| (window, vec![0; limits.backend_config.group_pages(Some(window)) * PAGE_TOKENS]);
        self.windows = limits.windows.iter().map(pool).collect();
    }

    /// As on a device, all rows are written before any is read. `contexts` has one for each row.
    fn attend_in_windows(&mut self, batch: &Batch, contexts: &[Vec<u32>]) {
        for (&window, cells) in &mut self.windows {
            for writes in [true, false] {
                let mut rows = 0;
                for run in &batch.sequences {
                    rows += run.rows;
                    let table = run.block_table(Some(window));
                    let first = if writes { run.position } else { (run.position + 1).saturating_sub(window) };
                    let mut state = contexts[rows - 1][..first].iter().fold(0, fold);
                    for (at, token) in contexts[rows - 1].iter().enumerate().skip(first) {
                        state = fold(state, token);
                        let cell = &mut cells[table.page(at / PAGE_TOKENS) as usize * PAGE_TOKENS + at % PAGE_TOKENS];
                        assert!(writes || *cell == state, "position {at} was never written, or was given away");
                        *cell = state;
                    }
                }
            }
        }
    }

    /// A block as the steps launched so far leave it.
    fn block(&mut self, CacheBlock { pool, id }: CacheBlock) -> &mut [u8] {
        let mut answered = std::mem::take(&mut self.answered);
        answered.extend((0..self.queue.len()).map(|_| self.collect().unwrap()));
        self.answered = answered;
        let (id, backed) = (id as usize, self.backend_config.fixed_pages() + self.elastic_pages);
        let cells = id * PAGE_TOKENS..(id + 1) * PAGE_TOKENS;
        match pool {
            CachePool::Pages(None) => bytemuck::cast_slice_mut(&mut self.cache[..backed * PAGE_TOKENS][cells]),
            CachePool::Pages(Some(window)) => {
                bytemuck::cast_slice_mut(&mut self.windows.get_mut(&window).unwrap()[cells])
            }
            CachePool::States => bytemuck::bytes_of_mut(&mut self.states[id]),
        }
    }

    fn id(&self, token: Token) -> u32 {
        match token {
            Token::Id(id) => id,
            Token::Slot(token_slot) => self.token_slots[token_slot as usize],
        }
    }
}

impl Backend for Fake {
    fn launch(&mut self, batch: &Batch) -> Result<()> {
        batch.check(&self.program, &self.backend_config, &Vec::from_iter(self.windows.keys().copied()))?;
        let backed = (self.backend_config.fixed_pages() + self.elastic_pages) as u32;
        assert!(batch.sequences.iter().flat_map(|run| &run.pages).all(|&page| page < backed), "a page has no memory");
        let in_flight = self.queue.iter().filter(|other| other.drafting == batch.drafting).count();
        assert!(in_flight < self.stages.max(1 + usize::from(self.ahead)), "too many steps in flight");
        let has_token_slots = batch.tokens.iter().any(|token| matches!(token, Token::Slot(_)));
        assert!(self.stages == 1 || batch.drafting || !has_token_slots, "a token is not known to the first stage");
        self.calls.lock().unwrap().push(Call::Launch(batch.sequences.iter().map(|run| run.rows).collect()));
        self.queue.push_back(batch.clone());
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<SampledToken>> {
        if let Some(answers) = self.answered.pop_front() {
            return Ok(answers);
        }
        self.calls.lock().unwrap().push(Call::Collect);
        let batch = self.queue.pop_front().expect("no step in flight");
        let (mut tokens, mut contexts) = (batch.tokens.iter(), Vec::new());
        for (index, run) in batch.sequences.iter().enumerate() {
            let cell = |at: usize| run.pages[at / PAGE_TOKENS] as usize * PAGE_TOKENS + at % PAGE_TOKENS;
            let mut context: Vec<u32> = (0..run.position).map(|at| self.cache[cell(at)]).collect();
            if batch.drafting {
                // The head keeps no tokens of its own here. It continues the context that the target has cached.
                let (Some(&token), true) = (tokens.next(), run.rows == 1) else { panic!("a draft takes one row") };
                context.push(self.id(token));
                (self.cache[cell(run.position)], self.states[run.state_to as usize]) = (self.id(token), 7);
                contexts.push(context);
                continue;
            }
            let state = if run.position == 0 { 0 } else { self.states[run.state_from as usize] };
            assert!(
                !self.recurrent || state == context.iter().fold(0, fold),
                "the state and the pages tell different stories"
            );
            for token in tokens.by_ref().take(run.rows) {
                let id = self.id(*token);
                self.cache[cell(context.len())] = id;
                context.push(id);
                contexts.push(context.clone());
            }
            for snapshot in batch.snapshots_of(index) {
                self.states[snapshot.slot as usize] = context[..run.position + snapshot.rows].iter().fold(0, fold);
            }
            self.states[run.state_to as usize] = context.iter().fold(0, fold);
        }
        self.attend_in_windows(&batch, &contexts);
        let answers = batch.sample_requests.iter().enumerate().map(|(index, sample_request)| {
            let push = batch
                .processing(index)
                .iter()
                .flat_map(|processing| &processing.adjustments)
                .map(|adjustment| adjustment.bias)
                .sum();
            let (token, logprob) =
                answer(&contexts[sample_request.row], sample_request.sampling.seed, push, sample_request.forced);
            let errs = batch.drafting && self.head_errs && hash(&contexts[sample_request.row]).is_multiple_of(4);
            let token = if errs { 0 } else { token };
            if let Some(token_slot) = sample_request.token_slot {
                self.token_slots[token_slot as usize] = token;
            }
            SampledToken { token, logprob, top: vec![(0, -1.0); sample_request.top_logprobs] }
        });
        Ok(answers.collect())
    }

    fn runs_ahead(&self) -> bool {
        self.ahead
    }

    fn set_elastic_pages(&mut self, count: usize) -> Result<()> {
        let refused = count > self.elastic_pages && self.refusals > 0;
        self.refusals -= usize::from(refused);
        ensure!(count <= self.backend_config.elastic_pages && !refused, "no elastic pages");
        self.calls.lock().unwrap().push(Call::SetElasticPages(count));
        self.elastic_pages = count;
        Ok(())
    }

    fn block_bytes(&mut self, pool: CachePool) -> Result<usize> {
        Ok(self.block(CacheBlock { pool, id: 0 }).len())
    }

    fn save_blocks(&mut self, blocks: &[CacheBlock]) -> Result<()> {
        let copies = Vec::from_iter(blocks.iter().map(|&block| self.block(block).to_vec()));
        self.saved.extend(copies);
        Ok(())
    }

    /// Copies end a few at a time.
    fn take_saved(&mut self, wait: bool) -> Result<Vec<Vec<u8>>> {
        Ok(self.saved.drain(..self.saved.len() / if wait { 1 } else { 2 }).collect())
    }

    fn restore_blocks(&mut self, blocks: &[(CacheBlock, &[u8])]) -> Result<()> {
        blocks.iter().for_each(|&(block, bytes)| self.block(block).copy_from_slice(bytes));
        Ok(())
    }

    fn write(&mut self, _: Buf, _: &[f32]) -> Result<()> {
        unreachable!("the engine touches no buffer")
    }

    fn read(&mut self, _: Buf, _: usize) -> Result<Vec<f32>> {
        unreachable!("the engine touches no buffer")
    }
}
