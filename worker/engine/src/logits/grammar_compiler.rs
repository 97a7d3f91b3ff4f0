//! Structured output: compiles grammars, and computes slow masks, on threads of their own, so that no step waits.

use std::rc::Rc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use spillway_grammar::{Error, Grammars};

use crate::MemoryConfig;

type Loaded = Result<Arc<Grammars>, Error>;
type Job = Box<dyn FnOnce(&Loaded) + Send>;

/// The threads end with the last clone.
#[derive(Clone)]
pub struct GrammarCompiler {
    pub(super) grammars: Queue,
    /// Apart, so that one request's slow masks do not delay the start of others.
    pub(super) masks: Queue,
}

#[derive(Clone)]
pub(super) struct Queue(SyncSender<Job>);

/// Dropping it skips the job, if that has not begun.
#[derive(Clone)]
pub struct Pending<T> {
    answer: Rc<Receiver<T>>,
    _wanted: Arc<()>,
}

impl GrammarCompiler {
    /// The tokenizer is parsed when the first job comes.
    pub fn start(tokenizer_json: Vec<u8>, unpadded_vocab: usize) -> std::io::Result<Self> {
        let grammars = Arc::new(LazyLock::new(move || Grammars::new(&tokenizer_json, unpadded_vocab).map(Arc::new)));
        let start = |name: &str| {
            let (jobs, queue) = sync_channel::<Job>(*MemoryConfig::RUNNING_REQUESTS.end());
            let grammars = grammars.clone();
            let thread = std::thread::Builder::new().name(name.into());
            thread.spawn(move || queue.iter().for_each(|job| job(&grammars))).map(|_| Queue(jobs))
        };
        Ok(Self { grammars: start("grammars")?, masks: start("masks")? })
    }
}

impl Queue {
    pub fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Loaded) -> T + Send + 'static,
    ) -> Result<Pending<T>, String> {
        let ((sender, answer), wanted) = (sync_channel(1), Arc::new(()));
        let still_wanted = Arc::downgrade(&wanted);
        let job = Box::new(move |grammars: &Loaded| {
            if still_wanted.strong_count() > 0 {
                // The request may have left meanwhile.
                let _ = sender.send(job(grammars));
            }
        });
        self.0.try_send(job).map_err(|_| "the worker can take no more grammars now")?;
        Ok(Pending { answer: Rc::new(answer), _wanted: wanted })
    }
}

impl<T> Pending<T> {
    pub fn wait(&self, timeout: Duration) -> Result<Option<T>, String> {
        match self.answer.recv_timeout(timeout) {
            Ok(answer) => Ok(Some(answer)),
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => Err("the grammar compiler has stopped".into()),
        }
    }
}
