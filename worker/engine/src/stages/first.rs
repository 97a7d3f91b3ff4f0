//! The first stage, which forms the ring and runs the engine over it.

use std::time::{Duration, Instant};

use spillway_ir::{BackendConfig, Error};
use spillway_proto::relay::Kind;
use spillway_proto::{Lap, Roll, Split, StageLimits, Survey};
use tokio::sync::mpsc::Receiver;

use super::part::Part;
use super::pipeline::Pipeline;
use super::ring::{Lost, Neighbours, Ring};
use super::{Halt, Member, split, terms};
use crate::engine::{Drafting, Limits};
use crate::plan::capacity;
use crate::retry::Failure;
use crate::serve::{Session, attend};
use crate::status::without_sizes;
use crate::trial;
use crate::weights::MappedFiles;

const FIRST_RETRY: Duration = Duration::from_millis(10);
const SLOWEST_RETRY: Duration = Duration::from_millis(500);
/// How many laps a new ring is timed over.
const LAPS: usize = 21;
/// It starts with [`spillway_proto::WAITING_FOR`].
const WAITING: &str = "waiting for the other stages";
const REMEDY: &str = "if this lasts, see that every stage has been started, that each can reach the next at its \
                      --advertise-host and --port, and that all have the same cluster token and --tls-ca";
const CREDENTIALS: &str = "give every stage the same SPILLWAY_CLUSTER_TOKEN and --tls-ca, and with TLS a --tls-cert that is \
                           in date, names its --advertise-host and allows both server and client authentication";

pub fn serve(
    mut member: Member<'_>,
    neighbours: &mut Neighbours,
    sessions: &mut Receiver<Session>,
) -> Result<(), Failure> {
    let (mut pause, mut told) = (FIRST_RETRY, None);
    member.status.loading(WAITING, 0, 0);
    while !neighbours.is_stopping() {
        let mut served = false;
        let halt = neighbours.start().map_or_else(Halt::Lost, |mut ring| {
            let Err(halt) = lead(&mut member, &mut ring, sessions, &mut served);
            ring.end(&member.explain(&halt));
            halt
        });
        let Lost { why, is_refusal } = member.explain(&halt);
        if member.status.watch().borrow().draining || neighbours.is_stopping() {
            break;
        }
        member.recover(halt)?;
        pause = if served { FIRST_RETRY } else { SLOWEST_RETRY.min(2 * pause) };
        if is_refusal {
            member.status.unavailable(Error::unavailable(why, CREDENTIALS));
        } else {
            member.status.waiting(WAITING, &why, REMEDY);
            // While a group starts, its stages are expected to be missing for a moment.
            let cause = Some(without_sizes(&why));
            if served || (pause == SLOWEST_RETRY && told != cause) {
                tracing::warn!("{WAITING}: {why}");
                told = cause;
            }
        }
        std::thread::sleep(pause);
    }
    // The link lets a draining worker go once it no longer serves.
    member.status.loading("stopping", 0, 0);
    Ok(())
}

type Halted = Result<std::convert::Infallible, Halt>;

