//! Compiles grammars on a thread of their own, so that no step waits for one.

use std::rc::Rc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::sync::{Arc, Weak};
use std::time::Duration;

use spillway_grammar::{Constraint, Grammars};

use crate::MemoryConfig;

type Compiled = Result<Constraint, String>;

struct Job {
    lark: String,
    stops: Vec<u32>,
    /// Tokens of earlier attempts.
    generated: Vec<u32>,
    answer: SyncSender<Compiled>,
    wanted: Weak<()>,
}

/// The thread ends with the last clone.
#[derive(Clone)]
pub struct Compiler(SyncSender<Job>);

/// Dropping it skips the job, if that has not begun.
#[derive(Clone)]
pub struct Pending {
    answer: Rc<Receiver<Compiled>>,
    _wanted: Arc<()>,
}

impl Compiler {
    /// The tokenizer is parsed when the first grammar comes.
    pub fn start(tokenizer_json: Vec<u8>, drawable: usize) -> std::io::Result<Self> {
        let (jobs, queue) = sync_channel::<Job>(*MemoryConfig::RUNNING_REQUESTS.end());
        std::thread::Builder::new().name("grammars".into()).spawn(move || {
            let grammars = std::cell::LazyCell::new(move || Grammars::new(&tokenizer_json, drawable));
            for job in queue.iter().filter(|job| job.wanted.strong_count() > 0) {
                let compiled = grammars.as_ref().map_err(Clone::clone).and_then(|grammars| {
                    let mut constraint = grammars.compile(&job.lark, &job.stops)?;
                    job.generated.iter().try_for_each(|&token| constraint.accept(token)).map(|()| constraint)
                });
                // The request may have left meanwhile.
                let _ = job.answer.send(compiled.map_err(|error| error.to_string()));
            }
        })?;
        Ok(Self(jobs))
    }

    pub fn compile(&self, lark: String, stops: Vec<u32>, generated: Vec<u32>) -> Result<Pending, String> {
        let ((sender, answer), wanted) = (sync_channel(1), Arc::new(()));
        let job = Job { lark, stops, generated, answer: sender, wanted: Arc::downgrade(&wanted) };
        self.0.try_send(job).map_err(|_| "the worker can take no more grammars now")?;
        Ok(Pending { answer: Rc::new(answer), _wanted: wanted })
    }
}

impl Pending {
    pub fn wait(&self, patience: Duration) -> Option<Compiled> {
        match self.answer.recv_timeout(patience) {
            Ok(compiled) => Some(compiled),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => Some(Err("the grammar compiler has stopped".into())),
        }
    }
}
