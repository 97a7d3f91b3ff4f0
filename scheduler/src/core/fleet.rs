//! One model's serving workers, indexed by load and by the prefixes that they have cached.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::{
    WorkerId,
    request::Request,
    worker::{Merit, Worker},
};

/// How many workers that have cached some of a request are weighed against the idlest one.
const MAX_HOLDERS: usize = 16;
/// A worker is believed for as many prefixes as it has pages, up to this.
const MAX_PREFIXES: u64 = 1 << 18;

#[derive(Debug)]
struct Entry {
    worker: Worker,
    prefixes: HashSet<u64>,
}

#[derive(Debug, Default)]
pub struct Fleet {
    entries: HashMap<WorkerId, Entry>,
    vacancies: BTreeSet<Merit>,
    /// Each prefix with each worker that has it.
    holders: BTreeSet<(u64, WorkerId)>,
}

impl Fleet {
    pub fn get(&self, id: WorkerId) -> Option<&Worker> {
        self.entries.get(&id).map(|entry| &entry.worker)
    }

    pub fn workers(&self) -> impl Iterator<Item = &Worker> {
        self.entries.values().map(|entry| &entry.worker)
    }

    pub fn has_vacancy(&self, barred: &[WorkerId]) -> bool {
        self.vacancies.iter().any(|merit| !barred.contains(&merit.worker))
    }

    pub fn insert(&mut self, id: WorkerId, worker: Worker) {
        self.vacancies.extend(worker.vacancy());
        self.entries.insert(id, Entry { worker, prefixes: HashSet::new() });
    }

    pub fn remove(&mut self, id: WorkerId) -> Option<Worker> {
        let Entry { worker, prefixes } = self.entries.remove(&id)?;
        worker.vacancy().inspect(|merit| _ = self.vacancies.remove(merit));
        prefixes.into_iter().for_each(|hash| _ = self.holders.remove(&(hash, id)));
        Some(worker)
    }

    /// Keeps the index in step with a change to a worker, if there is such a worker.
    pub fn edit<T>(&mut self, id: WorkerId, edit: impl FnOnce(&mut Worker) -> T) -> Option<T> {
        let worker = &mut self.entries.get_mut(&id)?.worker;
        let before = worker.vacancy();
        let result = edit(worker);
        if worker.vacancy() != before {
            before.inspect(|merit| _ = self.vacancies.remove(merit));
            self.vacancies.extend(worker.vacancy());
        }
        Some(result)
    }

    pub fn note_prefixes(&mut self, id: WorkerId, added: &[u64], dropped: &[u64]) {
        let Some(Entry { worker, prefixes }) = self.entries.get_mut(&id) else { return };
        for hash in dropped.iter().filter(|hash| prefixes.remove(hash)) {
            self.holders.remove(&(*hash, id));
        }
        let room = (worker.serving.capacity.pages.min(MAX_PREFIXES) as usize).saturating_sub(prefixes.len());
        self.holders.extend(added.iter().filter(|&&hash| prefixes.insert(hash)).take(room).map(|&hash| (hash, id)));
    }

    /// The worker that should run a request now, and how many tokens it would have to prefill.
    ///
    /// Of the healthiest ones that have room, it is the one whose load and prefill add up to the least.
    pub fn route(&self, request: &Request, barred: &[WorkerId]) -> Option<(WorkerId, u64)> {
        let usable = |id: WorkerId| !barred.contains(&id) && self.entries[&id].worker.has_room(request);
        let idlest = self.vacancies.iter().map(|merit| merit.worker).find(|&id| usable(id))?;
        let hashes = &request.prefixes.hashes;
        let last_held = hashes.iter().rposition(|hash| self.entries[&idlest].prefixes.contains(hash));
        let mut candidates = vec![(idlest, last_held.map_or(0, |index| index + 1))];
        for (index, &hash) in hashes.iter().enumerate().rev() {
            for &(_, id) in self.holders.range((hash, 0)..=(hash, WorkerId::MAX)).take(MAX_HOLDERS) {
                if candidates.len() <= MAX_HOLDERS && candidates.iter().all(|&(seen, _)| seen != id) {
                    candidates.push((id, index + 1));
                }
            }
        }
        let weigh = |(id, pages): (WorkerId, usize)| {
            let unread = request.lengths.known().saturating_sub(pages as u64 * request.prefixes.page_tokens);
            let mut merit = self.entries[&id].worker.vacancy().filter(|_| usable(id))?;
            merit.load += unread;
            Some((merit, unread))
        };
        candidates.into_iter().filter_map(weigh).min().map(|(merit, unread)| (merit.worker, unread))
    }

    /// The worker to keep for a request that lacks room. As it gets no other request, it stays the idlest.
    pub fn keep_for(&self, request: &Request, barred: &[WorkerId]) -> Option<WorkerId> {
        let fits = |id: &WorkerId| !barred.contains(id) && request.lengths.longest() <= self.entries[id].worker.limit();
        self.vacancies.iter().map(|merit| merit.worker).find(fits)
    }

    #[cfg(test)]
    pub fn prefixes(&self) -> &BTreeSet<(u64, WorkerId)> {
        &self.holders
    }
}
