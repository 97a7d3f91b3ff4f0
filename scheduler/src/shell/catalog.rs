//! The models that the scheduler knows, one for each card, and which card each name stands for.

use std::collections::{BTreeMap, BTreeSet};

use super::card::Card;
use crate::core::ModelId;

/// How many models may be waited for without any worker having published their cards.
const MOST_AWAITED: usize = 64;

#[derive(Debug, Default)]
pub struct Model {
    /// While the model is only awaited, these are what a request gave, and may be empty.
    pub name: String,
    digest: String,
    pub card: Option<Card>,
    /// That of the last worker to register, or 0.
    pub page_tokens: u32,
    /// Another card has its name.
    replaced: bool,
}

/// Why a request has no model to wait for.
pub enum Miss {
    Unknown,
    Replaced,
}

#[derive(Debug, Default)]
pub struct Catalog {
    pub models: BTreeMap<ModelId, Model>,
    pub names: BTreeMap<String, ModelId>,
    serials: ModelId,
}

impl Catalog {
    pub fn card(&self, digest: &str) -> Option<&Card> {
        self.models.values().filter_map(|model| model.card.as_ref()).find(|card| card.digest == digest)
    }

    /// The model's card and the one that has its name, if they differ.
    pub fn rival(&self, id: ModelId) -> Option<(&Card, &Card)> {
        let own = self.models.get(&id).filter(|model| model.replaced)?;
        Some((own.card.as_ref()?, self.models.get(self.names.get(&own.name)?)?.card.as_ref()?))
    }

    /// The model of a worker's card, which may be one that requests wait for. [`Self::elect`] must follow.
    pub fn enter(&mut self, card: &Card, page_tokens: u32) -> ModelId {
        let awaited = |model: &Model| model.digest.is_empty() && (model.name.is_empty() || model.name == card.name);
        let known = self.find(|model| model.digest == card.digest).or_else(|| self.find(awaited));
        let id = known.unwrap_or_else(|| self.serial());
        let model = self.models.entry(id).or_default();
        (model.name, model.digest) = (card.name.clone(), card.digest.clone());
        (model.card, model.page_tokens) = (Some(card.clone()), page_tokens);
        id
    }

    /// The model that a request is for. If the request shows that the model has been served, it may be one to come.
    pub fn resolve(&mut self, name: &str, digest: &str, resumed: bool) -> Result<ModelId, Miss> {
        let named = if name.is_empty() { self.names.values().next() } else { self.names.get(name) }.copied();
        let known = match digest {
            "" => named.or_else(|| self.find(|model| model.digest.is_empty() && model.name == name && resumed)),
            _ => self.find(|model| model.digest == digest),
        };
        if let Some(id) = known {
            return Ok(id);
        }
        if !resumed && named.is_some() {
            return Err(Miss::Replaced);
        }
        let awaited = self.models.values().filter(|model| model.card.is_none()).count();
        if (!resumed && digest.is_empty()) || awaited >= MOST_AWAITED {
            return Err(Miss::Unknown);
        }
        let id = self.serial();
        self.models.insert(id, Model { name: name.into(), digest: digest.into(), ..Model::default() });
        Ok(id)
    }

    /// Leaves a name with its card while that has a worker which takes requests, and else gives it to one that has.
    /// Returns the models for which it changed whether they are replaced.
    pub fn elect(&mut self, open: &BTreeSet<ModelId>) -> Vec<(ModelId, bool)> {
        for (&id, model) in self.models.iter().filter(|(_, model)| model.card.is_some()) {
            let holder = self.names.entry(model.name.clone()).or_insert(id);
            if !open.contains(holder) && open.contains(&id) {
                *holder = id;
            }
        }
        let change = |(&id, model): (&ModelId, &mut Model)| {
            let replaced = model.card.is_some() && self.names.get(&model.name) != Some(&id);
            (std::mem::replace(&mut model.replaced, replaced) != replaced).then_some((id, replaced))
        };
        self.models.iter_mut().filter_map(change).collect()
    }

    /// Removes and returns the models that are not in use. The last one with a name stays, so that it is known what
    /// is not being served.
    pub fn forget(&mut self, in_use: impl Fn(ModelId) -> bool) -> Vec<ModelId> {
        let mut unused: Vec<_> = self.models.keys().copied().filter(|&id| !in_use(id)).collect();
        if self.names.values().all(|id| unused.contains(id)) {
            unused.retain(|id| self.names.values().next() != Some(id));
        }
        self.models.retain(|id, _| !unused.contains(id));
        self.names.retain(|_, id| !unused.contains(id));
        unused
    }

    fn find(&self, is_it: impl Fn(&Model) -> bool) -> Option<ModelId> {
        self.models.iter().find(|(_, model)| is_it(model)).map(|(&id, _)| id)
    }

    fn serial(&mut self) -> ModelId {
        self.serials += 1;
        self.serials
    }
}
