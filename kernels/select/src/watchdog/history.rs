//! The faults from before a process's restarts, and what is blamed for them.
//!
//! Each fault bans a kernel, gives up a device or is one of a few strikes toward either, so restarts come to an end.
//! A worker then tries the device again with exponential backoff.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use spillway_ir::PORTABLE;

/// Faults further apart than this many seconds are taken to be unrelated.
const WINDOW: u64 = 3600;
/// Faults of the whole model that ban its tuned kernels, and that give up a device which has none left.
const STRIKES_TO_BAN: usize = 2;
const STRIKES_TO_GIVE_UP: usize = 3;
/// How long a device stays given up, the first time and at most.
const FIRST_REST: Duration = Duration::from_secs(10);
const MAX_REST: Duration = Duration::from_secs(300);

/// What a device is doing.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Work {
    pub device: String,
    pub stage: Stage,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Stage {
    /// Opening or measuring the device.
    Query,
    /// One kernel runs alone.
    SelfTest(String),
    Loading,
    /// All these kernels run, and no back end says which of them was at fault.
    Serving(Vec<String>),
}

/// By device.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct History(BTreeMap<String, Record>);

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
struct Record {
    /// Why, by kernel.
    banned: BTreeMap<String, String>,
    given_up: Option<String>,
    #[serde(default)]
    readmissions: u32,
    /// The time and the words of each fault since the last ban.
    strikes: Vec<(u64, String)>,
}

impl History {
    /// Adds a fault that has just happened, such as `crashed with SIGILL`. Returns it in words.
    pub fn blame(&mut self, work: &Work, fault: &str) -> String {
        self.record(work, fault, SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs())
    }

    fn record(&mut self, Work { device, stage }: &Work, fault: &str, now: u64) -> String {
        let record = self.0.entry(device.clone()).or_default();
        let (doing, kernels) = match stage {
            Stage::Query => {
                return record.given_up.insert(format!("{device} {fault} while it was being examined")).clone();
            }
            Stage::SelfTest(kernel) => {
                let what = format!("{kernel} {fault} in its self-test");
                record.banned.insert(kernel.clone(), format!("it {fault} in its self-test"));
                if is_portable(kernel) {
                    record.given_up = Some(format!("{what}, and there is no kernel to take its place"));
                }
                return what;
            }
            Stage::Loading => ("loading the model", &[][..]),
            Stage::Serving(kernels) => ("a step", &kernels[..]),
        };
        let what = format!("{doing} {fault} on {device}");
        record.strikes.retain(|(then, _)| now.abs_diff(*then) < WINDOW);
        record.strikes.push((now, what.clone()));
        let (strikes, tuned) = (record.strikes.len(), Vec::from_iter(kernels.iter().filter(|name| !is_portable(name))));
        if !tuned.is_empty() && strikes >= STRIKES_TO_BAN {
            let reason = format!("it was in use when a step {fault}, twice within an hour");
            record.banned.extend(tuned.into_iter().map(|kernel| (kernel.clone(), reason.clone())));
            record.strikes.clear();
        } else if strikes >= STRIKES_TO_GIVE_UP {
            record.given_up = Some(format!("{what}, {strikes} times within an hour"));
        }
        what
    }

    /// Takes back the devices that have rested for long enough, with their portable kernels. Their strikes stand.
    pub(super) fn readmit(&mut self, rested: Duration) {
        for record in self.0.values_mut() {
            let rest = FIRST_REST.saturating_mul(2u32.saturating_pow(record.readmissions)).min(MAX_REST);
            if record.given_up.take_if(|_| rested >= rest).is_some() {
                record.readmissions += 1;
                record.banned.retain(|kernel, _| !is_portable(kernel));
            }
        }
    }

    pub(super) fn banned(&self, device: &str, kernel: &str) -> Option<&str> {
        self.0.get(device)?.banned.get(kernel).map(String::as_str)
    }

    pub(super) fn given_up(&self, device: &str) -> Option<&str> {
        self.0.get(device)?.given_up.as_deref()
    }

    pub(super) fn warnings(&self) -> Vec<String> {
        let last = self.0.values().filter_map(|record| record.strikes.last());
        last.map(|(_, what)| format!("the worker restarted after {what}")).collect()
    }
}

fn is_portable(kernel: &str) -> bool {
    kernel.rsplit('.').next() == Some(PORTABLE)
}

#[cfg(test)]
mod tests {
    use super::*;

    const VARIANTS: [&str; 3] = ["fastest", "fast", PORTABLE];

    /// The stage at which a worker would serve: on the first variant of each op that is not banned.
    fn serving(history: &History) -> Stage {
        let first = |op| {
            let mut names = VARIANTS.iter().map(move |variant| format!("x.{op}.f32.{variant}"));
            names.find(|name| history.banned("x", name).is_none()).unwrap()
        };
        Stage::Serving(["norm", "linear"].map(first).into())
    }

    fn fault(history: &mut History, stage: Stage, now: u64) {
        history.record(&Work { device: "x".into(), stage }, "hung", now);
    }

    /// How many faults it takes to give the device up, if `limit` do.
    fn restarts(stage: impl Fn(&History) -> Stage, seconds_apart: u64, limit: u64) -> Option<u64> {
        let mut history = History::default();
        (1..=limit).find(|count| {
            let stage = stage(&history);
            fault(&mut history, stage, count * seconds_apart);
            history.given_up("x").is_some()
        })
    }

    #[test]
    fn faults_that_recur_end_the_restarts_and_rare_ones_cost_no_kernel() {
        assert_eq!(restarts(serving, 60, 99), Some(2 + 2 + 3));
        assert_eq!(restarts(|_| Stage::Loading, 60, 99), Some(3));
        assert_eq!(restarts(|_| Stage::Query, 60, 99), Some(1));
        assert_eq!(restarts(|_| Stage::SelfTest("x.norm.f32.portable".into()), 60, 99), Some(1));
        assert_eq!(restarts(serving, WINDOW, 99), None);
    }

    #[test]
    fn a_device_that_is_given_up_rests_twice_as_long_each_time() {
        let mut history = History::default();
        for rest in [10, 20, 40, 80, 160, 300, 300] {
            fault(&mut history, Stage::SelfTest("x.norm.f32.portable".into()), 0);
            history.readmit(Duration::from_secs(rest - 1));
            assert!(history.given_up("x").is_some());
            history.readmit(Duration::from_secs(rest));
            assert_eq!((history.given_up("x"), history.banned("x", "x.norm.f32.portable")), (None, None));
        }
    }

    #[test]
    fn a_self_test_blames_one_kernel_and_the_second_step_all_that_are_tuned() {
        let mut history = History::default();
        fault(&mut history, Stage::SelfTest("x.norm.f32.fastest".into()), 0);
        let banned = |history: &History| Vec::from_iter(history.0["x"].banned.keys().cloned());
        for (now, warnings) in [(0, 1), (WINDOW, 1), (WINDOW + 1, 0)] {
            assert_eq!(banned(&history), ["x.norm.f32.fastest"]);
            let stage = serving(&history);
            fault(&mut history, stage, now);
            assert_eq!(history.warnings().len(), warnings);
        }
        assert_eq!(banned(&history), ["x.linear.f32.fastest", "x.norm.f32.fast", "x.norm.f32.fastest"]);
        assert_eq!(history.banned("y", "x.norm.f32.fast"), None);
    }
}
