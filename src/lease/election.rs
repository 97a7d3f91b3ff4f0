//! Takes, renews and releases the Lease. Each write names the version that was read, so of two rivals one fails.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::coordination::v1::Lease;
use kube::{
    Api, Client,
    api::{ObjectMeta, PostParams},
};
use spillway_telemetry::{Monitor, Readiness};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::record::Record;
use crate::cli::LeaseFlags;

/// The longest pause between a standby's looks at the Lease.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

const FORBIDDEN: u16 = 403;
const NOT_FOUND: u16 = 404;
const CONFLICT: u16 = 409;

pub struct Election {
    api: Api<Lease>,
    name: String,
    namespace: String,
    record: Record,
    /// The API server has allowed all that a leader does.
    entitled: bool,
    /// When the last write that succeeded was sent. No rival can have seen it earlier.
    renewed: Instant,
}

/// Why an attempt did not leave the Lease ours.
enum Setback {
    Held(String),
    /// Another write came between our read and ours.
    Raced,
    /// With the verb, and the API server's code and message.
    Refused(&'static str, u16, String),
    Unreachable(String),
}

pub fn standby(reason: String, remedy: &str) -> Readiness {
    Readiness { reason, remedy: remedy.into(), ..Readiness::new(false, "standby") }
}

impl Election {
    pub async fn new(name: &str, flags: &LeaseFlags) -> Result<Self> {
        let config = kube::Config::infer().await.map_err(anyhow::Error::msg);
        let mut config = config.context("--lease needs a pod's service account, or a kubeconfig in KUBECONFIG")?;
        // Attempts are repeated here, within the Lease's deadlines.
        config.default_retry = false;
        let namespace = flags.lease_namespace.clone().unwrap_or_else(|| config.default_namespace.clone());
        let client = Client::try_from(config).context("cannot make a client for Kubernetes")?;
        let identity = flags.lease_identity.clone();
        let identity = identity.unwrap_or_else(|| gethostname::gethostname().to_string_lossy().into());
        let (api, record) = (Api::namespaced(client, &namespace), Record::new(identity, flags.lease_duration));
        Ok(Self { api, name: name.into(), namespace, record, entitled: false, renewed: Instant::now() })
    }

    /// Returns once the Lease is ours. A right that is missing from the start is an error, so that a rollout stops.
    pub async fn acquire(&mut self, monitor: &Monitor) -> Result<()> {
        let mut logged = String::new();
        while let Err(setback) = self.attempt().await {
            let (reason, remedy) = self.explain(&setback);
            match setback {
                Setback::Refused(_, FORBIDDEN | NOT_FOUND, _) if !self.entitled => bail!("{reason}; {remedy}"),
                _ if reason == logged => {}
                Setback::Raced => {}
                Setback::Held(_) => tracing::info!("standing by, as {reason}"),
                _ => tracing::warn!("standing by, as {reason}; {remedy}"),
            }
            logged.clone_from(&reason);
            monitor.report(standby(reason, remedy));
            sleep(self.pause().min(LOOK_INTERVAL)).await;
        }
        tracing::info!("this scheduler holds the Lease {}/{}, and leads", self.namespace, self.name);
        Ok(())
    }

    /// Renews the Lease, and returns why that has ended. The last third of its duration is a margin, in which the
    /// leader has stopped and no standby has begun.
    pub async fn keep(&mut self) -> String {
        let mut trouble = "this process was held up".to_owned();
        loop {
            let deadline = self.renewed + self.record.duration() * 2 / 3;
            let outcome = tokio::select! {
                biased;
                () = sleep_until(deadline) => return format!("it could not renew the Lease in time: {trouble}"),
                outcome = async {
                    sleep(self.pause()).await;
                    self.attempt().await
                } => outcome,
            };
            match outcome {
                Ok(()) => trouble = "this process was held up".into(),
                Err(setback @ Setback::Held(_)) => return self.explain(&setback).0,
                Err(setback) => trouble = self.explain(&setback).0,
            }
        }
    }

