//! Running the steps of a loaded program, two in flight at a time. Decode steps replay CUDA graphs.

mod blocks;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use half::bf16;
use half::vec::HalfFloatVecExt;
use spillway_ir::{
    Backend, BackendConfig, Batch, Buf, CacheBlock, CachePool, Error, KernelTime, MAX_GRAPHED_DRAFT_ROWS, Precision,
    Program, Result, SampledToken, Stats, Strategy, Tile, ensure,
};

use crate::compile::abi::{ANSWER_WORDS, PlanState};
use crate::compile::shared::Ptr;
use crate::driver::Event;
use crate::driver::host_memory::Pinned;
use crate::expert_cache::ExpertCache;
use crate::runtime::block_copies::BlockCopies;
use crate::runtime::execution_plan::{StepPlan, answers_offset};
use crate::runtime::host_ops::Host;
use crate::runtime::queue::{CapturedGraph, Queue};
use crate::runtime::step::{Pages, Step, Tables};
use crate::runtime::tower::GpuTower;

/// How often the host looks at what the expert cache holds.
const RESIDENCY_INTERVAL: Duration = Duration::from_secs(1);

/// The queue comes first: it must finish its work and release its pins before the memory under them goes.
pub struct Memory {
    pub queue: Queue,
    pub experts: ExpertCache,
    pub pinned: Arc<Pinned>,
}

/// All that sets one decode step's CUDA graph apart from another's.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct GraphKey {
    tokens: usize,
    one_token_each: bool,
    drafting: bool,
    profiled: bool,
}

struct InFlight {
    side: usize,
    decode: bool,
    snapshots_residency: bool,
    /// How many of the likeliest tokens each sample request lists.
    tops: Vec<usize>,
}

pub struct GpuBackend {
    memory: Memory,
    program: Arc<Program>,
    config: BackendConfig,
    windows: Vec<usize>,
    step_plan: StepPlan,
    /// Each step is one CUDA graph, unless ops on the CPU cut it.
    graphs: HashMap<GraphKey, Vec<CapturedGraph>>,
    host: Option<Host>,
    block_copies: BlockCopies,
    tower: Option<GpuTower>,
    /// The answers of steps that ended within their launch.
    finished: VecDeque<Vec<SampledToken>>,
    ended: [Event; 2],
    in_flight: VecDeque<InFlight>,
    next_side: usize,
    next_residency_snapshot: Instant,
    residency: Option<Vec<Vec<bool>>>,
    /// Set once a step fails part way, after which the device's state is unknown.
    broken: Option<Error>,
}

impl GpuBackend {
    pub fn new(
        mut memory: Memory,
        program: Arc<Program>,
        config: BackendConfig,
        mut step_plan: StepPlan,
        host: Option<Host>,
    ) -> Result<Self> {
        let ended = [memory.queue.event()?, memory.queue.event()?];
        let tower = step_plan.tower.take().map(|plan| GpuTower::new(plan, &mut memory.queue)).transpose()?;

        let next_residency_snapshot = Instant::now();
        Ok(Self {
            block_copies: BlockCopies::new(&mut memory, step_plan.block_staging)?,
            memory,
            windows: program.windows(),
            program,
            config,
            step_plan,
            graphs: HashMap::new(),
            ended,
            in_flight: VecDeque::new(),
            next_side: 0,
            next_residency_snapshot,
            residency: None,
            broken: None,
            host,
            tower,
            finished: VecDeque::new(),
        })
    }

    /// How many tokens the program can sample from.
    fn vocabulary(&self) -> usize {
        self.program.sampler().map_or(0, |op| op.vocabulary)
    }

