//! Leader election through a Kubernetes Lease: the scheduler serves while it holds the Lease, and stands by otherwise.

mod lease;
mod record;

use std::{convert::Infallible, net::TcpListener, time::Duration};

use anyhow::Result;
use spillway_telemetry::{Monitor, metric};
use tokio::{runtime::Builder, sync::watch, task::spawn_blocking, time::sleep};

use crate::{Config, rpc};
use lease::LeaseClient;

/// The pause after `accept` fails, as it does while the process has no file descriptor left.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

#[derive(Debug, Clone)]
pub struct LeaseConfig {
    pub name: String,
    /// With `None`, the pod's or that of the kubeconfig's context.
    pub namespace: Option<String>,
    /// This scheduler's name in the Lease.
    pub identity: String,
    /// How long a standby waits for a leader that has gone silent.
    pub seconds: u16,
}

/// Alternates between standby and leader until `stop` completes, and then releases the Lease.
pub async fn run(
    lease: LeaseConfig,
    config: Config,
    listener: TcpListener,
    monitor: Monitor,
    stop: impl Future<Output = ()> + Send + 'static,
) -> Result<()> {
    let (stopper, stopping) = watch::channel(false);
    tokio::spawn(async move {
        stop.await;
        stopper.send_replace(true);
    });
    listener.set_nonblocking(true)?;
    let election = LeaseClient::new(lease).await?;
    let mut candidate = Candidate { election, config, listener, monitor, stopping };
    let mut outcome = Ok(());
    while outcome.is_ok() && candidate.stand_by().await? {
        (outcome, candidate) = spawn_blocking(move || (candidate.lead(), candidate)).await?;
    }
    candidate.election.release().await;
    outcome
}

struct Candidate {
    election: LeaseClient,
    config: Config,
    listener: TcpListener,
    monitor: Monitor,
    stopping: watch::Receiver<bool>,
}

impl Candidate {
    /// Waits for the Lease. False if the stop came first.
    async fn stand_by(&mut self) -> Result<bool> {
        tokio::select! {
            biased;
            () = stopped(self.stopping.clone()) => Ok(false),
            acquired = self.election.acquire(&self.monitor) => acquired.map(|()| true),
            Err(error) = reject_connections(&self.listener) => Err(error),
        }
    }

    /// Serves until the stop, or until the Lease is lost.
    ///
    /// A term has a runtime of its own, whose end cuts every connection at once. The renewals share its one thread, so
    /// a scheduler that hangs loses the Lease.
    fn lead(&mut self) -> Result<()> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let stop = stopped(self.stopping.clone());
        let serve = rpc::run_as_leader(self.config.clone(), self.listener.try_clone()?, &self.monitor, stop);
        let outcome = runtime.block_on(async {
            tokio::select! {
                biased;
                why = self.election.renew_until_lost() => {
                    tracing::warn!("this scheduler stops serving and stands by, as {why}");
                    Ok(())
                }
                outcome = serve => Ok(outcome?),
            }
        });
        runtime.shutdown_background();
        self.monitor.report(lease::standby(String::new(), ""));
        metric::clear_gauges();
        outcome
    }
}

async fn stopped(mut stopping: watch::Receiver<bool>) {
    let _ = stopping.wait_for(|&stop| stop).await;
}

/// Closes each connection. An error in gRPC would keep the caller on it, whereas a new one may reach the leader.
async fn reject_connections(listener: &TcpListener) -> Result<Infallible> {
    let listener = tokio::net::TcpListener::from_std(listener.try_clone()?)?;
    loop {
        if listener.accept().await.is_err() {
            sleep(ACCEPT_PAUSE).await;
        }
    }
}
