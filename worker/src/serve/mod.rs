//! The device thread: runs the step loop for one stream after another, and reloads after a failure.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use spillway_backend::{Backend, Error, Result};
use spillway_proto::worker_message::Kind;
use spillway_proto::{Change, EndReason, Report, WorkerMessage};
use tokio::sync::mpsc::{Receiver, Sender};

use crate::Config;
use crate::engine::{Engine, expert_counters};
use crate::meter::Meter;
use crate::startup::{self, Setup};
use crate::status::Status;

/// A device that fails this often within the window, and finishes no request meanwhile, is given up. It is more than
/// one request can cause before the scheduler fails it.
const MAX_FAILURES: usize = 5;
const FAILURE_WINDOW: Duration = Duration::from_secs(600);

/// One stream to the scheduler. Requests last no longer than it does, and either side ends it by dropping its half.
pub struct Session {
    pub changes: Receiver<Change>,
    pub reports: Sender<WorkerMessage>,
}

/// Returns when the link is gone, or the worker is unavailable for good.
pub fn run(config: &Config, status: &Status, mut sessions: Receiver<Session>) {
    let served = guarded(|| {
        let (setup, backend) = startup::start(config, status)?;
        serve(&setup, backend, status, &mut sessions)
    });
    if let Err(error) = served {
        status.unavailable(error);
    }
}

fn guarded(work: impl FnOnce() -> Result<()>) -> Result<()> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Error::Failed(format!("internal error: {}", message.unwrap_or("a panic"))))
    })
}

fn serve(
    setup: &Setup,
    mut backend: Box<dyn Backend>,
    status: &Status,
    sessions: &mut Receiver<Session>,
) -> Result<()> {
    let mut vitals = Vitals { status, degraded: &setup.degraded, not_finite: 0, suspect: false, failures: Vec::new() };
    setup.degraded.iter().for_each(|reason| tracing::warn!("degraded: {reason}"));
    vitals.publish();
    while let Some(mut session) = sessions.blocking_recv() {
        let start = Report { experts: Some(expert_counters(backend.stats())), ..Default::default() };
        let meter = Meter::new(setup.limits.layout.pages as u32, &start);
        let engine = Engine::new(&mut *backend, setup.limits).with_grammars(setup.compiler.clone());
        let Err(error) = guarded(|| attend(engine, &mut session, &mut vitals, meter)) else {
            continue;
        };
        let failures = &mut vitals.failures;
        failures.retain(|failure| failure.elapsed() < FAILURE_WINDOW);
        failures.push(Instant::now());
        if failures.len() == MAX_FAILURES {
            return Err(Error::Failed(format!("the device failed {MAX_FAILURES} times, last with: {error}")));
        }
        // The scheduler takes the running requests back when it sees this status, or the stream's end.
        tracing::error!("a step failed, so the model is loaded again: {error}");
        status.loading("recovering", 0, 0);
        warn(status, "the model was loaded again after a step failed", &error.to_string());
        drop((session, backend));
        backend = startup::load(&*setup.device, &setup.program, &setup.limits.layout, &setup.choices, status)
            .map_err(|again| Error::Failed(format!("a step failed ({error}), and so did loading again ({again})")))?;
        vitals.publish();
    }
    Ok(())
}

/// The step loop. It sleeps while there is nothing to run.
fn attend(mut engine: Engine<'_>, session: &mut Session, vitals: &mut Vitals<'_>, mut meter: Meter) -> Result<()> {
    let began = Instant::now();
    while !engine.is_drained() {
        if engine.is_idle() {
            session.changes.blocking_recv().into_iter().for_each(|change| engine.apply(change));
        }
        while let Ok(change) = session.changes.try_recv() {
            engine.apply(change);
        }
        if session.changes.is_closed() {
            break;
        }
        engine.set_time(began.elapsed());
        let report = engine.step()?;
        vitals.observe(&report);
        meter.observe(&report);
        if session.reports.blocking_send(WorkerMessage { kind: Some(Kind::Report(report)) }).is_err() {
            break;
        }
    }
    engine.close()
}

/// Keeps the status true to how requests end.
struct Vitals<'a> {
    status: &'a Status,
    degraded: &'a [String],
    not_finite: u64,
    /// No request has ended well since the last one with logits that were not finite.
    suspect: bool,
    /// When steps have failed since a request last ended well.
    failures: Vec<Instant>,
}

impl Vitals<'_> {
    fn observe(&mut self, report: &Report) {
        for ending in report.updates.iter().filter_map(|update| update.ending.as_ref()) {
            match ending.reason() {
                EndReason::Failed => {
                    tracing::error!("a request failed: {}", ending.message);
                    self.not_finite += 1;
                    self.suspect = true;
                    warn(
                        self.status,
                        "requests that failed on logits that were not finite",
                        &self.not_finite.to_string(),
                    );
                }
                EndReason::Stop | EndReason::Length => {
                    self.failures.clear();
                    if !std::mem::take(&mut self.suspect) {
                        continue;
                    }
                }
                _ => continue,
            }
            self.publish();
        }
    }

    fn publish(&self) {
        let suspicion = self.suspect.then(|| "the last request failed on logits that were not finite".to_owned());
        self.status.serving(&self.degraded.iter().cloned().chain(suspicion).collect::<Vec<_>>());
    }
}

/// Adds a warning, in place of an earlier one on the same subject.
fn warn(status: &Status, subject: &str, detail: &str) {
    status.edit(|status| {
        status.warnings.retain(|warning| !warning.starts_with(subject));
        status.warnings.push(format!("{subject}: {detail}"));
    });
}

#[cfg(test)]
mod tests;
