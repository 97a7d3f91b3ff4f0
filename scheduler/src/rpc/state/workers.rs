//! What workers send.

use std::{collections::BTreeSet, time::Duration};

use spillway_proto::{self as proto, FinishReason};

use super::State;
use crate::{
    core::{Condition, Event, Outcome, Report, Update, WorkerId},
    rpc::{
        groups,
        metadata::Metadata,
        registry::{Changes, Disconnect, Link},
    },
};

impl State {
    pub fn is_taken(&self, name: &str) -> bool {
        self.registry.is_taken(name)
    }

    pub fn expect_only(&mut self, names: &[String]) {
        for worker in self.registry.expect_only(names) {
            self.handle(Event::Worker(worker, Condition::Absent));
        }
        self.reconcile();
    }

    /// `None` if the worker claims a stage that cannot be.
    pub fn attach(&mut self, status: &proto::WorkerStatus, changes: Changes, served_for: Duration) -> Option<Link> {
        let position = status.stage.as_ref().map_or(Some(None), |stage| groups::position(stage).map(Some))?;
        let link = self.registry.attach(&status.id, status.stage.clone(), changes);
        self.registry.current(link)?.served_for = served_for;
        let worker = link.worker;
        self.handle(
            position.map_or(Event::Worker(worker, Condition::Absent), |position| Event::ClaimStage(worker, position)),
        );
        Some(link)
    }

    pub fn detach(&mut self, link: Link, why: Disconnect) {
        if self.registry.current(link).is_some() {
            let event = self.lose(link.worker, why);
            self.handle(event);
            self.reconcile();
        }
    }

    pub fn status(&mut self, link: Link, status: proto::WorkerStatus, metadata: Option<&Metadata>) {
        if let Some(member) = self.registry.current(link) {
            let condition = member.update(status, metadata, &mut self.catalog);
            // Requests that fail fast on this status are told why.
            self.explain_groups();
            self.handle(Event::Worker(link.worker, condition));
            self.reconcile();
        }
    }

    /// False if the stream has been closed or replaced.
    pub fn report(&mut self, link: Link, mut report: proto::Report) -> bool {
        let Some(member) = self.registry.current(link) else { return false };
        member.note(&mut report);
        let updates = report.updates.into_iter().map(|mut update| {
            let outcome = match update.finish.take_if(|finish| finish.reason() == FinishReason::Preempted) {
                Some(_) => Outcome::Preempted,
                None if update.finish.is_some() => Outcome::Ended,
                None => Outcome::Running,
            };
            let generated = update.tokens.iter().map(|token| token.index).collect();
            Update { id: update.request_id, attempt: update.attempt, generated, outcome, content: update }
        });
        self.stale = true;
        self.handle(Event::Report(Report {
            worker: link.worker,
            last_change: report.last_change,
            free_pages: report.free_pages.into(),
            prefixes_added: report.prefixes_added,
            prefixes_dropped: report.prefixes_dropped,
            updates: updates.collect(),
        }));
        true
    }

    /// Closes a worker's stream, and returns the event that tells the core.
    pub(super) fn lose(&mut self, worker: WorkerId, why: Disconnect) -> Event<proto::Update> {
        self.registry.detach(worker, why, self.started.elapsed() + self.config.worker_wait);
        Event::Worker(worker, Condition::Absent)
    }

    /// Forgets the workers and models that are gone, decides which model each name stands for, and
    /// brings the groups up to date.
    pub(super) fn reconcile(&mut self) {
        self.catalog.set_time(self.started.elapsed());
        let groups = groups::groups(&self.registry.members, &self.core);
        groups.iter().for_each(|group| group.mark_halted(&mut self.registry.members));
        let open = self.registry.open_models();
        let is_served = |model| open.contains(&model) || self.catalog.conflict(model).is_some();
        let is_lacked = |stage: &proto::Stage| groups::lacks(&self.core, stage);
        for worker in self.registry.forget(self.started.elapsed(), is_served, is_lacked) {
            self.handle(Event::ForgetWorker(worker));
        }
        for (model, replaced) in self.catalog.assign_names(&open) {
            self.handle(Event::Replaced(model, replaced));
        }
        let served: BTreeSet<_> = self.registry.members.values().filter_map(|member| member.model).collect();
        let in_use = |model| served.contains(&model) || self.core.stats(model).queued > 0;
        for model in self.catalog.forget(in_use, self.config.worker_wait) {
            self.handle(Event::ForgetModel(model));
        }
        self.registry.mark_name_conflicts(&self.catalog);
        self.explain_groups();
    }

    fn explain_groups(&mut self) {
        for group in groups::groups(&self.registry.members, &self.core) {
            group.mark_group_diagnoses(&mut self.registry.members);
            group.send_peers(&mut self.registry.members);
        }
    }
}
