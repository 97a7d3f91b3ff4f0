//! The gateway's link to the scheduler, and all else that its requests share.

mod encoding;
mod generation;
mod pin;
mod switching;
mod tracker;
mod view;

use std::sync::Arc;
use std::time::Duration;

use spillway_proto::scheduler_client::SchedulerClient;
use spillway_proto::{
    GetMetadataRequest, MAX_MESSAGE_BYTES, MetadataAssembler, MetadataParts, ModelMetadata, ModelOverrides,
    SecureChannel, WatchClusterRequest,
};
use spillway_telemetry::metric;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tonic::Status;

use self::encoding::Encoders;
pub use self::encoding::wrong_task;
pub use self::generation::{Generation, Outcome, Step};
pub use self::switching::{Admission, Lease, ModelReport, Waiting};
use self::switching::{Switcher, apply_overrides};
use self::tracker::Metrics;
pub use self::tracker::{Arrival, RequestTracker, Tenant};
use self::view::LoadedModel;
pub use self::view::{Entry, HealthStatus, ListedModel, ServedModel, View};
use crate::chat::Model;
use crate::config::Config;
use crate::offload::offload;
use crate::tokenizer::round_trip;

const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// For this long, a scheduler that has never answered is taken to be starting.
const START_TIMEOUT: Duration = Duration::from_secs(30);

/// For this long after the gateway starts, requests wait for its first state from the scheduler. A balancer that does
/// not probe sends them as soon as the port is open.
const FIRST_STATE_TIMEOUT: Duration = Duration::from_secs(2);

/// How long a request whose metadata was replaced waits for the gateway to load the new one.
const NEW_METADATA_TIMEOUT: Duration = Duration::from_secs(10);

/// How far the gateway has come in stopping.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub enum Phase {
    #[default]
    Serving,
    /// Readiness fails, and each reply closes its connection. New requests are still served.
    Draining,
    /// No further request is read.
    NotReading,
    /// Requests that still run must say that they are cut short.
    Closing,
}

pub struct Cluster {
    pub config: Config,
    pub metrics: Metrics,
    pub phase: watch::Sender<Phase>,
    client: SchedulerClient<SecureChannel>,
    encoders: Encoders,
    switcher: Option<Switcher>,
    view: watch::Sender<View>,
    started: Instant,
}

impl Cluster {
    pub fn new(config: Config) -> Result<Self, tonic::transport::Error> {
        let client = SchedulerClient::new(config.security.channel(&config.scheduler)?);
        let client = client.max_decoding_message_size(MAX_MESSAGE_BYTES);
        let (view, phase) = (watch::Sender::new(View::new(&config)), Default::default());
        let loader = config.loader.as_ref().map(|address| config.security.channel(address)).transpose()?;
        let switcher = loader.map(Switcher::new);
        Ok(Self {
            metrics: Metrics::new(),
            config,
            phase,
            client,
            encoders: Encoders::default(),
            switcher,
            view,
            started: Instant::now(),
        })
    }

    pub fn client(&self) -> SchedulerClient<SecureChannel> {
        self.client.clone()
    }

