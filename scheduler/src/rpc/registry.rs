//! The worker registry: every worker that is attached or expected, with its status and its stream.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use spillway_proto::{Change, Health, Peers, Refusal, Report, Stage, WorkerStatus};
use tokio::sync::mpsc;
use tonic::Status;

use super::{catalog::Catalog, groups::Diagnosis, metadata::Metadata};
use crate::core::{Capacity, Condition, ModelId, Serving, WorkerId};

const CONFLICT_REMEDY: &str =
    "give it the same --model as the others or a --served-model-name of its own, or stop the others";

/// Why a worker's stream has ended.
#[derive(Debug, thiserror::Error)]
pub enum Disconnect {
    #[error("it closed its stream")]
    Closed,
    #[error("its connection broke, or it froze")]
    Broken,
    #[error("it stopped reading")]
    NotReading,
    #[error("{0}")]
    BadMetadata(String),
}

/// One stream of one worker.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Link {
    pub worker: WorkerId,
    serial: u64,
}

pub type Changes = mpsc::Sender<Result<Change, Status>>;

pub fn id_taken() -> Status {
    Status::already_exists(Refusal::DuplicateWorkerId.to_string())
}

#[derive(Debug, Default)]
pub struct Member {
    pub status: WorkerStatus,
    /// What it served last.
    pub model: Option<ModelId>,
    /// How long it had served when it attached.
    pub served_for: Duration,
    /// Why it gets no requests although it could serve: other metadata has its model's name.
    name_conflict: Option<String>,
    /// The state of its group, if that says more than its own status.
    pub group_diagnosis: Option<Diagnosis>,
    /// It is a stage, and its group takes no request.
    pub halted: bool,
    /// What it was last told on this stream.
    pub peers: Option<Peers>,
    /// The stream's serial number and its sender, while attached.
    stream: Option<(u64, Changes)>,
    /// When to stop expecting a lost worker.
    forget_at: Option<Duration>,
    /// It was draining when it went.
    left: bool,
    expected: bool,
}

impl Member {
    pub fn changes(&self) -> Option<&Changes> {
        self.stream.as_ref().map(|(_, changes)| changes)
    }

    /// Its health, reason and remedy, as the scheduler sees them.
    pub fn diagnosis(&self) -> (Health, &str, &str) {
        match &self.group_diagnosis {
            Some(Diagnosis { health, reason, remedy }) => (*health, reason, remedy),
            None => self.own_diagnosis(),
        }
    }

    /// The same, whatever its group does.
    pub fn own_diagnosis(&self) -> (Health, &str, &str) {
        match &self.name_conflict {
            Some(reason) => (Health::Unavailable, reason, CONFLICT_REMEDY),
            None => (self.status.health(), &self.status.reason, &self.status.remedy),
        }
    }

