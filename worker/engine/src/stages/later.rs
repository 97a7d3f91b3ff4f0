//! A stage after the first, which answers what comes round the ring and has no requests of its own.

use std::time::Duration;

use spillway_ir::SHORT_ROWS;
use spillway_proto::relay::Kind;
use spillway_proto::{Change, Report, WorkerMessage, change, worker_message};
use tokio::runtime::Handle;
use tokio::sync::mpsc::Receiver;
use tokio::sync::watch;

use super::ring::{Neighbours, Ring};
use super::{Halt, Member, cannot_serve};
use crate::engine::{Tally, expert_counters, residency};
use crate::meter::Meter;
use crate::retry::Failure;
use crate::serve::{Session, guarded};

/// The least time between two reports.
const REPORT_INTERVAL: Duration = Duration::from_millis(50);
/// Drawing in this many steps clears the device of its earlier failures, as it would a request of suspicion.
const CLEARING_STEPS: usize = 16;
/// It starts with [`spillway_proto::WAITING_FOR`].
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

pub fn serve(mut member: Member<'_>, neighbours: &mut Neighbours, reporter: &Reporter) -> Result<(), Failure> {
    while !neighbours.is_stopping() {
        match member.part {
            Some(_) => member.vitals.publish(),
            None => member.status.loading(WAITING, 0, 0),
        }
        let Ok(mut ring) = neighbours.join() else { continue };
        let Err(halt) = follow(&mut member, &mut ring, reporter);
        let loss = member.explain(&halt);
        tracing::debug!("the stages are no longer linked: {}", loss.why);
        ring.end(&loss);
        member.recover(halt)?;
    }
    Ok(())
}

fn follow(member: &mut Member<'_>, ring: &mut Ring, reporter: &Reporter) -> Result<std::convert::Infallible, Halt> {
    let out_of_turn = || Err(Ring::out_of_turn().into());
    let (Kind::Survey(mut survey), _) = ring.receive(Duration::ZERO)? else { return out_of_turn() };
    survey.offers.push(member.offer());
    ring.send(Kind::Survey(survey), Vec::new());

    let (verdict, _) = ring.receive(Duration::ZERO)?;
    ring.send(verdict.clone(), Vec::new());
    let stage = member.stage;
    let (part, vitals) = match verdict {
        Kind::Split(split) => member.load(&split)?,
        Kind::Discord(discord) => return Err(member.differ(discord, ring)),
        _ => return out_of_turn(),
    };
    vitals.publish();

    let mut tally = Tally::new(part.backend.stats());
    let start = Report { experts: Some(expert_counters(part.backend.stats())), ..Default::default() };
    let (mut meter, mut drawing_steps) = (Meter::new(0, &start), 0);
    loop {
        let changed = async { cannot_serve(stage, &part.setup.mapped.changed().await) };
        let (step, hidden) = match ring.receive_unless(part.eager, changed)? {
            (Kind::Step(step), hidden) => (step, hidden),
            (Kind::Roll(mut roll), _) => {
                roll.limits.push(part.limits());
                ring.send(Kind::Roll(roll), Vec::new());
                continue;
            }
            (lap @ Kind::Lap(_), hidden) => {
                ring.send(lap, hidden);
                continue;
            }
            _ => return out_of_turn(),
        };
        let (drafting, draws) = (step.drafting, !step.picks.is_empty());
        let runs = Vec::from_iter(step.sequences.iter().map(|it| (it.position as usize, it.rows as usize)));
        let (kind, hidden) = guarded(|| part.run(step, hidden)).map_err(Halt::Failed)?;
        ring.send(kind, hidden);
        if drafting {
            continue;
        }
        drawing_steps += usize::from(draws);
        if drawing_steps == CLEARING_STEPS {
            vitals.clear();
        }
        tally.launched(runs.iter().copied(), runs.iter().any(|&(_, rows)| rows > SHORT_ROWS));
        tally.collected(part.backend.stats());
        reporter.0.send_modify(|report| {
            (report.experts, report.work) = (Some(expert_counters(part.backend.stats())), Some(tally.work()));
            report.residency = part.backend.take_residency().as_deref().map(residency).or(report.residency.take());
            meter.observe(report);
        });
    }
}
