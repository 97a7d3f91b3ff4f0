//! The device thread: runs the step loop for one stream after another, and reloads after a failure.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use spillway_ir::{Backend, Error, Result};
use spillway_proto::worker_message::Kind;
use spillway_proto::{Change, FinishReason, MetadataChunk, Report, WorkerMessage};
use tokio::runtime::Handle;
use tokio::sync::mpsc::{Receiver, Sender};

use crate::Config;
use crate::engine::{Engine, Limits, expert_counters};
use crate::kv_cache::PrefixTiers;
use crate::logits::GrammarCompiler;
use crate::startup::retry::{Backoff, Failure, Retry};
use crate::startup::{self, Setup};
use crate::status::{Recurring, Status};
use crate::weights::MappedFiles;
use crate::worker_metrics::WorkerMetrics;

/// A device that fails this often within the window, and finishes no request meanwhile, is given up. It is more than
/// one request can cause before the scheduler fails it.
const MAX_FAILURES: usize = 5;
const FAILURE_WINDOW: Duration = Duration::from_secs(600);
const HEAD_FAILED: &str = "the draft head gave logits that were not finite, which costs speed but changes no reply; \
                           download or convert it again, or serve without it with --speculation lookup";

/// One stream to the scheduler. Requests last no longer than it does, and either side ends it by dropping its half.
pub struct Session {
    pub changes: Receiver<Change>,
    pub reports: Sender<WorkerMessage>,
    /// What the scheduler was told on it.
    pub metadata: Arc<[MetadataChunk]>,
}

/// Runs a worker that has the whole model. Returns when the link is gone.
pub fn run(config: &Config, status: &Status, runtime: &Handle, mut sessions: Receiver<Session>) -> Result<()> {
    let mut backoff = Backoff::default();
    loop {
        let started = startup::start(config, status);
        let served = started.and_then(|(setup, mut backend)| {
            let tiers = startup::tiers::open(config, &setup, &mut *backend, status)?;
            serve(&setup, (backend, tiers), status, runtime, &mut sessions)
        });
        let Err(failure) = served else { return Ok(()) };
        if !backoff.wait(failure, status, || !sessions.is_closed()) {
            return Ok(());
        }
    }
}

pub fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Error::Failed(format!("internal error: {}", message.unwrap_or("a panic"))))
    })
}

fn serve(
    setup: &Setup,
    (mut backend, mut tiers): (Box<dyn Backend>, Option<PrefixTiers>),
    status: &Status,
    runtime: &Handle,
    sessions: &mut Receiver<Session>,
) -> std::result::Result<(), Failure> {
    let Setup { limits, compiler, mapped, .. } = setup;
    let verify = || mapped.verify().map_err(|error| Failure::reload(error, status));
    let mut health = HealthTracker::new(status);
    health.degrade(&setup.degraded);
    health.publish();
    while let Some(mut session) = runtime.block_on(mapped.unless_changed(sessions.recv())) {
        let wait = |changes: &mut Receiver<_>| runtime.block_on(mapped.unless_changed(changes.recv()));
        let caches = (&mut *backend as _, tiers.as_mut());
        let served_session = serve_session(caches, limits, compiler, mapped, &mut session, &mut health, wait);
        verify()?;
        let Err(error) = served_session else { continue };
        health.fail(&error)?;
        drop(session);
        backend = health.reload(setup, backend, &error)?;
        health.publish();
    }
    verify()
}

/// Serves one stream. While there is nothing to run it sleeps in `wait`, which ends the stream by returning `None`.
pub fn serve_session(
    (backend, tiers): (&mut dyn Backend, Option<&mut PrefixTiers>),
    limits: &Limits,
    compiler: &GrammarCompiler,
    mapped: &MappedFiles,
    session: &mut Session,
    health: &mut HealthTracker<'_>,
    wait: impl FnMut(&mut Receiver<Change>) -> Option<Change>,
) -> Result<()> {
    // A stream that has waited here since before a reload has requests for other weights.
    if !Arc::ptr_eq(&session.metadata, &health.status.metadata()) {
        return Ok(());
    }
    let start = Report { experts: Some(expert_counters(backend.stats())), ..Default::default() };
    let worker_metrics = WorkerMetrics::new(limits.backend_config.pages as u32, &start);
    let engine = Engine::new(backend, limits.clone()).with_grammars(compiler.clone()).with_tiers(tiers);
    catch_panic(|| step_loop(engine, mapped, session, health, worker_metrics, wait))
}

