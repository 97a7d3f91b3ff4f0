//! One stage's two links of the ring that `stage.proto` describes, as the device thread uses them.

mod inlet;
mod memory;
mod outlet;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use spillway_proto::relay::Kind;
use spillway_proto::stage_link_server::StageLinkServer;
use spillway_proto::{Greeting, MAX_MESSAGE_BYTES, Relay, Security};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, watch};

use self::inlet::{Door, Inlet};
use self::outlet::{Loss, Outlet};
use crate::StageConfig;
use crate::status::Status;

/// The most values of hidden states in a step: 1 GiB.
pub const MAX_HIDDEN_VALUES: usize = 1 << 28;
/// Messages that may wait at either end of a stream. The first stage has only a few more in flight than there are stages.
const QUEUE: usize = 64;
/// Calls that may wait for the device thread.
const CALLS: usize = 4;

/// The last known address of each stage, by index. The worker is stopping once its sender is gone.
pub type Addresses = BTreeMap<u32, Address>;
pub type Service = StageLinkServer<Door>;

#[derive(Clone)]
pub struct Address {
    pub at: String,
    /// The scheduler has the stage now. Otherwise something else may have taken its port.
    pub is_listed: bool,
}

/// Why a ring is gone, or cannot be formed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Lost {
    pub why: String,
    /// Two stages do not accept each other's credentials, which waiting does not mend.
    pub is_refusal: bool,
}

impl Lost {
    pub fn new(why: String) -> Self {
        Self { why, is_refusal: false }
    }

    pub fn stopping() -> Self {
        Self::new("the worker is stopping".into())
    }
}

/// The stage that sends a greeting, counted from 1.
fn caller(&Greeting { index, count, .. }: &Greeting) -> usize {
    (if index == 0 { count } else { index }) as usize
}

pub struct Message {
    relay: Relay,
    hidden: Vec<f32>,
}

/// Lets a thread outside the runtime wait, for no longer than the worker runs.
#[derive(Clone)]
struct Waiter {
    runtime: Handle,
    addresses: watch::Receiver<Addresses>,
}

impl Waiter {
    fn wait<T>(&mut self, work: impl Future<Output = Result<T, Lost>>) -> Result<T, Lost> {
        self.runtime.block_on(async {
            tokio::select! {
                biased;
                _ = self.addresses.wait_for(|_| false) => Err(Lost::stopping()),
                outcome = work => outcome,
            }
        })
    }
}

/// Forms one ring after another.
pub struct Neighbours {
    stage: StageConfig,
    security: Security,
    waiter: Waiter,
    inlets: mpsc::Receiver<Inlet>,
}

impl Neighbours {
    /// Also returns the service that the stage before calls. Must be called inside a Tokio runtime.
    pub fn new(
        stage: &StageConfig,
        security: &Security,
        status: &Status,
        addresses: watch::Receiver<Addresses>,
    ) -> (Self, Service) {
        let ((calls, inlets), waiter) = (mpsc::channel(CALLS), Waiter { runtime: Handle::current(), addresses });
        let door = Door { stage: stage.clone(), status: status.clone(), inlets: calls };
        let service = Service::new(door).max_decoding_message_size(MAX_MESSAGE_BYTES);
        (Self { stage: stage.clone(), security: security.clone(), waiter, inlets }, service)
    }

    pub fn runtime(&self) -> &Handle {
        &self.waiter.runtime
    }

    pub fn is_stopping(&self) -> bool {
        self.waiter.addresses.has_changed().is_err()
    }

    /// For a stage that cannot serve: turns away the calls that are waiting.
    pub fn refuse_calls(&mut self, why: &Lost) {
        while let Ok(inlet) = self.inlets.try_recv() {
            inlet.end(why);
        }
    }

