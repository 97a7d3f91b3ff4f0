//! Loads and evicts models on demand, under `spillway serve`.
//!
//! A request holds a lease on its model, which costs it one lock. One task applies the `policy` through the
//! supervisor's `Loader` service. All that a restart of the gateway loses is the order of use, since its requests end
//! with it.

mod driver;
mod overrides;
mod policy;
mod report;
mod slot;

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use spillway_proto::loader_client::LoaderClient;
use spillway_proto::{OfferRequest, SecureChannel};
use tokio::sync::{Notify, oneshot};
use tokio::time::{timeout, timeout_at};

pub use self::overrides::apply_overrides;
use self::policy::Phase;
pub use self::report::ModelReport;
pub use self::slot::Lease;
use self::slot::Slot;
use super::{Cluster, FIRST_STATE_TIMEOUT};
use crate::error::{ApiError, Result};

const NO_LOADER: &str = "only `spillway serve` loads and unloads models; in a cluster, start or stop their workers";

pub struct Switcher {
    loader: LoaderClient<SecureChannel>,
    /// By the models' names. Whoever also needs the view takes that first.
    slots: Mutex<BTreeMap<String, Slot>>,
    wake: Notify,
}

pub enum Admission {
    /// The request may go on. It has no lease if nobody here manages its model.
    Now(Option<Lease>),
    Later(Waiting),
}

/// A request's place among those that wait for a model. Dropping it gives the place up.
pub struct Waiting(oneshot::Receiver<Result<Lease>>);

impl Switcher {
    pub fn new(channel: SecureChannel) -> Self {
        Self { loader: LoaderClient::new(channel), slots: Mutex::default(), wake: Notify::new() }
    }

    fn slots(&self) -> MutexGuard<'_, BTreeMap<String, Slot>> {
        self.slots.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Cluster {
    /// Has the model of this name, or the default one, loaded if it is not. A name that is not on offer is let through,
    /// for the view to refuse.
    pub fn admit(&self, name: Option<&str>) -> Result<Admission> {
        let Some(switcher) = &self.switcher else { return Ok(Admission::Now(None)) };
        let view = self.view();
        let Some((offer, model)) = view.offer.as_ref().and_then(|offer| Some((offer, offer.find(name)?))) else {
            return Ok(Admission::Now(None));
        };
        let mut slots = switcher.slots();
        let slot = slots.entry(model.name.clone()).or_default();
        if slot.phase == Phase::Open || !offer.on_demand && matches!(slot.phase, Phase::Unloaded | Phase::Loading) {
            return Ok(Admission::Now(Some(slot.lease())));
        }
        let waiting = slot.wait(&model.name, offer.max_waiting as usize)?;
        switcher.wake.notify_one();
        Ok(Admission::Later(Waiting(waiting)))
    }

    pub fn offers(&self, name: Option<&str>) -> bool {
        self.view().offer.as_ref().is_some_and(|offer| offer.find(name).is_some())
    }

    /// A name that is not on offer may have entered the library since the last look.
    pub async fn look_for(&self, name: Option<&str>) {
        if !self.offers(name) {
            self.rescan().await;
        }
    }

    /// Brings the offer up to date with the library. If the supervisor is slow, the last offer has to do.
    pub async fn rescan(&self) {
        let Some(switcher) = &self.switcher else { return };
        if let Ok(Ok(offer)) = timeout(FIRST_STATE_TIMEOUT, switcher.loader.clone().rescan(OfferRequest {})).await {
            self.adopt_offer(offer.into_inner());
        }
    }

    pub async fn await_offer(&self) {
        if self.switcher.is_some() && self.view().offer.is_none() {
            let mut view = self.view.subscribe();
            drop(timeout_at(self.started + FIRST_STATE_TIMEOUT, view.wait_for(|view| view.offer.is_some())).await);
        }
    }

    pub async fn await_lease(&self, Waiting(lease): Waiting) -> Result<Lease> {
        let stopping = || ApiError::unavailable("the server is shutting down", "send the request again");
        tokio::select! {
            lease = lease => lease.unwrap_or_else(|_| Err(stopping())),
            () = self.await_phase(super::Phase::Closing) => Err(stopping()),
        }
    }

    /// Returns the model's own name once it is loaded.
    pub async fn load(&self, name: Option<&str>) -> Result<String> {
        self.switcher.as_ref().ok_or_else(|| ApiError::BadRequest(NO_LOADER.into()))?;
        self.look_for(name).await;
        let _lease = match self.admit(name)? {
            Admission::Now(lease) => lease,
            Admission::Later(waiting) => Some(self.await_lease(waiting).await?),
        };
        let view = self.view();
        match view.offer.as_ref().and_then(|offer| offer.find(name)) {
            Some(encoder) if !encoder.generates() => Ok(encoder.name.clone()),
            _ => Ok(view.ready(name)?.model.name.clone()),
        }
    }

    /// Unloads one model, or all, once their running requests have finished. Returns those that were loaded.
    pub async fn unload(&self, name: Option<&str>) -> Result<Vec<String>> {
        let switcher = self.switcher.as_ref().ok_or_else(|| ApiError::BadRequest(NO_LOADER.into()))?;
        self.await_offer().await;
        let (mut names, mut unloads) = (Vec::new(), Vec::new());
        {
            let view = self.view();
            let offer = view.offer.as_ref().ok_or_else(|| view.status())?;
            let chosen = match name {
                Some(_) => std::slice::from_ref(offer.find(name).ok_or_else(|| view.not_offered())?),
                None => &offer.models,
            };
            let mut slots = switcher.slots();
            for model in chosen.iter().filter(|model| model.is_started()) {
                let (sender, unloaded) = oneshot::channel();
                let slot = slots.entry(model.name.clone()).or_default();
                slot.unloads.retain(|asker| !asker.is_closed());
                slot.unloads.push(sender);
                names.push(model.name.clone());
                unloads.push(unloaded);
            }
        }
        switcher.wake.notify_one();
        futures_util::future::join_all(unloads).await;
        Ok(names)
    }
}
