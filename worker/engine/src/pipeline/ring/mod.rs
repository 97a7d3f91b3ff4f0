//! One stage's two links of the ring that `stage.proto` describes, as the device thread uses them.

mod inbound;
mod outbound;
mod shm_queue;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use spillway_proto::stage_link_server::StageLinkServer;
use spillway_proto::stage_message::Kind;
use spillway_proto::{Handshake, MAX_MESSAGE_BYTES, Security, StageMessage};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, watch};

use self::inbound::{Inbound, LinkService};
use self::outbound::{Outbound, StreamEnd};
use crate::StageConfig;
use crate::status::Status;

/// The most values of hidden states in a step: 1 GiB.
pub const MAX_HIDDEN_VALUES: usize = 1 << 28;
/// Messages that may wait at either end of a stream. The first stage has only a few more in flight than there are
/// stages.
const QUEUE: usize = 64;
/// Calls that may wait for the device thread.
const CALLS: usize = 4;

/// The last known address of each stage, by index. The worker is stopping once its sender is gone.
pub type Addresses = BTreeMap<u32, Address>;
pub type Service = StageLinkServer<LinkService>;

#[derive(Clone)]
pub struct Address {
    pub at: String,
    /// The scheduler has the stage now. Otherwise something else may have taken its port.
    pub is_listed: bool,
}

/// Why a ring is gone, or cannot be formed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RingError {
    pub why: String,
    /// Two stages do not accept each other's credentials, which waiting does not mend.
    pub is_refusal: bool,
}

impl RingError {
    pub fn new(why: String) -> Self {
        Self { why, is_refusal: false }
    }

    pub fn stopping() -> Self {
        Self::new("the worker is stopping".into())
    }
}

/// The stage that sends a handshake, counted from 1.
fn caller(&Handshake { index, count, .. }: &Handshake) -> usize {
    (if index == 0 { count } else { index }) as usize
}

pub struct Message {
    stage_message: StageMessage,
    hidden: Vec<f32>,
}

/// Lets a thread outside the runtime wait, for no longer than the worker runs.
#[derive(Clone)]
struct Waiter {
    runtime: Handle,
    addresses: watch::Receiver<Addresses>,
}

