//! The workers that the scheduler knows, their model, and the health that they add up to.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use spillway_proto::{CardChunk, Change, Health, WorkerStatus};
use tokio::sync::mpsc;
use tonic::Status;

use crate::core::{Capacity, Condition, WorkerId};

/// A checked model card: at least one chunk.
#[derive(Debug, Clone)]
pub struct Card {
    pub name: String,
    pub chunks: Arc<[CardChunk]>,
}

impl Card {
    pub fn digest(&self) -> &str {
        self.chunks.first().map_or("", |chunk| &chunk.digest)
    }
}

/// One stream of one worker.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Link {
    pub worker: WorkerId,
    serial: u64,
}

pub type Changes = mpsc::Sender<Result<Change, Status>>;

#[derive(Debug)]
pub struct Member {
    pub status: WorkerStatus,
    pub model: String,
    /// The stream's serial number and its sender, while attached.
    stream: Option<(u64, Changes)>,
    /// When to stop expecting a lost worker.
    forget_at: Option<Duration>,
    expected: bool,
}

impl Member {
    pub fn changes(&self) -> Option<&Changes> {
        self.stream.as_ref().map(|(_, changes)| changes)
    }

    fn serves(&self) -> bool {
        self.status.health().serves() && !self.status.draining
    }
}

#[derive(Debug, Default)]
pub struct Roster {
    pub members: BTreeMap<WorkerId, Member>,
    pub card: Option<Card>,
    serials: u64,
}

impl Roster {
    pub fn new(expected: &[String]) -> Self {
        let mut roster = Self::default();
        for name in expected {
            roster.enrol(name).1.expected = true;
        }
        roster
    }

    fn enrol(&mut self, name: &str) -> (Link, &mut Member) {
        self.serials += 1;
        let worker =
            self.members.iter().find(|(_, member)| member.status.id == name).map_or(self.serials, |(&id, _)| id);
        let member = self.members.entry(worker).or_insert_with(|| Member {
            status: WorkerStatus {
                id: name.into(),
                health: Health::Loading.into(),
                reason: "the worker has not registered yet".into(),
                ..Default::default()
            },
            model: String::new(),
            stream: None,
            forget_at: None,
            expected: false,
        });
        (Link { worker, serial: self.serials }, member)
    }

    /// Replaces any older stream of the same worker.
    pub fn attach(&mut self, name: &str, changes: Changes) -> Link {
        let (link, member) = self.enrol(name);
        member.stream = Some((link.serial, changes));
        member.forget_at = None;
        link
    }

    pub fn is_current(&self, link: Link) -> bool {
        let stream = self.members.get(&link.worker).and_then(|member| member.stream.as_ref());
        stream.is_some_and(|(serial, _)| *serial == link.serial)
    }

    pub fn detach(&mut self, worker: WorkerId, why: &str, forget_at: Duration) {
        let Some(member) = self.members.get_mut(&worker) else { return };
        tracing::info!(worker = member.status.id, why, "worker detached");
        member.stream = None;
        member.forget_at = (!member.expected).then_some(forget_at);
        member.status = WorkerStatus {
            id: std::mem::take(&mut member.status.id),
            device: std::mem::take(&mut member.status.device),
            health: Health::Unavailable.into(),
            reason: format!("the worker was lost: {why}"),
            remedy: "wait for it to restart; if it does not, read its log".into(),
            ..Default::default()
        };
    }

    /// Removes and returns the lost workers that are no longer expected.
    pub fn forget(&mut self, now: Duration) -> Vec<WorkerId> {
        let overdue = self.members.extract_if(.., |_, member| member.forget_at.is_some_and(|at| at <= now));
        overdue.map(|(id, _)| id).collect()
    }

    /// Records a status. A worker that claims to serve counts as loading until its card is in, and as unavailable if
    /// it cannot be used.
    pub fn update(&mut self, worker: WorkerId, mut status: WorkerStatus, card: Option<&Card>) -> Condition {
        let condition = match (status.health(), card) {
            (Health::Unavailable | Health::Unspecified, _) => Condition::Unavailable,
            (Health::Loading, _) | (_, None) => {
                status.set_health(Health::Loading);
                Condition::Loading
            }
            (health, Some(card)) => match self.vet(worker, &status, card) {
                Ok(capacity) => {
                    self.card = Some(card.clone());
                    Condition::Serving { capacity, degraded: health == Health::Degraded, draining: status.draining }
                }
                Err((reason, remedy)) => {
                    status.set_health(Health::Unavailable);
                    (status.reason, status.remedy) = (reason.into(), remedy.into());
                    Condition::Unavailable
                }
            },
        };
        if let Some(member) = self.members.get_mut(&worker) {
            // Counters come with reports, so a status without them must not erase them.
            let (experts, work) = (status.experts.or(member.status.experts), member.status.work);
            let (cache, residency) = (member.status.cache, member.status.residency.take());
            let id = std::mem::take(&mut member.status.id);
            member.status = WorkerStatus { id, experts, work, cache, residency, ..status };
            if let Some(card) = card {
                member.model.clone_from(&card.name);
            }
        }
        condition
    }

    fn vet(
        &self,
        worker: WorkerId,
        status: &WorkerStatus,
        card: &Card,
    ) -> Result<Capacity, (&'static str, &'static str)> {
        let capacity = status.capacity.filter(|c| c.page_tokens > 0 && c.max_running > 0 && c.max_model_len > 0);
        let capacity = capacity.ok_or(("the worker gave no capacity", "run the same version of every role"))?;
        let others_serve = self.members.iter().any(|(&id, member)| id != worker && member.status.health().serves());
        if others_serve && self.card.as_ref().map(Card::digest) != Some(card.digest()) {
            return Err((
                "the worker's model differs from the one that the others serve",
                "give every worker the same --model and --served-model-name",
            ));
        }
        Ok(Capacity {
            pages: capacity.pages.into(),
            page_tokens: capacity.page_tokens.into(),
            max_running: capacity.max_running as usize,
            max_prefill_tokens: capacity.max_prefill_tokens,
            max_model_len: capacity.max_model_len.into(),
        })
    }

    /// The cluster's health, with its reason and remedy.
    pub fn health(&self) -> (Health, String, String) {
        let statuses = || self.members.values().map(|member| &member.status);
        let unwell = statuses().find(|status| status.health() != Health::Ok || status.draining);
        let loading = statuses().find(|status| status.health() == Health::Loading);
        let (health, cause) = match (self.members.values().any(Member::serves), unwell, loading) {
            (true, None, _) => return (Health::Ok, String::new(), String::new()),
            (false, None, _) => {
                let remedy = "start `spillway worker` with this scheduler's address";
                return (Health::Loading, "no worker has registered yet".into(), remedy.into());
            }
            (true, Some(cause), _) => (Health::Degraded, cause),
            (false, _, Some(cause)) => (Health::Loading, cause),
            (false, Some(cause), None) => (Health::Unavailable, cause),
        };
        let reason = match cause.reason.as_str() {
            _ if cause.draining => "the worker is draining".into(),
            "" => format!("the worker is {}", cause.health().label()),
            reason => reason.into(),
        };
        (health, if self.members.len() > 1 { format!("{}: {reason}", cause.id) } else { reason }, cause.remedy.clone())
    }
}