fn step_loop(
    engine: Engine<'_>,
    mapped: &MappedFiles,
    session: &mut Session,
    health: &mut HealthTracker<'_>,
    mut worker_metrics: WorkerMetrics,
    mut wait: impl FnMut(&mut Receiver<Change>) -> Option<Change>,
) -> Result<()> {
    let began = Instant::now();
    let mut engine = engine.with_stopwatch(move || began.elapsed());
    let mut disk_read_bytes = engine.disk_read_bytes();
    while !engine.is_drained() {
        if engine.is_idle() {
            let Some(change) = wait(&mut session.changes) else { break };
            engine.apply(change);
        }
        while let Ok(change) = session.changes.try_recv() {
            engine.apply(change);
        }
        if session.changes.is_closed() {
            break;
        }
        engine.set_time(began.elapsed());
        let report = engine.step()?;
        mapped.verify_step()?;
        health.observe(&report);
        if engine.take_head_failure() {
            health.status.warn(&[HEAD_FAILED.into()]);
        }
        worker_metrics.observe(&report);
        let before = std::mem::replace(&mut disk_read_bytes, engine.disk_read_bytes());
        worker_metrics.disk_read_bytes.increment(disk_read_bytes - before);
        if session.reports.blocking_send(WorkerMessage { kind: Some(Kind::Report(report)) }).is_err() {
            break;
        }
    }
    engine.persist(|| mapped.verify())?;
    engine.close()
}

/// Keeps the status true to how requests end.
pub struct HealthTracker<'a> {
    status: &'a Status,
    degraded: Vec<String>,
    not_finite: u64,
    /// No request has ended well since the last one with logits that were not finite.
    suspect: bool,
    /// When steps have failed since a request last ended well.
    failures: Vec<Instant>,
}

impl<'a> HealthTracker<'a> {
    pub fn new(status: &'a Status) -> Self {
        Self { status, degraded: Vec::new(), not_finite: 0, suspect: false, failures: Vec::new() }
    }

    /// Takes the reasons that hold for as long as what was just loaded.
    pub fn degrade(&mut self, reasons: &[String]) {
        reasons.iter().for_each(|reason| tracing::warn!("degraded: {reason}"));
        self.degraded = reasons.to_vec();
    }

    /// Notes a failed step. It is an error if the device is given up.
    pub fn fail(&mut self, error: &Error) -> std::result::Result<(), Failure> {
        self.failures.retain(|failure| failure.elapsed() < FAILURE_WINDOW);
        self.failures.push(Instant::now());
        if self.failures.len() == MAX_FAILURES {
            let error = Error::Failed(format!("the device failed {MAX_FAILURES} times, last with: {error}"));
            return Err(Failure { error, retry: Retry::AfterRest });
        }
        // The scheduler takes the running requests back when it sees this status, or the stream's end.
        tracing::error!("a step failed, so the model is loaded again: {error}");
        self.status.loading("recovering", 0, 0);
        self.status.warn_again(Recurring::Reload, format!("the model was loaded again after a step failed: {error}"));
        Ok(())
    }

    /// Loads the same weights again, from the files that are open.
    pub fn reload(
        &self,
        setup: &Setup,
        failed: Box<dyn Backend>,
        error: &Error,
    ) -> std::result::Result<Box<dyn Backend>, Failure> {
        drop(failed);
        let Setup { device, program, limits, choices, files, shared_plan, .. } = setup;
        let loaded = startup::load(
            &**device,
            program,
            &limits.backend_config,
            choices,
            files,
            shared_plan.as_ref(),
            self.status,
        );
        files.verify().map_err(|error| Failure::reload(error, self.status))?;
        loaded.map_err(|again| {
            Error::Failed(format!("a step failed ({error}), and so did loading again ({})", again.error)).into()
        })
    }

    /// Forgets the failures so far.
    pub fn clear(&mut self) {
        self.failures.clear();
    }

    fn observe(&mut self, report: &Report) {
        for finish in report.updates.iter().filter_map(|update| update.finish.as_ref()) {
            match finish.reason() {
                FinishReason::Failed => {
                    tracing::error!("a request failed: {}", finish.message);
                    self.not_finite += 1;
                    self.suspect = true;
                    let warning = format!("requests that failed on logits that were not finite: {}", self.not_finite);
                    self.status.warn_again(Recurring::NotFinite, warning);
                }
                FinishReason::Stop | FinishReason::Length => {
                    self.clear();
                    if !std::mem::take(&mut self.suspect) {
                        continue;
                    }
                }
                _ => continue,
            }
            self.publish();
        }
    }

    pub fn publish(&self) {
        let suspicion = self.suspect.then(|| "the last request failed on logits that were not finite".to_owned());
        self.status.serving(&self.degraded.iter().cloned().chain(suspicion).collect::<Vec<_>>());
    }
}

#[cfg(test)]
mod tests;
