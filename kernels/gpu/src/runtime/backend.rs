//! Running steps of a loaded program, two at a time.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use half::bf16;
use half::vec::HalfFloatVecExt;
use spillway_backend::{
    Backend, Batch, Buf, Error, KernelTime, Layout, MAX_VERIFIED_ROWS, Picked, Precision, Program, Result, Stats,
    ensure,
};

use crate::abi::{ANSWER_WORDS, PlanState};
use crate::blueprint::{Wiring, answers_offset};
use crate::driver::Event;
use crate::experts::Experts;
use crate::host_memory::Pinned;
use crate::host_ops::Host;
use crate::queue::{Queue, Recording};
use crate::shared::Ptr;
use crate::step::{Pages, Step, Tables};

/// How often the host looks at what the expert cache holds.
const SURVEY_INTERVAL: Duration = Duration::from_secs(1);

/// The queue comes first: it must finish its work and release its pins before the memory under them goes.
pub struct Memory {
    pub queue: Queue,
    pub experts: Experts,
    pub pinned: Arc<Pinned>,
}

/// A decode step's tokens, whether each sequence has one, whether it drafts, and whether it is profiled.
type GraphKey = (usize, bool, bool, bool);

struct InFlight {
    side: usize,
    decode: bool,
    surveys: bool,
    /// How many of the likeliest tokens each pick lists.
    tops: Vec<usize>,
}

pub struct GpuBackend {
    memory: Memory,
    program: Arc<Program>,
    layout: Layout,
    wiring: Wiring,
    /// Each step is one graph, unless ops on the CPU cut it.
    graphs: HashMap<GraphKey, Vec<Recording>>,
    host: Option<Host>,
    /// The answers of steps that ended within their launch.
    finished: VecDeque<Vec<Picked>>,
    ended: [Event; 2],
    in_flight: VecDeque<InFlight>,
    next_side: usize,
    next_survey: Instant,
    residency: Option<Vec<Vec<bool>>>,
    /// Set once a step fails part way, after which the device's state is unknown.
    broken: Option<Error>,
}

impl GpuBackend {
    pub fn new(
        mut memory: Memory,
        program: Arc<Program>,
        layout: Layout,
        wiring: Wiring,
        host: Option<Host>,
    ) -> Result<Self> {
        let ended = [memory.queue.event()?, memory.queue.event()?];
        let (graphs, in_flight, next_side, residency, broken, finished) = Default::default();
        let next_survey = Instant::now();
        Ok(Self {
            memory,
            program,
            layout,
            wiring,
            graphs,
            ended,
            in_flight,
            next_side,
            next_survey,
            residency,
            broken,
            host,
            finished,
        })
    }

    /// How many tokens the program can pick from.
    fn vocabulary(&self) -> usize {
        self.program.sampler().map_or(0, |op| op.vocabulary)
    }

    /// The step's graph, if it is an ordinary decode step. The first of each kind is captured here.
    fn ensure_graph(&mut self, step: &Step) -> Result<Option<GraphKey>> {
        if !step.is_decode() || step.picks != if self.vocabulary() > 0 { step.tokens } else { 0 } {
            return Ok(None);
        }
        // Without picks, a prompt's last rows look like drafts, and would each take a graph that the plan has no room for.
        if step.picks == 0 && step.longest > 1 && step.tokens > MAX_VERIFIED_ROWS {
            return Ok(None);
        }
        // A profile counts launches from a step's start, which a later segment's graph cannot.
        if self.memory.queue.profile.on && self.host.is_some() {
            return Ok(None);
        }
        let key = (step.tokens, step.longest == 1, step.drafting, self.memory.queue.profile.on);
        if !self.graphs.contains_key(&key) {
            let Memory { queue, experts, .. } = &mut self.memory;
            // Capture allocates, which may block on the device, so nothing must be running.
            self.in_flight.iter().try_for_each(|flight| experts.wait(queue, self.ended[flight.side]))?;
            let pass = &self.wiring.pass;
            let capture = |(segment, _)| queue.capture(|queue| pass.launch(segment, queue, step, experts));
            self.graphs.insert(key, pass.segments(step.drafting).map(capture).collect::<Result<_>>()?);
        }
        Ok(Some(key))
    }

