//! Who has which stage of each group, and what the stages add up to.

use std::collections::BTreeMap;

use super::{Condition, Place, Serving, WorkerId};

/// The claims on each group, oldest first. The oldest sets the number of stages, and a stage goes to the oldest that
/// claims it, so a worker with wrong flags cannot break a group that serves.
#[derive(Debug, Default)]
pub struct Groups(BTreeMap<String, Vec<(WorkerId, Place)>>);

impl Groups {
    pub fn claim(&mut self, id: WorkerId, place: Place) {
        self.0.entry(place.group.clone()).or_default().push((id, place));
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
        let count = claims.first().map_or(0, |(_, place)| place.count);
        let holder = |index| claims.iter().find(|(_, place)| (place.index, place.count) == (index, count));
        (0..count).map(|index| holder(index).map(|&(id, _)| id)).collect()
    }
}

/// A group's condition as a replica, from those of its stages, and whether it is held back for a later one that drains.
pub fn combine(stages: &[Condition]) -> (Condition, bool) {
    let Some((&Condition::Serving(mut serving), later)) = stages.split_first() else { return (unready(stages), false) };
    let mut held = false;
    for stage in later {
        let &Condition::Assisting { degraded, draining } = stage else { return (unready(stages), false) };
        (serving, held) = (Serving { degraded: serving.degraded || degraded, ..serving }, held || draining);
    }
    (Condition::Serving(serving), held)
}

/// A stage that is missing or loading is worth waiting for.
fn unready(stages: &[Condition]) -> Condition {
    if stages.contains(&Condition::Unavailable) { Condition::Unavailable } else { Condition::Loading }
}
