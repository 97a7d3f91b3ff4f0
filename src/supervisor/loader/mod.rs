//! The supervisor's side of loading on demand: it starts and stops each model's workers when the gateway asks.
//!
//! A model is unloaded by ending its processes, so all its memory comes back, the GPU driver's context included.

mod fit;
mod offer;
mod service;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::SystemTime,
};

use anyhow::{Result, anyhow};
use futures_util::future::join_all;
use spillway_hub::{Model, lookup};
use spillway_proto::{ExpectedWorkers, LoadReply, Offer, SecureChannel, SupervisedWorker, Task};
use spillway_telemetry::Role;
use spillway_worker::{Config, HostMemory, ModelSource};
use tokio::{sync::watch, task::spawn_blocking};

pub use self::offer::Catalog;
use self::{fit::Footprint, offer::Source};
use super::{Supervisor, Timeouts, local_cluster::worker_specs, workers::WorkerLauncher};
use crate::{args, common::credentials, common::model};

pub struct Loader {
    catalog: Mutex<Catalog>,
    pub offer: watch::Sender<Offer>,
    expected: watch::Sender<Option<ExpectedWorkers>>,
    /// Held for the whole of a load or an unload.
    loaded: tokio::sync::Mutex<Loaded>,
    /// When the last look at the library began.
    scanned: tokio::sync::Mutex<Option<std::time::Instant>>,
    cluster: LocalCluster,
    max_loaded: usize,
}

/// What a worker needs to join.
pub struct LocalCluster {
    pub scheduler: String,
    pub channel: SecureChannel,
    pub token: String,
    pub timeouts: Timeouts,
}

#[derive(Default)]
struct Loaded {
    models: BTreeMap<String, (Supervisor, Footprint)>,
    /// The host memory that was free when no model was loaded.
    host_budget: Option<u64>,
    is_stopping: bool,
}

impl Loader {
    pub fn new(catalog: Catalog, cluster: LocalCluster, args: &args::Serve) -> Arc<Self> {
        let offer = Offer {
            version: 1,
            models: catalog.describe(&[]),
            on_demand: !catalog.is_single(),
            preloads: catalog.has_named(),
            starting: catalog.has_named(),
            max_waiting: args.queue.max_queued_requests,
        };
        Arc::new(Self {
            catalog: catalog.into(),
            offer: watch::Sender::new(offer),
            expected: watch::Sender::default(),
            loaded: Default::default(),
            scanned: Default::default(),
            cluster,
            max_loaded: args.offer.max_loaded_models as usize,
        })
    }

    /// Downloads the default model if need be, and loads it.
    pub async fn start(self: &Arc<Self>) -> Result<()> {
        let Some(source) = self.named().into_iter().next() else { return Ok(()) };
        let model = self.download(&source).await?;
        let mut loaded = self.loaded.lock().await;
        // Requests may have loaded others during its download.
        if loaded.models.is_empty() {
            let footprint = Footprint::of(&source.settings, &model.path);
            self.spawn(&mut loaded, &source, model, footprint)?;
        }
        self.edit_offer(|offer| offer.starting = false);
        Ok(())
    }

    /// Downloads and checks the other named models, so that a mistake shows at the start and a switch is quick.
    pub async fn prepare_others(&self) {
        join_all(self.named().into_iter().skip(1).map(|source| self.prepare(source))).await;
    }

    /// Finds or downloads a named model.
    async fn download(&self, source: &Source) -> Result<Model> {
        let flags = &source.settings.args.model;
        let found = if self.offer.borrow().on_demand {
            let reporter = spillway_hub::StatusReporter::default();
            let statuses = reporter.subscribe();
            tokio::select! {
                found = spillway_hub::find(flags.model.as_ref(), model::check, Some(reporter)) => found,
                never = self.show_download(&source.name, statuses) => match never {},
            }
        } else {
            let specs = &source.settings.args;
            let waiting = super::local_cluster::placeholders(&specs.device, &specs.split, &self.cluster.channel)?;
            model::find(flags, waiting).await
        };
        self.settle(&source.name, found.as_ref().ok().map(|model| model.path.clone()));
        self.set_problem(&source.name, found.as_ref().err().map_or(String::new(), |error| format!("{error:#}")));
        Ok(Model { name: source.name.clone(), ..found? })
    }

    async fn prepare(&self, source: Source) {
        let checked = async {
            self.download(&source).await?;
            self.check(&source.name).await
        };
        if let Err(error) = checked.await {
            tracing::error!("{} cannot be served: {error:#}", source.name);
        }
    }

    /// Finds a model on disk and reads its headers, so that nothing is evicted for one that cannot run.
    async fn check(&self, name: &str) -> Result<(Source, Model)> {
        let source = self.source(name)?;
        let (given, is_checked) = (source.path.clone(), source.is_checked);
        let found = spawn_blocking(move || {
            let Model { path, .. } = lookup::on_disk(given.as_os_str())?;
            if spillway_encoder::task_of(&path) != Task::Generate {
                spillway_encoder::Settings::read(&path)?;
            } else if !is_checked {
                ModelSource::read(&Config { model: path.clone(), ..Config::default() })?;
            }
            anyhow::Ok(path)
        });
        let found = found.await?;
        self.set_checked(name, found.is_ok());
        self.set_problem(name, found.as_ref().err().map_or(String::new(), |error| format!("{error:#}")));
        Ok((source, Model { path: found?, name: name.into() }))
    }

