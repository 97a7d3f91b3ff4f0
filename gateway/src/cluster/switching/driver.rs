//! The task that follows the supervisor's offer, and carries out what the policy decides.

use std::time::Duration;

use spillway_proto::{Health, LoadReply, LoaderRequest, Offer, OfferRequest, OfferedModel};
use spillway_telemetry::Sibling;
use tokio::time::{sleep, timeout};
use tonic::Status;

use super::Switcher;
use super::policy::{self, Action, Phase, Standing};
use super::slot::{Slot, now};
use crate::cluster::{Cluster, RETRY_PAUSE, View};

/// How often the policy is asked, while a model is on its way in or out and otherwise.
const BUSY_TICK: Duration = Duration::from_millis(10);
const IDLE_TICK: Duration = Duration::from_millis(250);
/// A load has failed once a worker has died this often in it.
const MAX_DEATHS: u32 = 4;
const FILES_REMEDY: &str = "see what `spillway inspect` says of it";

/// A call to the supervisor, with a model's name.
enum Call {
    Load(String),
    Unload(String),
}

impl Cluster {
    /// Runs for as long as the gateway does.
    pub async fn switch_models(&self) -> ! {
        let Some(switcher) = &self.switcher else { std::future::pending().await };
        tokio::select! {
            never = self.follow_offers(switcher) => never,
            never = self.drive(switcher) => never,
        }
    }

    async fn follow_offers(&self, switcher: &Switcher) -> ! {
        loop {
            if let Ok(mut offers) = switcher.loader.clone().watch_offer(OfferRequest {}).await {
                while let Ok(Some(offer)) = offers.get_mut().message().await {
                    self.adopt_offer(offer);
                    switcher.wake.notify_one();
                }
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    /// Offers come by the stream and in replies, so one may be older than the last.
    pub(super) fn adopt_offer(&self, offer: Offer) {
        self.view.send_if_modified(|view| {
            let is_newer = view.offer.as_ref().is_none_or(|known| known.version < offer.version);
            if is_newer {
                let workers = offer.models.iter().flat_map(|model| &model.workers).filter_map(|worker| {
                    let channel = self.config.security.channel(&worker.address).ok()?;
                    Some(Sibling { name: worker.id.clone(), is_worker: true, channel })
                });
                self.config.monitor.replace_workers(workers);
                view.offer = Some(offer);
            }
            is_newer
        });
    }

    async fn drive(&self, switcher: &Switcher) -> ! {
        loop {
            let (call, is_busy) = switcher.decide(&self.view());
            let outcome = match &call {
                Some(Call::Load(name)) => self.call_load(switcher, name).await,
                Some(Call::Unload(name)) => self.call_unload(switcher, name).await,
                None => timeout(if is_busy { BUSY_TICK } else { IDLE_TICK }, switcher.wake.notified()).await.or(Ok(())),
            };
            // The supervisor is frozen or stopping. Both calls can be repeated.
            if outcome.is_err() {
                sleep(IDLE_TICK).await;
            }
        }
    }

    async fn call_load(&self, switcher: &Switcher, name: &str) -> Result<(), Status> {
        let reply = switcher.loader.clone().load(LoaderRequest { model: name.into() }).await?;
        let LoadReply { offer, in_the_way, refusal } = reply.into_inner();
        self.adopt_offer(offer.unwrap_or_default());
        let mut slots = switcher.slots();
        let slot = slots.entry(name.into()).or_default();
        slot.in_the_way = in_the_way;
        if !refusal.is_empty() {
            slot.fail(name, refusal, FILES_REMEDY.into());
        }
        Ok(())
    }

    async fn call_unload(&self, switcher: &Switcher, name: &str) -> Result<(), Status> {
        let offer = switcher.loader.clone().unload(LoaderRequest { model: name.into() }).await?;
        self.adopt_offer(offer.into_inner());
        let mut slots = switcher.slots();
        slots.values_mut().for_each(|slot| slot.in_the_way.clear());
        slots.entry(name.into()).or_default().enter(Phase::Unloaded);
        Ok(())
    }
}

impl Switcher {
    /// Applies the policy until it needs the supervisor. Also returns whether anything is under way.
    fn decide(&self, view: &View) -> (Option<Call>, bool) {
        let Some(offer) = &view.offer else { return (None, false) };
        let mut slots = self.slots();
        for model in offer.models.iter().filter(|model| model.is_started()) {
            follow_load(slots.entry(model.name.clone()).or_default(), model, offer.on_demand, view);
        }
        let names = Vec::from_iter(slots.keys().cloned());
        loop {
            let now = now();
            let standing = |(name, slot): (&String, &mut Slot)| {
                let seconds = offer.find(Some(name)).map_or(0, |model| model.idle_unload_seconds);
                Standing {
                    idle_unload: (seconds > 0).then(|| Duration::from_secs(seconds.into())),
                    in_the_way: slot.in_the_way.iter().filter_map(|other| names.binary_search(other).ok()).collect(),
                    ..slot.standing(now)
                }
            };
            let standings = Vec::from_iter(slots.iter_mut().map(standing));
            match policy::next(&standings, now) {
                Some(Action::Load(index)) => return (Some(Call::Load(names[index].clone())), true),
                Some(Action::Unload(index)) => return (Some(Call::Unload(names[index].clone())), true),
                Some(Action::Enter(index, phase)) => slots.entry(names[index].clone()).or_default().enter(phase),
                None => {
                    let is_awaited = |model: &Standing| model.wanted_since.is_some() || model.is_asked_to_unload;
                    return (None, standings.iter().any(is_awaited));
                }
            }
        }
    }
}

/// Takes a model whose workers have been started, at this gateway's call or not, to where it serves or has failed.
fn follow_load(slot: &mut Slot, model: &OfferedModel, on_demand: bool, view: &View) {
    if slot.phase == Phase::Unloaded {
        slot.enter(Phase::Loading);
    }
    if slot.phase != Phase::Loading {
        return;
    }
    let serves =
        view.entry(&model.name).is_some_and(|entry| entry.status().health.serves() && entry.served().is_some());
    // Calls to an encoder wait in its socket's queue, and then for its load.
    if serves || !model.generates() {
        slot.enter(Phase::Open);
    } else if let Some((reason, remedy)) = load_failure(model, view).filter(|_| on_demand) {
        tracing::error!(model = model.name, "the model cannot be loaded: {reason}; {remedy}");
        slot.fail(&model.name, reason, remedy);
        slot.enter(Phase::Unloading);
    }
}

/// The reason and remedy, if a load is not worth waiting for.
fn load_failure(model: &OfferedModel, view: &View) -> Option<(String, String)> {
    if let Some(worker) = model.workers.iter().find(|worker| worker.restarts >= MAX_DEATHS) {
        let reason = format!("{} died {} times, last with {}", worker.id, worker.restarts, worker.last_failure);
        return Some((reason, "read the server's log".into()));
    }
    if let Some(status) = view.entry(&model.name).and_then(|entry| entry.metadata_fault()) {
        return Some((status.reason.into(), status.remedy.into()));
    }
    let statuses = Vec::from_iter(view.workers_of(model));
    // One with no process was lost, and is about to be restarted.
    let has_given_up = statuses.iter().all(|status| status.health() == Health::Unavailable && status.pid != 0);
    let first = statuses.first().filter(|_| has_given_up && statuses.len() == model.workers.len())?;
    Some((first.reason.clone(), first.remedy.clone()))
}
