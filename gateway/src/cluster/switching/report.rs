//! The health of a server that loads models on demand, and of each of its models.

use spillway_proto::{Health, OfferedModel};

use super::policy::Phase;
use super::slot::Slot;
use crate::cluster::{Cluster, HealthStatus, View};

/// How an offered model fares. Reason and remedy are empty where there is none.
pub struct ModelReport<'a> {
    pub model: &'a OfferedModel,
    /// `unloaded`, `loading`, `loaded` or `unloading`.
    pub state: &'static str,
    /// OK for an unloaded model of which nothing bad is known.
    pub health: Health,
    pub reason: String,
    pub remedy: String,
    pub running: usize,
    pub waiting: usize,
    /// Set while it is loaded.
    pub idle_seconds: Option<u64>,
    has_served: bool,
}

impl Cluster {
    /// Empty unless `spillway serve` has started this gateway.
    pub fn offered<'a>(&self, view: &'a View) -> Vec<ModelReport<'a>> {
        let Some((switcher, offer)) = self.switcher.as_ref().zip(view.offer.as_ref()) else { return Vec::new() };
        let (slots, unused) = (switcher.slots(), Slot::default());
        offer.models.iter().map(|model| report(model, slots.get(&model.name).unwrap_or(&unused), view)).collect()
    }

    /// The server's health, reason and remedy. One that can load a model for a request is ready, whatever is loaded.
    pub fn health(&self, view: &View) -> (Health, String, String) {
        let (reports, Some(offer)) = (self.offered(view), view.offer.as_ref()) else { return view.status().owned() };
        let is_alone = matches!(&reports[..], [only] if only.state == "loaded" && only.model.generates());
        if !offer.on_demand && reports.iter().all(|it| it.state != "unloading") || is_alone || view.state.is_none() {
            return view.status().owned();
        }
        let explain =
            |health, it: &ModelReport<'_>| (health, format!("{}: {}", it.model.name, it.reason), it.remedy.clone());
        let is_fresh = reports.iter().all(|report| !report.has_served || !report.model.generates()) && offer.preloads;
        match offer.find(None).and_then(|default| reports.iter().find(|it| it.model.name == default.name)) {
            Some(default) if is_fresh && (offer.starting || default.state == "loading") => {
                explain(Health::Loading, default)
            }
            Some(default) if default.health == Health::Unavailable => explain(Health::Degraded, default),
            _ => match reports.iter().find(|report| report.state == "loaded" && report.health != Health::Ok) {
                Some(unwell) => explain(Health::Degraded, unwell),
                None => (Health::Ok, String::new(), String::new()),
            },
        }
    }
}

fn report<'a>(model: &'a OfferedModel, slot: &Slot, view: &View) -> ModelReport<'a> {
    let state = match slot.phase {
        Phase::Unloaded if !model.is_started() => "unloaded",
        Phase::Unloaded | Phase::Loading => "loading",
        Phase::Open => "loaded",
        Phase::Evicting | Phase::Unloading => "unloading",
    };
    let status = match (&slot.failure, view.entry(&model.name)) {
        _ if state == "loading" => HealthStatus::LOADING,
        (_, Some(entry)) if state == "loaded" => entry.status(),
        _ if state == "loaded" && model.generates() => HealthStatus::LOADING,
        _ if !model.problem.is_empty() => HealthStatus::new(Health::Unavailable, &model.problem, ""),
        (Some(failure), _) => HealthStatus::new(Health::Unavailable, &failure.reason, &failure.remedy),
        (None, _) => HealthStatus::new(Health::Ok, "", ""),
    };
    let (health, reason, remedy) = status.owned();
    let idle_seconds = (state == "loaded").then(|| slot.idle_for().as_secs());
    let (running, waiting, has_served) = (slot.running(), slot.waiting(), slot.has_served);
    ModelReport { model, state, health, reason, remedy, running, waiting, idle_seconds, has_served }
}
