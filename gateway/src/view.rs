//! What the gateway knows of the scheduler, its workers and their models.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use spillway_proto::{ClusterState, Health, ModelState};
use tokio::time::Instant;

use crate::error::{ApiError, Result};
use crate::model::Model;

pub const SCHEDULER_REMEDY: &str = "check that the scheduler is running at the address that the gateway was given";
const CARD_REMEDY: &str = "replace the model's tokenizer.json";

#[derive(Default)]
pub struct View {
    /// Absent while the scheduler cannot be reached.
    pub state: Option<ClusterState>,
    /// The scheduler is not merely yet to start.
    pub overdue: bool,
    /// The reason and remedy, from when the scheduler refuses this gateway's credentials until it takes them.
    pub refused: Option<(String, &'static str)>,
    /// In order of the names that their workers give. They outlive a lost scheduler.
    models: Vec<Known>,
    /// What came of each card that was fetched, by its digest.
    cards: HashMap<String, Card>,
}

struct Known {
    state: ModelState,
    /// Set when its scheduler is lost: until when another is expected to have it.
    awaited: Option<Instant>,
}

/// A loaded model and what is odd about it, or why it cannot be loaded.
pub type Card = Result<(Arc<Model>, Vec<String>), String>;

/// A status. Reason and remedy are empty where there is none.
#[derive(Clone, Copy)]
pub struct Verdict<'a> {
    pub health: Health,
    pub reason: &'a str,
    pub remedy: &'a str,
}

/// A model, with the longest prompt plus output that can be served.
pub struct Served {
    pub model: Arc<Model>,
    pub context: u32,
}

/// One model as it stands.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    view: &'a View,
    known: &'a Known,
    card: Option<&'a Card>,
}

impl View {
    /// Takes a scheduler's word. Models that an earlier one had stay for a while, as their workers may yet register.
    pub fn adopt(&mut self, state: ClusterState) {
        let known = |model: &ModelState| {
            let last = self.models.iter().find(|known| known.state.card_digest == model.card_digest);
            let context = last.filter(|_| model.max_model_len == 0).map_or(model, |last| &last.state).max_model_len;
            Known { state: ModelState { max_model_len: context, ..model.clone() }, awaited: None }
        };
        let mut models: Vec<_> = state.models.iter().map(known).collect();
        let unlisted = |known: &Known| state.models.iter().all(|model| model.name != known.state.name);
        models.extend(self.models.drain(..).filter(|known| known.is_awaited() && unlisted(known)));
        models.sort_by(|a, b| a.state.name.cmp(&b.state.name));
        self.cards.retain(|digest, _| models.iter().any(|known| known.state.card_digest == *digest));
        (self.models, self.state, self.refused) = (models, Some(state), None);
    }

    /// Returns whether there was a scheduler to lose.
    pub fn lose_scheduler(&mut self, patience: Duration) -> bool {
        for known in &mut self.models {
            known.awaited.get_or_insert_with(|| Instant::now() + patience);
        }
        self.state.take().is_some()
    }

    /// The digests of the cards that are yet to be fetched.
    pub fn missing_cards(&self) -> Vec<String> {
        self.entries().filter(Entry::is_loading).map(|entry| entry.known.state.card_digest.clone()).collect()
    }

    pub fn add_card(&mut self, digest: String, card: Card) {
        self.cards.insert(digest, card);
    }

    /// Whether a request for this model would do well to wait for a card that is on its way.
    pub fn expects_card(&self, name: Option<&str>) -> bool {
        self.entries().any(|entry| entry.is_loading()) && self.find(name).ok().is_none_or(|entry| entry.is_loading())
    }

    /// The name by which the scheduler knows `model`, which clients may know by another.
    pub fn scheduler_name(&self, model: &Model) -> String {
        let known = self.models.iter().find(|known| known.state.card_digest == model.digest);
        known.map_or(&model.name, |known| &known.state.name).clone()
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        let current = self.models.iter().filter(|known| self.state.is_none() || !known.is_given_up());
        current.map(|known| Entry { view: self, known, card: self.cards.get(&known.state.card_digest) })
    }

