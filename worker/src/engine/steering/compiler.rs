//! Compiles grammars on a thread of their own, so that no step waits for one.

use std::rc::Rc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::sync::{Arc, Weak};
use std::time::Duration;

use spillway_grammar::{Constraint, Error, Grammars};
use spillway_proto::Request;

use super::thinking::Thinking;
use crate::MemoryConfig;

/// What follows a request's tokens as text, and so needs the tokenizer.
pub struct Readers {
    pub constraint: Option<Constraint>,
    pub thinking: Option<Thinking>,
}

type Compiled = Result<Readers, String>;

struct Job {
    /// Empty if there is no grammar.
    lark: String,
    stops: Vec<u32>,
    thinking: Option<Thinking>,
    /// Tokens of earlier attempts.
    generated: Vec<u32>,
    answer: SyncSender<Compiled>,
    wanted: Weak<()>,
}

impl Job {
    fn run(&mut self, grammars: &Result<Arc<Grammars>, Error>) -> Result<Readers, Error> {
        // A budget is kept even with a tokenizer that grammars cannot use.
        let thinking = self.thinking.take().map(|it| it.resume(grammars.as_ref().ok().cloned(), &self.generated));
        if self.lark.is_empty() {
            return Ok(Readers { constraint: None, thinking });
        }
        let mut constraint = grammars.as_ref().map_err(Clone::clone)?.compile(&self.lark, &self.stops)?;
        self.generated.iter().try_for_each(|&token| constraint.accept(token))?;
        Ok(Readers { constraint: Some(constraint), thinking })
    }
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
    /// The tokenizer is parsed when the first grammar or thinking budget comes.
    pub fn start(tokenizer_json: Vec<u8>, drawable: usize) -> std::io::Result<Self> {
        let (jobs, queue) = sync_channel::<Job>(*MemoryConfig::RUNNING_REQUESTS.end());
        std::thread::Builder::new().name("grammars".into()).spawn(move || {
            let grammars = std::cell::LazyCell::new(move || Grammars::new(&tokenizer_json, drawable).map(Arc::new));
            for mut job in queue.iter().filter(|job| job.wanted.strong_count() > 0) {
                let compiled = job.run(&grammars);
                // The request may have left meanwhile.
                let _ = job.answer.send(compiled.map_err(|error| error.to_string()));
            }
        })?;
        Ok(Self(jobs))
    }

    pub fn compile(&self, request: &Request, thinking: Option<Thinking>) -> Result<Pending, String> {
        let ((sender, answer), wanted) = (sync_channel(1), Arc::new(()));
        let job = Job {
            lark: request.grammar.clone(),
            stops: request.stop_token_ids.clone(),
            thinking,
            generated: request.generated.clone(),
            answer: sender,
            wanted: Arc::downgrade(&wanted),
        };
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
