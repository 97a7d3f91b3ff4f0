//! The models on this machine, for `list` and `serve --library`.

use std::path::Path;

use spillway_hub::library::{self, Entry};

/// Those under `folder` come first.
pub fn scan(hub_cache: bool, folder: Option<&Path>) -> Vec<Entry> {
    let mut entries = folder.map(library::in_folder).unwrap_or_default();
    entries.extend(hub_cache.then(library::in_hub_cache).into_iter().flatten());
    entries
}

/// False for the many other kinds of model that a hub cache holds. It goes by `model_type` alone, which is quick.
pub fn may_be_served(entry: &Entry) -> bool {
    let is_known = |name: &String| {
        let name = name.strip_suffix("_text").unwrap_or(name);
        spillway_models::REGISTRY.schemas.iter().any(|schema| schema.model_type == name)
    };
    entry.model_types.is_empty()
        || entry.model_types.iter().any(is_known)
        || spillway_encoder::is_trained_for_it(&entry.path)
}