    /// Records a status. A worker that claims to serve counts as loading until its metadata is in, and as unavailable
    /// if it cannot be used.
    pub fn update(
        &mut self,
        mut status: WorkerStatus,
        metadata: Option<&Metadata>,
        catalog: &mut Catalog,
    ) -> Condition {
        // A stream keeps the place that it first claimed.
        status.stage = self.status.stage.take().map(|Stage { group, index, count, .. }| Stage {
            group,
            index,
            count,
            ..status.stage.take().unwrap_or_default()
        });
        let capacity = status.capacity.filter(|c| c.page_tokens > 0 && c.max_running > 0 && c.max_model_len > 0);
        let condition = match (status.health(), metadata, capacity) {
            (Health::Unavailable | Health::Unspecified, ..) => {
                status.set_health(Health::Unavailable);
                Condition::Unavailable
            }
            (health @ (Health::Ok | Health::Degraded), ..) if status.stage.as_ref().is_some_and(|it| it.index > 0) => {
                Condition::LaterStage { degraded: health == Health::Degraded, draining: status.draining }
            }
            (Health::Loading, ..) | (_, None, _) => {
                status.set_health(Health::Loading);
                Condition::Loading
            }
            (.., None) => {
                status.set_health(Health::Unavailable);
                status.reason = "the worker gave no capacity".into();
                status.remedy = "run the same version of every role".into();
                Condition::Unavailable
            }
            (health, Some(metadata), Some(capacity)) => {
                let model = *self.model.insert(catalog.register(metadata, capacity.page_tokens, self.served_for));
                let capacity = Capacity {
                    pages: capacity.pages.into(),
                    page_tokens: capacity.page_tokens.into(),
                    max_running: capacity.max_running as usize,
                    max_prefill_tokens: capacity.max_prefill_tokens,
                    max_model_len: capacity.max_model_len.into(),
                };
                Condition::Serving(Serving {
                    model,
                    capacity,
                    degraded: health == Health::Degraded,
                    draining: status.draining,
                })
            }
        };
        // Figures come with reports, so a status must not erase them.
        let WorkerStatus { id, experts, work, cache, residency, .. } = std::mem::take(&mut self.status);
        self.status = WorkerStatus { id, experts: status.experts.or(experts), work, cache, residency, ..status };
        condition
    }

    /// Takes the figures out of a report.
    pub fn note(&mut self, report: &mut Report) {
        let status = &mut self.status;
        status.experts = report.experts.or(status.experts);
        status.work = report.work.or(status.work);
        status.cache = report.cache.or(status.cache);
        status.residency = report.residency.take().or(status.residency.take());
    }

    fn open_model(&self) -> Option<ModelId> {
        self.model.filter(|_| self.status.health().serves() && !self.status.draining && !self.halted)
    }
}

#[derive(Debug, Default)]
pub struct WorkerRegistry {
    pub members: HashMap<WorkerId, Member>,
    serials: u64,
    /// A supervisor says which workers are expected, so no other is missed.
    is_supervised: bool,
}

impl WorkerRegistry {
    pub fn new(expected: &[String]) -> Self {
        let mut registry = Self::default();
        for name in expected {
            registry.register(name).1.expected = true;
        }
        registry
    }

    /// Expects these workers and no others. Returns those that are new.
    pub fn expect_only(&mut self, names: &[String]) -> Vec<WorkerId> {
        self.is_supervised = true;
        let is_new = |name: &&String| self.members.values().all(|member| member.status.id != **name);
        let new = Vec::from_iter(names.iter().filter(is_new));
        let new = new.into_iter().map(|name| self.register(name).0.worker).collect();
        for member in self.members.values_mut() {
            (member.expected, member.forget_at) = (names.contains(&member.status.id), None);
        }
        new
    }

    fn register(&mut self, name: &str) -> (Link, &mut Member) {
        self.serials += 1;
        let worker =
            self.members.iter().find(|(_, member)| member.status.id == name).map_or(self.serials, |(&id, _)| id);
        let member = self.members.entry(worker).or_default();
        member.status = WorkerStatus {
            id: name.into(),
            health: Health::Loading.into(),
            reason: "the worker has not registered yet".into(),
            ..Default::default()
        };
        (Link { worker, serial: self.serials }, member)
    }

    pub fn has_had_workers(&self) -> bool {
        self.serials > 0
    }

    /// Whether a worker of this name is attached. The placeholder of one that downloads has no process, and is
    /// meant to be replaced.
    pub fn is_taken(&self, name: &str) -> bool {
        self.members.values().any(|member| member.status.id == name && member.status.pid != 0)
    }

    /// Replaces any older stream of the same worker, and tells it so.
    pub fn attach(&mut self, name: &str, stage: Option<Stage>, changes: Changes) -> Link {
        let taken = self.is_taken(name);
        let (link, member) = self.register(name);
        if let Some((_, older)) = member.stream.replace((link.serial, changes)).filter(|_| taken) {
            tracing::warn!(worker = name, "a worker replaces its namesake; if both run, two have one --worker-id");
            let _ = older.try_send(Err(id_taken()));
        }
        (member.group_diagnosis, member.halted) = (None, false);
        (member.forget_at, member.left, member.peers, member.status.stage) = (None, false, None, stage);
        link
    }

