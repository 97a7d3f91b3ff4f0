//! The models that are on offer: those that the operator named, and then the library's.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    path::PathBuf,
    sync::{Arc, MutexGuard, PoisonError},
    time::Instant,
};

use anyhow::{Context, Result, bail};
use spillway_hub::{Status, library::Entry};
use spillway_proto::{ModelOverrides, Offer, OfferedModel, SamplingDefaults, Task};
use tokio::{sync::watch, task::spawn_blocking};

use super::Loader;
use crate::{args, args::ModelSettings, common::library};

/// Where an offered model comes from.
#[derive(Clone)]
pub struct Source {
    pub name: String,
    aliases: Vec<String>,
    pub settings: Arc<ModelSettings>,
    /// As it was given, until it has been found.
    pub path: PathBuf,
    /// The number in its first worker's id. No other model's workers ever have its ids.
    pub first_worker: usize,
    /// Its files may still be on their way.
    is_pending: bool,
    /// Its headers have been read, and can be run.
    pub is_checked: bool,
    pub task: Task,
}

pub struct Catalog {
    sources: Vec<Source>,
    /// How many of them, at the start, the operator has named.
    named: usize,
    library: Option<Arc<ModelSettings>>,
    first_workers: BTreeMap<String, usize>,
    workers: usize,
}

impl Catalog {
    pub fn new(settings: args::OfferedSettings) -> Result<Self> {
        let (named, library) = (settings.named.len(), settings.library.map(Arc::from));
        let mut this = Self { sources: Vec::new(), named, library, first_workers: BTreeMap::new(), workers: 0 };
        for settings in settings.named {
            let args::ModelFlags { model, served_model_name } = &settings.args.model;
            let name = served_model_name.clone().unwrap_or_else(|| spillway_hub::name_of(model.as_ref()));
            let (aliases, path) = (settings.args.per_model.aliases.clone(), model.into());
            // The search for a further model begins only once the first is here, and requests may come before.
            let cached = (!this.sources.is_empty()).then(|| spillway_hub::lookup::on_disk(model).ok()).flatten();
            let path = cached.map_or(path, |model| model.path);
            if let Some(taken) = aliases.iter().chain([&name]).find(|name| this.is_taken(name)) {
                bail!("two models are named {taken}; give each a table of its own in a --config file");
            }
            this.add(name, aliases, path, Arc::new(settings), true);
        }
        Ok(this)
    }

    pub fn is_single(&self) -> bool {
        self.named == 1 && self.library.is_none() && self.sources[0].task == Task::Generate
    }

    pub fn has_named(&self) -> bool {
        self.named > 0
    }

    /// The ids of the workers that the scheduler is to expect from its start.
    pub fn first_workers(&self) -> usize {
        if self.is_single() { self.workers } else { 0 }
    }

    fn is_taken(&self, name: &str) -> bool {
        self.sources.iter().any(|source| source.name == name || source.aliases.iter().any(|alias| alias == name))
    }

    fn add(
        &mut self,
        name: String,
        aliases: Vec<String>,
        path: PathBuf,
        settings: Arc<ModelSettings>,
        is_pending: bool,
    ) {
        let first_worker = *self.first_workers.entry(name.clone()).or_insert(self.workers);
        self.workers = self.workers.max(first_worker + settings.args.device.len());
        let task = spillway_encoder::task_of(&path);
        self.sources.push(Source { name, aliases, settings, path, first_worker, is_pending, is_checked: false, task });
    }

    /// Takes the library as it is now. A model that is loaded stays on offer, even if its files have gone.
    fn replace_library(&mut self, entries: Vec<Entry>, settings: &Arc<ModelSettings>, offer: &Offer) {
        let earlier = self.sources.split_off(self.named);
        for Entry { name, alias, path, .. } in entries {
            let is_named = self.sources[..self.named].iter().any(|source| source.path == path);
            if !is_named && !self.is_taken(&name) {
                let is_checked = earlier.iter().any(|source| source.path == path && source.is_checked);
                self.add(name, Vec::from_iter(alias), path, settings.clone(), false);
                self.sources.last_mut().into_iter().for_each(|source| source.is_checked = is_checked);
            }
        }
        for source in earlier {
            if offer.find(Some(&source.name)).is_some_and(OfferedModel::is_started) && !self.is_taken(&source.name) {
                self.sources.push(source);
            }
        }
    }

    /// The offer's models, with the workers and problems that they had in `earlier`.
    pub fn describe(&self, earlier: &[OfferedModel]) -> Vec<OfferedModel> {
        let describe = |source: &Source| OfferedModel {
            name: source.name.clone(),
            aliases: source.aliases.clone(),
            task: source.task.into(),
            idle_unload_seconds: source.settings.args.per_model.idle_unload,
            overrides: Some(overrides(&source.settings)),
            ..earlier.iter().find(|model| model.name == source.name).cloned().unwrap_or_default()
        };
        self.sources.iter().map(describe).collect()
    }
}