    async fn load(self: Arc<Self>, name: String) -> LoadReply {
        let (in_the_way, refusal) = match self.try_load(&name).await {
            Ok(in_the_way) => (in_the_way, String::new()),
            Err(error) => (Vec::new(), format!("{error:#}")),
        };
        LoadReply { offer: Some(self.offer.borrow().clone()), in_the_way, refusal }
    }

    /// Returns the models that are in its way, or none if its workers have been started.
    async fn try_load(self: &Arc<Self>, name: &str) -> Result<Vec<String>> {
        let (source, model) = self.check(name).await?;
        let mut loaded = self.loaded.lock().await;
        if loaded.is_stopping {
            return Err(anyhow!("the server is shutting down"));
        }
        if loaded.models.contains_key(name) {
            return Ok(Vec::new());
        }
        let footprint = Footprint::of(&source.settings, &model.path);
        let in_the_way = self.in_the_way(&mut loaded, &footprint, &model.path).await;
        if in_the_way.is_empty() {
            tracing::info!("loading {name}");
            self.spawn(&mut loaded, &source, model, footprint)?;
        }
        Ok(in_the_way)
    }

    fn spawn(self: &Arc<Self>, loaded: &mut Loaded, source: &Source, model: Model, footprint: Footprint) -> Result<()> {
        if loaded.models.is_empty() {
            loaded.host_budget = HostMemory::read().free;
        }
        let args::ModelSettings { args, environment } = &*source.settings;
        let mut specs = worker_specs(source.first_worker, &args.device, &args.split)?;
        let is_encoder = footprint.is_encoder;
        specs.truncate(if is_encoder { 1 } else { usize::MAX });
        let mut workers = Vec::new();
        for spec in &specs {
            let address = spec.listener.local_addr()?.to_string();
            workers.push(SupervisedWorker { id: spec.id.clone(), address, ..Default::default() });
        }
        let environment = credentials::with_token(environment.clone(), &self.cluster.token);
        let mut supervisor = Supervisor::with_credentials(environment, self.cluster.timeouts)?;
        let loader = Arc::downgrade(self);
        supervisor.on_death = Some(Arc::new(move |id, how| loader.upgrade().map_or((), |it| it.note_death(id, how))));
        let expected = Vec::from_iter(specs.iter().filter(|_| !is_encoder).map(|spec| spec.id.clone()));
        if let Some(spec) = specs.pop_if(|_| is_encoder) {
            let flags = [("encoder", "".into()), ("model", model.path.into())];
            supervisor.start(&spec.id, Role::Worker, &flags, spec.listener)?;
        } else {
            let launcher = WorkerLauncher { specs, split: &args.split, engine: &args.engine, has_neighbours: false };
            let more = [("advertise-host", args::LOOPBACK.into())];
            launcher.spawn(&model, &self.cluster.scheduler, &mut supervisor, &more)?;
        }
        loaded.models.insert(source.name.clone(), (supervisor, footprint));
        self.edit_model(&source.name, |model| model.workers = workers);
        self.expect(|ids| ids.extend(expected));
        Ok(())
    }

    async fn unload(self: Arc<Self>, name: String) -> Offer {
        let mut loaded = self.loaded.lock().await;
        if let Some((supervisor, _)) = loaded.models.remove(&name) {
            self.edit_offer(|offer| offer.on_demand = true);
            let model = self.offer.borrow().find(Some(&name)).cloned().unwrap_or_default();
            self.expect(|ids| ids.retain(|id| !model.has_worker(id)));
            supervisor.stop().await;
            self.edit_model(&name, |model| model.workers.clear());
            tracing::info!("unloaded {name}");
        }
        self.offer.borrow().clone()
    }

    /// Hands every worker over, to be stopped with the other roles. Nothing is loaded afterwards.
    pub async fn hand_over(&self, to: &mut Supervisor) {
        let mut loaded = self.loaded.lock().await;
        loaded.is_stopping = true;
        std::mem::take(&mut loaded.models).into_values().for_each(|(supervisor, _)| to.adopt(supervisor));
    }

    fn expect(&self, edit: impl FnOnce(&mut Vec<String>)) {
        self.expected.send_modify(|expected| edit(&mut expected.get_or_insert_default().ids));
    }

    fn note_death(&self, id: &str, how: &str) {
        self.edit_offer(|offer| {
            for worker in offer.models.iter_mut().flat_map(|model| &mut model.workers).filter(|worker| worker.id == id)
            {
                worker.restarts = worker.restarts.saturating_add(1);
                worker.last_failure = how.into();
                worker.last_failure_at = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
            }
        });
    }
}
