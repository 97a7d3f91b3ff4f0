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

use spillway_backend::{Error, Result};
use spillway_proto::{Offer, Portion, Split};
use tokio::sync::mpsc::Receiver;

use self::later::Reporter;
use self::part::Part;
use self::ring::Lost;
pub use self::ring::{Address, Addresses, Neighbours, Service};
use crate::plan::host::HostMemory;
use crate::serve::{Session, Vitals};
use crate::startup::{Opening, Shares};
use crate::status::Status;
use crate::{Config, StageConfig, plan};

/// Why a ring's work has ended.
enum Halt {
    Lost(Lost),
    /// A step failed on this stage's own device.
    Failed(Error),
    /// This stage cannot serve at all.
    Fatal(Error),
}

impl From<Lost> for Halt {
    fn from(loss: Lost) -> Self {
        Self::Lost(loss)
    }
}

/// Takes part in one ring after another, until the worker stops or is unavailable for good.
pub fn serve(
    config: &Config,
    stage: &StageConfig,
    status: &Status,
    neighbours: Neighbours,
    sessions: Receiver<Session>,
) -> Result<()> {
    if config.takes_requests() {
        return first::serve(Member::open(config, stage, status)?, neighbours, sessions);
    }
    let reporter = Reporter::start(neighbours.runtime(), sessions);
    later::serve(Member::open(config, stage, status)?, neighbours, &reporter)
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
    /// Until it first loads.
    opening: Option<Opening>,
    part: Option<Part>,
}

impl<'a> Member<'a> {
    fn open(config: &'a Config, stage: &'a StageConfig, status: &'a Status) -> Result<Self> {
        let opening = Opening::new(config, status)?;
        let Opening { opened, source, card } = &opening;
        let (device, layers) = (opened.device.info(), source.model.layers());
        split::check(layers, stage.count, &stage.layer_split)?;
        let offer = Offer {
            worker: config.id.clone(),
            terms: terms::terms(config, stage, source, card)?,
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
        let portion = split.portions.get(self.stage.index).filter(sound).ok_or_else(ring::Ring::out_of_turn)?;
        let &Portion { first_layer, end_layer, device_share: device, host_share: host } = portion;
        let layers = first_layer as usize..end_layer as usize;
        let kept = self.part.take().filter(|part| part.layers == layers);
        let part = kept.map(Ok).unwrap_or_else(|| {
            tracing::info!("stage {} runs layers {first_layer} to {}", self.stage.index + 1, end_layer - 1);
            self.status.edit(|status| {
                status.stage.iter_mut().for_each(|it| (it.first_layer, it.end_layer) = (first_layer, end_layer));
            });
            let mut opening = self.opening.take().map_or_else(|| Opening::new(self.config, self.status), Ok)?;
            opening.source.keep(layers.clone(), self.config)?;
            let (setup, backend) = opening.load(self.config, self.status, Shares { device, host })?;
            self.vitals.degrade(&setup.degraded);
            Ok(Part::new(setup, backend, layers))
        });
        Ok((self.part.insert(part.map_err(Halt::Fatal)?), &mut self.vitals))
    }

    /// Why the ring is gone, as the other stages should hear it.
    fn explain(&self, halt: &Halt) -> Lost {
        let number = self.stage.index + 1;
        match halt {
            Halt::Lost(loss) if *loss == Lost::stopping() => Lost::new(format!("stage {number} is stopping")),
            Halt::Lost(loss) => loss.clone(),
            Halt::Failed(error) => Lost::new(format!("a step failed at stage {number}: {error}")),
            Halt::Fatal(error) => Lost::new(format!("stage {number} cannot serve: {error}")),
        }
    }

    /// Gets ready for the next ring.
    fn recover(&mut self, halt: Halt) -> Result<()> {
        match halt {
            Halt::Lost(_) => Ok(()),
            Halt::Fatal(error) => Err(error),
            Halt::Failed(error) => {
                self.vitals.fail(&error)?;
                let Some(Part { backend, setup, layers, .. }) = self.part.take() else { return Err(error) };
                let backend = self.vitals.reload(&setup, backend, &error)?;
                self.part = Some(Part::new(setup, backend, layers));
                Ok(())
            }
        }
    }
}
