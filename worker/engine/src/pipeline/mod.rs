//! Pipeline parallelism: a worker that is one stage, and runs only some of the model's layers.
//!
//! The first stage has the requests and the engine, to which all stages together are one back end. The others run the
//! steps that come round the ring, with the same page ids and state slots.

mod backend;
mod codec;
mod fingerprint;
mod first;
mod later;
mod ring;
mod shard;
pub(crate) mod split;

use spillway_ir::{Error, Result};
use spillway_proto::{ConfigMismatch, LayerRange, LayerSplit, StageInfo};
use tokio::sync::mpsc::Receiver;

use self::later::Reporter;
pub use self::ring::{Address, Addresses, Neighbours, Service};
use self::ring::{Ring, RingError};
use self::shard::Shard;
use crate::memory::host::HostMemory;
use crate::serve::{HealthTracker, Session};
use crate::startup::retry::{Backoff, Failure};
use crate::startup::{MemoryShares, OpenedModel};
use crate::status::Status;
use crate::weights::FileStamps;
use crate::{Config, StageConfig, memory};

/// Why a ring's work has ended.
enum Halt {
    RingError(RingError),
    /// A step failed on this stage's own device.
    Failed(Error),
    /// This stage has to start again.
    Fatal(Failure),
}

impl From<RingError> for Halt {
    fn from(loss: RingError) -> Self {
        Self::RingError(loss)
    }
}

impl From<Failure> for Halt {
    fn from(failure: Failure) -> Self {
        Self::Fatal(failure)
    }
}

fn cannot_serve(stage: &StageConfig, error: &Error) -> RingError {
    RingError::new(format!("stage {} cannot serve: {error}", stage.index + 1))
}

/// Takes part in one ring after another, until the worker stops or is unavailable for good.
pub fn serve(
    config: &Config,
    stage: &StageConfig,
    status: &Status,
    mut neighbours: Neighbours,
    mut sessions: Receiver<Session>,
) -> Result<()> {
    if config.takes_requests() {
        let lead =
            |worker: StageWorker<'_>, neighbours: &mut Neighbours| first::serve(worker, neighbours, &mut sessions);
        return with_retries(config, stage, status, &mut neighbours, lead);
    }
    let reporter = Reporter::start(neighbours.runtime(), sessions);
    let follow = |worker: StageWorker<'_>, neighbours: &mut Neighbours| later::serve(worker, neighbours, &reporter);
    with_retries(config, stage, status, &mut neighbours, follow)
}

fn with_retries(
    config: &Config,
    stage: &StageConfig,
    status: &Status,
    neighbours: &mut Neighbours,
    mut serve: impl FnMut(StageWorker<'_>, &mut Neighbours) -> std::result::Result<(), Failure>,
) -> Result<()> {
    let mut backoff = Backoff::default();
    loop {
        let opened = StageWorker::open(config, stage, status).map_err(Failure::from);
        let Err(failure) = opened.and_then(|worker| serve(worker, neighbours)) else { return Ok(()) };
        let why = cannot_serve(stage, &failure.error);
        let is_running = || {
            neighbours.refuse_calls(&why);
            !neighbours.is_stopping()
        };
        if !backoff.wait(failure, status, is_running) {
            return Ok(());
        }
    }
}

/// What a stage keeps from one ring to the next.
struct StageWorker<'a> {
    config: &'a Config,
    stage: &'a StageConfig,
    status: &'a Status,
    health: HealthTracker<'a>,
    /// With no layers loaded.
    info: StageInfo,
    /// The bytes of each layer's weights.
    sizes: Vec<u64>,
    /// The files that `info` is for.
    snapshot: FileStamps,
    /// Until it first loads.
    opened_model: Option<OpenedModel>,
    shard: Option<Shard>,
}

impl<'a> StageWorker<'a> {
    fn open(config: &'a Config, stage: &'a StageConfig, status: &'a Status) -> Result<Self> {
        let opened_model = OpenedModel::new(config, status)?;
        let OpenedModel { opened, source, files, .. } = &opened_model;
        let (device, layers) = (opened.device.info(), source.model.layers());
        split::check(layers, stage.count, &stage.layer_split)?;
        let info = StageInfo {
            worker: config.id.clone(),
            config_fingerprint: fingerprint::config_fingerprint(config, stage, &opened_model, status)?,
            host: gethostname::gethostname().to_string_lossy().into(),
            memory: memory::budget(&config.memory, device.memory, HostMemory::read().free).unwrap_or(0),
            device: device.id,
            ..Default::default()
        };
        let sizes = split::sizes(source)?;
        split::check_starts(&sizes, stage.count, &stage.layer_split)?;
        Ok(Self {
            config,
            stage,
            status,
            health: HealthTracker::new(status),
            info,
            sizes,
            snapshot: files.snapshot(),
            opened_model: Some(opened_model),
            shard: None,
        })
    }