    /// The worker, unless the stream has been closed or replaced.
    pub fn current(&mut self, link: Link) -> Option<&mut Member> {
        let is_current = |member: &&mut Member| matches!(member.stream, Some((serial, _)) if serial == link.serial);
        self.members.get_mut(&link.worker).filter(is_current)
    }

    pub fn detach(&mut self, worker: WorkerId, why: Disconnect, forget_at: Duration) {
        let Some(member) = self.members.get_mut(&worker) else { return };
        member.left = member.status.draining;
        let reason = if member.left {
            tracing::info!(worker = member.status.id, "a worker has drained and left");
            "the worker was told to stop".into()
        } else if matches!(why, Disconnect::Closed)
            && member.status.stage.is_some()
            && member.status.health() == Health::Loading
        {
            tracing::info!(worker = member.status.id, "a stage has lost its link to the others, and registers anew");
            "the worker is registering anew".into()
        } else {
            tracing::warn!(worker = member.status.id, "a worker is lost: {why}");
            format!("the worker was lost: {why}")
        };
        member.stream = None;
        member.forget_at = (!member.expected).then_some(forget_at);
        member.status = WorkerStatus {
            id: std::mem::take(&mut member.status.id),
            device: std::mem::take(&mut member.status.device),
            stage: member.status.stage.take(),
            health: Health::Unavailable.into(),
            reason,
            remedy: "wait for it to restart; if it does not, read its log".into(),
            ..Default::default()
        };
    }

    /// The models that have a worker which takes requests.
    pub fn open_models(&self) -> BTreeSet<ModelId> {
        self.members.values().filter_map(Member::open_model).collect()
    }

    /// Removes and returns the workers that are no longer expected. One that left by itself is missed only until
    /// another serves its model, and a lost stage until another has its place. Time alone does not remove a stage that
    /// its group still lacks, as the group would then seem to be starting.
    pub fn forget(
        &mut self,
        now: Duration,
        is_served: impl Fn(ModelId) -> bool,
        is_lacked: impl Fn(&Stage) -> bool,
    ) -> Vec<WorkerId> {
        let position = |member: &Member| member.status.stage.as_ref().map(|stage| (stage.group.clone(), stage.index));
        let taken: BTreeSet<_> = self.members.values().filter(|it| it.stream.is_some()).filter_map(position).collect();
        let needless = |member: &Member| {
            member.left && member.model.is_none_or(&is_served) || position(member).is_some_and(|it| taken.contains(&it))
        };
        let gone = self.members.extract_if(|_, member| {
            let overdue = |at| at <= now && !member.status.stage.as_ref().is_some_and(&is_lacked);
            // One that is lost has no process, and nor has the placeholder of a download.
            let is_dismissed = self.is_supervised && !member.expected && member.status.pid == 0;
            is_dismissed || member.forget_at.is_some_and(|at| overdue(at) || needless(member))
        });
        gone.map(|(id, _)| id).collect()
    }

    pub fn mark_name_conflicts(&mut self, catalog: &Catalog) {
        for member in self.members.values_mut() {
            let name_conflict = member.open_model().and_then(|model| catalog.conflict(model)).map(|(own, other)| {
                let (name, part) = (&own.name, own.parts.difference(&other.parts).unwrap_or("metadata"));
                format!("the worker's model differs in its {part} from the {name:?} that other workers serve")
            });
            if let Some(reason) = name_conflict.as_ref().filter(|_| member.name_conflict.is_none()) {
                tracing::warn!(worker = member.status.id, "{reason}; {CONFLICT_REMEDY}");
            }
            member.name_conflict = name_conflict;
        }
    }
}