    /// The step's CUDA graph, if it is an ordinary decode step. The first of each kind is captured here.
    fn ensure_graph(&mut self, step: &Step) -> Result<Option<GraphKey>> {
        if !step.is_decode() || step.sample_requests != if self.vocabulary() > 0 { step.tokens } else { 0 } {
            return Ok(None);
        }
        if step.has_image_rows || step.longest > 1 && step.tokens > MAX_GRAPHED_DRAFT_ROWS {
            return Ok(None);
        }
        // A profile counts launches from a step's start, which a later segment's graph cannot.
        if self.memory.queue.profile.on && self.host.is_some() {
            return Ok(None);
        }
        let key = GraphKey {
            tokens: step.tokens,
            one_token_each: step.longest == 1,
            drafting: step.drafting,
            profiled: self.memory.queue.profile.on,
        };
        if !self.graphs.contains_key(&key) {
            let Memory { queue, experts, .. } = &mut self.memory;
            // Capture allocates, which may block on the device, so nothing must be running.
            self.in_flight.iter().try_for_each(|flight| experts.wait(queue, self.ended[flight.side]))?;
            let pass = &self.step_plan.pass;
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
        &InFlight { side, snapshots_residency, .. }: &InFlight,
        used: [usize; 2],
    ) -> Result<()> {
        if step.has_image_rows {
            self.stage_image_rows(batch)?;
        }
        let graphs = self.ensure_graph(step)?.map(|key| &self.graphs[&key]);
        let (
            Memory { queue, experts, pinned },
            StepPlan { pass, rows, elastic_steps, tables, extras, report, stage_io, .. },
        ) = (&mut self.memory, &mut self.step_plan);
        let elastic = elastic_steps.iter().find(|elastic| *rows < step.tokens && step.tokens <= elastic.rows);
        let pass = elastic.map_or(&*pass, |elastic| &elastic.pass);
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
            experts.begin_prefill(queue, step.tokens, elastic.map(|elastic| &elastic.loan))?;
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
        queue.copy(report.host[side], report.device, answers_offset() + step.sample_requests * ANSWER_WORDS * 4)?;
        stage_io.fetch(queue, step.tokens)?;
        experts.refill_lent_slots(queue)?;
        experts.rebalance(queue, step.drafting)?;
        if snapshots_residency {
            experts.snapshot_residency(queue)?;
        }
        queue.record(self.ended[side])
    }

    /// There is room for one step's, so the step before must have ended.
    fn stage_image_rows(&mut self, batch: &Batch) -> Result<()> {
        let Memory { queue, experts, pinned } = &mut self.memory;
        self.in_flight.iter().try_for_each(|flight| experts.wait(queue, self.ended[flight.side]))?;
        for &(part, to) in &self.step_plan.image_rows {
            let values = batch.image_rows.get(part).map_or(&[][..], Vec::as_slice);
            // SAFETY: no step is running.
            unsafe { pinned.slice(to, values.len()) }.copy_from_slice(values);
        }
        Ok(())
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
        ensure!(count <= self.step_plan.rows * buffer.width, "buffer {} cannot hold {count} values", buf.0);
        Ok((self.step_plan.buffers[buf.0], count, buffer.precision))
    }

    /// Waits for a write that no step has followed.
    fn settle(&mut self) -> Result<()> {
        if self.step_plan.stage_io.inbox_is_full {
            self.memory.queue.driver.synchronize()?;
            self.step_plan.stage_io.inbox_is_full = false;
        }
        Ok(())
    }

    /// Queues a checked batch.
    fn start(&mut self, batch: &Batch) -> Result<()> {
        let (side, StepPlan { pages, window_pages, states, tables, extras, .. }) = (self.next_side, &self.step_plan);
        let Memory { queue, experts, pinned } = &self.memory;
        let mut out = [tables, extras].map(|exchange| {
            // SAFETY: the step that last used this side has been collected, and the two do not overlap.
            let out = unsafe { pinned.slice(exchange.host[side], exchange.bytes) };
            Tables { out, device: exchange.device, used: 0 }
        });
        let pages = Pages {
            own: *pages,
            fixed_count: self.config.fixed_pages(),
            elastic: experts.active_elastic_pages(),
            windows: window_pages,
        };
        let step = Step::write(batch, &self.config, experts, pages, *states, &mut out)?;
        let used = out.map(|tables| tables.used);
        let due = Instant::now() >= self.next_residency_snapshot
            && !self.in_flight.iter().any(|flight| flight.snapshots_residency);
        let snapshots_residency = due && !experts.map.layers.is_empty() && !queue.profile.on;
        let tops = batch
            .sample_requests
            .iter()
            .map(|sample_request| sample_request.top_logprobs.min(self.vocabulary()))
            .collect();
        let flight = InFlight { side, decode: step.is_decode(), snapshots_residency, tops };
        self.enqueue(batch, &step, &flight, used).map_err(|error| self.fail(error))?;
        self.in_flight.push_back(flight);
        self.next_side = 1 - side;
        Ok(())
    }

    /// Waits for the oldest step that is queued.
    fn finish(&mut self) -> Result<Vec<SampledToken>> {
        let flight = self.in_flight.pop_front().ok_or_else(|| Error::Invalid("no step is in flight".into()))?;
        // The CPU's experts need the core more than the next step needs an early start.
        self.memory.queue.is_urgent = self.in_flight.is_empty() && self.config.experts.strategy == Strategy::Resident;
        self.memory.experts.wait(&self.memory.queue, self.ended[flight.side]).map_err(|error| self.fail(error))?;
        self.step_plan.stage_io.inbox_is_full = false;
        let (Memory { queue, experts, pinned }, report) = (&mut self.memory, self.step_plan.report.host[flight.side]);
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
        if flight.snapshots_residency {
            // SAFETY: only one step in flight takes a snapshot, and it has ended.
            self.residency = Some(unsafe { experts.read_residency() });
            self.next_residency_snapshot = Instant::now() + RESIDENCY_INTERVAL;
        }
        let answers = words.chunks(ANSWER_WORDS).zip(flight.tops).map(|(words, top)| {
            let mut pairs = words.as_chunks().0.iter().map(|&[id, bits]| (id, f32::from_bits(bits)));
            let (token, logprob) = pairs.next().unwrap_or((0, f32::NAN));
            SampledToken { token, logprob, top: pairs.take(top).collect() }
        });
        Ok(answers.collect())
    }
}

impl Backend for GpuBackend {
    fn launch(&mut self, batch: &Batch) -> Result<()> {
        self.usable()?;
        ensure!(self.in_flight.len() + self.finished.len() < 2, "two steps are already in flight");
        batch.check(&self.program, &self.config, &self.windows)?;
        let Some(batch) = self.host.as_ref().map(|host| host.resolve(batch)) else { return self.start(batch) };
        self.start(&batch)?;
        let answers = self.finish()?;
        self.finished.extend(self.host.as_mut().map(|host| host.conclude(&batch, answers)));
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<SampledToken>> {
        self.usable()?;
        self.finished.pop_front().map_or_else(|| self.finish(), Ok)
    }

    fn encode(&mut self, tile: &mut Tile) -> Result<()> {
        self.usable()?;
        let Some((loaded, tower)) = self.tower.as_mut().zip(self.program.tower()) else {
            return Err(Error::Invalid("the program has no tower".into()));
        };
        tower.check_tile(tile)?;
        let profiling = std::mem::take(&mut self.memory.queue.profile.on);
        let encoded = loaded.encode(&mut self.memory, tower, &self.config, tile);
        self.memory.queue.profile.on = profiling;
        encoded.map_err(|error| self.fail(error))
    }

    fn runs_ahead(&self) -> bool {
        !self.memory.queue.profile.on && self.host.is_none()
    }

    fn set_elastic_pages(&mut self, count: usize) -> Result<()> {
        self.usable()?;
        self.memory.experts.resize_elastic(&mut self.memory.queue, count)
    }

    fn block_bytes(&mut self, pool: CachePool) -> Result<usize> {
        self.saved_bytes(pool)
    }

    fn save_blocks(&mut self, blocks: &[CacheBlock]) -> Result<()> {
        self.save(blocks)
    }

    fn take_saved(&mut self, wait: bool) -> Result<Vec<Vec<u8>>> {
        self.copy_blocks(|copies, memory| copies.take_saved(memory, wait))
    }

    fn restore_blocks(&mut self, blocks: &[(CacheBlock, &[u8])]) -> Result<()> {
        self.restore(blocks)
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
        let as_bf16 = (precision == Precision::Bf16).then(|| Vec::<bf16>::from_f32_slice(values).reinterpret_into());
        let bytes = as_bf16.as_deref().map_or(bytemuck::cast_slice(values), bytemuck::cast_slice);
        if self.step_plan.stage_io.send(&mut self.memory.queue, &self.memory.pinned, to, bytes)? {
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
        let (Memory { queue, pinned, .. }, stage_io) = (&self.memory, &mut self.step_plan.stage_io);
        // SAFETY: the buffer holds this many values, and no step is in flight.
        let mut download = |bytes: &mut [u8]| unsafe {
            if stage_io.receive(pinned, from, bytes.len() / rows.max(1), bytes) {
                return Ok(());
            }
            queue.driver.download(bytes, from.0)
        };
        if precision == Precision::F32 {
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
        if !self.in_flight.is_empty() || self.step_plan.stage_io.inbox_is_full {
            self.drain();
        }
    }
}
