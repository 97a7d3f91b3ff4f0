//! What the gateway knows of the scheduler, its workers and their models.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use spillway_proto::{ClusterState, Health, MetadataParts, ModelOrder, ModelState, Offer, OfferedModel, WorkerStatus};
use tokio::time::Instant;

use crate::chat::Model;
use crate::config::Config;
use crate::error::{ApiError, Result};

pub const SCHEDULER_REMEDY: &str = "check that the scheduler is running at the address that the gateway was given";
const METADATA_REMEDY: &str = "replace the model's tokenizer.json";
const DEFAULT_REMEDY: &str = "start a worker for it, or name another model with the gateway's --default-model";
const ALIAS_REMEDY: &str = "choose a name that no worker has, or make that model the --default-model";
/// How many models are remembered by the parts of their metadata, for requests that outlive them.
const MAX_REMEMBERED_MODELS: usize = 256;
/// How many tokenizers are kept at least where models load on demand, which saves a switch back about a second.
const KEPT_TOKENIZERS: usize = 3;
/// How many names an error lists.
const MAX_NAMES_SHOWN: usize = 32;

#[derive(Default)]
pub struct View {
    /// The supervisor's, under `spillway serve`.
    pub offer: Option<Offer>,
    /// Absent while the scheduler cannot be reached.
    pub state: Option<ClusterState>,
    /// The scheduler is not merely yet to start.
    pub overdue: bool,
    /// The reason and remedy, from when the scheduler refuses this gateway's credentials until it takes them.
    pub refused: Option<(String, &'static str)>,
    /// In order of the names that their workers give. They outlive a lost scheduler.
    models: Vec<Known>,
    /// What came of loading each model's metadata, by its digest.
    loaded: HashMap<String, LoadedModel>,
    /// Of the models that were fetched last, with their digests.
    parts: VecDeque<(String, MetadataParts)>,
    /// As the last scheduler had it, to be passed on to the next.
    pub model_order: ModelOrder,
    /// As in [`Config`].
    default_model: Option<String>,
    served_model_name: Option<String>,
}

struct Known {
    state: ModelState,
    /// Set when its scheduler is lost: until when another is expected to have it.
    awaited: Option<Instant>,
}

/// A loaded model and what is odd about it, or why it cannot be loaded.
pub type LoadedModel = Result<(Arc<Model>, Vec<String>), String>;

/// A status. Reason and remedy are empty where there is none.
#[derive(Clone, Copy)]
pub struct HealthStatus<'a> {
    pub health: Health,
    pub reason: &'a str,
    pub remedy: &'a str,
}

/// A model, with the longest prompt plus output that can be served.
pub struct ServedModel {
    pub model: Arc<Model>,
    pub context: u32,
}

/// A model as `/v1/models` shows it.
pub struct ListedModel {
    pub name: String,
    /// In seconds since 1970, and 0 while it is not loaded.
    pub created: i64,
    /// Unknown while it is not loaded, since it depends on the memory that is free.
    pub context: Option<u32>,
}

/// One model as it stands.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    view: &'a View,
    known: &'a Known,
    metadata: Option<&'a LoadedModel>,
}

impl View {
    pub fn new(config: &Config) -> Self {
        let (default_model, served_model_name) = (config.default_model.clone(), config.served_model_name.clone());
        Self { default_model, served_model_name, ..Self::default() }
    }

    /// Takes a scheduler's state. Models that an earlier one had stay for a while, as their workers may yet register.
    pub fn adopt(&mut self, state: ClusterState) {
        let known = |model: &ModelState| {
            let last = self.models.iter().find(|known| known.state.metadata_digest == model.metadata_digest);
            let context = last.filter(|_| model.max_model_len == 0).map_or(model, |last| &last.state).max_model_len;
            Known { state: ModelState { max_model_len: context, ..model.clone() }, awaited: None }
        };
        let mut models: Vec<_> = state.models.iter().map(known).collect();
        let unlisted = |known: &Known| state.models.iter().all(|model| model.name != known.state.name);
        models.extend(self.models.drain(..).filter(|known| known.is_awaited() && unlisted(known)));
        models.sort_by(|a, b| a.state.name.cmp(&b.state.name));
        self.model_order = state.model_order.clone().unwrap_or_default();
        (self.models, self.state, self.refused) = (models, Some(state), None);

        // A model is loaded under the name that clients use, which changes if --served-model-name passes to another model.
        let is_current = |entry: &Entry<'_>| entry.loaded().is_none_or(|(model, _)| model.name == entry.name());
        let current =
            Vec::from_iter(self.entries().filter(is_current).map(|it| it.known.state.metadata_digest.clone()));
        let kept = if self.offer_on_demand().is_some() { KEPT_TOKENIZERS } else { 0 };
        let is_recent = |digest: &String| self.parts.iter().take(kept).any(|(recent, _)| recent == digest);
        self.loaded.retain(|digest, _| current.contains(digest) || is_recent(digest));
    }