impl Waiter {
    fn wait<T>(&mut self, work: impl Future<Output = Result<T, RingError>>) -> Result<T, RingError> {
        self.runtime.block_on(async {
            tokio::select! {
                biased;
                _ = self.addresses.wait_for(|_| false) => Err(RingError::stopping()),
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
    calls: mpsc::Receiver<Inbound>,
}

impl Neighbours {
    /// Also returns the service that the stage before calls. Must be called inside a Tokio runtime.
    pub fn new(
        stage: &StageConfig,
        security: &Security,
        status: &Status,
        addresses: watch::Receiver<Addresses>,
    ) -> (Self, Service) {
        let ((callers, calls), waiter) = (mpsc::channel(CALLS), Waiter { runtime: Handle::current(), addresses });
        let service = LinkService { stage: stage.clone(), status: status.clone(), calls: callers };
        let service = Service::new(service).max_decoding_message_size(MAX_MESSAGE_BYTES);
        (Self { stage: stage.clone(), security: security.clone(), waiter, calls }, service)
    }

    pub fn runtime(&self) -> &Handle {
        &self.waiter.runtime
    }

    pub fn is_stopping(&self) -> bool {
        self.waiter.addresses.has_changed().is_err()
    }

    /// For a stage that cannot serve: turns away the calls that are waiting.
    pub fn refuse_calls(&mut self, why: &RingError) {
        while let Ok(inbound) = self.calls.try_recv() {
            inbound.end(why);
        }
    }

    /// For the first stage: calls the second, and waits for the last to call.
    pub fn start(&mut self) -> Result<Ring, RingError> {
        let ring = fastrand::u64(..);
        while self.calls.try_recv().is_ok() {}
        let mut outbound = self.dial(ring)?;
        let inbound = self.waiter.wait(outbound.loss.unless(async {
            loop {
                let inbound = self.calls.recv().await.ok_or_else(RingError::stopping)?;
                if inbound.ring == ring {
                    return Ok(inbound);
                }
            }
        }))?;
        Ok(Ring { inbound, outbound, waiter: self.waiter.clone() })
    }

    /// For a later stage: waits for the one before to call, and calls the next.
    pub fn join(&mut self) -> Result<Ring, RingError> {
        let inbound = self.waiter.wait(async { self.calls.recv().await.ok_or_else(RingError::stopping) })?;
        let outbound = self.dial(inbound.ring).inspect_err(|loss| inbound.end(loss))?;
        Ok(Ring { inbound, outbound, waiter: self.waiter.clone() })
    }

    fn dial(&mut self, ring: u64) -> Result<Outbound, RingError> {
        let StageConfig { group, index, count, stream_only, .. } = &self.stage;
        let (index, count) = (((index + 1) % count) as u32, *count as u32);
        let address = self.waiter.addresses.borrow().get(&index).cloned();
        let address = address
            .ok_or_else(|| RingError::new(format!("the scheduler has given no address for stage {}", index + 1)))?;
        let handshake = Handshake { group: group.clone(), index, count, ring, ..Default::default() };
        let outbound = self.waiter.wait(Outbound::dial(&self.security, &address.at, handshake, !stream_only));
        outbound.map_err(|loss| RingError { is_refusal: loss.is_refusal && address.is_listed, ..loss })
    }
}

/// Dropping it ends the ring for every stage.
pub struct Ring {
    inbound: Inbound,
    outbound: Outbound,
    waiter: Waiter,
}

impl Ring {
    /// Whether what it sends goes through shared memory where it fits.
    pub fn shares_memory(&self) -> bool {
        self.outbound.shares_memory()
    }

    /// It does not wait for the next stage. A loss shows when something is to be received.
    pub fn send(&mut self, kind: Kind, hidden: Vec<f32>) {
        self.outbound.send(kind, hidden);
    }

    /// Spins for as long as `spin`, since waking a thread takes longer than all the rest of a hop.
    pub fn receive(&mut self, spin: Duration) -> Result<(Kind, Vec<f32>), RingError> {
        self.receive_unless(spin, std::future::pending())
    }

    /// The same, but it gives up if `interruption` completes while it sleeps.
    pub fn receive_unless(
        &mut self,
        spin: Duration,
        interruption: impl Future<Output = RingError>,
    ) -> Result<(Kind, Vec<f32>), RingError> {
        let began = Instant::now();
        let Message { stage_message, hidden } = loop {
            if let Some(message) = self.inbound.poll()? {
                break message;
            }
            if began.elapsed() >= spin {
                break self.waiter.wait(self.outbound.loss.unless(async {
                    tokio::select! {
                        biased;
                        message = self.inbound.receive() => message,
                        loss = interruption => Err(loss),
                    }
                }))?;
            }
            std::thread::yield_now();
        };
        Ok((stage_message.kind.ok_or_else(Self::out_of_turn)?, hidden))
    }

    pub fn idle_waiter(&self) -> IdleWaiter {
        IdleWaiter { waiter: self.waiter.clone(), loss: self.outbound.loss.clone() }
    }

    /// Passes the reason back to the stage before.
    pub fn end(self, why: &RingError) {
        self.inbound.end(why);
    }

    pub fn out_of_turn() -> RingError {
        RingError::new("a stage sent a message out of turn".into())
    }
}

/// Waits for something else while the ring is at rest. Wherever a ring breaks, word goes back to the first stage.
pub struct IdleWaiter {
    waiter: Waiter,
    loss: StreamEnd,
}

impl IdleWaiter {
    pub fn wait<T>(&mut self, work: impl Future<Output = T>) -> Result<T, RingError> {
        self.waiter.wait(self.loss.unless(async { Ok(work.await) }))
    }
}