    /// For the first stage: calls the second, and waits for the last to call.
    pub fn start(&mut self) -> Result<Ring, Lost> {
        let ring = fastrand::u64(..);
        while self.inlets.try_recv().is_ok() {}
        let mut outlet = self.dial(ring)?;
        let inlet = self.waiter.wait(outlet.loss.unless(async {
            loop {
                let inlet = self.inlets.recv().await.ok_or_else(Lost::stopping)?;
                if inlet.ring == ring {
                    return Ok(inlet);
                }
            }
        }))?;
        Ok(Ring { inlet, outlet, waiter: self.waiter.clone() })
    }

    /// For a later stage: waits for the one before to call, and calls the next.
    pub fn join(&mut self) -> Result<Ring, Lost> {
        let inlet = self.waiter.wait(async { self.inlets.recv().await.ok_or_else(Lost::stopping) })?;
        let outlet = self.dial(inlet.ring).inspect_err(|loss| inlet.end(loss))?;
        Ok(Ring { inlet, outlet, waiter: self.waiter.clone() })
    }

    fn dial(&mut self, ring: u64) -> Result<Outlet, Lost> {
        let StageConfig { group, index, count, stream_only, .. } = &self.stage;
        let (index, count) = (((index + 1) % count) as u32, *count as u32);
        let address = self.waiter.addresses.borrow().get(&index).cloned();
        let address =
            address.ok_or_else(|| Lost::new(format!("the scheduler has given no address for stage {}", index + 1)))?;
        let greeting = Greeting { group: group.clone(), index, count, ring, ..Default::default() };
        let outlet = self.waiter.wait(Outlet::dial(&self.security, &address.at, greeting, !stream_only));
        outlet.map_err(|loss| Lost { is_refusal: loss.is_refusal && address.is_listed, ..loss })
    }
}

/// Dropping it ends the ring for every stage.
pub struct Ring {
    inlet: Inlet,
    outlet: Outlet,
    waiter: Waiter,
}

impl Ring {
    /// Whether what it sends goes through shared memory where it fits.
    pub fn shares_memory(&self) -> bool {
        self.outlet.shares_memory()
    }

    /// It does not wait for the next stage. A loss shows when something is to be received.
    pub fn send(&mut self, kind: Kind, hidden: Vec<f32>) {
        self.outlet.send(kind, hidden);
    }

    /// Keeps its core for as long as `eager`, since waking a thread takes longer than all the rest of a hop.
    pub fn receive(&mut self, eager: Duration) -> Result<(Kind, Vec<f32>), Lost> {
        self.receive_unless(eager, std::future::pending())
    }

    /// The same, but it gives up if `interruption` completes while it sleeps.
    pub fn receive_unless(
        &mut self,
        eager: Duration,
        interruption: impl Future<Output = Lost>,
    ) -> Result<(Kind, Vec<f32>), Lost> {
        let began = Instant::now();
        let Message { relay, hidden } = loop {
            if let Some(message) = self.inlet.poll()? {
                break message;
            }
            if began.elapsed() >= eager {
                break self.waiter.wait(self.outlet.loss.unless(async {
                    tokio::select! {
                        biased;
                        message = self.inlet.receive() => message,
                        loss = interruption => Err(loss),
                    }
                }))?;
            }
            std::thread::yield_now();
        };
        Ok((relay.kind.ok_or_else(Self::out_of_turn)?, hidden))
    }

    pub fn idler(&self) -> Idler {
        Idler { waiter: self.waiter.clone(), loss: self.outlet.loss.clone() }
    }

    /// Passes the reason back to the stage before.
    pub fn end(self, why: &Lost) {
        self.inlet.end(why);
    }

    pub fn out_of_turn() -> Lost {
        Lost::new("a stage sent a message out of turn".into())
    }
}

/// Waits for something else while the ring is at rest. Wherever a ring breaks, word goes back to the first stage.
pub struct Idler {
    waiter: Waiter,
    loss: Loss,
}

impl Idler {
    pub fn wait<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Lost> {
        self.waiter.wait(self.loss.unless(async { Ok(work.await) }))
    }
}
