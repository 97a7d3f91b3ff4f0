//! What a Lease's contents mean to one scheduler.
//!
//! The times in a Lease come from other machines' clocks, so they are only ever compared for equality. A holder has
//! expired once this process has watched the Lease stand still for the whole of its duration.

use std::time::Duration;

use k8s_openapi::{api::coordination::v1::LeaseSpec, apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp};
use tokio::time::Instant;

pub struct Record {
    identity: String,
    seconds: u16,
    /// When this process last tried to take the Lease. It tells our term from that of another with our identity.
    claimed: Option<MicroTime>,
    /// The Lease, and when it was first seen so.
    seen: Option<(LeaseSpec, Instant)>,
}

impl Record {
    pub fn new(identity: String, seconds: u16) -> Self {
        Self { identity, seconds, claimed: None, seen: None }
    }

    pub fn duration(&self) -> Duration {
        Duration::from_secs(self.seconds.into())
    }

    pub fn has_claimed(&self) -> bool {
        self.claimed.is_some()
    }

    pub fn is_ours(&self, spec: &LeaseSpec) -> bool {
        spec.holder_identity.as_ref() == Some(&self.identity) && self.has_claimed() && spec.acquire_time == self.claimed
    }

    /// Takes note of the Lease, and names the other scheduler that may still be serving under it. A Lease that was
    /// deleted counts as unchanged, since its holder does not know yet.
    pub fn other_holder(&mut self, spec: Option<&LeaseSpec>, now: Instant) -> Option<String> {
        if let Some(spec) = spec.filter(|&spec| self.seen.as_ref().is_none_or(|(seen, _)| seen != spec)) {
            self.seen = Some((spec.clone(), now));
        }
        let (spec, since) = self.seen.as_ref().filter(|(spec, _)| !self.is_ours(spec))?;
        let stated = spec.lease_duration_seconds.and_then(|seconds| u64::try_from(seconds).ok());
        let expired = now - *since >= stated.map_or(self.duration(), Duration::from_secs);
        spec.holder_identity.clone().filter(|holder| !holder.is_empty() && !expired)
    }

    /// What to write in place of `spec`, to take the Lease or to renew it.
    pub fn claim(&mut self, spec: Option<LeaseSpec>) -> LeaseSpec {
        // The API server keeps microseconds.
        let now = Timestamp::from_microsecond(Timestamp::now().as_microsecond()).map(MicroTime).ok();
        let is_transition = spec.as_ref().is_some_and(|spec| !self.is_ours(spec));
        if is_transition || !self.has_claimed() {
            self.claimed.clone_from(&now);
        }
        let spec = spec.unwrap_or_default();
        LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(self.seconds.into()),
            acquire_time: self.claimed.clone(),
            renew_time: now,
            lease_transitions: Some(spec.lease_transitions.unwrap_or(0).saturating_add(is_transition.into())),
            ..spec
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(start: Instant, seconds: u64) -> Instant {
        start + Duration::from_secs(seconds)
    }

    #[test]
    fn a_holder_expires_by_our_clock_and_its_own_duration() {
        for their_clock in [Timestamp::UNIX_EPOCH, Timestamp::MAX] {
            let (mut ours, start) = (Record::new("a".into(), 2), Instant::now());
            let mut spec = Record::new("b".into(), 15).claim(None);
            spec.renew_time = Some(MicroTime(their_clock));
            assert_eq!(ours.other_holder(Some(&spec), start).as_deref(), Some("b"));
            spec.renew_time = None;
            assert!(ours.other_holder(Some(&spec), after(start, 14)).is_some());
            assert!(ours.other_holder(Some(&spec), after(start, 28)).is_some());
            assert!(ours.other_holder(None, after(start, 28)).is_some());
            assert_eq!(ours.other_holder(Some(&spec), after(start, 29)), None);
            assert_eq!(ours.claim(Some(spec)).lease_transitions, Some(1));
        }
    }

    #[test]
    fn the_same_identity_in_another_process_is_another_holder_and_a_released_lease_is_free() {
        let (mut first, mut second, now) = (Record::new("a".into(), 15), Record::new("a".into(), 15), Instant::now());
        let taken = first.claim(None);
        let renewed = first.claim(Some(taken));
        assert_eq!((first.other_holder(Some(&renewed), now), renewed.lease_transitions), (None, Some(0)));
        assert!(second.other_holder(Some(&renewed), now).is_some());
        for nobody in [None, Some(String::new())] {
            assert_eq!(second.other_holder(Some(&LeaseSpec { holder_identity: nobody, ..renewed.clone() }), now), None);
        }
    }
}