    /// `used` are the bytes written to the tables and to the extras.
    fn enqueue(
        &mut self,
        batch: &Batch,
        step: &Step,
        &InFlight { side, surveys, .. }: &InFlight,
        used: [usize; 2],
    ) -> Result<()> {
        let graphs = self.ensure_graph(step)?.map(|key| &self.graphs[&key]);
        let (Memory { queue, experts, pinned }, Wiring { pass, tables, extras, report, handover, .. }) =
            (&mut self.memory, &mut self.wiring);
        if let Some(host) = &mut self.host {
            // SAFETY: with ops on the CPU, every earlier step has ended.
            unsafe { host.look_up(batch, pinned)? };
        }
        experts.set_active(true);
        queue.copy(tables.device, tables.host[side], used[0])?;
        if used[1] > 0 {
            // A graph's kernels note their times in the places after one launch, so this second one notes none.
            let profiling = std::mem::take(&mut queue.profile.on);
            let copied = queue.copy(extras.device, extras.host[side], used[1]);
            queue.profile.on = profiling;
            copied?;
        }
        if !step.is_decode() {
            experts.begin_prefill(queue, step.tokens)?;
        }
        for (number, (segment, then)) in pass.segments(step.drafting).enumerate() {
            match graphs {
                Some(graphs) => queue.replay(&graphs[number])?,
                None => pass.launch(segment, queue, step, experts)?,
            }
            if let Some((op, host)) = then.zip(self.host.as_mut()) {
                queue.record(self.ended[side])?;
                experts.wait(queue, self.ended[side])?;
                // SAFETY: the segment, which ends by sending the op's inputs, has ended.
                unsafe { host.run(op, batch, pinned)? };
            }
        }
        queue.copy(report.host[side], report.device, answers_offset() + step.picks * ANSWER_WORDS * 4)?;
        handover.fetch(queue, step.tokens)?;
        if surveys {
            experts.survey(queue)?;
        }
        queue.record(self.ended[side])
    }

    fn usable(&self) -> Result<()> {
        self.broken.clone().map_or(Ok(()), Err)
    }

    /// Marks the back end broken, once the device has stopped needing the CPU.
    fn fail(&mut self, error: Error) -> Error {
        self.drain();
        self.broken.insert(error).clone()
    }

    fn drain(&mut self) {
        let Memory { queue, experts, .. } = &mut self.memory;
        // The outcome no longer matters, only that the watchdog is there to release the device.
        let _ = queue.record(self.ended[0]).and_then(|()| experts.wait(queue, self.ended[0]));
        experts.set_active(false);
        self.in_flight.clear();
    }

    /// A buffer's address, width and precision, for use between steps.
    fn idle_buffer(&self, buf: Buf, values: impl Fn(usize) -> usize) -> Result<(Ptr<u8>, usize, Precision)> {
        self.usable()?;
        ensure!(self.in_flight.is_empty() && self.finished.is_empty(), "a step is in flight");
        ensure!(buf.0 < self.program.buffers.len(), "there is no buffer {}", buf.0);
        let buffer = self.program.buffers[buf.0];
        let count = values(buffer.width);
        ensure!(count <= self.layout.step_tokens * buffer.width, "buffer {} cannot hold {count} values", buf.0);
        Ok((self.wiring.buffers[buf.0], count, buffer.precision))
    }

    /// Waits for a write that no step has followed.
    fn settle(&mut self) -> Result<()> {
        if self.wiring.handover.inbox_is_full {
            self.memory.queue.driver.synchronize()?;
            self.wiring.handover.inbox_is_full = false;
        }
        Ok(())
    }

    /// Queues a checked batch.
    fn start(&mut self, batch: &Batch) -> Result<()> {
        let (side, Wiring { pages, states, tables, extras, .. }) = (self.next_side, &self.wiring);
        let Memory { queue, experts, pinned } = &self.memory;
        let mut out = [tables, extras].map(|exchange| {
            // SAFETY: the step that last used this side has been collected, and the two do not overlap.
            let out = unsafe { pinned.slice(exchange.host[side], exchange.bytes) };
            Tables { out, device: exchange.device, used: 0 }
        });
        let pages = Pages { own: *pages, own_count: self.layout.own_pages(), lent: experts.lent_pages() };
        let step = Step::write(batch, &self.layout, experts, pages, *states, &mut out)?;
        let used = out.map(|tables| tables.used);
        let due = Instant::now() >= self.next_survey && !self.in_flight.iter().any(|flight| flight.surveys);
        let surveys = due && !experts.map.layers.is_empty() && !queue.profile.on;
        let tops = batch.picks.iter().map(|pick| pick.top_logprobs.min(self.vocabulary())).collect();
        let flight = InFlight { side, decode: step.is_decode(), surveys, tops };
        self.enqueue(batch, &step, &flight, used).map_err(|error| self.fail(error))?;
        self.in_flight.push_back(flight);
        self.next_side = 1 - side;
        Ok(())
    }

