//! Prefix-aware routing over one model's replicas.
//!
//! Workers report the hashes of the prefixes in their KV caches. A request goes to the worker with the least load plus
//! uncached prompt, both in tokens, so a long cached prefix wins until load outweighs it.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::{
    WorkerId,
    request::Request,
    worker::{RoutingScore, Worker},
};

/// How many workers that have cached some of a request are compared with the least loaded one.
const MAX_PREFIX_CANDIDATES: usize = 16;
/// The index holds as many prefixes of a worker as it has pages, up to this.
const MAX_PREFIXES: u64 = 1 << 18;

#[derive(Debug)]
struct Entry {
    worker: Worker,
    prefixes: HashSet<u64>,
}

#[derive(Debug, Default)]
pub struct ReplicaSet {
    entries: HashMap<WorkerId, Entry>,
    /// The workers that have a free slot, best first.
    free: BTreeSet<RoutingScore>,
    /// Each prefix with each worker that has it.
    prefix_index: BTreeSet<(u64, WorkerId)>,
}

impl ReplicaSet {
    pub fn get(&self, id: WorkerId) -> Option<&Worker> {
        self.entries.get(&id).map(|entry| &entry.worker)
    }

    pub fn workers(&self) -> impl Iterator<Item = &Worker> {
        self.entries.values().map(|entry| &entry.worker)
    }

    pub fn has_free_slot(&self, excluded: &[WorkerId]) -> bool {
        self.free.iter().any(|score| !excluded.contains(&score.worker))
    }

    pub fn insert(&mut self, id: WorkerId, worker: Worker) {
        self.free.extend(worker.score_if_free());
        self.entries.insert(id, Entry { worker, prefixes: HashSet::new() });
    }

    pub fn remove(&mut self, id: WorkerId) -> Option<Worker> {
        let Entry { worker, prefixes } = self.entries.remove(&id)?;
        worker.score_if_free().inspect(|score| _ = self.free.remove(score));
        prefixes.into_iter().for_each(|hash| _ = self.prefix_index.remove(&(hash, id)));
        Some(worker)
    }

    /// Keeps the index in step with a change to a worker, if there is such a worker.
    pub fn edit<T>(&mut self, id: WorkerId, edit: impl FnOnce(&mut Worker) -> T) -> Option<T> {
        let worker = &mut self.entries.get_mut(&id)?.worker;
        let before = worker.score_if_free();
        let result = edit(worker);
        if worker.score_if_free() != before {
            before.inspect(|score| _ = self.free.remove(score));
            self.free.extend(worker.score_if_free());
        }
        Some(result)
    }

    pub fn note_prefixes(&mut self, id: WorkerId, added: &[u64], dropped: &[u64]) {
        let Some(Entry { worker, prefixes }) = self.entries.get_mut(&id) else { return };
        for hash in dropped.iter().filter(|hash| prefixes.remove(hash)) {
            self.prefix_index.remove(&(*hash, id));
        }
        let room = (worker.serving.capacity.pages.min(MAX_PREFIXES) as usize).saturating_sub(prefixes.len());
        self.prefix_index
            .extend(added.iter().filter(|&&hash| prefixes.insert(hash)).take(room).map(|&hash| (hash, id)));
    }

    /// The worker that should run a request now, and how many tokens it would have to prefill.
    ///
    /// Of the healthiest ones that have room, it is the one whose load and prefill add up to the least.
    pub fn route(&self, request: &Request, excluded: &[WorkerId]) -> Option<(WorkerId, u64)> {
        let usable = |id: WorkerId| !excluded.contains(&id) && self.entries[&id].worker.has_room(request);
        let least_loaded = self.free.iter().map(|score| score.worker).find(|&id| usable(id))?;
        let hashes = &request.prefixes.hashes;
        let last_held = hashes.iter().rposition(|hash| self.entries[&least_loaded].prefixes.contains(hash));
        let mut candidates = vec![(least_loaded, last_held.map_or(0, |index| index + 1))];
        for (index, &hash) in hashes.iter().enumerate().rev() {
            for &(_, id) in self.prefix_index.range((hash, 0)..=(hash, WorkerId::MAX)).take(MAX_PREFIX_CANDIDATES) {
                if candidates.len() <= MAX_PREFIX_CANDIDATES && candidates.iter().all(|&(seen, _)| seen != id) {
                    candidates.push((id, index + 1));
                }
            }
        }
        let weigh = |(id, pages): (WorkerId, usize)| {
            let pending_prefill = request.lengths.known().saturating_sub(pages as u64 * request.prefixes.page_tokens);
            let mut score = self.entries[&id].worker.score_if_free().filter(|_| usable(id))?;
            score.load += pending_prefill;
            Some((score, pending_prefill))
        };
        candidates.into_iter().filter_map(weigh).min().map(|(score, pending_prefill)| (score.worker, pending_prefill))
    }

    /// The worker to reserve for a request that lacks KV pages. As it gets no other request, it stays the least loaded.
    pub fn reserve_for(&self, request: &Request, excluded: &[WorkerId]) -> Option<WorkerId> {
        let fits =
            |id: &WorkerId| !excluded.contains(id) && request.lengths.longest() <= self.entries[id].worker.limit();
        self.free.iter().map(|score| score.worker).find(fits)
    }

    #[cfg(test)]
    pub fn prefixes(&self) -> &BTreeSet<(u64, WorkerId)> {
        &self.prefix_index
    }
}