    fn info(&self) -> StageInfo {
        let layers = self.shard.as_ref().map_or(0..0, |shard| shard.layers.clone());
        StageInfo { first_layer: layers.start as u32, end_layer: layers.end as u32, ..self.info.clone() }
    }

    /// Loads its layers, unless it has that already.
    fn load(&mut self, split: &LayerSplit) -> std::result::Result<(&mut Shard, &mut HealthTracker<'a>), Halt> {
        let sound = |it: &&LayerRange| it.first_layer < it.end_layer && it.end_layer as usize <= self.sizes.len();
        let layer_range = split.layer_ranges.get(self.stage.index).filter(sound).ok_or_else(Ring::out_of_turn)?;
        let &LayerRange { first_layer, end_layer, device_share: device, host_share: host } = layer_range;
        let layers = first_layer as usize..end_layer as usize;
        let kept = self.shard.take().filter(|shard| shard.layers == layers);
        let shard = kept.map(Ok).unwrap_or_else(|| {
            if !self.status.is_retrying() {
                tracing::info!("stage {} runs layers {first_layer} to {}", self.stage.index + 1, end_layer - 1);
            }
            self.status.edit(|status| {
                status.stage.iter_mut().for_each(|it| (it.first_layer, it.end_layer) = (first_layer, end_layer));
            });
            let mut opened_model = self.opened_model.take().map_or_else(|| self.reopen(), Ok)?;
            opened_model.source.keep(layers.clone(), self.config)?;
            let (setup, backend) = opened_model.load(self.config, self.status, MemoryShares { device, host })?;
            self.health.degrade(&setup.degraded);
            Ok(Shard::new(setup, backend, layers))
        });
        Ok((self.shard.insert(shard.map_err(Halt::Fatal)?), &mut self.health))
    }

    /// Reads the checkpoint again, for other layers. The group has agreed on what was there before.
    fn reopen(&self) -> std::result::Result<OpenedModel, Failure> {
        let opened_model = OpenedModel::new(self.config, self.status)?;
        if fingerprint::config_fingerprint(self.config, self.stage, &opened_model, self.status)?
            != self.info.config_fingerprint
        {
            let reason = format!("{}: the checkpoint was replaced", self.config.model.display());
            return Err(Failure::reload(Error::unavailable(reason, "wait for the stage to load it"), self.status));
        }
        Ok(opened_model)
    }

    /// Says how the stages differ, until the ring breaks or this stage's checkpoint is found replaced. The new one may
    /// be what the others have.
    fn report_mismatch(&self, mismatch: ConfigMismatch, ring: &Ring) -> Halt {
        self.status.differs(mismatch);
        match ring.idle_waiter().wait(self.snapshot.replacement()) {
            Ok(error) => Failure::reload(error, self.status).into(),
            Err(loss) => loss.into(),
        }
    }

    /// Why the ring is gone, as the other stages should hear it.
    fn explain(&self, halt: &Halt) -> RingError {
        let number = self.stage.index + 1;
        match halt {
            Halt::RingError(loss) if *loss == RingError::stopping() => {
                RingError::new(format!("stage {number} is stopping"))
            }
            Halt::RingError(loss) => loss.clone(),
            Halt::Failed(error) => RingError::new(format!("a step failed at stage {number}: {error}")),
            Halt::Fatal(failure) => cannot_serve(self.stage, &failure.error),
        }
    }

    /// Gets ready for the next ring.
    fn recover(&mut self, halt: Halt) -> std::result::Result<(), Failure> {
        if let Some(shard) = &self.shard {
            shard.setup.mapped.verify().map_err(|error| Failure::reload(error, self.status))?;
        }
        match halt {
            Halt::RingError(_) => Ok(()),
            Halt::Fatal(failure) => Err(failure),
            Halt::Failed(error) => {
                self.health.fail(&error)?;
                let Some(Shard { backend, setup, layers, .. }) = self.shard.take() else { return Err(error.into()) };
                let backend = self.health.reload(&setup, backend, &error)?;
                self.shard = Some(Shard::new(setup, backend, layers));
                Ok(())
            }
        }
    }
}