    /// Returns whether there was a scheduler to lose.
    pub fn lose_scheduler(&mut self, grace: Duration) -> bool {
        for known in &mut self.models {
            known.awaited.get_or_insert_with(|| Instant::now() + grace);
        }
        self.state.take().is_some()
    }

    /// The digests of the metadata that is yet to be fetched, each with the name that clients use.
    pub fn missing_metadata(&self) -> Vec<(String, String)> {
        let missing = self.entries().filter(Entry::is_loading);
        missing.map(|entry| (entry.known.state.metadata_digest.clone(), entry.name().into())).collect()
    }

    pub fn add_metadata(&mut self, digest: String, parts: MetadataParts, metadata: LoadedModel) {
        self.parts.push_front((digest.clone(), parts));
        self.parts.truncate(MAX_REMEMBERED_MODELS);
        self.loaded.insert(digest, metadata);
    }

    /// The digest of the metadata that the scheduler's `name` stands for, once that is another and has been fetched.
    pub fn successor(&self, name: &str, digest: &str) -> Option<&str> {
        let entry = self.entries().find(|entry| entry.known.state.name == name && entry.metadata.is_some())?;
        Some(&*entry.known.state.metadata_digest).filter(|&current| current != digest)
    }

    pub fn differ_only_in_weights(&self, digest: &str, other: &str) -> bool {
        let parts = |digest: &str| self.parts.iter().find(|(known, _)| known == digest).map(|(_, parts)| parts);
        parts(digest).zip(parts(other)).is_some_and(|(own, other)| own.builds_same_requests(other))
    }

    /// Whether a request for this model would do well to wait for metadata that is on its way.
    pub fn expects_metadata(&self, name: Option<&str>) -> bool {
        self.entries().any(|entry| entry.is_loading()) && self.find(name).ok().is_none_or(|entry| entry.is_loading())
    }

    /// The name by which the scheduler knows `model`, which clients may know by another.
    pub fn scheduler_name(&self, model: &Model) -> String {
        let same = self.entries().find(|entry| entry.known.state.metadata_digest == model.digest);
        same.or_else(|| self.find(Some(&model.name)).ok()).map_or(&model.name, |entry| &entry.known.state.name).clone()
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        let current = self.models.iter().filter(|known| self.state.is_none() || !known.is_given_up());
        current.map(|known| Entry { view: self, known, metadata: self.loaded.get(&known.state.metadata_digest) })
    }