fn overrides(settings: &ModelSettings) -> ModelOverrides {
    let args::Serve { api, per_model: own, .. } = &settings.args;
    ModelOverrides {
        chat_template: own.chat_template.clone(),
        greedy: api.sampling_defaults == args::DefaultsSource::None,
        defaults: Some(SamplingDefaults {
            temperature: own.temperature,
            top_k: own.top_k,
            top_p: own.top_p,
            min_p: own.min_p,
            repetition_penalty: own.repetition_penalty,
            presence_penalty: own.presence_penalty,
            frequency_penalty: own.frequency_penalty,
            max_tokens: api.max_output_tokens,
            ..Default::default()
        }),
        reasoning_parser: settings.text_of("SPILLWAY_REASONING_PARSER").to_string_lossy().into(),
        tool_call_parser: settings.text_of("SPILLWAY_TOOL_CALL_PARSER").to_string_lossy().into(),
    }
}

impl Loader {
    fn catalog(&self) -> MutexGuard<'_, Catalog> {
        self.catalog.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn named(&self) -> Vec<Source> {
        let catalog = self.catalog();
        catalog.sources[..catalog.named].to_vec()
    }

    /// Fails for a model that is being downloaded.
    pub(super) fn source(&self, name: &str) -> Result<Source> {
        let source = self.catalog().sources.iter().find(|source| source.name == name).cloned();
        let source = source.context("it has left the library")?;
        let problem = self.offer.borrow().find(Some(name)).map(|model| model.problem.clone()).unwrap_or_default();
        // One that has reported nothing is on disk, or a moment from saying that it is not.
        if source.is_pending && !problem.is_empty() { bail!(problem) } else { Ok(source) }
    }

    /// Records that the search for a named model is over.
    pub(super) fn settle(&self, name: &str, path: Option<PathBuf>) {
        if let Some(source) = self.catalog().sources.iter_mut().find(|source| source.name == name) {
            (source.is_pending, source.path) = (false, path.unwrap_or(source.path.clone()));
            source.task = spillway_encoder::task_of(&source.path);
        }
        self.edit_offer(|offer| {
            let catalog = self.catalog();
            offer.models = catalog.describe(&offer.models);
            offer.on_demand |= !catalog.is_single();
        });
    }

    pub(super) fn set_checked(&self, name: &str, is_checked: bool) {
        if let Some(source) = self.catalog().sources.iter_mut().find(|source| source.name == name) {
            source.is_checked = is_checked;
        }
    }

    pub(super) fn set_problem(&self, name: &str, problem: String) {
        self.edit_model(name, |model| model.problem = problem);
    }

    pub(super) async fn show_download(&self, name: &str, mut statuses: watch::Receiver<Status>) -> Infallible {
        while statuses.changed().await.is_ok() {
            let Status { step, delay, failure } = statuses.borrow().clone();
            let step = step.map(|step| match step.total {
                0 => step.name,
                total => format!("{}, at {}%", step.name, step.done * 100 / total),
            });
            self.set_problem(name, failure.map(|failure| failure.reason).or(delay).or(step).unwrap_or_default());
        }
        std::future::pending().await
    }

    /// Callers that come while the library is being read share the next look at it.
    pub async fn rescan(&self) {
        let Some(settings) = self.catalog().library.clone() else { return };
        let asked = Instant::now();
        let mut scanned = self.scanned.lock().await;
        if scanned.is_some_and(|began| began > asked) {
            return;
        }
        let (began, flags) = (Instant::now(), &settings.args.offer);
        let (hub_cache, folder) = (flags.library, flags.models_dir.clone());
        let Ok(mut entries) = spawn_blocking(move || library::scan(hub_cache, folder.as_deref())).await else { return };
        entries.retain(library::may_be_served);
        self.edit_offer(|offer| {
            let mut catalog = self.catalog();
            catalog.replace_library(entries, &settings, offer);
            offer.models = catalog.describe(&offer.models);
        });
        *scanned = Some(began);
    }

    pub(super) fn edit_model(&self, name: &str, edit: impl FnOnce(&mut OfferedModel)) {
        self.edit_offer(|offer| offer.models.iter_mut().find(|model| model.name == name).map_or((), edit));
    }

    pub(super) fn edit_offer(&self, edit: impl FnOnce(&mut Offer)) {
        self.offer.send_if_modified(|offer| {
            let before = offer.clone();
            edit(offer);
            let has_changed = *offer != before;
            offer.version += u64::from(has_changed);
            has_changed
        });
    }
}
