//! How far a conversion is, on stderr: one line that changes on a terminal, and a line for each tenth in a log.

use std::{
    io::{self, IsTerminal, Write},
    sync::{Mutex, PoisonError},
    time::Instant,
};

use spillway_convert::Progress;

pub struct Meter {
    is_terminal: bool,
    stage: Mutex<Option<Stage>>,
}

struct Stage {
    name: String,
    total: u64,
    done: u64,
    shown_percent: u64,
    started: Instant,
}

impl Meter {
    pub fn new() -> Self {
        Self { is_terminal: io::stderr().is_terminal(), stage: Mutex::default() }
    }

    fn show(&self, stage: &Stage) {
        let seconds = stage.started.elapsed().as_secs_f64();
        let time = match stage.shown_percent {
            0 => String::new(),
            100 => format!(" in {}", duration(seconds)),
            _ => format!(", {} left", duration(seconds * (stage.total - stage.done) as f64 / stage.done as f64)),
        };
        let line = format!("{}: {}%{time}", stage.name, stage.shown_percent);
        let end = if self.is_terminal && stage.shown_percent < 100 { '\r' } else { '\n' };
        let _ = write!(io::stderr(), "{line:width$}{end}", width = if self.is_terminal { 60 } else { 0 });
    }
}

impl Progress for Meter {
    fn start(&self, name: &str, total: u64) {
        let stage = Stage { name: name.into(), total, done: 0, shown_percent: 0, started: Instant::now() };
        self.show(self.stage.lock().unwrap_or_else(PoisonError::into_inner).insert(stage));
    }

    fn advance(&self, done: u64) {
        let Some(stage) = &mut *self.stage.lock().unwrap_or_else(PoisonError::into_inner) else { return };
        stage.done = stage.total.min(stage.done + done);
        let (percent, step) = (100 * stage.done / stage.total.max(1), if self.is_terminal { 1 } else { 10 });
        if percent / step > stage.shown_percent / step {
            stage.shown_percent = percent;
            self.show(stage);
        }
    }
}

fn duration(seconds: f64) -> String {
    if seconds < 100.0 { format!("{seconds:.1} s") } else { format!("{:.0} min", seconds / 60.0) }
}
