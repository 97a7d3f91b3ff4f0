//! The model catalog: one model for each digest of metadata, which of them each name stands for, and which name has
//! been served longest. A new scheduler inherits the last two from a gateway.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use spillway_proto::NamedModel;

use super::metadata::Metadata;
use crate::core::ModelId;

/// How many models may be waited for without any worker having published their metadata.
const MAX_AWAITED: usize = 64;
/// How long after a scheduler's start the workers of the last one are taken to be still on their way.
const REGISTRATION_TIME: Duration = Duration::from_secs(3);

#[derive(Debug, Default)]
pub struct Model {
    /// While the model is only awaited, these are what a request gave, and may be empty.
    pub name: String,
    digest: String,
    pub metadata: Option<Metadata>,
    /// That of the last worker to register, or 0.
    pub page_tokens: u32,
    /// Other metadata has its name.
    replaced: bool,
}

/// Why a request has no model to wait for.
pub enum ResolveError {
    Unknown,
    Replaced,
}

#[derive(Debug, Default)]
pub struct Catalog {
    pub models: BTreeMap<ModelId, Model>,
    pub names: BTreeMap<String, ModelId>,
    /// Of each of `names`.
    ages: BTreeMap<String, Age>,
    has_inherited: bool,
    /// Since the scheduler started.
    now: Duration,
    serials: ModelId,
}

/// The smallest has been served longest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Age {
    /// Its place with the last scheduler.
    Inherited(usize),
    /// How long before this scheduler's start a worker first served it.
    Earlier(Reverse<Duration>),
    /// A serial number.
    Arrived(u64),
}

impl Catalog {
    pub fn set_time(&mut self, now: Duration) {
        self.now = now;
    }

    /// The names and their digests, the one served longest first.
    pub fn oldest_first(&self) -> Vec<NamedModel> {
        let mut names = Vec::from_iter(&self.names);
        names.sort_by_key(|&(name, _)| self.ages.get(name));
        let named = |(name, id): (&String, _)| NamedModel {
            name: name.clone(),
            metadata_digest: self.models[id].digest.clone(),
        };
        names.into_iter().map(named).collect()
    }

    /// Takes over what [`Self::oldest_first`] gave on an earlier scheduler, unless it has already. Returns whether it
    /// did, and then [`Self::assign_names`] must follow.
    pub fn inherit(&mut self, models: Vec<NamedModel>) -> bool {
        if models.is_empty() || std::mem::replace(&mut self.has_inherited, true) {
            return false;
        }
        for (index, NamedModel { name, metadata_digest }) in models.into_iter().enumerate() {
            let id = self
                .find(|model| model.digest == metadata_digest)
                .unwrap_or_else(|| self.expect(&name, &metadata_digest));
            self.ages.insert(name.clone(), Age::Inherited(index));
            self.names.insert(name, id);
        }
        true
    }

    pub fn metadata(&self, digest: &str) -> Option<&Metadata> {
        self.models.values().filter_map(|model| model.metadata.as_ref()).find(|metadata| metadata.digest == digest)
    }

    /// The model's metadata and that which has its name, if they differ.
    pub fn conflict(&self, id: ModelId) -> Option<(&Metadata, &Metadata)> {
        let own = self.models.get(&id).filter(|model| model.replaced)?;
        Some((own.metadata.as_ref()?, self.models.get(self.names.get(&own.name)?)?.metadata.as_ref()?))
    }

    /// The model of a worker's metadata, which may be one that requests wait for. [`Self::assign_names`] must follow.
    pub fn register(&mut self, metadata: &Metadata, page_tokens: u32, served_for: Duration) -> ModelId {
        let awaited = |model: &Model| model.digest.is_empty() && (model.name.is_empty() || model.name == metadata.name);
        let known = self.find(|model| model.digest == metadata.digest).or_else(|| self.find(awaited));
        let id = known.unwrap_or_else(|| self.serial());
        let model = self.models.entry(id).or_default();
        (model.name, model.digest) = (metadata.name.clone(), metadata.digest.clone());
        (model.metadata, model.page_tokens) = (Some(metadata.clone()), page_tokens);
        // Later on, a worker that comes back after a long absence is new here, whatever it served before.
        let age = match served_for.checked_sub(self.now).filter(|_| self.now < REGISTRATION_TIME) {
            Some(before) if !before.is_zero() => Age::Earlier(Reverse(before)),
            _ => Age::Arrived(self.serial()),
        };
        let known = self.ages.entry(metadata.name.clone()).or_insert(age);
        *known = age.min(*known);
        id
    }