    /// The gateway serves while any of its models does.
    pub fn verdict(&self) -> Verdict<'_> {
        let scheduler = self.scheduler_verdict();
        let verdicts = || self.entries().map(|entry| entry.verdict());
        let with = |health| verdicts().find(|verdict| verdict.health == health);
        if !scheduler.health.serves() {
            scheduler
        } else if !verdicts().any(|verdict| verdict.health.serves()) {
            with(Health::Loading).or_else(|| with(Health::Unavailable)).unwrap_or(Verdict::LOADING)
        } else if let Some(broken) = with(Health::Unavailable).filter(|_| scheduler.health == Health::Ok) {
            Verdict { health: Health::Degraded, ..broken }
        } else {
            scheduler
        }
    }

    fn scheduler_verdict(&self) -> Verdict<'_> {
        match &self.state {
            None if let Some((reason, remedy)) = &self.refused => Verdict::new(Health::Unavailable, reason, remedy),
            None if self.overdue => {
                Verdict::new(Health::Unavailable, "the scheduler cannot be reached", SCHEDULER_REMEDY)
            }
            None => Verdict::new(Health::Loading, "the scheduler is starting", ""),
            Some(state) if state.health() == Health::Loading && state.reason.is_empty() => Verdict::LOADING,
            Some(state) => Verdict::new(state.health(), &state.reason, &state.remedy),
        }
    }

    /// The model of this name, or the default one, if a request for it is worth submitting. That includes a model whose
    /// scheduler or worker was just lost: the request then waits, as do those that were running.
    pub fn ready(&self, name: Option<&str>) -> Result<Served> {
        let entry = self.find(name)?;
        let hopeless = self.refused.is_some() || entry.known.is_given_up();
        entry.served().filter(|_| !hopeless).ok_or_else(|| entry.verdict().into())
    }

    /// The model of this name, or the default one, if it has been served at any time.
    pub fn last_served(&self, name: Option<&str>) -> Result<Served> {
        let entry = self.find(name)?;
        entry.served().ok_or_else(|| entry.verdict().into())
    }

    /// Every model that has been served: one at least.
    pub fn models(&self) -> Result<Vec<Served>> {
        let mut names: Vec<_> = self.entries().map(|entry| entry.name()).collect();
        names.sort_unstable();
        names.dedup();
        let models: Vec<_> = names.into_iter().filter_map(|name| self.last_served(Some(name)).ok()).collect();
        if models.is_empty() { Err(self.verdict().into()) } else { Ok(models) }
    }

    /// The default is the first model that serves.
    fn find(&self, name: Option<&str>) -> Result<Entry<'_>> {
        let named = self.entries().filter(|entry| name.is_none_or(|name| name == entry.name()));
        named.min_by_key(|entry| (!entry.verdict().health.serves(), entry.served().is_none())).ok_or_else(|| {
            let names: Vec<_> = self.entries().map(|entry| entry.name()).collect();
            match names.join("`, `") {
                _ if names.is_empty() => self.verdict().into(),
                served if self.expects_model() => ApiError::UnknownModelYet { served },
                served => ApiError::UnknownModel { served },
            }
        })
    }

    /// Whether a worker is loading whose model has no name yet.
    fn expects_model(&self) -> bool {
        let nameless = self.state.iter().flat_map(|state| &state.workers).filter(|worker| worker.model.is_empty());
        nameless.filter_map(|worker| worker.status.as_ref()).any(|status| status.health() == Health::Loading)
    }
}

impl Known {
    fn is_awaited(&self) -> bool {
        self.awaited.is_some_and(|until| Instant::now() < until)
    }

    fn is_given_up(&self) -> bool {
        self.awaited.is_some() && !self.is_awaited()
    }
}

impl<'a> Entry<'a> {
    pub fn name(&self) -> &'a str {
        self.loaded().map_or(&self.known.state.name, |(model, _)| &model.name)
    }

    pub fn warnings(&self) -> &'a [String] {
        self.loaded().map_or(&[], |(_, warnings)| warnings)
    }

    pub fn served(&self) -> Option<Served> {
        let context = self.known.state.max_model_len;
        self.loaded().filter(|_| context > 0).map(|(model, _)| Served { model: model.clone(), context })
    }

    pub fn verdict(&self) -> Verdict<'a> {
        let state = &self.known.state;
        match self.card {
            _ if self.view.state.is_none() => self.view.scheduler_verdict(),
            _ if self.known.awaited.is_some() => {
                Verdict::new(Health::Loading, "the model's workers are yet to register with the new scheduler", "")
            }
            Some(Err(error)) => Verdict::new(Health::Unavailable, error, CARD_REMEDY),
            None if state.health().serves() => Verdict::new(Health::Loading, "the tokenizer is loading", ""),
            _ if state.health() == Health::Loading && state.reason.is_empty() => Verdict::LOADING,
            _ => Verdict::new(state.health(), &state.reason, &state.remedy),
        }
    }

    fn loaded(&self) -> Option<&'a (Arc<Model>, Vec<String>)> {
        self.card?.as_ref().ok()
    }

    fn is_loading(&self) -> bool {
        self.card.is_none() && self.known.awaited.is_none()
    }
}

impl<'a> Verdict<'a> {
    const LOADING: Self = Self::new(Health::Loading, "the model is loading", "");

    pub const fn new(health: Health, reason: &'a str, remedy: &'a str) -> Self {
        Self { health, reason, remedy }
    }
}

impl From<Verdict<'_>> for ApiError {
    fn from(verdict: Verdict<'_>) -> Self {
        Self::unavailable(verdict.reason, verdict.remedy)
    }
}
