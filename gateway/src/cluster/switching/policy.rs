//! Which model to load or evict next. It has no clock and no I/O.
//!
//! Models load one at a time, since each plans with the memory that is free, in the order of their oldest waiting
//! request. Eviction is LRU. Where models compete, each gets a turn of several times its load time, so that most time
//! goes into serving.

use std::time::Duration;

/// A model in use keeps its place for this many times as long as it took to load.
const TURN_PER_LOAD: u32 = 4;
const MIN_TURN: Duration = Duration::from_secs(2);
const MAX_TURN: Duration = Duration::from_secs(60);
/// A model that was still in use this long after another was asked for has a client of its own. One client that goes
/// from model to model overlaps with itself by less.
const OVERLAP: Duration = Duration::from_millis(100);
/// The bounds of how long an idle model waits for such a client's next request. Between them it is the load time.
const MIN_LINGER: Duration = Duration::from_millis(250);
const MAX_LINGER: Duration = Duration::from_secs(5);

/// Times are measured from any fixed moment.
pub type Time = Duration;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Phase {
    #[default]
    Unloaded,
    Loading,
    /// It takes requests.
    Open,
    /// It is to make room for another model, once its running requests have finished. New ones wait.
    Evicting,
    /// The same for any other cause, which is not taken back.
    Unloading,
}

/// What is known of one model.
#[derive(Debug, Clone, Default)]
pub struct Standing {
    pub phase: Phase,
    pub running: usize,
    /// When the oldest of the requests that wait for it arrived.
    pub wanted_since: Option<Time>,
    /// Now, if it has running requests.
    pub last_used: Time,
    pub opened: Time,
    pub load_time: Duration,
    pub idle_unload: Option<Duration>,
    pub is_asked_to_unload: bool,
    /// The loaded models for which it found no room, by their places in the list. Empty if it has not tried since one
    /// was unloaded.
    pub in_the_way: Vec<usize>,
}

/// Each has a model's place in the list.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Action {
    Load(usize),
    Unload(usize),
    Enter(usize, Phase),
}

/// The next thing to do, if any.
pub fn next(models: &[Standing], now: Time) -> Option<Action> {
    let unloaded = models.iter().enumerate().filter(|(_, model)| model.phase == Phase::Unloaded);
    let wanted = unloaded.filter_map(|(index, model)| Some((model.wanted_since?, index))).min();
    if let Some(action) = (0..models.len()).find_map(|index| wind_down(index, &models[index], wanted.is_some(), now)) {
        return Some(action);
    }
    let (wanted_since, index) = wanted?;
    if models.iter().any(|model| model.phase == Phase::Loading) {
        return None;
    }
    let in_the_way = &models[index].in_the_way;
    if in_the_way.iter().any(|&other| matches!(models[other].phase, Phase::Evicting | Phase::Unloading)) {
        return None;
    }
    let open = in_the_way.iter().copied().filter(|&other| models[other].phase == Phase::Open);
    match open.min_by_key(|&other| (models[other].last_used, models[other].opened)) {
        Some(victim) => models[victim].yields(wanted_since, now).then_some(Action::Enter(victim, Phase::Evicting)),
        None => Some(Action::Load(index)),
    }
}

fn wind_down(index: usize, model: &Standing, room_is_wanted: bool, now: Time) -> Option<Action> {
    let has_expired = model.idle_unload.is_some_and(|limit| model.running == 0 && model.idle_for(now) >= limit);
    match model.phase {
        Phase::Open if model.is_asked_to_unload || has_expired => Some(Action::Enter(index, Phase::Unloading)),
        Phase::Loading if model.is_asked_to_unload && model.wanted_since.is_none() => {
            Some(Action::Enter(index, Phase::Unloading))
        }
        // Whoever wanted the room has hung up.
        Phase::Evicting if !room_is_wanted => Some(Action::Enter(index, Phase::Open)),
        Phase::Evicting | Phase::Unloading if model.running == 0 => Some(Action::Unload(index)),
        _ => None,
    }
}

impl Standing {
    fn idle_for(&self, now: Time) -> Duration {
        now.saturating_sub(self.last_used)
    }