    /// The model that its workers call by this name.
    pub fn entry(&self, name: &str) -> Option<Entry<'_>> {
        self.entries().find(|entry| entry.known.state.name == name)
    }

    pub fn workers_of<'a>(&'a self, model: &'a OfferedModel) -> impl Iterator<Item = &'a WorkerStatus> {
        let statuses = self.state.iter().flat_map(|state| &state.workers).filter_map(|worker| worker.status.as_ref());
        statuses.filter(|status| model.has_worker(&status.id))
    }

    pub fn offer_on_demand(&self) -> Option<&Offer> {
        self.offer.as_ref().filter(|offer| offer.on_demand)
    }

    /// The error for a name that the offer lacks.
    pub fn not_offered(&self) -> ApiError {
        let names = Vec::from_iter(self.offer.iter().flat_map(|offer| &offer.models).map(|model| &*model.name));
        let more = if names.len() > MAX_NAMES_SHOWN { "`, and more in `/v1/models" } else { "" };
        match names.len() {
            0 => ApiError::unavailable("the library has no model", "get one with `spillway pull`"),
            count => ApiError::UnknownModel { served: names[..count.min(MAX_NAMES_SHOWN)].join("`, `") + more },
        }
    }

    /// The gateway serves while any of its models does.
    pub fn status(&self) -> HealthStatus<'_> {
        let scheduler = self.scheduler_status();
        let statuses = || self.entries().map(|entry| entry.status());
        let with = |health| statuses().find(|status| status.health == health);
        if !scheduler.health.serves() {
            scheduler
        } else if !statuses().any(|status| status.health.serves()) {
            with(Health::Loading).or_else(|| with(Health::Unavailable)).unwrap_or(HealthStatus::LOADING)
        } else if let Some(broken) = with(Health::Unavailable).filter(|_| scheduler.health == Health::Ok) {
            HealthStatus { health: Health::Degraded, ..broken }
        } else if scheduler.health == Health::Ok && !self.entries().any(|entry| entry.is_default()) {
            HealthStatus::new(Health::Degraded, "no worker serves the default model", DEFAULT_REMEDY)
        } else if scheduler.health == Health::Ok && self.alias() != self.served_model_name.as_deref() {
            let reason = "the gateway's --served-model-name is not in use, as another model has that name";
            HealthStatus::new(Health::Degraded, reason, ALIAS_REMEDY)
        } else {
            scheduler
        }
    }

    fn scheduler_status(&self) -> HealthStatus<'_> {
        match &self.state {
            None if let Some((reason, remedy)) = &self.refused => {
                HealthStatus::new(Health::Unavailable, reason, remedy)
            }
            None if self.overdue => {
                HealthStatus::new(Health::Unavailable, "the scheduler cannot be reached", SCHEDULER_REMEDY)
            }
            None => HealthStatus::new(Health::Loading, "the scheduler is starting", ""),
            Some(state) if state.health() == Health::Loading && state.reason.is_empty() => HealthStatus::LOADING,
            Some(state) => HealthStatus::new(state.health(), &state.reason, &state.remedy),
        }
    }

    /// The model of this name, or the default one, if a request for it is worth submitting. That includes a model whose
    /// scheduler or worker was just lost: the request then waits, as do those that were running.
    pub fn ready(&self, name: Option<&str>) -> Result<ServedModel> {
        let entry = self.find(name)?;
        let fails_fast = self.refused.is_some() || entry.known.is_given_up();
        entry.served().filter(|_| !fails_fast).ok_or_else(|| entry.status().into())
    }

    /// The model of this name, or the default one, if it has been served at any time.
    pub fn last_served(&self, name: Option<&str>) -> Result<ServedModel> {
        let entry = self.find(name)?;
        entry.served().ok_or_else(|| entry.status().into())
    }

    /// The model of this name, if it is on offer or has been served.
    pub fn listed(&self, name: &str) -> Result<ListedModel> {
        let list = |ServedModel { model, context }| ListedModel {
            name: model.name.clone(),
            created: model.created,
            context: Some(context),
        };
        match (self.last_served(Some(name)), self.offer_on_demand().and_then(|offer| offer.find(Some(name)))) {
            (Err(_), Some(offered)) => Ok(ListedModel { name: offered.name.clone(), created: 0, context: None }),
            (served, _) => served.map(list),
        }
    }

    /// Every model that is on offer, the default first, or else those that have been served: one at least.
    pub fn models(&self) -> Result<Vec<ListedModel>> {
        if let Some(offer) = self.offer_on_demand() {
            return offer.models.iter().map(|model| self.listed(&model.name)).collect();
        }
        let mut names: Vec<_> = self.entries().map(|entry| entry.name()).collect();
        names.sort_unstable();
        names.dedup();
        let models: Vec<_> = names.into_iter().filter_map(|name| self.listed(name).ok()).collect();
        if models.is_empty() { Err(self.status().into()) } else { Ok(models) }
    }

    /// The scheduler's name for the default model. How that model fares has no say in it.
    fn default_name(&self) -> Option<&String> {
        let is_known = |name: &String| self.models.iter().any(|known| known.state.name == *name);
        // --served-model-name is the default model's name, whichever that is.
        let chosen =
            self.default_model.as_ref().filter(|name| self.default_model != self.served_model_name || is_known(name));
        let oldest = self.model_order.models.first().map(|model| &model.name);
        chosen.or(oldest).or(self.models.first().map(|known| &known.state.name))
    }

    /// The default model's `--served-model-name`, which yields to a model whose own name it is.
    fn alias(&self) -> Option<&str> {
        let is_taken = |name: &str| self.entries().any(|entry| entry.known.state.name == name && !entry.is_default());
        self.served_model_name.as_deref().filter(|name| !is_taken(name))
    }

    fn find(&self, name: Option<&str>) -> Result<Entry<'_>> {
        let offered = self.offer.as_ref().and_then(|offer| offer.find(name)).map(|model| &*model.name);
        if self.offer_on_demand().is_some() {
            return self.entry(offered.ok_or_else(|| self.not_offered())?).ok_or_else(|| HealthStatus::LOADING.into());
        }
        let name = name.map(|name| offered.unwrap_or(name));
        let is_default = name.is_none() || name == self.alias();
        let is_it = |entry: &Entry<'_>| if is_default { entry.is_default() } else { name == Some(entry.name()) };
        self.entries().find(is_it).ok_or_else(|| {
            let names: Vec<_> = self.entries().map(|entry| entry.name()).collect();
            match (names.join("`, `"), self.default_name().filter(|_| is_default)) {
                _ if names.is_empty() => self.status().into(),
                (_, Some(default)) => {
                    ApiError::unavailable(format!("no worker serves the default model, `{default}`"), DEFAULT_REMEDY)
                }
                (served, None) if self.expects_model() => ApiError::UnknownModelYet { served },
                (served, None) => ApiError::UnknownModel { served },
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
        self.view.alias().filter(|_| self.is_default()).unwrap_or(&self.known.state.name)
    }

    pub fn warnings(&self) -> &'a [String] {
        self.loaded().map_or(&[], |(_, warnings)| warnings)
    }

    pub fn served(&self) -> Option<ServedModel> {
        let context = self.known.state.max_model_len;
        self.loaded().filter(|_| context > 0).map(|(model, _)| ServedModel { model: model.clone(), context })
    }

    pub fn status(&self) -> HealthStatus<'a> {
        let state = &self.known.state;
        match self.metadata {
            _ if self.view.state.is_none() => self.view.scheduler_status(),
            _ if self.known.awaited.is_some() => {
                HealthStatus::new(Health::Loading, "the model's workers are yet to register with the new scheduler", "")
            }
            _ if let Some(fault) = self.metadata_fault() => fault,
            None if state.health().serves() => HealthStatus::new(Health::Loading, "the tokenizer is loading", ""),
            _ if state.health() == Health::Loading && state.reason.is_empty() => HealthStatus::LOADING,
            _ => HealthStatus::new(state.health(), &state.reason, &state.remedy),
        }
    }

    /// Why the gateway cannot use its metadata, if it cannot.
    pub fn metadata_fault(&self) -> Option<HealthStatus<'a>> {
        Some(HealthStatus::new(Health::Unavailable, self.metadata?.as_ref().err()?, METADATA_REMEDY))
    }

    fn loaded(&self) -> Option<&'a (Arc<Model>, Vec<String>)> {
        self.metadata?.as_ref().ok()
    }

    fn is_default(&self) -> bool {
        self.view.default_name() == Some(&self.known.state.name)
    }

    fn is_loading(&self) -> bool {
        self.metadata.is_none() && self.known.awaited.is_none()
    }
}

impl<'a> HealthStatus<'a> {
    pub const LOADING: Self = Self::new(Health::Loading, "the model is loading", "");

    pub const fn new(health: Health, reason: &'a str, remedy: &'a str) -> Self {
        Self { health, reason, remedy }
    }

    pub fn owned(self) -> (Health, String, String) {
        (self.health, self.reason.into(), self.remedy.into())
    }
}

impl From<HealthStatus<'_>> for ApiError {
    fn from(status: HealthStatus<'_>) -> Self {
        Self::unavailable(status.reason, status.remedy)
    }
}
