//! What the gateway knows of the scheduler, its workers and their model.

use std::sync::Arc;
use std::time::Duration;

use spillway_proto::scheduler_client::SchedulerClient;
use spillway_proto::{
    CardAssembler, ClusterState, GetModelCardRequest, Health, MAX_MESSAGE_BYTES, ModelCard, SecureChannel,
    WatchClusterRequest,
};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tonic::Status;

use crate::Config;
use crate::error::{ApiError, Result};
use crate::model::Model;
use crate::offload::offload;

pub const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// For this long, a scheduler that has never answered is taken to be starting.
const START_PATIENCE: Duration = Duration::from_secs(30);

pub const SCHEDULER_REMEDY: &str = "check that the scheduler is running at the address that the gateway was given";

#[derive(Default)]
pub struct View {
    /// Absent while the scheduler cannot be reached.
    pub state: Option<ClusterState>,
    /// The scheduler is not merely yet to start.
    overdue: bool,
    /// The reason and remedy, from when the scheduler refuses this gateway's credentials until it takes them.
    refused: Option<(String, &'static str)>,
    /// The digest of the last card fetched, and what came of it. It outlives a lost scheduler.
    card: Option<(String, Result<Arc<Model>, String>)>,
    /// The last usable context that a scheduler gave.
    context: u32,
}

/// The overall status. Reason and remedy are empty where there is none.
pub struct Verdict<'a> {
    pub health: Health,
    pub reason: &'a str,
    pub remedy: &'a str,
}

/// The model, with the longest prompt plus output that can be served.
pub struct Served {
    pub model: Arc<Model>,
    pub context: u32,
}

impl View {
    pub fn verdict(&self) -> Verdict<'_> {
        let (health, reason, remedy) = match &self.state {
            None if let Some((reason, remedy)) = &self.refused => (Health::Unavailable, &**reason, *remedy),
            None if self.overdue => (Health::Unavailable, "the scheduler cannot be reached", SCHEDULER_REMEDY),
            None => (Health::Loading, "the scheduler is starting", ""),
            Some(state) => match self.card(&state.card_digest) {
                Some(Err(error)) => (Health::Unavailable, &**error, "replace the model's tokenizer.json"),
                None if state.health().serves() => (Health::Loading, "the tokenizer is loading", ""),
                _ if state.health() == Health::Loading && state.reason.is_empty() => {
                    (Health::Loading, "the model is loading", "")
                }
                _ => (state.health(), &*state.reason, &*state.remedy),
            },
        };
        Verdict { health, reason, remedy }
    }

    /// The model, if a completion would succeed now.
    pub fn ready(&self) -> Result<Served> {
        if self.verdict().health.serves() { self.last_served() } else { Err(self.refusal()) }
    }

    /// The model, if it has been served at any time.
    pub fn last_served(&self) -> Result<Served> {
        match &self.card {
            Some((_, Ok(model))) if self.context > 0 => Ok(Served { model: model.clone(), context: self.context }),
            _ => Err(self.refusal()),
        }
    }

    fn refusal(&self) -> ApiError {
        let verdict = self.verdict();
        ApiError::unavailable(verdict.reason, verdict.remedy)
    }

    fn card(&self, wanted: &str) -> Option<&Result<Arc<Model>, String>> {
        self.card.as_ref().filter(|(digest, _)| digest == wanted).map(|(_, model)| model)
    }
}

pub struct Cluster {
    pub config: Config,
    client: SchedulerClient<SecureChannel>,
    view: watch::Sender<View>,
    /// Set when the gateway is about to exit, so that requests still running can say so.
    pub closing: watch::Sender<bool>,
}

impl Cluster {
    pub fn new(config: Config) -> Result<Self, tonic::transport::Error> {
        let client = SchedulerClient::new(config.security.channel(&config.scheduler)?);
        let (view, closing) = Default::default();
        Ok(Self { config, client: client.max_decoding_message_size(MAX_MESSAGE_BYTES), view, closing })
    }

    pub fn client(&self) -> SchedulerClient<SecureChannel> {
        self.client.clone()
    }

    pub fn view(&self) -> watch::Ref<'_, View> {
        self.view.borrow()
    }

    /// Keeps the view current, through any number of schedulers. One that is lost just before `shutdown` is no news.
    pub async fn follow(&self, shutdown: impl Future<Output = ()> + Clone + Send + 'static) -> ! {
        let started = Instant::now();
        loop {
            let outcome = self.follow_one().await;
            self.view.send_modify(|view| {
                let lost = view.state.take().is_some();
                if let Some(refusal) = outcome.as_ref().err().and_then(spillway_proto::refusal) {
                    let refused = Some((refusal.reason(), refusal.remedy()));
                    if std::mem::replace(&mut view.refused, refused) != view.refused {
                        tracing::error!("{refusal}");
                    }
                }
                if lost {
                    let stopping = tokio::time::timeout(spillway_proto::STOP_SPREAD, shutdown.clone());
                    tokio::spawn(async move {
                        if stopping.await.is_err() {
                            tracing::warn!(error = outcome.as_ref().err().map(Status::message), "lost the scheduler");
                        }
                    });
                }
                view.overdue |= lost || started.elapsed() > START_PATIENCE;
            });
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn follow_one(&self) -> Result<(), Status> {
        let mut states = self.client().watch_cluster(WatchClusterRequest {}).await?.into_inner();
        while let Some(state) = states.message().await? {
            let digest = state.card_digest.clone();
            self.view.send_modify(|view| {
                if state.max_model_len > 0 {
                    view.context = state.max_model_len;
                }
                (view.state, view.refused) = (Some(state), None);
            });
            if digest.is_empty() || self.view().card(&digest).is_some() {
                continue;
            }
            match self.fetch_card(&digest).await {
                Ok(card) => self.load_card(card, digest).await,
                // The card was replaced meanwhile, so a newer state is on its way.
                Err(status) if status.code() == tonic::Code::NotFound => {}
                Err(status) => return Err(status),
            }
        }
        Ok(())
    }

    async fn fetch_card(&self, digest: &str) -> Result<ModelCard, Status> {
        let mut chunks =
            self.client().get_model_card(GetModelCardRequest { digest: digest.into() }).await?.into_inner();
        let mut assembler = CardAssembler::default();
        while let Some(chunk) = chunks.message().await? {
            if let Some(card) = assembler.push(&chunk).map_err(|error| Status::data_loss(error.to_string()))? {
                return Ok(card);
            }
        }
        Err(Status::data_loss("the model card was cut short"))
    }

    async fn load_card(&self, mut card: ModelCard, digest: String) {
        if let Some(name) = &self.config.served_model_name {
            card.name.clone_from(name);
        }
        let key = digest.clone();
        let parsers = self.config.parsers;
        let model = offload(true, move || Model::new(card, digest, parsers).map(Arc::new)).await;
        let model = model.unwrap_or_else(|error| Err(error.to_string()));
        match model.as_deref() {
            Err(error) => tracing::error!("{error}"),
            Ok(Model { template: Err(error), .. }) => tracing::warn!("chat requests will be refused: {error}"),
            Ok(_) => {}
        }
        self.view.send_modify(|view| view.card = Some((key, model)));
    }
}
