//! Standard output and standard error, behind bounded queues, so that a reader who stops holds up no thread that prints.
//!
//! `tracing-appender` has such a queue too, but bounds it in lines, can flush it only once, and prints to standard
//! output when that fails, which is the very call that must not be made.

use std::{
    collections::VecDeque,
    io::{self, ErrorKind, Write},
    mem,
    sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError},
    thread,
    time::Duration,
};

use crate::metric;

const MAX_QUEUED_BYTES: usize = 1 << 20;
/// How long a reader gets to take what is queued, after an error and at the exit.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
/// The pause before trying again on a full pipe that its other owner has made non-blocking.
const RETRY_DELAY: Duration = Duration::from_millis(10);

static QUEUES: [OnceLock<Arc<Queue>>; 2] = [const { OnceLock::new() }; 2];

#[derive(Clone, Copy)]
pub enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    /// From this call on, a thread of its own writes what is printed to `sink`. Call it once.
    pub fn start_queue(self, sink: impl Write + Send + 'static) -> io::Result<()> {
        let name = match self {
            Self::Stdout => "standard output",
            Self::Stderr => "standard error",
        };
        let report = move |dropped| tracing::warn!(dropped, "lines were dropped while {name} was not being read");
        let queue = Queue::start(sink, report)?;
        QUEUES[self as usize].get_or_init(|| queue);
        Ok(())
    }

    /// Prints whole lines. It outlives a reader that has gone away, and waits for none once the queue has started.
    pub fn print(self, text: &[u8]) {
        match (self.queue(), self) {
            (Some(queue), _) => queue.push(text),
            (None, Self::Stdout) => _ = io::stdout().write_all(text),
            (None, Self::Stderr) => _ = io::stderr().write_all(text),
        }
    }

    /// Prints what may be the process's last words before an `exec` or an abort. It waits until they are written,
    /// unless the reader is known to be behind.
    pub fn print_urgently(self, text: &[u8]) {
        self.print(text);
        if let Some(queue) = self.queue().filter(|queue| !queue.state().is_behind) {
            queue.flush(FLUSH_TIMEOUT);
        }
    }

    fn queue(self) -> Option<&'static Arc<Queue>> {
        QUEUES[self as usize].get()
    }
}

/// Call it before the exit. Standard output goes first, as its losses are reported on standard error.
pub fn flush() {
    for queue in [Stream::Stdout, Stream::Stderr].into_iter().filter_map(Stream::queue) {
        queue.flush(FLUSH_TIMEOUT);
    }
}

#[derive(Default)]
struct Queue {
    state: Mutex<State>,
    filled: Condvar,
    drained: Condvar,
}

#[derive(Default)]
struct State {
    texts: VecDeque<Vec<u8>>,
    bytes: usize,
    /// Lines lost since the queue was last empty.
    dropped: u64,
    /// Something is queued or is being written.
    is_busy: bool,
    /// A flush has timed out since the queue was last empty.
    is_behind: bool,
    /// How often the queue has run empty.
    drains: u64,
}

impl Queue {
    /// `report` is told how many lines were dropped, once the reader has caught up.
    fn start(sink: impl Write + Send + 'static, report: impl Fn(u64) + Send + 'static) -> io::Result<Arc<Self>> {
        let queue = Arc::new(Self::default());
        let own = queue.clone();
        thread::Builder::new().name("output".into()).spawn(move || own.drain(Blocking(sink), report))?;
        Ok(queue)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A queue that has overflowed takes nothing until it is empty, so that there is one gap and its report stands there.
    fn push(&self, text: &[u8]) {
        let mut state = self.state();
        if state.dropped > 0 || state.bytes >= MAX_QUEUED_BYTES {
            state.dropped += count_dropped(text);
        } else if !text.is_empty() {
            state.bytes += text.len();
            state.texts.push_back(text.to_vec());
            state.is_busy = true;
            self.filled.notify_one();
        }
    }

    fn flush(&self, timeout: Duration) {
        let state = self.state();
        let drains = state.drains;
        let waited = self.drained.wait_timeout_while(state, timeout, |state| state.is_busy && state.drains == drains);
        let (mut state, outcome) = waited.unwrap_or_else(PoisonError::into_inner);
        state.is_behind |= outcome.timed_out();
    }

    /// Each text gets a write of its own, which keeps the lines of processes that share a pipe apart.
    fn drain(&self, mut sink: impl Write, report: impl Fn(u64)) {
        loop {
            let mut state = self.state();
            if let Some(text) = state.texts.pop_front() {
                state.bytes -= text.len();
                drop(state);
                if sink.write_all(&text).is_err() {
                    count_dropped(&text);
                }
            } else if state.dropped > 0 {
                let dropped = mem::take(&mut state.dropped);
                drop(state);
                report(dropped);
            } else {
                (state.is_busy, state.is_behind) = (false, false);
                state.drains += 1;
                self.drained.notify_all();
                drop(self.filled.wait(state));
            }
        }
    }
}

/// Adds the lines of `text` to the metric, and returns their number.
fn count_dropped(text: &[u8]) -> u64 {
    let lines = text.split_inclusive(|&byte| byte == b'\n').count() as u64;
    metrics::counter!(metric::LOG_LINES_DROPPED, Vec::from_iter(metric::role_label())).increment(lines);
    lines
}

/// Waits for room, whatever the mode of the file.
struct Blocking<W>(W);

impl<W: Write> Write for Blocking<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match self.0.write(bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => thread::sleep(RETRY_DELAY),
                outcome => return outcome,
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

#[cfg(test)]
mod tests {
    use std::{
        io::{BufRead, BufReader},
        sync::mpsc,
    };

    use super::*;

    const NEVER: Duration = Duration::from_secs(240);

    #[test]
    fn an_unread_pipe_costs_only_lines_and_each_is_counted() {
        let ((reader, writer), (reporter, reports)) = (io::pipe().unwrap(), mpsc::channel());
        let queue = Queue::start(writer, move |dropped| reporter.send(dropped).unwrap()).unwrap();
        let line = |number: u64| format!("{number:099}");
        let total = 30_000;
        (0..total).for_each(|number| queue.push(format!("{}\n", line(number)).as_bytes()));
        assert!(queue.state().bytes < MAX_QUEUED_BYTES + 100);
        queue.flush(Duration::ZERO);
        assert!(queue.state().is_behind);

        let lines = BufReader::new(reader).lines().map(Result::unwrap);
        let reading = thread::spawn(|| Vec::from_iter(lines.take_while(|line| line != "end")));
        let dropped = reports.recv_timeout(NEVER).unwrap();
        queue.push(b"end\n");
        assert_eq!(reading.join().unwrap(), Vec::from_iter((0..total - dropped).map(line)));
        queue.flush(NEVER);
        assert!(dropped > 0 && !queue.state().is_behind);
    }

    #[test]
    fn a_flush_returns_once_all_is_written_even_to_a_sink_that_would_block() {
        struct Reluctant(mpsc::Sender<u8>, bool);
        impl Write for Reluctant {
            fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
                self.1 = !self.1;
                if self.1 { Err(ErrorKind::WouldBlock.into()) } else { Ok(self.0.send(bytes[0]).map_or(0, |()| 1)) }
            }
            fn flush(&mut self) -> io::Result<()> {
                Ok(())
            }
        }
        let (sender, written) = mpsc::channel();
        let queue = Queue::start(Reluctant(sender, false), |_| ()).unwrap();
        queue.push(b"a\n");
        queue.push(b"b\n");
        queue.flush(NEVER);
        assert_eq!(Vec::from_iter(written.try_iter()), b"a\nb\n");
    }
}
