//! A worker that follows the contract, with counts in place of a model.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::core::*;

/// An update's content here is the indices of its tokens.
pub type Tokens = Vec<u32>;

/// What an admission carries.
#[derive(Debug, Clone)]
pub struct Job {
    pub submission: Submission,
    /// It crashes any worker that comes to sample the token with this index.
    pub kills_at: Option<u64>,
}

#[derive(Debug)]
struct Sequence {
    job: Job,
    attempt: u32,
    computed: u64,
}

pub struct Crash;

#[derive(Debug, Default)]
pub struct FakeWorker {
    pub serving: Option<Serving>,
    pub frozen: bool,
    pub drained: bool,
    pub sent: u64,
    pub inbox: VecDeque<(Change, Option<Job>)>,
    pub outbox: VecDeque<Report<Tokens>>,
    /// Oldest first.
    pub prefixes: VecDeque<u64>,
    budget: u64,
    /// By rank.
    batch: BTreeMap<u64, Sequence>,
}

impl FakeWorker {
    pub fn is_idle(&self) -> bool {
        self.inbox.is_empty() && self.batch.is_empty()
    }

    /// Drops all that belongs to its stream. Reports in flight still arrive, as those of a worker that thaws might.
    pub fn reset(&mut self, sent: u64) {
        let stale = self.outbox.drain(..).map(|report| Report { prefixes_added: Vec::new(), ..report });
        *self = Self { sent, outbox: stale.collect(), ..Self::default() };
    }

    pub fn step(&mut self, worker: WorkerId) -> Result<(), Crash> {
        let Some(Serving { capacity, .. }) = self.serving.filter(|_| !self.frozen && !self.is_idle()) else {
            return Ok(());
        };
        let mut report = Report { worker, last_change: self.sent, ..Report::default() };
        while let Some((change, job)) = self.inbox.pop_front() {
            self.apply(change, job, &mut report);
            assert!(self.batch.len() <= capacity.max_running);
        }
        let used = |batch: &BTreeMap<_, Sequence>| -> u64 {
            batch.values().map(|sequence| sequence.job.submission.lengths.known().div_ceil(capacity.page_tokens)).sum()
        };
        while used(&self.batch) > capacity.pages {
            let (_, evicted) = self.batch.pop_last().unwrap();
            assert!(!self.batch.is_empty(), "a lone request did not fit");
            report.updates.push(evicted.update(Vec::new(), Outcome::Preempted));
        }
        let (mut budget, cached) = (self.budget, self.prefixes.clone());
        let pending_prefill = |sequence: &&Sequence| sequence.job.submission.lengths.known() - sequence.computed > 1;
        let tenants =
            BTreeSet::from_iter(self.batch.values().filter(pending_prefill).map(|it| it.job.submission.tenant));
        let mut shares = BTreeMap::from_iter(tenants.iter().map(|&it| (it, budget.div_ceil(tenants.len() as u64))));
        for sequence in self.batch.values_mut() {
            let share = shares.entry(sequence.job.submission.tenant).or_default();
            let Submission { lengths, prefixes, .. } = &mut sequence.job.submission;
            let left = lengths.known() - sequence.computed;
            let rows = if left == 1 { 1 } else { left.min(budget).min(*share) };
            if left > 1 {
                (budget, *share) = (budget - rows, *share - rows);
            }
            sequence.computed += rows;
            if rows < left {
                continue;
            }
            if sequence.job.kills_at == Some(lengths.generated) {
                return Err(Crash);
            }
            for hash in prefixes.hashes.drain(..) {
                self.prefixes.retain(|&other| other != hash);
                self.prefixes.push_back(hash);
            }
            let generated: Tokens = (lengths.generated as u32..lengths.max_tokens as u32).take(1).collect();
            lengths.generated += generated.len() as u64;
            let outcome = if lengths.generated == lengths.max_tokens { Outcome::Ended } else { Outcome::Running };
            report.updates.push(sequence.update(generated, outcome));
        }
        let ended: Vec<_> = report.updates.iter().filter(|u| u.outcome == Outcome::Ended).map(|u| u.id).collect();
        self.batch.retain(|_, sequence| !ended.contains(&sequence.job.submission.id));
        self.prefixes.drain(..self.prefixes.len().saturating_sub(capacity.pages as usize));
        report.prefixes_added = self.prefixes.iter().copied().filter(|hash| !cached.contains(hash)).collect();
        report.prefixes_dropped = cached.into_iter().filter(|hash| !self.prefixes.contains(hash)).collect();
        report.free_pages = capacity.pages.saturating_sub(used(&self.batch));
        self.outbox.push_back(report);
        Ok(())
    }

    fn apply(&mut self, change: Change, job: Option<Job>, report: &mut Report<Tokens>) {
        let mut take = |id| self.batch.extract_if(.., |_, held| held.job.submission.id == id).next().map(|(_, s)| s);
        match change {
            Change::Admit { id, attempt, rank } => {
                assert!(take(id).is_none(), "request {id} was admitted twice");
                let rival = self.batch.insert(rank, Sequence { job: job.unwrap(), attempt, computed: 0 });
                assert!(rival.is_none(), "two requests have rank {rank}");
            }
            Change::Cancel(id) => drop(take(id)),
            Change::Preempt(id) => report.updates.extend(take(id).map(|s| s.update(Vec::new(), Outcome::Preempted))),
            Change::Budget(tokens) => self.budget = tokens.into(),
            Change::Drain => {}
        }
    }
}

impl Sequence {
    fn update(&self, generated: Tokens, outcome: Outcome) -> Update<Tokens> {
        Update { id: self.job.submission.id, attempt: self.attempt, content: generated.clone(), generated, outcome }
    }
}
