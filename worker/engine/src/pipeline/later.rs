//! A stage after the first, which answers what comes round the ring and has no requests of its own.

use std::time::Duration;

use spillway_ir::SHORT_ROWS;
use spillway_proto::stage_message::Kind;
use spillway_proto::{Change, Report, WorkerMessage, change, worker_message};
use tokio::runtime::Handle;
use tokio::sync::mpsc::Receiver;
use tokio::sync::watch;

use super::ring::{Neighbours, Ring};
use super::{Halt, StageWorker, cannot_serve};
use crate::engine::{StepStats, expert_counters, residency};
use crate::serve::{Session, catch_panic};
use crate::startup::retry::Failure;
use crate::worker_metrics::WorkerMetrics;

/// The least time between two reports.
const REPORT_INTERVAL: Duration = Duration::from_millis(50);
/// Sampling in this many steps clears the device's earlier failures, as a finished request does at the first stage.
const CLEARING_STEPS: usize = 16;
const WAITING: &str = "waiting for the first stage";

/// Passes the stage's latest totals to the scheduler.
pub struct Reporter(watch::Sender<Report>);

impl Reporter {
    /// Keeps each stream to the scheduler until that says Drain.
    pub fn start(runtime: &Handle, mut sessions: Receiver<Session>) -> Self {
        let (latest, mut reports) = watch::channel(Report::default());
        runtime.spawn(async move {
            while let Some(mut session) = sessions.recv().await {
                loop {
                    tokio::select! {
                        change = session.changes.recv() => {
                            if matches!(change, None | Some(Change { kind: Some(change::Kind::Drain(_)), .. })) {
                                break;
                            }
                        }
                        Ok(()) = reports.changed() => {
                            let kind = Some(worker_message::Kind::Report(reports.borrow_and_update().clone()));
                            let _ = session.reports.send(WorkerMessage { kind }).await;
                            tokio::time::sleep(REPORT_INTERVAL).await;
                        }
                    }
                }
            }
        });
        Self(latest)
    }
}

pub fn serve(mut worker: StageWorker<'_>, neighbours: &mut Neighbours, reporter: &Reporter) -> Result<(), Failure> {
    while !neighbours.is_stopping() {
        match worker.shard {
            Some(_) => worker.health.publish(),
            None => worker.status.waiting(WAITING, "", ""),
        }
        let Ok(mut ring) = neighbours.join() else { continue };
        let Err(halt) = follow(&mut worker, &mut ring, reporter);
        let loss = worker.explain(&halt);
        tracing::debug!("the stages are no longer linked: {}", loss.why);
        ring.end(&loss);
        worker.recover(halt)?;
    }
    Ok(())
}

fn follow(
    worker: &mut StageWorker<'_>,
    ring: &mut Ring,
    reporter: &Reporter,
) -> Result<std::convert::Infallible, Halt> {
    let out_of_turn = || Err(Ring::out_of_turn().into());
    let (Kind::Discovery(mut discovery), _) = ring.receive(Duration::ZERO)? else { return out_of_turn() };
    discovery.stages.push(worker.info());
    ring.send(Kind::Discovery(discovery), Vec::new());

    let (decision, _) = ring.receive(Duration::ZERO)?;
    ring.send(decision.clone(), Vec::new());
    let stage = worker.stage;
    let (shard, health) = match decision {
        Kind::LayerSplit(split) => worker.load(&split)?,
        Kind::ConfigMismatch(mismatch) => return Err(worker.report_mismatch(mismatch, ring)),
        _ => return out_of_turn(),
    };
    health.publish();

    let mut stats = StepStats::new(shard.backend.stats());
    let start = Report { experts: Some(expert_counters(shard.backend.stats())), ..Default::default() };
    let (mut worker_metrics, mut sampling_steps) = (WorkerMetrics::new(0, &start), 0);
    loop {
        let changed = async { cannot_serve(stage, &shard.setup.mapped.changed().await) };
        let (step, hidden) = match ring.receive_unless(shard.spin, changed)? {
            (Kind::Step(step), hidden) => (step, hidden),
            (Kind::Ready(mut ready), _) => {
                ready.limits.push(shard.limits());
                ring.send(Kind::Ready(ready), Vec::new());
                continue;
            }
            (ping @ Kind::Ping(_), hidden) => {
                ring.send(ping, hidden);
                continue;
            }
            _ => return out_of_turn(),
        };
        let (drafting, samples) = (step.drafting, !step.sample_requests.is_empty());
        let runs = Vec::from_iter(step.sequences.iter().map(|it| (it.position as usize, it.rows as usize)));
        let (kind, hidden) = catch_panic(|| shard.run(step, hidden)).map_err(Halt::Failed)?;
        ring.send(kind, hidden);
        if drafting {
            continue;
        }
        sampling_steps += usize::from(samples);
        if sampling_steps == CLEARING_STEPS {
            health.clear();
        }
        stats.launched(runs.iter().copied(), runs.iter().any(|&(_, rows)| rows > SHORT_ROWS));
        stats.collected(shard.backend.stats());
        reporter.0.send_modify(|report| {
            (report.experts, report.work) = (Some(expert_counters(shard.backend.stats())), Some(stats.work()));
            report.residency = shard.backend.take_residency().as_deref().map(residency).or(report.residency.take());
            worker_metrics.observe(report);
        });
    }
}
