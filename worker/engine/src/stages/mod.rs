//! A worker that is one stage of a pipeline, and runs only some of the model's layers.
//!
//! The first stage has the requests and the engine, to which all stages together are one back end. The others run the
//! steps that come round the ring, with the same page ids and state slots.

mod codec;
mod first;
mod later;
mod part;
mod pipeline;
mod ring;
pub(crate) mod split;
mod terms;

use spillway_ir::{Error, Result};
use spillway_proto::{Discord, Offer, Portion, Split};
use tokio::sync::mpsc::Receiver;

use self::later::Reporter;
use self::part::Part;
pub use self::ring::{Address, Addresses, Neighbours, Service};
use self::ring::{Lost, Ring};
use crate::plan::host::HostMemory;
use crate::retry::{Backoff, Failure};
use crate::serve::{Session, Vitals};
use crate::startup::{Opening, Shares};
use crate::status::Status;
use crate::weights::Snapshot;
use crate::{Config, StageConfig, plan};

/// Why a ring's work has ended.
enum Halt {
    Lost(Lost),
    /// A step failed on this stage's own device.
    Failed(Error),
    /// This stage has to start again.
    Fatal(Failure),
}

impl From<Lost> for Halt {
    fn from(loss: Lost) -> Self {
        Self::Lost(loss)
    }
}

impl From<Failure> for Halt {
    fn from(failure: Failure) -> Self {
        Self::Fatal(failure)
    }
}

fn cannot_serve(stage: &StageConfig, error: &Error) -> Lost {
    Lost::new(format!("stage {} cannot serve: {error}", stage.index + 1))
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
        let lead = |member: Member<'_>, neighbours: &mut Neighbours| first::serve(member, neighbours, &mut sessions);
        return with_retries(config, stage, status, &mut neighbours, lead);
    }
    let reporter = Reporter::start(neighbours.runtime(), sessions);
    let follow = |member: Member<'_>, neighbours: &mut Neighbours| later::serve(member, neighbours, &reporter);
    with_retries(config, stage, status, &mut neighbours, follow)
}

fn with_retries(
    config: &Config,
    stage: &StageConfig,
    status: &Status,
    neighbours: &mut Neighbours,
    mut serve: impl FnMut(Member<'_>, &mut Neighbours) -> std::result::Result<(), Failure>,
) -> Result<()> {
    let mut backoff = Backoff::default();
    loop {
        let opened = Member::open(config, stage, status).map_err(Failure::from);
        let Err(failure) = opened.and_then(|member| serve(member, neighbours)) else { return Ok(()) };
        let why = cannot_serve(stage, &failure.error);
        let is_running = || {
            neighbours.refuse_calls(&why);
            !neighbours.is_stopping()
        };
        if !backoff.wait(failure, status, is_running)? {
            return Ok(());
        }
    }
}

/// What a stage keeps from one ring to the next.
struct Member<'a> {
    config: &'a Config,
    stage: &'a StageConfig,
    status: &'a Status,
    vitals: Vitals<'a>,
    /// With no layers loaded.
    offer: Offer,
    /// The bytes of each layer's weights.
    sizes: Vec<u64>,
    /// The files that the offer is for.
    snapshot: Snapshot,
    /// Until it first loads.
    opening: Option<Opening>,
    part: Option<Part>,
}

impl<'a> Member<'a> {
    fn open(config: &'a Config, stage: &'a StageConfig, status: &'a Status) -> Result<Self> {
        let opening = Opening::new(config, status)?;
        let Opening { opened, source, files, .. } = &opening;
        let (device, layers) = (opened.device.info(), source.model.layers());
        split::check(layers, stage.count, &stage.layer_split)?;
        let offer = Offer {
            worker: config.id.clone(),
            terms: terms::terms(config, stage, &opening, status)?,
            host: gethostname::gethostname().to_string_lossy().into(),
            memory: plan::budget(&config.memory, device.memory, HostMemory::read().free).unwrap_or(0),
            device: device.id,
            ..Default::default()
        };
        let sizes = split::sizes(source)?;
        Ok(Self {
            config,
            stage,
            status,
            vitals: Vitals::new(status),
            offer,
            sizes,
            snapshot: files.snapshot(),
            opening: Some(opening),
            part: None,
        })
    }