    /// Waits for the oldest step that is queued.
    fn finish(&mut self) -> Result<Vec<Picked>> {
        let flight = self.in_flight.pop_front().ok_or_else(|| Error::Invalid("no step is in flight".into()))?;
        self.memory.experts.wait(&self.memory.queue, self.ended[flight.side]).map_err(|error| self.fail(error))?;
        self.wiring.handover.inbox_is_full = false;
        let (Memory { queue, experts, pinned }, report) = (&mut self.memory, self.wiring.report.host[flight.side]);
        if queue.profile.on {
            queue.profile.finish(queue.driver.as_ref())?;
        }
        experts.set_active(!self.in_flight.is_empty());
        // SAFETY: the step that wrote this side has ended.
        let (state, words) = unsafe {
            (
                pinned.read(report.cast::<PlanState>(), 1),
                pinned.slice(report.at(answers_offset()).cast::<u32>(), flight.tops.len() * ANSWER_WORDS),
            )
        };
        experts.observe(state[0].totals, flight.decode);
        if flight.surveys {
            // SAFETY: only one step in flight surveys, and it has ended.
            self.residency = Some(unsafe { experts.surveyed() });
            self.next_survey = Instant::now() + SURVEY_INTERVAL;
        }
        let answers = words.chunks(ANSWER_WORDS).zip(flight.tops).map(|(words, top)| {
            let mut pairs = words.as_chunks().0.iter().map(|&[id, bits]| (id, f32::from_bits(bits)));
            let (token, logprob) = pairs.next().unwrap_or((0, f32::NAN));
            Picked { token, logprob, top: pairs.take(top).collect() }
        });
        Ok(answers.collect())
    }
}

impl Backend for GpuBackend {
    fn launch(&mut self, batch: &Batch) -> Result<()> {
        self.usable()?;
        ensure!(self.in_flight.len() + self.finished.len() < 2, "two steps are already in flight");
        batch.check(&self.program, &self.layout)?;
        let Some(batch) = self.host.as_ref().map(|host| host.resolve(batch)) else { return self.start(batch) };
        self.start(&batch)?;
        let answers = self.finish()?;
        self.finished.extend(self.host.as_mut().map(|host| host.conclude(&batch, answers)));
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<Picked>> {
        self.usable()?;
        self.finished.pop_front().map_or_else(|| self.finish(), Ok)
    }

    fn runs_ahead(&self) -> bool {
        !self.memory.queue.profile.on && self.host.is_none()
    }

    fn borrow_pages(&mut self, count: usize) -> Result<()> {
        self.usable()?;
        self.memory.experts.lend(&mut self.memory.queue, count)
    }

    fn take_residency(&mut self) -> Option<Vec<Vec<bool>>> {
        self.residency.take()
    }

    fn set_profiling(&mut self, on: bool) {
        self.memory.queue.profile.on = on;
    }

    fn kernel_times(&self) -> Vec<KernelTime> {
        self.memory.queue.profile.last_step.clone()
    }

    fn write(&mut self, buf: Buf, values: &[f32]) -> Result<()> {
        let (to, _, precision) = self.idle_buffer(buf, |_| values.len())?;
        let narrow = (precision == Precision::Operand).then(|| Vec::<bf16>::from_f32_slice(values).reinterpret_into());
        let bytes = narrow.as_deref().map_or(bytemuck::cast_slice(values), bytemuck::cast_slice);
        if self.wiring.handover.send(&mut self.memory.queue, &self.memory.pinned, to, bytes)? {
            return Ok(());
        }
        self.settle()?;
        // SAFETY: the buffer holds this many values, and no step is in flight.
        unsafe { self.memory.queue.driver.upload(to.0, bytes)? };
        self.memory.queue.driver.synchronize()
    }

    fn read(&mut self, buf: Buf, rows: usize) -> Result<Vec<f32>> {
        let (from, count, precision) = self.idle_buffer(buf, |width| rows.saturating_mul(width))?;
        self.settle()?;
        let (Memory { queue, pinned, .. }, handover) = (&self.memory, &mut self.wiring.handover);
        // SAFETY: the buffer holds this many values, and no step is in flight.
        let mut download = |bytes: &mut [u8]| unsafe {
            if handover.receive(pinned, from, bytes.len() / rows.max(1), bytes) {
                return Ok(());
            }
            queue.driver.download(bytes, from.0)
        };
        if precision == Precision::Wide {
            let mut values = vec![0.0; count];
            return download(bytemuck::cast_slice_mut(&mut values)).map(|()| values);
        }
        let mut bits = vec![0u16; count];
        download(bytemuck::cast_slice_mut(&mut bits))?;
        Ok(bits.into_iter().map(|bits| bf16::from_bits(bits).to_f32()).collect())
    }

    fn stats(&self) -> Stats {
        self.memory.experts.stats()
    }

    fn warnings(&self) -> Vec<String> {
        self.memory.experts.warnings()
    }
}

impl Drop for GpuBackend {
    fn drop(&mut self) {
        if !self.in_flight.is_empty() || self.wiring.handover.inbox_is_full {
            self.drain();
        }
    }
}
