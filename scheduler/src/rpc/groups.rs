//! The health of pipeline-parallel groups, which names the stage at fault, and peer discovery for their stages.

use std::collections::{BTreeMap, HashMap};

use spillway_proto::{Change, GroupError, GroupState, Health, Peers, Stage, change::Kind};

use super::registry::Member;
use crate::core::{Core, StagePosition, WorkerId};

const MAX_STAGES: u32 = 1024;

#[derive(Debug, Clone, PartialEq)]
pub struct Diagnosis {
    pub health: Health,
    pub reason: String,
    pub remedy: String,
}

/// `None` if no worker could have such a place.
pub fn position(stage: &Stage) -> Option<StagePosition> {
    let &Stage { index, count, .. } = stage;
    let position = StagePosition { group: stage.group.clone(), index: index as usize, count: count as usize };
    (index < count && (2..=MAX_STAGES).contains(&count) && !stage.group.is_empty()).then_some(position)
}

/// Whether the stage's group is still there, with that place empty.
pub fn lacks(core: &Core, stage: &Stage) -> bool {
    let stages = core.stages(&stage.group);
    stages.len() == stage.count as usize && stages.get(stage.index as usize) == Some(&None)
}

/// What can be wrong with a stage, from the least to the most informative.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum StageIssue {
    Degraded,
    Draining,
    /// For other stages, with nothing to say of them.
    Waiting,
    /// The same, but it knows what is wrong. That may be out of date while another stage loads.
    WaitingWithReason,
    Loading,
    Unknown,
    Lost,
    Unavailable,
}

type Members = HashMap<WorkerId, Member>;

pub struct Group {
    name: String,
    stages: Vec<Option<WorkerId>>,
    /// Those too that were lost, or claim a place that they cannot have.
    members: Vec<WorkerId>,
}

/// In order of name.
pub fn groups(members: &Members, core: &Core) -> Vec<Group> {
    let mut named = BTreeMap::<_, (u32, Vec<_>)>::new();
    for (&id, member) in members {
        if let Some(stage) = &member.status.stage {
            let (count, members) = named.entry(&stage.group).or_default();
            *count = stage.count.max(*count);
            members.push(id);
        }
    }
    let group = |(name, (count, members)): (&String, (u32, _))| {
        let stages = Some(core.stages(name)).filter(|stages| !stages.is_empty());
        Group { name: name.clone(), stages: stages.unwrap_or(vec![None; count as usize]), members }
    };
    named.into_iter().map(group).collect()
}

impl Group {
    /// Gives every stage the model of the first, and notes whether the group takes requests.
    pub fn mark_halted(&self, members: &mut Members) {
        let is_open = |id: WorkerId| members[&id].status.health().serves() && !members[&id].status.draining;
        let open = self.stages.iter().all(|stage| stage.is_some_and(is_open));
        let model = self.stages[0].and_then(|first| members[&first].model);
        for &id in &self.members {
            let Some(member) = members.get_mut(&id) else { continue };
            let assigned = self.stages.contains(&Some(id));
            member.halted = !(open && assigned);
            member.model = model.filter(|_| assigned).or(member.model);
        }
    }

    /// Has every stage show what holds the group up, unless it cannot serve itself.
    pub fn mark_group_diagnoses(&self, members: &mut Members) {
        let worst = self.diagnosis(members);
        for &id in &self.members {
            let member = &members[&id];
            let diagnosis = match self.stages.iter().position(|&stage| stage == Some(id)) {
                Some(index) => match self.issue(index, members) {
                    Some((StageIssue::Unavailable, own)) => Some(own),
                    _ => worst.clone(),
                },
                None if member.changes().is_some() => self.invalid_claim(member, members),
                None => {
                    member.status.stage.as_ref().and_then(|it| self.issue(it.index as usize, members)).map(|it| it.1)
                }
            };
            members.entry(id).or_default().group_diagnosis = diagnosis;
        }
    }

    /// Sends each stage its peers and what it cannot find out alone, if those have changed. The placeholder of a
    /// worker that downloads is no peer yet.
    pub fn send_peers(&self, members: &mut Members) {
        let running = self.stages.iter().flatten().map(|id| &members[id].status).filter(|status| status.pid != 0);
        let stages = Vec::from_iter(running.filter_map(|status| status.stage.clone()));
        // Stages tell each other how they differ. Told from here too, one would give whichever reason reached it first,
        // and a replacement that of the stage which it replaces.
        let differ = stages.iter().any(|stage| stage.differs);
        for id in &self.members {
            let Some(member) = members.get_mut(id) else { continue };
            let assigned = self.stages.contains(&Some(*id));
            let fault =
                member.group_diagnosis.clone().filter(|it| it.health == Health::Unavailable && !(assigned && differ));
            let peers = Peers {
                stages: if assigned { stages.clone() } else { Vec::new() },
                group_error: fault.map(|Diagnosis { reason, remedy, .. }| GroupError { reason, remedy }),
            };
            let Some(changes) = member.changes().filter(|_| member.peers.as_ref() != Some(&peers)) else { continue };
            if changes.try_send(Ok(Change { number: 0, kind: Some(Kind::Peers(peers.clone())) })).is_ok() {
                member.peers = Some(peers);
            }
        }
    }

