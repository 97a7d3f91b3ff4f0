//! The device watchdog. It knows what a device is doing, so that a crash, a hang or a lost device can be blamed on it.
//!
//! None of these can be survived within a process. Whoever owns the process calls [`Watchdog::poll`] from a thread of
//! its own, and starts the process over with the [`History`] that comes back. The next [`Watchdog`] then keeps clear of
//! what that history blames.

mod device;
mod history;
mod inject;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use spillway_ir::{Device, Error, Result};

use crate::DeviceSpec;
use history::Stage;
pub use history::{History, Work};
pub use inject::Injection;

/// The default is one that nobody polls.
#[derive(Debug, Clone, Default)]
pub struct Watchdog(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    history: Mutex<History>,
    /// When this run began, which is when a device was given up at the latest.
    began: Option<Instant>,
    /// How long one call to a device may take.
    timeout: Option<Duration>,
    injections: Vec<Injection>,
    present: Mutex<Present>,
}

#[derive(Debug, Default)]
struct Present {
    /// A loaded program is at work between calls too, on the device or on threads of its own.
    work: Option<Arc<Work>>,
    /// The time that the call in progress has had, and may have.
    clock: Option<(Duration, Duration)>,
    lost: Option<String>,
    listener: Option<fn(Option<&Work>)>,
}

impl Present {
    fn take_up(&mut self, work: Option<&Arc<Work>>) {
        if self.work.as_ref().map(Arc::as_ptr) != work.map(Arc::as_ptr) {
            self.work = work.cloned();
            self.listener.inspect(|listener| listener(self.work.as_deref()));
        }
    }
}

impl Watchdog {
    /// A watchdog that must be polled.
    pub fn new(history: History, timeout: Duration, injections: Vec<Injection>) -> Self {
        let (history, began) = (Mutex::new(history), Some(Instant::now()));
        Self(Arc::new(Shared { history, began, timeout: Some(timeout), injections, present: Mutex::default() }))
    }

    /// Says what went wrong and what to start over with, if the device has crashed with `signal`, hung or been lost.
    ///
    /// Only the time that the caller says has `passed` counts, so a process that was suspended does not seem to hang.
    pub fn poll(&self, passed: Duration, signal: Option<&str>) -> Option<(String, History)> {
        let mut present = self.present();
        let overdue = present.clock.as_mut().and_then(|(spent, limit)| {
            *spent += passed;
            (spent > limit).then(|| format!("hung for {} s (--kernel-timeout)", limit.as_secs()))
        });
        let fault = signal.map(|signal| format!("crashed with {signal}")).or(present.lost.take()).or(overdue)?;
        let mut history = self.history().clone();
        Some((history.blame(present.work.as_deref()?, &fault), history))
    }

    /// Has `listener` told of each change of work before it begins, for where a crash leaves no time to poll.
    pub fn tell(&self, listener: fn(Option<&Work>)) {
        self.present().listener = Some(listener);
    }

    /// Restarts that no kernel was blamed for.
    pub fn warnings(&self) -> Vec<String> {
        self.history().warnings()
    }

    /// Lets the devices that were given up be opened again, once they have rested. A report never calls this, so it ends.
    pub fn readmit_devices(&self) {
        self.history().readmit(self.0.began.map(|began| began.elapsed()).unwrap_or_default());
    }

    /// Calls a device's driver outside any program, unless the device has been given up.
    pub(crate) fn query<T>(&self, device: DeviceSpec, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let work = Arc::new(Work { device: device.to_string(), stage: Stage::Query });
        if let Some(reason) = self.history().given_up(&work.device) {
            let remedy = "report this with the output of `spillway doctor`, and use another --device if it recurs";
            return Err(Error::unavailable(reason, remedy));
        }
        let _call = self.begin(&work, Some(1), false);
        call()
    }

    pub(crate) fn open(
        &self,
        spec: DeviceSpec,
        open: impl FnOnce() -> Result<Box<dyn Device>>,
    ) -> Result<Box<dyn Device>> {
        Ok(Box::new(device::Watched::new(self.query(spec, open)?, spec, self.clone())))
    }

    /// Starts a call that may take the timeout so many times over. Work that `lasts` goes on after the call.
    fn begin(&self, work: &Arc<Work>, timeouts: Option<u32>, lasts: bool) -> Call<'_> {
        let limit = self.0.timeout.zip(timeouts).map(|(timeout, timeouts)| timeout.saturating_mul(timeouts));
        let mut present = self.present();
        present.take_up(Some(work));
        present.clock = limit.map(|limit| (Duration::ZERO, limit));
        Call { watchdog: self, lasts }
    }

    /// Waits for the restart, if there is anyone to make it.
    fn lose(&self, cause: &str) {
        if self.0.timeout.is_some() {
            self.present().lost = Some(format!("ruined the device's context ({cause})"));
            inject::block();
        }
    }

    fn history(&self) -> MutexGuard<'_, History> {
        self.0.history.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn present(&self) -> MutexGuard<'_, Present> {
        self.0.present.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Call<'a> {
    watchdog: &'a Watchdog,
    lasts: bool,
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        let mut present = self.watchdog.present();
        present.clock = None;
        if !self.lasts {
            present.take_up(None);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_listener_hears_of_work_before_it_begins_and_not_of_each_step() {
        static HEARD: Mutex<Vec<Option<String>>> = Mutex::new(Vec::new());
        let watchdog = Watchdog::default();
        watchdog.tell(|work| HEARD.lock().unwrap().push(work.map(|work| work.device.clone())));
        assert_eq!(watchdog.query(DeviceSpec::Cpu, || Ok(HEARD.lock().unwrap().len())).unwrap(), 1);
        let serving = Arc::new(Work { device: "x".into(), stage: Stage::Serving(Vec::new()) });
        (0..3).for_each(|_| drop(watchdog.begin(&serving, None, true)));
        assert_eq!(*HEARD.lock().unwrap(), [Some("cpu".into()), None, Some("x".into())]);
    }

    #[test]
    fn only_a_call_in_progress_can_hang_and_only_a_device_at_work_is_blamed() {
        let watchdog = Watchdog::new(History::default(), 2 * SECOND, Vec::new());
        let polled = |passed, signal| watchdog.poll(passed, signal).map(|(what, _)| what);
        for _ in 0..2 {
            assert_eq!(watchdog.query(DeviceSpec::Cpu, || Ok(polled(2 * SECOND, None))).unwrap(), None);
        }
        assert_eq!(polled(9 * SECOND, Some("SIGSEGV")), None);

        let (what, history) =
            watchdog.query(DeviceSpec::Cuda(1), || Ok(watchdog.poll(3 * SECOND, None))).unwrap().unwrap();
        assert!(what.starts_with("cuda:1 hung for 2 s"), "{what}");
        let next = Watchdog::new(history, SECOND, Vec::new());
        assert!(next.query(DeviceSpec::Cuda(1), || Ok(())).unwrap_err().to_string().starts_with(&what));
        next.query(DeviceSpec::Cuda(0), || Ok(())).unwrap();
    }
}
