//! What workers send.

use std::{collections::BTreeSet, time::Duration};

use spillway_proto::{self as proto, FinishReason};

use super::State;
use crate::{
    core::{Condition, Event, Outcome, Report, Update, WorkerId},
    shell::{
        groups,
        metadata::Metadata,
        roster::{Changes, Link},
    },
};

impl State {
    pub fn is_taken(&self, name: &str) -> bool {
        self.roster.is_taken(name)
    }

    /// `None` if the worker claims a stage that cannot be.
    pub fn attach(&mut self, status: &proto::WorkerStatus, changes: Changes, served_for: Duration) -> Option<Link> {
        let place = status.stage.as_ref().map_or(Some(None), |stage| groups::place(stage).map(Some))?;
        let link = self.roster.attach(&status.id, status.stage.clone(), changes);
        self.roster.current(link)?.served_for = served_for;
        let worker = link.worker;
        self.handle(place.map_or(Event::Worker(worker, Condition::Absent), |place| Event::Placed(worker, place)));
        Some(link)
    }

    pub fn detach(&mut self, link: Link, why: &str) {
        if self.roster.current(link).is_some() {
            let event = self.lose(link.worker, why);
            self.handle(event);
            self.settle();
        }
    }

    pub fn status(&mut self, link: Link, status: proto::WorkerStatus, metadata: Option<&Metadata>) {
        if let Some(member) = self.roster.current(link) {
            let condition = member.update(status, metadata, &mut self.catalog);
            // Requests that this status dooms are told why.
            self.explain_groups();
            self.handle(Event::Worker(link.worker, condition));
            self.settle();
        }
    }

    /// False if the stream has been closed or replaced.
    pub fn report(&mut self, link: Link, mut report: proto::Report) -> bool {
        let Some(member) = self.roster.current(link) else { return false };
        member.note(&mut report);
        let updates = report.updates.into_iter().map(|mut update| {
            let outcome = match update.finish.take_if(|finish| finish.reason() == FinishReason::Preempted) {
                Some(_) => Outcome::Preempted,
                None if update.finish.is_some() => Outcome::Ended,
                None => Outcome::Running,
            };
            let drawn = update.tokens.iter().map(|token| token.index).collect();
            Update { id: update.request_id, attempt: update.attempt, drawn, outcome, content: update }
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
    pub(super) fn lose(&mut self, worker: WorkerId, why: &str) -> Event<proto::Update> {
        self.roster.detach(worker, why, self.started.elapsed() + self.config.worker_wait);
        Event::Worker(worker, Condition::Absent)
    }

    /// Forgets the workers and models that are gone, decides which card each name stands for, and
    /// brings the groups up to date.
    pub(super) fn settle(&mut self) {
        self.catalog.set_time(self.started.elapsed());
        let groups = groups::groups(&self.roster.members, &self.core);
        groups.iter().for_each(|group| group.mark_halted(&mut self.roster.members));
        let open = self.roster.open_models();
        let is_served = |model| open.contains(&model) || self.catalog.rival(model).is_some();
        let is_lacked = |stage: &proto::Stage| groups::lacks(&self.core, stage);
        for worker in self.roster.forget(self.started.elapsed(), is_served, is_lacked) {
            self.handle(Event::ForgetWorker(worker));
        }
        for (model, replaced) in self.catalog.elect(&open) {
            self.handle(Event::Replaced(model, replaced));
        }
        let served: BTreeSet<_> = self.roster.members.values().filter_map(|member| member.model).collect();
        let in_use = |model| served.contains(&model) || self.core.census(model).queued > 0;
        for model in self.catalog.forget(in_use, self.config.worker_wait) {
            self.handle(Event::ForgetModel(model));
        }
        self.roster.mark_rivals(&self.catalog);
        self.explain_groups();
    }

    fn explain_groups(&mut self) {
        for group in groups::groups(&self.roster.members, &self.core) {
            group.mark_hindrances(&mut self.roster.members);
            group.introduce(&mut self.roster.members);
        }
    }
}