    /// A member that knows the group's model, if any does.
    pub fn member_with_model<'a>(&self, members: &'a Members) -> Option<&'a Member> {
        self.stages.iter().flatten().chain(&self.members).map(|id| &members[id]).find(|it| it.model.is_some())
    }

    pub fn state(&self, members: &Members) -> GroupState {
        let id = |stage: &Option<WorkerId>| stage.map(|id| members[&id].status.id.clone()).unwrap_or_default();
        let (name, workers) = (self.name.clone(), self.stages.iter().map(id).collect());
        match self.diagnosis(members) {
            Some(Diagnosis { health, reason, remedy }) => {
                GroupState { name, workers, health: health.into(), reason, remedy }
            }
            None => GroupState { name, workers, health: Health::Ok.into(), ..Default::default() },
        }
    }

    /// Among equals the last stage is reported, since the first also waits for the others.
    fn diagnosis(&self, members: &Members) -> Option<Diagnosis> {
        let issues = (0..self.stages.len()).filter_map(|index| self.issue(index, members));
        issues.max_by_key(|(issue, _)| *issue).map(|(_, diagnosis)| diagnosis)
    }

    fn issue(&self, index: usize, members: &Members) -> Option<(StageIssue, Diagnosis)> {
        let (name, number, count) = (&self.name, index + 1, self.stages.len());
        let claimant = |attached: bool| {
            let claims = |member: &&Member| member.status.stage.as_ref().is_some_and(|it| it.index as usize == index);
            let claimants = self.members.iter().map(|id| &members[id]).filter(claims);
            claimants.filter(|it| it.changes().is_some() == attached).min_by_key(|it| &it.status.id)
        };
        let assigned = *self.stages.get(index)?;
        if assigned.is_none()
            && let Some(invalid_claim) = claimant(true).and_then(|member| self.invalid_claim(member, members))
        {
            let reason = format!("stage {number} of {count} of {name} is missing: {}", invalid_claim.reason);
            return Some((StageIssue::Lost, Diagnosis { reason, ..invalid_claim }));
        }
        let Some(member) = assigned.map(|id| &members[&id]).or_else(|| claimant(false)) else {
            let reason = format!("stage {number} of {count} of {name} is missing");
            let flags = format!("--group {name} --pipeline-stage {number} --pipeline-parallel-size {count}");
            let remedy = format!("start a worker with {flags}, or read its log");
            return Some((StageIssue::Unknown, Diagnosis { health: Health::Loading, reason, remedy }));
        };
        let (health, reason, remedy) = member.own_diagnosis();
        let waits = member.status.progress.as_ref().is_some_and(|it| it.waits_for_group);
        let (issue, health, words) = match health {
            _ if assigned.is_none() => (StageIssue::Lost, health, "is missing"),
            Health::Unavailable | Health::Unspecified => (StageIssue::Unavailable, health, "cannot serve"),
            Health::Loading if waits && reason.is_empty() => (StageIssue::Waiting, health, "is loading"),
            Health::Loading if waits => (StageIssue::WaitingWithReason, health, "is waiting"),
            Health::Loading => (StageIssue::Loading, health, "is loading"),
            _ if member.status.draining => (StageIssue::Draining, Health::Degraded, "is draining"),
            Health::Degraded => (StageIssue::Degraded, health, "is degraded"),
            Health::Ok => return None,
        };
        let (id, colon) = (&member.status.id, if reason.is_empty() { "" } else { ": " });
        let reason = format!("stage {number} of {count} of {name} ({id}) {words}{colon}{reason}");
        Some((issue, Diagnosis { health, reason, remedy: remedy.into() }))
    }

    /// Why a worker does not have the place that it claims.
    fn invalid_claim(&self, member: &Member, members: &Members) -> Option<Diagnosis> {
        let (&Stage { index, count, .. }, name, id) = (member.status.stage.as_ref()?, &self.name, &member.status.id);
        let (reason, remedy) = match self.stages.get(index as usize) {
            Some(Some(holder)) if count as usize == self.stages.len() => (
                format!("{id} claims stage {} of {name}, which {} has", index + 1, members[holder].status.id),
                "give it a --group or a --pipeline-stage of its own",
            ),
            _ => (
                format!("{id} takes {name} to have {count} stages, but it has {}", self.stages.len()),
                "give every stage the same --pipeline-parallel-size",
            ),
        };
        Some(Diagnosis { health: Health::Unavailable, reason, remedy: remedy.into() })
    }
}
