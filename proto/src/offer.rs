//! Looks models up in an [`Offer`].

use crate::{Offer, OfferedModel, Task};

impl Offer {
    /// The model of this name or alias, or the default one. A name wins over another model's alias.
    pub fn find(&self, name: Option<&str>) -> Option<&OfferedModel> {
        let Some(name) = name else {
            return self.models.iter().find(|model| model.generates()).or(self.models.first());
        };
        let by_alias = || self.models.iter().find(|model| model.aliases.iter().any(|alias| alias == name));
        self.models.iter().find(|model| model.name == name).or_else(by_alias)
    }
}

impl OfferedModel {
    /// Whether its workers have been started. They may still be loading.
    pub fn is_started(&self) -> bool {
        !self.workers.is_empty()
    }

    pub fn generates(&self) -> bool {
        self.task() == Task::Generate
    }

    pub fn has_worker(&self, id: &str) -> bool {
        self.workers.iter().any(|worker| worker.id == id)
    }
}
