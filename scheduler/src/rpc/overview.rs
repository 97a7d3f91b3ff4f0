//! What the workers add up to: the cluster's state for gateways, and the gauges.

use std::collections::BTreeMap;

use spillway_proto::{ClusterState, Health, ModelState, WorkerState, WorkerStatus};
use spillway_telemetry::metric;

use super::{
    catalog::Catalog,
    groups::groups,
    registry::{Member, WorkerRegistry},
};
use crate::core::Core;

const HEALTHS: [Health; 4] = [Health::Loading, Health::Ok, Health::Degraded, Health::Unavailable];

pub struct Overview<'a> {
    pub core: &'a Core,
    pub registry: &'a WorkerRegistry,
    pub catalog: &'a Catalog,
}

#[derive(Default)]
struct Counts {
    queued: usize,
    running: usize,
    workers: [usize; HEALTHS.len()],
    groups: [usize; HEALTHS.len()],
}

/// Remembers its labels, so that those of a model that is gone fall to zero.
#[derive(Default)]
pub struct Gauges(BTreeMap<&'static str, Counts>);

impl Overview<'_> {
    /// All of the state but the scheduler's own identity.
    pub fn cluster(&self) -> ClusterState {
        let mut members: Vec<_> = self.registry.members.iter().collect();
        members.sort_by_key(|(_, member)| &member.status.id);
        let workers = members.into_iter().map(|(&id, member)| {
            let ((active, free), (health, reason, remedy)) = (self.core.load(id), member.diagnosis());
            let (health, reason, remedy) = (health.into(), reason.into(), remedy.into());
            WorkerState {
                status: Some(WorkerStatus { health, reason, remedy, ..member.status.clone() }),
                active_requests: active as u32,
                free_pages: free as u32,
                model: self.name_of(member).unwrap_or_default().into(),
            }
        });
        let models = self.catalog.names.iter().filter_map(|(name, id)| {
            let (health, reason, remedy) = self.model_health(name);
            Some(ModelState {
                name: name.clone(),
                metadata_digest: self.catalog.models.get(id)?.metadata.as_ref()?.digest.clone(),
                max_model_len: self.core.stats(*id).max_model_len as u32,
                health: health.into(),
                reason,
                remedy,
            })
        });
        let models: Vec<_> = models.collect();
        let (health, reason, remedy) = self.health(self.registry.members.values());
        ClusterState {
            health: health.into(),
            reason,
            remedy,
            workers: workers.collect(),
            metadata_digest: models.first().map(|model| model.metadata_digest.clone()).unwrap_or_default(),
            max_model_len: models.first().map_or(0, |model| model.max_model_len),
            queued_requests: self.catalog.models.keys().map(|&id| self.core.stats(id).queued as u32).sum(),
            models,
            groups: groups(&self.registry.members, self.core)
                .iter()
                .map(|it| it.state(&self.registry.members))
                .collect(),
            ..Default::default()
        }
    }

    /// While none of a model's own workers serves, those that have published no metadata yet may turn out to be its
    /// own.
    pub fn model_health(&self, name: &str) -> (Health, String, String) {
        let members = self.registry.members.values();
        let served = members.clone().any(|member| self.name_of(member) == Some(name) && serves(member));
        self.health(members.filter(|member| self.name_of(member).map_or(!served, |own| own == name)))
    }

    pub fn record(&self, Gauges(counts): &mut Gauges) {
        counts.values_mut().for_each(|counts| *counts = Counts::default());
        for (&id, model) in &self.catalog.models {
            let label = metric::model(model.metadata.as_ref().map_or("", |metadata| &metadata.name));
            let (counts, stats) = (counts.entry(label).or_default(), self.core.stats(id));
            counts.queued += stats.queued;
            counts.running += stats.running;
        }
        for member in self.registry.members.values() {
            let counts = counts.entry(metric::model(self.name_of(member).unwrap_or_default())).or_default();
            for (health, count) in HEALTHS.iter().zip(&mut counts.workers) {
                *count += usize::from(*health == member.diagnosis().0);
            }
        }
        for group in groups(&self.registry.members, self.core) {
            let name = group.member_with_model(&self.registry.members).and_then(|member| self.name_of(member));
            let counts = counts.entry(metric::model(name.unwrap_or_default())).or_default();
            let own = group.state(&self.registry.members).health();
            HEALTHS.iter().zip(&mut counts.groups).for_each(|(health, count)| *count += usize::from(*health == own));
        }
        for (&model, counts) in &*counts {
            metrics::gauge!(metric::QUEUED_REQUESTS, "model" => model).set(counts.queued as f64);
            metrics::gauge!(metric::RUNNING_REQUESTS, "model" => model).set(counts.running as f64);
            for (index, health) in HEALTHS.map(Health::label).into_iter().enumerate() {
                metrics::gauge!(metric::WORKERS, "model" => model, "health" => health)
                    .set(counts.workers[index] as f64);
                metrics::gauge!(metric::GROUPS, "model" => model, "health" => health).set(counts.groups[index] as f64);
            }
        }
    }

    fn name_of(&self, member: &Member) -> Option<&str> {
        Some(&self.catalog.models.get(&member.model?)?.name)
    }

    /// The health of some workers, with the reason and remedy of the one that best explains it.
    fn health<'m>(&self, members: impl Iterator<Item = &'m Member> + Clone) -> (Health, String, String) {
        let first = |is_it: fn(&Member) -> bool| members.clone().filter(|m| is_it(m)).min_by_key(|m| &m.status.id);
        let unhealthy = first(|member| member.diagnosis().0 != Health::Ok || member.status.draining);
        let loading = first(|member| member.diagnosis().0 == Health::Loading);
        let (health, cause) = match (first(serves).is_some(), unhealthy, loading) {
            (true, None, _) => return (Health::Ok, String::new(), String::new()),
            (false, None, _) => {
                let remedy = "start `spillway worker` with this scheduler's address";
                let (health, reason) = match self.registry.has_had_workers() {
                    true => (Health::Unavailable, "no worker is left"),
                    false => (Health::Loading, "no worker has registered yet"),
                };
                return (health, reason.into(), remedy.into());
            }
            (true, Some(cause), _) => (Health::Degraded, cause),
            (false, _, Some(cause)) => (Health::Loading, cause),
            // One that was lost may have been replaced, so one that is here has the later status.
            (false, Some(cause), None) => (Health::Unavailable, first(|it| it.changes().is_some()).unwrap_or(cause)),
        };
        let (own_health, reason, remedy) = cause.diagnosis();
        if cause.group_diagnosis.is_some() {
            return (health, reason.into(), remedy.into());
        }
        let reason = match reason {
            _ if cause.status.draining => "the worker is draining".into(),
            "" => format!("the worker is {}", own_health.label()),
            reason => reason.into(),
        };
        let reason = if self.registry.members.len() > 1 { format!("{}: {reason}", cause.status.id) } else { reason };
        (health, reason, remedy.into())
    }
}

fn serves(member: &Member) -> bool {
    member.diagnosis().0.serves() && !member.status.draining && !member.halted
}
