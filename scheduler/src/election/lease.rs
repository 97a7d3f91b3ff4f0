//! Takes, renews and releases the Lease, by optimistic concurrency: each write names the version that was read, so of
//! two candidates one fails.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::coordination::v1::Lease;
use kube::{
    Api, Client,
    api::{ObjectMeta, PostParams},
};
use spillway_telemetry::{Monitor, Readiness};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{LeaseConfig, record::Record};

/// The longest pause between a standby's looks at the Lease.
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(1);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

const FORBIDDEN: u16 = 403;
const NOT_FOUND: u16 = 404;
const CONFLICT: u16 = 409;

pub struct LeaseClient {
    api: Api<Lease>,
    name: String,
    namespace: String,
    record: Record,
    /// The API server has allowed all that a leader does.
    has_rights: bool,
    /// When the last write that succeeded was sent. No other candidate can have seen it earlier.
    renewed: Instant,
}

/// Why an attempt did not leave the Lease ours.
enum AttemptError {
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

impl LeaseClient {
    pub async fn new(LeaseConfig { name, namespace, identity, seconds }: LeaseConfig) -> Result<Self> {
        let config = kube::Config::infer().await.map_err(anyhow::Error::msg);
        let mut config = config.context("--lease needs a pod's service account, or a kubeconfig in KUBECONFIG")?;
        // Attempts are repeated here, within the Lease's deadlines.
        config.default_retry = false;
        let namespace = namespace.unwrap_or_else(|| config.default_namespace.clone());
        let client = Client::try_from(config).context("cannot make a client for Kubernetes")?;
        let (api, record) = (Api::namespaced(client, &namespace), Record::new(identity, seconds));
        Ok(Self { api, name, namespace, record, has_rights: false, renewed: Instant::now() })
    }

    /// Returns once the Lease is ours. A right that is missing from the start is an error, so that a rollout stops.
    pub async fn acquire(&mut self, monitor: &Monitor) -> Result<()> {
        let mut logged = String::new();
        while let Err(failure) = self.attempt().await {
            let (reason, remedy) = self.explain(&failure);
            match failure {
                AttemptError::Refused(_, FORBIDDEN | NOT_FOUND, _) if !self.has_rights => bail!("{reason}; {remedy}"),
                _ if reason == logged => {}
                AttemptError::Raced => {}
                AttemptError::Held(_) => tracing::info!("standing by, as {reason}"),
                _ => tracing::warn!("standing by, as {reason}; {remedy}"),
            }
            logged.clone_from(&reason);
            monitor.report(standby(reason, remedy));
            sleep(self.pause().min(MAX_POLL_INTERVAL)).await;
        }
        tracing::info!("this scheduler holds the Lease {}/{}, and leads", self.namespace, self.name);
        Ok(())
    }

    /// Renews the Lease, and returns why that has ended. The last third of its duration is a margin, in which the
    /// leader has stopped and no standby has begun.
    pub async fn renew_until_lost(&mut self) -> String {
        let mut cause = "this process was held up".to_owned();
        loop {
            let deadline = self.renewed + self.record.duration() * 2 / 3;
            let outcome = tokio::select! {
                biased;
                () = sleep_until(deadline) => return format!("it could not renew the Lease in time: {cause}"),
                outcome = async {
                    sleep(self.pause()).await;
                    self.attempt().await
                } => outcome,
            };
            match outcome {
                Ok(()) => cause = "this process was held up".into(),
                Err(failure @ AttemptError::Held(_)) => return self.explain(&failure).0,
                Err(failure) => cause = self.explain(&failure).0,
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
                    Err(AttemptError::Raced) => {}
                    outcome => return outcome,
                }
            }
            Ok(())
        };
        if self.record.has_claimed()
            && let Err(failure) = within(RELEASE_TIMEOUT, release).await
        {
            tracing::warn!("the Lease is left to expire, as {}", self.explain(&failure).0);
        }
    }

    fn pause(&self) -> Duration {
        self.record.duration() / 8
    }

    async fn attempt(&mut self) -> Result<(), AttemptError> {
        within(self.record.duration() / 3, async {
            let found = self.read().await?;
            let other_holder =
                self.record.other_holder(found.as_ref().and_then(|lease| lease.spec.as_ref()), Instant::now());
            let metadata = ObjectMeta { name: Some(self.name.clone()), ..Default::default() };
            let mut lease = found.unwrap_or(Lease { metadata, spec: None });
            if !self.has_rights {
                self.check_rights(&lease).await?;
                self.has_rights = true;
            }
            if let Some(holder) = other_holder {
                return Err(AttemptError::Held(holder));
            }
            lease.spec = Some(self.record.claim(lease.spec.take()));
            let sent = Instant::now();
            self.write(&lease, false).await?;
            self.record.other_holder(lease.spec.as_ref(), sent);
            self.renewed = sent;
            Ok(())
        })
        .await
    }

    /// Dry runs, as a standby would otherwise learn of a missing right only when it is needed.
    async fn check_rights(&self, lease: &Lease) -> Result<(), AttemptError> {
        match self.write(lease, true).await {
            Ok(()) | Err(AttemptError::Raced) => {}
            refused => return refused,
        }
        let dry = PostParams { dry_run: true, ..Default::default() };
        match self.api.replace(&self.name, &dry, lease).await.map_err(|error| classify("update", error)) {
            Err(refused @ AttemptError::Refused(_, FORBIDDEN, _)) => Err(refused),
            _ => Ok(()),
        }
    }

    async fn read(&self) -> Result<Option<Lease>, AttemptError> {
        self.api.get_opt(&self.name).await.map_err(|error| classify("get", error))
    }

    async fn write(&self, lease: &Lease, dry_run: bool) -> Result<(), AttemptError> {
        let params = PostParams { dry_run, ..Default::default() };
        match lease.metadata.resource_version {
            Some(_) => self.api.replace(&self.name, &params, lease).await.map_err(|error| classify("update", error))?,
            None => self.api.create(&params, lease).await.map_err(|error| classify("create", error))?,
        };
        Ok(())
    }

    /// The reason, and the remedy if one is needed.
    fn explain(&self, failure: &AttemptError) -> (String, &'static str) {
        let lease = format!("the Lease {}/{}", self.namespace, self.name);
        match failure {
            AttemptError::Held(holder) => (format!("{holder:?} holds {lease}"), ""),
            AttemptError::Raced => (format!("another scheduler wrote {lease} first"), ""),
            AttemptError::Refused(verb, code, message) => (
                format!("Kubernetes refuses to {verb} {lease} ({message})"),
                match *code {
                    FORBIDDEN => "bind a Role that allows get, create and update on leases in coordination.k8s.io",
                    NOT_FOUND => "check --lease-namespace",
                    _ => "check the API server, and this scheduler's credentials for it",
                },
            ),
            AttemptError::Unreachable(why) => (
                format!("Kubernetes' API server cannot be reached ({why})"),
                "check that it runs, and that no network policy blocks it",
            ),
        }
    }
}

async fn within(limit: Duration, calls: impl Future<Output = Result<(), AttemptError>>) -> Result<(), AttemptError> {
    let late = |_| Err(AttemptError::Unreachable(format!("no answer in {limit:.1?}")));
    timeout(limit, calls).await.unwrap_or_else(late)
}

fn classify(verb: &'static str, error: kube::Error) -> AttemptError {
    match error {
        kube::Error::Api(status) if status.code == CONFLICT => AttemptError::Raced,
        kube::Error::Api(status) => AttemptError::Refused(verb, status.code, status.message),
        other => AttemptError::Unreachable(anyhow::Error::new(other).root_cause().to_string()),
    }
}
