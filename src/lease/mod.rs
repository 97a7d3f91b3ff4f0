//! Runs the scheduler while it holds a Kubernetes Lease, and stands by while another does.

mod election;
mod record;

use std::{convert::Infallible, net::TcpListener, time::Duration};

use anyhow::Result;
use spillway_scheduler::Config;
use spillway_telemetry::{Monitor, metric};
use tokio::{runtime::Builder, sync::watch, task::spawn_blocking, time::sleep};

use crate::{cli::LeaseFlags, roles};
use election::Election;

/// The pause after `accept` fails, as it does while the process has no file descriptor left.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub async fn run(
    name: &str,
    flags: &LeaseFlags,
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
    let election = Election::new(name, flags).await?;
    let mut candidate = Candidate { election, config, listener, monitor, stopping };
    let mut outcome = Ok(());
    while outcome.is_ok() && candidate.stand_by().await? {
        (outcome, candidate) = spawn_blocking(move || (candidate.lead(), candidate)).await?;
    }
    candidate.election.release().await;
    outcome
}

struct Candidate {
    election: Election,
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
            Err(error) = turn_away(&self.listener) => Err(error),
        }
    }

    /// Serves until the stop, or until the Lease is lost.
    ///
    /// A term has a runtime of its own, whose end cuts every connection at once. The renewals share its one thread, so
    /// a scheduler that hangs loses the Lease.
    fn lead(&mut self) -> Result<()> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let stop = stopped(self.stopping.clone());
        let serve = roles::lead(self.config.clone(), self.listener.try_clone()?, &self.monitor, stop);
        let outcome = runtime.block_on(async {
            tokio::select! {
                biased;
                why = self.election.keep() => {
                    tracing::warn!("this scheduler stops serving and stands by, as {why}");
                    Ok(())
                }
                outcome = serve => outcome,
            }
        });
        runtime.shutdown_background();
        self.monitor.report(election::standby(String::new(), ""));
        metric::clear_gauges();
        outcome
    }
}

async fn stopped(mut stopping: watch::Receiver<bool>) {
    let _ = stopping.wait_for(|&stop| stop).await;
}

/// Closes each connection. An error in gRPC would keep the caller on it, whereas a new one may reach the leader.
async fn turn_away(listener: &TcpListener) -> Result<Infallible> {
    let listener = tokio::net::TcpListener::from_std(listener.try_clone()?)?;
    loop {
        if listener.accept().await.is_err() {
            sleep(ACCEPT_PAUSE).await;
        }
    }
}