    pub fn view(&self) -> watch::Ref<'_, View> {
        self.view.borrow()
    }

    pub fn is_draining(&self) -> bool {
        *self.phase.borrow() >= Phase::Draining
    }

    pub async fn await_phase(&self, wanted: Phase) {
        drop(self.phase.subscribe().wait_for(|phase| *phase >= wanted).await);
    }

    pub async fn await_scheduler(&self) {
        drop(self.view.subscribe().wait_for(|view| view.state.is_some()).await);
    }

    /// Waits while the metadata of this model is being loaded, which takes about a second when a model is replaced.
    pub async fn await_metadata(&self, name: Option<&str>) {
        drop(timeout_at(self.started + FIRST_STATE_TIMEOUT, self.await_scheduler()).await);
        let mut view = self.view.subscribe();
        drop(timeout(self.config.resubmit_deadline, view.wait_for(|view| !view.expects_metadata(name))).await);
    }

    /// The digest of the metadata that has replaced `digest` under the scheduler's `name`, if only their weights differ.
    pub async fn await_new_weights(&self, name: &str, digest: &str) -> Option<String> {
        let mut view = self.view.subscribe();
        let loaded = view.wait_for(|view| view.successor(name, digest).is_some());
        let view = timeout(NEW_METADATA_TIMEOUT, loaded).await.ok()?.ok()?;
        view.successor(name, digest).filter(|successor| view.differ_only_in_weights(digest, successor)).map(Into::into)
    }

    /// Keeps the view current, through any number of schedulers.
    pub async fn follow(self: &Arc<Self>) -> ! {
        loop {
            let outcome = self.follow_one().await;
            self.view.send_modify(|view| {
                let lost = view.lose_scheduler(self.config.resubmit_deadline);
                if let Some(refusal) = outcome.as_ref().err().and_then(spillway_proto::refusal) {
                    let refused = Some((refusal.reason(), refusal.remedy()));
                    if std::mem::replace(&mut view.refused, refused) != view.refused {
                        tracing::error!("{refusal}");
                    }
                }
                if lost {
                    tokio::spawn(self.clone().report_loss(outcome.err()));
                }
                view.overdue |= lost || self.started.elapsed() > START_TIMEOUT;
            });
            sleep(RETRY_PAUSE).await;
        }
    }

    /// A scheduler that is lost just before the gateway stops is not worth a warning.
    async fn report_loss(self: Arc<Self>, error: Option<Status>) {
        if timeout(spillway_proto::STOP_SPREAD, self.await_phase(Phase::Draining)).await.is_err() {
            tracing::warn!(error = error.as_ref().map(Status::message), "lost the scheduler");
        }
    }

    async fn follow_one(&self) -> Result<(), Status> {
        let mut call = tonic::Request::new(WatchClusterRequest {});
        self.view().model_order.clone().write(call.metadata_mut());
        let mut states = self.client().watch_cluster(call).await?.into_inner();
        while let Some(state) = states.message().await? {
            self.view.send_modify(|view| view.adopt(state));
            let missing = self.view().missing_metadata();
            for (digest, name) in missing {
                let metadata = match self.fetch_metadata(&digest).await {
                    // The metadata was replaced meanwhile, so a newer state is on its way.
                    Err(status) if status.code() == tonic::Code::NotFound => continue,
                    fetched => fetched?,
                };
                let parts = MetadataParts::of(&metadata);
                let metadata = self.load_metadata(ModelMetadata { name, ..metadata }, digest.clone()).await;
                self.view.send_modify(|view| view.add_metadata(digest, parts, metadata));
            }
        }
        Ok(())
    }

    async fn fetch_metadata(&self, digest: &str) -> Result<ModelMetadata, Status> {
        let mut chunks = self.client().get_model_card(GetMetadataRequest { digest: digest.into() }).await?.into_inner();
        let mut assembler = MetadataAssembler::default();
        while let Some(chunk) = chunks.message().await? {
            if let Some(metadata) = assembler.push(&chunk).map_err(|error| Status::data_loss(error.to_string()))? {
                return Ok(metadata);
            }
        }
        Err(Status::data_loss("the model card was cut short"))
    }

    async fn load_metadata(&self, mut metadata: ModelMetadata, digest: String) -> LoadedModel {
        if self.switcher.is_some() {
            drop(self.view.subscribe().wait_for(|view| view.offer.is_some()).await);
        }
        let own = self.view().offer.as_ref().and_then(|offer| offer.find(Some(&metadata.name))?.overrides.clone());
        let overrides = own.unwrap_or(ModelOverrides { greedy: self.config.greedy_by_default, ..Default::default() });
        let (label, mut parsers) = (metric::model(&metadata.name), self.config.parsers);
        apply_overrides(overrides, &mut metadata, &mut parsers);
        let load = move || {
            let model = Model::new(metadata, digest, parsers)?;
            let chat = model.template.as_ref().err().map(|error| format!("chat requests will be refused: {error}"));
            let warnings = round_trip(&model.vocabulary).into_iter().chain(chat).collect();
            Ok((Arc::new(model), warnings))
        };
        let metadata: LoadedModel = offload(true, load).await.unwrap_or_else(|error| Err(error.to_string()));
        match &metadata {
            Ok((_, warnings)) => warnings.iter().for_each(|warning| tracing::warn!(model = label, "{warning}")),
            Err(error) => tracing::error!(model = label, "{error}"),
        }
        metadata
    }
}