    /// Frees the Lease if it is ours, so that a standby need not wait for it to expire.
    pub async fn release(&self) {
        let release = async {
            while let Some(mut lease) = self.read().await? {
                let Some(spec) = lease.spec.as_mut().filter(|spec| self.record.is_ours(spec)) else { break };
                spec.holder_identity = None;
                // A renewal that was under way at the stop may still arrive.
                match self.write(&lease, false).await {
                    Err(Setback::Raced) => {}
                    outcome => return outcome,
                }
            }
            Ok(())
        };
        if self.record.has_claimed()
            && let Err(setback) = within(RELEASE_TIMEOUT, release).await
        {
            tracing::warn!("the Lease is left to expire, as {}", self.explain(&setback).0);
        }
    }

    fn pause(&self) -> Duration {
        self.record.duration() / 8
    }

    async fn attempt(&mut self) -> Result<(), Setback> {
        within(self.record.duration() / 3, async {
            let found = self.read().await?;
            let rival = self.record.rival(found.as_ref().and_then(|lease| lease.spec.as_ref()), Instant::now());
            let metadata = ObjectMeta { name: Some(self.name.clone()), ..Default::default() };
            let mut lease = found.unwrap_or(Lease { metadata, spec: None });
            if !self.entitled {
                self.check_rights(&lease).await?;
                self.entitled = true;
            }
            if let Some(holder) = rival {
                return Err(Setback::Held(holder));
            }
            lease.spec = Some(self.record.claim(lease.spec.take()));
            let sent = Instant::now();
            self.write(&lease, false).await?;
            self.record.rival(lease.spec.as_ref(), sent);
            self.renewed = sent;
            Ok(())
        })
        .await
    }

    /// Dry runs, as a standby would otherwise learn of a missing right only when it is needed.
    async fn check_rights(&self, lease: &Lease) -> Result<(), Setback> {
        match self.write(lease, true).await {
            Ok(()) | Err(Setback::Raced) => {}
            refused => return refused,
        }
        let dry = PostParams { dry_run: true, ..Default::default() };
        match self.api.replace(&self.name, &dry, lease).await.map_err(|error| setback("update", error)) {
            Err(refused @ Setback::Refused(_, FORBIDDEN, _)) => Err(refused),
            _ => Ok(()),
        }
    }

    async fn read(&self) -> Result<Option<Lease>, Setback> {
        self.api.get_opt(&self.name).await.map_err(|error| setback("get", error))
    }

    async fn write(&self, lease: &Lease, dry_run: bool) -> Result<(), Setback> {
        let params = PostParams { dry_run, ..Default::default() };
        match lease.metadata.resource_version {
            Some(_) => self.api.replace(&self.name, &params, lease).await.map_err(|error| setback("update", error))?,
            None => self.api.create(&params, lease).await.map_err(|error| setback("create", error))?,
        };
        Ok(())
    }

    /// The reason, and the remedy if one is needed.
    fn explain(&self, setback: &Setback) -> (String, &'static str) {
        let lease = format!("the Lease {}/{}", self.namespace, self.name);
        match setback {
            Setback::Held(holder) => (format!("{holder:?} holds {lease}"), ""),
            Setback::Raced => (format!("another scheduler wrote {lease} first"), ""),
            Setback::Refused(verb, code, message) => (
                format!("Kubernetes refuses to {verb} {lease} ({message})"),
                match *code {
                    FORBIDDEN => "bind a Role that allows get, create and update on leases in coordination.k8s.io",
                    NOT_FOUND => "check --lease-namespace",
                    _ => "check the API server, and this scheduler's credentials for it",
                },
            ),
            Setback::Unreachable(why) => (
                format!("Kubernetes' API server cannot be reached ({why})"),
                "check that it runs, and that no network policy blocks it",
            ),
        }
    }
}

async fn within(patience: Duration, calls: impl Future<Output = Result<(), Setback>>) -> Result<(), Setback> {
    let late = |_| Err(Setback::Unreachable(format!("no answer in {patience:.1?}")));
    timeout(patience, calls).await.unwrap_or_else(late)
}

fn setback(verb: &'static str, error: kube::Error) -> Setback {
    match error {
        kube::Error::Api(status) if status.code == CONFLICT => Setback::Raced,
        kube::Error::Api(status) => Setback::Refused(verb, status.code, status.message),
        other => Setback::Unreachable(anyhow::Error::new(other).root_cause().to_string()),
    }
}
