//! The first stage, which forms the ring and runs the engine over it.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use spillway_ir::{BackendConfig, Error};
use spillway_proto::stage_message::Kind;
use spillway_proto::{Discovery, LayerSplit, Ping, Ready, StageLimits};
use tokio::sync::mpsc::Receiver;

use super::backend::Pipeline;
use super::ring::{Neighbours, Ring, RingError};
use super::shard::Shard;
use super::{Halt, StageWorker, fingerprint, split};
use crate::engine::Limits;
use crate::memory::capacity;
use crate::serve::{Session, serve_session};
use crate::spec_decode::DraftConfig;
use crate::startup::retry::Failure;
use crate::startup::sanity_check;
use crate::status::without_sizes;
use crate::weights::MappedFiles;

const FIRST_RETRY: Duration = Duration::from_millis(10);
const MAX_RETRY: Duration = Duration::from_millis(500);
/// How many pings a new ring is timed over.
const PINGS: usize = 21;
const WAITING: &str = "waiting for the other stages";
const REMEDY: &str = "if this lasts, see that every stage has been started, that each can reach the next at its \
                      --advertise-host and --port, and that all have the same cluster token and --tls-ca";
const CREDENTIALS: &str = "give every stage the same SPILLWAY_CLUSTER_TOKEN and --tls-ca, and with TLS a --tls-cert that is \
                           in date, names its --advertise-host and allows both server and client authentication";

pub fn serve(
    mut worker: StageWorker<'_>,
    neighbours: &mut Neighbours,
    sessions: &mut Receiver<Session>,
) -> Result<(), Failure> {
    let (mut pause, mut told) = (FIRST_RETRY, None);
    worker.status.waiting(WAITING, "", "");
    while !neighbours.is_stopping() {
        let mut served = false;
        let halt = neighbours.start().map_or_else(Halt::RingError, |mut ring| {
            let Err(halt) = lead(&mut worker, &mut ring, sessions, &mut served);
            ring.end(&worker.explain(&halt));
            halt
        });
        let RingError { why, is_refusal } = worker.explain(&halt);
        if worker.status.watch().borrow().draining || neighbours.is_stopping() {
            break;
        }
        worker.recover(halt)?;
        pause = if served { FIRST_RETRY } else { MAX_RETRY.min(2 * pause) };
        if is_refusal {
            worker.status.unavailable(Error::unavailable(why, CREDENTIALS));
        } else {
            worker.status.waiting(WAITING, &why, REMEDY);
            // While a group starts, its stages are expected to be missing for a moment.
            let cause = Some(without_sizes(&why));
            if served || (pause == MAX_RETRY && told != cause) {
                tracing::warn!("{WAITING}: {why}");
                told = cause;
            }
        }
        std::thread::sleep(pause);
    }
    // The link lets a draining worker go once it no longer serves.
    worker.status.loading("stopping", 0, 0);
    Ok(())
}

type Halted = Result<std::convert::Infallible, Halt>;