    fn offer(&self) -> Offer {
        let layers = self.part.as_ref().map_or(0..0, |part| part.layers.clone());
        Offer { first_layer: layers.start as u32, end_layer: layers.end as u32, ..self.offer.clone() }
    }

    /// Loads its portion, unless it has that already.
    fn load(&mut self, split: &Split) -> std::result::Result<(&mut Part, &mut Vitals<'a>), Halt> {
        let sound = |it: &&Portion| it.first_layer < it.end_layer && it.end_layer as usize <= self.sizes.len();
        let portion = split.portions.get(self.stage.index).filter(sound).ok_or_else(Ring::out_of_turn)?;
        let &Portion { first_layer, end_layer, device_share: device, host_share: host } = portion;
        let layers = first_layer as usize..end_layer as usize;
        let kept = self.part.take().filter(|part| part.layers == layers);
        let part = kept.map(Ok).unwrap_or_else(|| {
            if !self.status.is_retrying() {
                tracing::info!("stage {} runs layers {first_layer} to {}", self.stage.index + 1, end_layer - 1);
            }
            self.status.edit(|status| {
                status.stage.iter_mut().for_each(|it| (it.first_layer, it.end_layer) = (first_layer, end_layer));
            });
            let mut opening = self.opening.take().map_or_else(|| self.reopen(), Ok)?;
            opening.source.keep(layers.clone(), self.config)?;
            let (setup, backend) = opening.load(self.config, self.status, Shares { device, host })?;
            self.vitals.degrade(&setup.degraded);
            Ok(Part::new(setup, backend, layers))
        });
        Ok((self.part.insert(part.map_err(Halt::Fatal)?), &mut self.vitals))
    }

    /// Reads the checkpoint again, for other layers. The group has agreed on what was there before.
    fn reopen(&self) -> std::result::Result<Opening, Failure> {
        let opening = Opening::new(self.config, self.status)?;
        if terms::terms(self.config, self.stage, &opening, self.status)? != self.offer.terms {
            let reason = format!("{}: the checkpoint was replaced", self.config.model.display());
            return Err(Failure::reload(Error::unavailable(reason, "wait for the stage to load it"), self.status));
        }
        Ok(opening)
    }

    /// Says how the stages differ, until the ring breaks or this stage's checkpoint is found replaced. The new one may
    /// be what the others have.
    fn differ(&self, discord: Discord, ring: &Ring) -> Halt {
        self.status.differs(discord);
        match ring.idler().wait(self.snapshot.replacement()) {
            Ok(error) => Failure::reload(error, self.status).into(),
            Err(loss) => loss.into(),
        }
    }

    /// Why the ring is gone, as the other stages should hear it.
    fn explain(&self, halt: &Halt) -> Lost {
        let number = self.stage.index + 1;
        match halt {
            Halt::Lost(loss) if *loss == Lost::stopping() => Lost::new(format!("stage {number} is stopping")),
            Halt::Lost(loss) => loss.clone(),
            Halt::Failed(error) => Lost::new(format!("a step failed at stage {number}: {error}")),
            Halt::Fatal(failure) => cannot_serve(self.stage, &failure.error),
        }
    }

    /// Gets ready for the next ring.
    fn recover(&mut self, halt: Halt) -> std::result::Result<(), Failure> {
        if let Some(part) = &self.part {
            part.setup.mapped.verify().map_err(|error| Failure::reload(error, self.status))?;
        }
        match halt {
            Halt::Lost(_) => Ok(()),
            Halt::Fatal(failure) => Err(failure),
            Halt::Failed(error) => {
                self.vitals.fail(&error)?;
                let Some(Part { backend, setup, layers, .. }) = self.part.take() else { return Err(error.into()) };
                let backend = self.vitals.reload(&setup, backend, &error)?;
                self.part = Some(Part::new(setup, backend, layers));
                Ok(())
            }
        }
    }
}