fn lead(member: &mut Member<'_>, ring: &mut Ring, sessions: &mut Receiver<Session>, served: &mut bool) -> Halted {
    let (count, status) = (member.stage.count, member.status);
    let offers = match lap(ring, Kind::Survey(Survey { offers: vec![member.offer()] }))? {
        Kind::Survey(Survey { offers }) if offers.len() == count => offers,
        _ => return Err(Ring::out_of_turn().into()),
    };
    if let Some(discord) = terms::discord(&offers) {
        lap(ring, Kind::Discord(discord.clone()))?;
        return Err(member.differ(discord, ring));
    }
    let split = Split { portions: split::portions(&member.sizes, &offers, &member.stage.layer_split) };
    lap(ring, Kind::Split(split.clone()))?;
    let (part, vitals) = member.load(&split)?;
    status.loading(WAITING, 0, 0);
    let limits = match lap(ring, Kind::Roll(Roll { limits: vec![part.limits()] }))? {
        Kind::Roll(Roll { limits }) if limits.len() == count => least(part.setup.limits, &limits),
        _ => return Err(Ring::out_of_turn().into()),
    };
    time(ring, part)?;
    if let Some(coarse) = part.setup.coarse.clone() {
        let files = part.setup.files.clone();
        let mut pipeline = Pipeline::new(part, ring, limits.backend_config.fixed_pages());
        let tried = trial::run(&mut pipeline, &limits, &coarse, &files, status);
        tried.map_err(|failure| pipeline.loss.map_or(Halt::Fatal(failure), Halt::Lost))?;
        part.setup.coarse = None;
    }
    status
        .edit(|status| status.capacity = Some(capacity(&limits.backend_config, limits.prefill_tokens, limits.context)));
    vitals.publish();
    *served = true;

    let (compiler, mapped, mut idler) = (part.setup.compiler.clone(), part.setup.mapped.clone(), ring.idler());
    let mut pipeline = Pipeline::new(part, ring, limits.backend_config.fixed_pages());
    let verify = || mapped.verify().map_err(|error| Failure::reload(error, status));
    // Each stage checks its files as it passes a step on, so the step loop has none to check.
    let unchecked = MappedFiles::default();
    loop {
        let session = idler.wait(mapped.unless_changed(sessions.recv()))?;
        verify()?;
        let mut session = session.ok_or_else(Lost::stopping)?;
        // The scheduler hears this before the stream ends.
        let unlinked = || status.loading(WAITING, 0, 0);
        // If the ring breaks while there is nothing to run, the stream ends, and the next turn finds out why.
        let wait = |changes: &mut Receiver<_>| {
            idler.wait(mapped.unless_changed(changes.recv())).inspect_err(|_| unlinked()).ok().flatten()
        };
        let attended = attend(&mut pipeline, limits, &compiler, &unchecked, &mut session, vitals, wait);
        verify()?;
        if let Err(error) = attended {
            unlinked();
            return Err(pipeline.loss.map_or(Halt::Failed(error), Halt::Lost));
        }
    }
}

/// Sends a message round the ring.
fn lap(ring: &mut Ring, kind: Kind) -> Result<Kind, Lost> {
    ring.send(kind, Vec::new());
    Ok(ring.receive(Duration::ZERO)?.0)
}

/// Logs what the hops add to a token.
fn time(ring: &mut Ring, part: &Part) -> Result<(), Lost> {
    let mut laps = [Duration::ZERO; LAPS];
    for lap in &mut laps {
        let began = Instant::now();
        ring.send(Kind::Lap(Lap {}), vec![0.0; part.width()]);
        ring.receive(part.eager)?;
        *lap = began.elapsed();
    }
    laps.sort_unstable();
    let (lap_microseconds, shared_memory) = (laps[LAPS / 2].as_micros() as u64, ring.shares_memory());
    tracing::info!(lap_microseconds, shared_memory, "the stages are linked");
    Ok(())
}

/// What every stage can do.
fn least(own: Limits, stages: &[StageLimits]) -> Limits {
    let least = |figure: fn(&StageLimits) -> u32| stages.iter().map(figure).min().unwrap_or(0) as usize;
    let (pages, max_num_batched_tokens) = (least(|it| it.pages), least(|it| it.step_tokens));
    let backend_config = BackendConfig {
        max_num_batched_tokens,
        sequences: least(|it| it.sequences),
        state_slots: least(|it| it.state_slots),
        pages,
        elastic_pages: pages.saturating_sub(least(|it| it.own_pages)),
        ..own.backend_config
    };
    Limits {
        backend_config,
        prefill_tokens: least(|it| it.prefill_tokens).min(max_num_batched_tokens),
        context: least(|it| it.context),
        recurrent: stages.iter().any(|it| it.recurrent),
        drafting: Drafting { head: stages.last().is_some_and(|it| it.has_draft_head), ..own.drafting },
        stages: stages.len(),
        ..own
    }
}
