//! Pipeline-parallel groups: which worker has each stage, and the condition of the group as one replica.

use std::collections::BTreeMap;

use super::{Condition, Serving, StagePosition, WorkerId};

/// The claims on each group, oldest first. The oldest sets the number of stages, and a stage goes to the oldest that
/// claims it, so a worker with wrong flags cannot break a group that serves.
#[derive(Debug, Default)]
pub struct Groups(BTreeMap<String, Vec<(WorkerId, StagePosition)>>);

impl Groups {
    pub fn claim(&mut self, id: WorkerId, position: StagePosition) {
        self.0.entry(position.group.clone()).or_default().push((id, position));
    }

    pub fn withdraw(&mut self, id: WorkerId, group: &str) {
        if let Some(claims) = self.0.get_mut(group) {
            claims.retain(|&(other, _)| other != id);
            if claims.is_empty() {
                self.0.remove(group);
            }
        }
    }

    pub fn claimants(&self, group: &str) -> Vec<WorkerId> {
        self.0.get(group).into_iter().flatten().map(|&(id, _)| id).collect()
    }

    /// The worker at each stage. Empty if the group has none at all.
    pub fn stages(&self, group: &str) -> Vec<Option<WorkerId>> {
        let claims = self.0.get(group).map_or(&[][..], Vec::as_slice);
        let count = claims.first().map_or(0, |(_, position)| position.count);
        let holder = |index| claims.iter().find(|(_, position)| (position.index, position.count) == (index, count));
        (0..count).map(|index| holder(index).map(|&(id, _)| id)).collect()
    }
}

/// A group's condition as a replica, from those of its stages, and whether it is held back for a later one that drains.
pub fn combine(stages: &[Condition]) -> (Condition, bool) {
    let Some((&Condition::Serving(mut serving), later)) = stages.split_first() else { return (unready(stages), false) };
    let mut held = false;
    for stage in later {
        let &Condition::LaterStage { degraded, draining } = stage else { return (unready(stages), false) };
        (serving, held) = (Serving { degraded: serving.degraded || degraded, ..serving }, held || draining);
    }
    (Condition::Serving(serving), held)
}

/// A stage that is missing or loading is worth waiting for.
fn unready(stages: &[Condition]) -> Condition {
    if stages.contains(&Condition::Unavailable) { Condition::Unavailable } else { Condition::Loading }
}