    /// Whether its turn is over, for a model that has been wanted since that time.
    fn yields(&self, wanted_since: Time, now: Time) -> bool {
        let turn = (self.load_time * TURN_PER_LOAD).clamp(MIN_TURN, MAX_TURN);
        let is_contested = self.last_used > wanted_since + OVERLAP;
        let linger = if is_contested { self.load_time.clamp(MIN_LINGER, MAX_LINGER) } else { Duration::ZERO };
        now >= self.opened + turn || self.running == 0 && self.idle_for(now) >= linger
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const TICK: Duration = Duration::from_millis(50);
    const LOAD_TIME: Duration = Duration::from_secs(5);

    /// Sends a request, waits for the reply, pauses, and goes on to the next of its models.
    #[derive(Debug, Clone)]
    struct Client {
        models: Vec<usize>,
        reply: Duration,
        pause: Duration,
    }

    #[derive(Clone, Copy)]
    enum Doing {
        PausingUntil(Time),
        WaitingSince(Time),
        RunningUntil(Time),
    }

    #[derive(Default)]
    struct Outcome {
        loads: Vec<usize>,
        replies: usize,
        longest_wait: Duration,
    }

    /// Runs the clients for ten minutes against three models, of which `room` fit at once.
    fn simulate(clients: &[Client], room: usize) -> Outcome {
        let (mut models, mut outcome) = (vec![Standing::default(); 3], Outcome::default());
        let mut states = vec![(Doing::PausingUntil(Time::ZERO), 0); clients.len()];
        for now in (0..12_000).map(|tick| TICK * tick) {
            for model in &mut models {
                if model.phase == Phase::Loading && now >= model.opened {
                    (model.phase, model.last_used) = (Phase::Open, now);
                }
                (model.running, model.wanted_since) = (0, None);
            }
            for (client, (doing, sent)) in clients.iter().zip(&mut states) {
                let model = &mut models[client.models[*sent % client.models.len()]];
                match *doing {
                    Doing::PausingUntil(end) if now >= end => *doing = Doing::WaitingSince(now),
                    Doing::RunningUntil(end) if now >= end => {
                        (*doing, *sent) = (Doing::PausingUntil(now + client.pause), *sent + 1);
                        outcome.replies += 1;
                    }
                    _ => {}
                }
                if let Doing::WaitingSince(since) = *doing {
                    outcome.longest_wait = outcome.longest_wait.max(now - since);
                    match model.phase {
                        Phase::Open => *doing = Doing::RunningUntil(now + client.reply),
                        _ => model.wanted_since = Some(model.wanted_since.map_or(since, |other| other.min(since))),
                    }
                }
                if let Doing::RunningUntil(_) = *doing {
                    assert!(
                        !matches!(model.phase, Phase::Unloaded | Phase::Loading),
                        "it was unloaded under a request"
                    );
                    (model.running, model.last_used) = (model.running + 1, now);
                }
            }
            while let Some(action) = next(&models, now) {
                let loaded = Vec::from_iter((0..3).filter(|&index| models[index].phase != Phase::Unloaded));
                match action {
                    Action::Load(index) if loaded.len() == room => models[index].in_the_way = loaded,
                    Action::Load(index) => {
                        let model = &mut models[index];
                        (model.phase, model.opened, model.load_time) = (Phase::Loading, now + LOAD_TIME, LOAD_TIME);
                        outcome.loads.push(index);
                    }
                    Action::Unload(index) => {
                        models[index].phase = Phase::Unloaded;
                        models.iter_mut().for_each(|model| model.in_the_way.clear());
                    }
                    Action::Enter(index, phase) => models[index].phase = phase,
                }
            }
        }
        outcome
    }

    fn client(models: &[usize], reply_ms: u64, pause_ms: u64) -> Client {
        Client { models: models.into(), reply: Duration::from_millis(reply_ms), pause: Duration::from_millis(pause_ms) }
    }

    #[test]
    fn two_clients_that_alternate_spend_most_time_being_served() {
        for pause_ms in [0, 1000, 3000] {
            let outcome = simulate(&[client(&[0], 500, pause_ms), client(&[1], 500, pause_ms)], 1);
            assert!(outcome.loads.len() <= 600 / 25 + 1, "{} loads", outcome.loads.len());
            assert!(outcome.replies >= 5 * outcome.loads.len());
        }
    }

    #[test]
    fn one_client_that_switches_waits_only_for_the_load() {
        assert_eq!(simulate(&[client(&[0, 1, 2], 500, 0)], 1).longest_wait, LOAD_TIME);
    }

    #[test]
    fn the_least_recently_used_makes_room() {
        let outcome = simulate(&[client(&[0, 1, 0, 2], 500, 100)], 2);
        assert_eq!(outcome.loads[..6], [0, 1, 2, 1, 2, 1]);
    }

    #[test]
    fn an_eviction_is_taken_back_if_nobody_wants_the_room() {
        let evicting = Standing { phase: Phase::Evicting, running: 1, ..Standing::default() };
        assert_eq!(next(&[evicting, Standing::default()], TICK), Some(Action::Enter(0, Phase::Open)));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 24, rng_seed: RngSeed::Fixed(24), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn no_request_starves(
            clients in prop::collection::vec((prop::collection::vec(0..3usize, 1..4), 50..9000u64, 0..9000u64), 1..6),
            room in 1..3usize,
        ) {
            let clients = Vec::from_iter(clients.iter().map(|(models, reply, pause)| client(models, *reply, *pause)));
            // At worst its own model is winding down, and both others have a turn first.
            let (turn, reply) = (LOAD_TIME * TURN_PER_LOAD, Duration::from_secs(9));
            let limit = reply + (LOAD_TIME + turn + reply) * 2 + LOAD_TIME + TICK * 10;
            prop_assert!(simulate(&clients, room).longest_wait <= limit);
        }
    }
}