fn lead(worker: &mut StageWorker<'_>, ring: &mut Ring, sessions: &mut Receiver<Session>, served: &mut bool) -> Halted {
    let (count, status) = (worker.stage.count, worker.status);
    let stages = match send_round(ring, Kind::Discovery(Discovery { stages: vec![worker.info()] }))? {
        Kind::Discovery(Discovery { stages }) if stages.len() == count => stages,
        _ => return Err(Ring::out_of_turn().into()),
    };
    if let Some(mismatch) = fingerprint::mismatch(&stages) {
        send_round(ring, Kind::ConfigMismatch(mismatch.clone()))?;
        return Err(worker.report_mismatch(mismatch, ring));
    }
    let split = LayerSplit { layer_ranges: split::layer_ranges(&worker.sizes, &stages, &worker.stage.layer_split) };
    send_round(ring, Kind::LayerSplit(split.clone()))?;
    let (shard, health) = worker.load(&split)?;
    status.waiting(WAITING, "", "");
    let limits = match send_round(ring, Kind::Ready(Ready { limits: vec![shard.limits()] }))? {
        Kind::Ready(Ready { limits }) if limits.len() == count => least(shard.setup.limits.clone(), &limits),
        _ => return Err(Ring::out_of_turn().into()),
    };
    time(ring, shard)?;
    if let Some(precision_warning) = shard.setup.precision_warning.clone() {
        let files = shard.setup.files.clone();
        let mut pipeline = Pipeline::new(shard, ring, limits.backend_config.fixed_pages());
        let tried = sanity_check::run(&mut pipeline, &limits, &precision_warning, &files, status);
        tried.map_err(|failure| pipeline.loss.map_or(Halt::Fatal(failure), Halt::RingError))?;
        shard.setup.precision_warning = None;
    }
    status
        .edit(|status| status.capacity = Some(capacity(&limits.backend_config, limits.prefill_tokens, limits.context)));
    health.publish();
    *served = true;

    let (compiler, mapped, mut idle_waiter) =
        (shard.setup.compiler.clone(), shard.setup.mapped.clone(), ring.idle_waiter());
    let mut pipeline = Pipeline::new(shard, ring, limits.backend_config.fixed_pages());
    let verify = || mapped.verify().map_err(|error| Failure::reload(error, status));
    // Each stage checks its files as it passes a step on, so the step loop has none to check.
    let unchecked = MappedFiles::default();
    loop {
        let session = idle_waiter.wait(mapped.unless_changed(sessions.recv()))?;
        verify()?;
        let mut session = session.ok_or_else(RingError::stopping)?;
        // The scheduler hears this before the stream ends.
        let unlinked = || status.waiting(WAITING, "", "");
        // If the ring breaks while there is nothing to run, the stream ends, and the next turn finds out why.
        let wait = |changes: &mut Receiver<_>| {
            idle_waiter.wait(mapped.unless_changed(changes.recv())).inspect_err(|_| unlinked()).ok().flatten()
        };
        let served_session =
            serve_session((&mut pipeline, None), &limits, &compiler, &unchecked, &mut session, health, wait);
        verify()?;
        if let Err(error) = served_session {
            unlinked();
            return Err(pipeline.loss.map_or(Halt::Failed(error), Halt::RingError));
        }
    }
}

/// Sends a message round the ring.
fn send_round(ring: &mut Ring, kind: Kind) -> Result<Kind, RingError> {
    ring.send(kind, Vec::new());
    Ok(ring.receive(Duration::ZERO)?.0)
}

/// Logs what the hops add to a token.
fn time(ring: &mut Ring, shard: &Shard) -> Result<(), RingError> {
    let mut round_trips = [Duration::ZERO; PINGS];
    for round_trip in &mut round_trips {
        let began = Instant::now();
        ring.send(Kind::Ping(Ping {}), vec![0.0; shard.width()]);
        ring.receive(shard.spin)?;
        *round_trip = began.elapsed();
    }
    round_trips.sort_unstable();
    let (lap_microseconds, shared_memory) = (round_trips[PINGS / 2].as_micros() as u64, ring.shares_memory());
    tracing::info!(lap_microseconds, shared_memory, "the stages are linked");
    Ok(())
}

/// What every stage can do.
fn least(own: Limits, stages: &[StageLimits]) -> Limits {
    let least = |figure: fn(&StageLimits) -> u32| stages.iter().map(figure).min().unwrap_or(0) as usize;
    let (pages, max_num_batched_tokens) = (least(|it| it.pages), least(|it| it.max_num_batched_tokens));
    let backend_config = BackendConfig {
        max_num_batched_tokens,
        sequences: least(|it| it.sequences),
        state_slots: least(|it| it.state_slots),
        pages,
        elastic_pages: pages.saturating_sub(least(|it| it.fixed_pages)),
        ..own.backend_config
    };
    let windows = BTreeSet::from_iter(stages.iter().flat_map(|it| &it.windows).map(|&window| window as usize));
    Limits {
        backend_config,
        prefill_tokens: least(|it| it.prefill_tokens).min(max_num_batched_tokens),
        context: least(|it| it.context),
        recurrent: stages.iter().any(|it| it.recurrent),
        windows: windows.into_iter().collect(),
        drafting: DraftConfig { head: stages.last().is_some_and(|it| it.has_draft_head), ..own.drafting },
        stages: stages.len(),
        ..own
    }
}