    /// The model that a request is for. If the request shows that the model has been served, it may be one to come.
    pub fn resolve(&mut self, name: &str, digest: &str, resumed: bool) -> Result<ModelId, ResolveError> {
        let named = if name.is_empty() { self.oldest(|_| true) } else { self.names.get(name).copied() };
        let known = match digest {
            "" => named.or_else(|| self.find(|model| model.digest.is_empty() && model.name == name && resumed)),
            _ => self.find(|model| model.digest == digest),
        };
        if let Some(id) = known {
            return Ok(id);
        }
        if !resumed && named.is_some() {
            return Err(ResolveError::Replaced);
        }
        let awaited = self.models.values().filter(|model| model.metadata.is_none()).count();
        if (!resumed && digest.is_empty()) || awaited >= MAX_AWAITED {
            return Err(ResolveError::Unknown);
        }
        Ok(self.expect(name, digest))
    }

    /// Leaves a name with its model while that has a worker which takes requests, and else gives it to one that has.
    /// Returns the models for which it changed whether they are replaced.
    pub fn assign_names(&mut self, open: &BTreeSet<ModelId>) -> Vec<(ModelId, bool)> {
        let is_on_its_way = |model: &Model| model.metadata.is_none() && self.now < REGISTRATION_TIME;
        for (&id, model) in self.models.iter().filter(|(_, model)| model.metadata.is_some()) {
            let holder = self.names.entry(model.name.clone()).or_insert(id);
            if !open.contains(holder) && open.contains(&id) && !is_on_its_way(&self.models[holder]) {
                *holder = id;
            }
        }
        let change = |(&id, model): (&ModelId, &mut Model)| {
            let replaced = !is_on_its_way(model) && self.names.get(&model.name).is_some_and(|&holder| holder != id);
            (std::mem::replace(&mut model.replaced, replaced) != replaced).then_some((id, replaced))
        };
        self.models.iter_mut().filter_map(change).collect()
    }

    /// Removes and returns the models that are not in use. One that was inherited stays until `worker_wait` is over.
    /// The last one with a name stays too, so that it is known what is not being served.
    pub fn forget(&mut self, in_use: impl Fn(ModelId) -> bool, worker_wait: Duration) -> Vec<ModelId> {
        let is_expected = |model: &Model| model.metadata.is_none() && self.now < worker_wait;
        let is_kept =
            |id: ModelId| in_use(id) || (self.names.values().any(|&it| it == id) && is_expected(&self.models[&id]));
        let mut unused: Vec<_> = self.models.keys().copied().filter(|&id| !is_kept(id)).collect();
        if self.names.values().all(|id| unused.contains(id)) {
            let last = self.oldest(|model| model.metadata.is_some());
            unused.retain(|&id| Some(id) != last);
        }
        self.models.retain(|id, _| !unused.contains(id));
        self.names.retain(|_, id| !unused.contains(id));
        self.ages.retain(|name, _| self.names.contains_key(name));
        unused
    }

    fn oldest(&self, is_eligible: impl Fn(&Model) -> bool) -> Option<ModelId> {
        let eligible = self.names.iter().filter(|(_, id)| is_eligible(&self.models[id]));
        eligible.min_by_key(|&(name, _)| self.ages.get(name)).map(|(_, &id)| id)
    }

    /// Adds a model whose metadata no worker has published.
    fn expect(&mut self, name: &str, digest: &str) -> ModelId {
        let id = self.serial();
        self.models.insert(id, Model { name: name.into(), digest: digest.into(), ..Model::default() });
        id
    }

    fn find(&self, is_it: impl Fn(&Model) -> bool) -> Option<ModelId> {
        self.models.iter().find(|(_, model)| is_it(model)).map(|(&id, _)| id)
    }

    fn serial(&mut self) -> ModelId {
        self.serials += 1;
        self.serials
    }
}
