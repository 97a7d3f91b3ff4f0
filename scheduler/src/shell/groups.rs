//! What there is to say of groups: to people, which stage holds one up, and to each stage, where its peers are.

use std::collections::{BTreeMap, HashMap};

use spillway_proto::{Change, GroupState, Health, Hindrance, Peers, Stage, WAITING_FOR, change::Kind};

use super::roster::Member;
use crate::core::{Core, Place, WorkerId};

const MAX_STAGES: u32 = 1024;

#[derive(Debug, Clone, PartialEq)]
pub struct Verdict {
    pub health: Health,
    pub reason: String,
    pub remedy: String,
}

/// `None` if no worker could have such a place.
pub fn place(stage: &Stage) -> Option<Place> {
    let &Stage { index, count, .. } = stage;
    let place = Place { group: stage.group.clone(), index: index as usize, count: count as usize };
    (index < count && (2..=MAX_STAGES).contains(&count) && !stage.group.is_empty()).then_some(place)
}

/// Whether the stage's group is still there, with that place empty.
pub fn lacks(core: &Core, stage: &Stage) -> bool {
    let stages = core.stages(&stage.group);
    stages.len() == stage.count as usize && stages.get(stage.index as usize) == Some(&None)
}

/// What can be wrong with a stage, from the least to the most telling.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Trouble {
    Degraded,
    Draining,
    /// For other stages, with nothing to say of them.
    Waiting,
    /// The same, but it knows what is wrong. That may be out of date while another stage loads.
    HeldUp,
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
            let seated = self.stages.contains(&Some(id));
            member.halted = !(open && seated);
            member.model = model.filter(|_| seated).or(member.model);
        }
    }

    /// Has every stage show what holds the group up, unless it cannot serve itself.
    pub fn mark_hindrances(&self, members: &mut Members) {
        let worst = self.verdict(members);
        for &id in &self.members {
            let member = &members[&id];
            let hindrance = match self.stages.iter().position(|&stage| stage == Some(id)) {
                Some(index) => match self.trouble(index, members) {
                    Some((Trouble::Unavailable, own)) => Some(own),
                    _ => worst.clone(),
                },
                None if member.changes().is_some() => self.misfit(member, members),
                None => {
                    member.status.stage.as_ref().and_then(|it| self.trouble(it.index as usize, members)).map(|it| it.1)
                }
            };
            members.entry(id).or_default().hindrance = hindrance;
        }
    }

    /// Sends each stage its peers and what it cannot find out alone, if those have changed. What stands in for a worker
    /// during a download is no peer yet.
    pub fn introduce(&self, members: &mut Members) {
        let running = self.stages.iter().flatten().map(|id| &members[id].status).filter(|status| status.pid != 0);
        let stages = Vec::from_iter(running.filter_map(|status| status.stage.clone()));
        // Stages tell each other how they differ. Told from here too, one would give whichever reason reached it first,
        // and a replacement that of the stage which it replaces.
        let differ = stages.iter().any(|stage| stage.differs);
        for id in &self.members {
            let Some(member) = members.get_mut(id) else { continue };
            let seated = self.stages.contains(&Some(*id));
            let fault = member.hindrance.clone().filter(|it| it.health == Health::Unavailable && !(seated && differ));
            let peers = Peers {
                stages: if seated { stages.clone() } else { Vec::new() },
                hindrance: fault.map(|Verdict { reason, remedy, .. }| Hindrance { reason, remedy }),
            };
            let Some(changes) = member.changes().filter(|_| member.peers.as_ref() != Some(&peers)) else { continue };
            if changes.try_send(Ok(Change { number: 0, kind: Some(Kind::Peers(peers.clone())) })).is_ok() {
                member.peers = Some(peers);
            }
        }
    }

    /// A member that knows the group's model, if any does.
    pub fn spokesman<'a>(&self, members: &'a Members) -> Option<&'a Member> {
        self.stages.iter().flatten().chain(&self.members).map(|id| &members[id]).find(|it| it.model.is_some())
    }

    pub fn state(&self, members: &Members) -> GroupState {
        let id = |stage: &Option<WorkerId>| stage.map(|id| members[&id].status.id.clone()).unwrap_or_default();
        let (name, workers) = (self.name.clone(), self.stages.iter().map(id).collect());
        match self.verdict(members) {
            Some(Verdict { health, reason, remedy }) => {
                GroupState { name, workers, health: health.into(), reason, remedy }
            }
            None => GroupState { name, workers, health: Health::Ok.into(), ..Default::default() },
        }
    }

    /// Among equals the last stage speaks, since the first also waits for the others.
    fn verdict(&self, members: &Members) -> Option<Verdict> {
        let troubles = (0..self.stages.len()).filter_map(|index| self.trouble(index, members));
        troubles.max_by_key(|(trouble, _)| *trouble).map(|(_, verdict)| verdict)
    }

    fn trouble(&self, index: usize, members: &Members) -> Option<(Trouble, Verdict)> {
        let (name, number, count) = (&self.name, index + 1, self.stages.len());
        let claimant = |attached: bool| {
            let claims = |member: &&Member| member.status.stage.as_ref().is_some_and(|it| it.index as usize == index);
            let claimants = self.members.iter().map(|id| &members[id]).filter(claims);
            claimants.filter(|it| it.changes().is_some() == attached).min_by_key(|it| &it.status.id)
        };
        let seated = *self.stages.get(index)?;
        if seated.is_none()
            && let Some(misfit) = claimant(true).and_then(|member| self.misfit(member, members))
        {
            let reason = format!("stage {number} of {count} of {name} is missing: {}", misfit.reason);
            return Some((Trouble::Lost, Verdict { reason, ..misfit }));
        }
        let Some(member) = seated.map(|id| &members[&id]).or_else(|| claimant(false)) else {
            let reason = format!("stage {number} of {count} of {name} is missing");
            let flags = format!("--group {name} --pipeline-stage {number} --pipeline-parallel-size {count}");
            let remedy = format!("start a worker with {flags}, or read its log");
            return Some((Trouble::Unknown, Verdict { health: Health::Loading, reason, remedy }));
        };
        let (health, reason, remedy) = member.own_verdict();
        let waits = member.status.progress.as_ref().is_some_and(|it| it.stage.starts_with(WAITING_FOR));
        let (trouble, health, words) = match health {
            _ if seated.is_none() => (Trouble::Lost, health, "is missing"),
            Health::Unavailable | Health::Unspecified => (Trouble::Unavailable, health, "cannot serve"),
            Health::Loading if waits && reason.is_empty() => (Trouble::Waiting, health, "is loading"),
            Health::Loading if waits => (Trouble::HeldUp, health, "is waiting"),
            Health::Loading => (Trouble::Loading, health, "is loading"),
            _ if member.status.draining => (Trouble::Draining, Health::Degraded, "is draining"),
            Health::Degraded => (Trouble::Degraded, health, "is degraded"),
            Health::Ok => return None,
        };
        let (id, colon) = (&member.status.id, if reason.is_empty() { "" } else { ": " });
        let reason = format!("stage {number} of {count} of {name} ({id}) {words}{colon}{reason}");
        Some((trouble, Verdict { health, reason, remedy: remedy.into() }))
    }

    /// Why a worker does not have the place that it claims.
    fn misfit(&self, member: &Member, members: &Members) -> Option<Verdict> {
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
        Some(Verdict { health: Health::Unavailable, reason, remedy: remedy.into() })
    }
}
