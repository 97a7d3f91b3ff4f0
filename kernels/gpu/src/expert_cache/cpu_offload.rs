//! CPU offload: the thread that computes the CPU's share of a layer's experts, and the watchdog over it.
//!
//! It meets the device only through the mailbox's flag. It never calls the driver, nor waits for a thread that does,
//! since the device may be waiting for it while another thread holds the driver's.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use spillway_cpu::{ExpertRunner, ExpertTask, Misses, with_fetched};
use spillway_ir::{Error, Result};

use super::map::Map;
use super::store::Store;
use crate::compile::abi::{FLAG_IDLE, FLAG_POSTED, FLAG_STAGED, Moments};
use crate::driver::host_memory::Pinned;

/// A job that takes longer than this is given up.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// How long after a job the pool keeps spinning for the next.
const BUSY_WAIT: Duration = Duration::from_millis(30);

#[derive(Default)]
pub struct Counters {
    pub experts: AtomicU64,
    pub bytes: AtomicU64,
    /// The [`Moments`] of each phase's jobs. Their sizes are of the experts, and of each again for every further token.
    jobs: [[AtomicU64; 9]; 2],
}

impl Counters {
    pub fn moments(&self, phase: Phase) -> Moments {
        Moments::from_array(self.jobs[phase as usize].each_ref().map(|sum| sum.load(Relaxed)))
    }
}

struct Shared {
    map: Arc<Map>,
    store: Arc<Store>,
    pinned: Arc<Pinned>,
    counters: Counters,
    active: AtomicBool,
    stopping: AtomicBool,
    failed: AtomicBool,
}

impl Shared {
    fn flag(&self) -> &AtomicU32 {
        self.pinned.flag(self.map.mailbox.flag)
    }
}

pub struct CpuOffload {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    /// The experts done when the watchdog last saw progress, and when that was.
    experts_done: u64,
    progressed_at: Instant,
}

impl CpuOffload {
    pub fn start(runner: ExpertRunner, map: Arc<Map>, store: Arc<Store>, pinned: Arc<Pinned>) -> Result<Self> {
        let (counters, [active, stopping, failed]) = Default::default();
        let shared = Arc::new(Shared { map, store, pinned, counters, active, stopping, failed });
        let theirs = shared.clone();
        let thread = thread::Builder::new().name("experts".into()).spawn(move || serve(&theirs, runner));
        let thread = thread.map_err(|error| Error::Failed(format!("cannot start the experts' thread: {error}")))?;
        Ok(Self { shared, thread: Some(thread), experts_done: 0, progressed_at: Instant::now() })
    }

    pub fn counters(&self) -> &Counters {
        &self.shared.counters
    }

    /// The thread watches the flag only while steps are in flight.
    pub fn set_active(&mut self, active: bool) {
        if active && !self.shared.active.load(Relaxed) {
            self.progressed_at = Instant::now();
        }
        self.shared.active.store(active, Release);
        if active && let Some(thread) = &self.thread {
            thread.thread().unpark();
        }
    }

    /// Called while waiting for the device: lets it go on if the CPU is stuck. [`CpuOffload::check`] then fails.
    pub fn watch(&mut self) {
        let done = self.shared.counters.experts.load(Relaxed);
        if done != self.experts_done || self.shared.flag().load(Relaxed) == FLAG_IDLE {
            self.experts_done = done;
            self.progressed_at = Instant::now();
        } else if self.progressed_at.elapsed() > STALL_TIMEOUT || self.shared.failed.load(Relaxed) {
            self.shared.failed.store(true, Release);
            self.shared.flag().store(FLAG_IDLE, Release);
        }
    }

    /// Whether every job so far was really done. After a failure no step can be trusted.
    pub fn check(&self) -> Result<()> {
        if self.shared.failed.load(Acquire) {
            return Err(Error::Failed(
                "the CPU's share of the experts crashed, stalled or could not be read, so the steps in flight were discarded".into(),
            ));
        }
        Ok(())
    }
}

impl Drop for CpuOffload {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Release);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            // A stuck thread is left behind; it owns all that it uses.
            if self.check().is_ok() {
                let _ = thread.join();
            }
        }
    }
}

fn serve(shared: &Shared, mut runner: ExpertRunner) {
    // A job is timed from the last look that found none, so that time without a core counts against the CPU too.
    let (mut inputs, mut last_job, mut looked) = (Vec::new(), None, Instant::now());
    while !shared.stopping.load(Acquire) {
        if (0..32).any(|_| {
            std::hint::spin_loop();
            shared.flag().load(Acquire) == FLAG_POSTED
        }) {
            runner.set_busy_wait(true);
            let job = AssertUnwindSafe(|| run_job(shared, &mut runner, &mut inputs, looked));
            let phase = if shared.failed.load(Relaxed) { None } else { catch_unwind(job).ok().and_then(Result::ok) };
            if phase.is_none() {
                shared.failed.store(true, Release);
            }
            shared.flag().store(FLAG_IDLE, Release);
            looked = Instant::now();
            last_job = Some(looked);
            // Between the jobs of a prefill step, the pinned ring's threads need the cores.
            if phase == Some(Phase::Prefill) && shared.store.sources.contains(&0) {
                runner.set_busy_wait(false);
                last_job = None;
            }
            continue;
        }
        looked = Instant::now();
        let active = shared.active.load(Acquire);
        let paused = last_job.take_if(|at| !active || at.elapsed() > BUSY_WAIT);
        if paused.is_some() {
            runner.set_busy_wait(false);
        }
        if !active {
            thread::park();
            looked = Instant::now();
            // A stage pauses while the others have their turn. Its threads wake as its step starts, ahead of the first
            // job.
            last_job = paused.filter(|at| at.elapsed() < BUSY_WAIT).inspect(|_| runner.set_busy_wait(true));
        } else if last_job.is_none() {
            thread::yield_now();
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Prefill,
    Decode,
}

fn run_job(shared: &Shared, runner: &mut ExpertRunner, inputs: &mut Vec<f32>, mut began: Instant) -> Result<Phase> {
    let Shared { map, store, pinned, counters, .. } = shared;
    let mailbox = &map.mailbox;
    // SAFETY: while the flag says posted, the mailbox is this thread's alone. Its parts do not overlap.
    let job = unsafe { pinned.slice(mailbox.job, 4) };
    let [index, count, stage, prefill] = [0, 1, 2, 3].map(|word| job[word] as usize);
    let layer = &map.layers[index];
    let (width, out_width) = (layer.matrices[0].cols, layer.matrices[2].rows);
    // SAFETY: as above.
    let (listed, input_rows, sent, outputs) = unsafe {
        (
            pinned.slice(mailbox.tasks, 2 * count.min(layer.count)),
            pinned.slice(mailbox.input_rows, map.mailbox_rows),
            pinned.slice(mailbox.inputs, map.mailbox_rows * width),
            pinned.slice(mailbox.outputs, map.mailbox_rows * out_width),
        )
    };

    if stage != 0 {
        let staging_began = Instant::now();
        // SAFETY: as above.
        let staged = unsafe { pinned.slice(mailbox.staged, layer.bytes) };
        store.stage(runner, layer, listed[0] as usize, staged)?;
        // The device copies it on while the CPU computes. The watchdog may have raised the flag further.
        shared.flag().fetch_max(FLAG_STAGED, Release);
        began += staging_began.elapsed();
    }

    let mut rows = 0;
    let experts = listed.as_chunks().0.iter().map(|&[expert, tokens]| {
        rows += tokens as usize;
        (store.mlp(layer, expert as usize), rows - tokens as usize..rows)
    });
    let experts: Vec<_> = experts.collect();
    inputs.resize(inputs.len().max(rows * width), 0.0);
    runner.fill(&mut inputs[..rows * width], width, |first, out| {
        for (&row, out) in input_rows[first / width..].iter().zip(out.chunks_mut(width)) {
            sent[row as usize * width..][..width].reinterpret_cast::<half::bf16>().convert_to_f32_slice(out);
        }
        Ok(())
    })?;
    let mut run = |tasks: &[ExpertTask<'_>]| {
        runner.run(tasks, &inputs[..rows * width], &mut outputs[..rows * out_width]);
        counters.experts.fetch_add(tasks.len() as u64, Relaxed);
    };
    if let Some(tier) = store.tier_of(layer) {
        let numbers = listed.iter().step_by(2).map(|&expert| layer.first_expert + expert as usize);
        let experts = Vec::from_iter(numbers.zip(experts).map(|(number, (mlp, rows))| (number, mlp, rows)));
        // The wait for the disk is no part of the CPU's rate.
        began += tier.run(&experts, if prefill == 0 { Misses::Admit } else { Misses::Stream }, run)?;
    } else if layer.is_mapped() {
        with_fetched(&experts, run)?;
    } else {
        let tasks = experts
            .into_iter()
            .zip(listed.iter().step_by(2))
            .map(|((mlp, rows), &expert)| ExpertTask::packed(mlp, store.expert(layer, expert as usize), rows));
        run(&Vec::from_iter(tasks));
    }

    let nanoseconds = began.elapsed().as_nanos() as u64;
    counters.bytes.fetch_add((count * layer.bytes) as u64, Relaxed);
    let phase = if prefill == 0 { Phase::Decode } else { Phase::Prefill };
    let job = Moments::of([count * layer.bytes, (rows - count) * layer.bytes], nanoseconds);
    for (sum, term) in counters.jobs[phase as usize].iter().zip(job.to_array()) {
        sum.fetch_add(term, Relaxed);
    }
    Ok(phase)
}

#[cfg(test)]
mod tests {
    use spillway_ir::{BackendConfig, Buf, ExpertSettings, Format, Matrix, Mlp, Moe, Op, Place, Program, Strategy};

    use super::*;
    use crate::compile::shared::Ptr;
    use crate::driver::Target;
    use crate::driver::host_memory;
    use crate::runtime::arena::Arena;
    use crate::runtime::builder::Builder;

    fn cpu_offload() -> CpuOffload {
        let zeros = |rows| Matrix::new(Format::F32, rows, 4, vec![0; 16 * rows].into(), [].into()).unwrap();
        let experts = vec![Mlp::new(zeros(4), zeros(4), zeros(4))];
        let (input, out, router) = (Buf(0), Buf(1), zeros(1));
        let moe = Moe::new(input, spillway_ir::Router::softmax(router, 1), experts, out);
        let program = Arc::new(Program { ops: vec![Op::Moe(moe)], ..Program::default() });
        let experts = ExpertSettings { strategy: Strategy::Cpu, cache_slots: 0, pin_limit: None, ram_bytes: 0 };
        let config = BackendConfig {
            max_num_batched_tokens: 1,
            elastic_tokens: 0,
            sequences: 1,
            state_slots: 1,
            pages: 1,
            elastic_pages: 0,
            deterministic: false,
            experts,
            cpu_threads: None,
        };
        let target = Target::default();
        let lay_out = |arena| {
            let mut builder = Builder::new(&target, &program, &config, arena);
            (Map::new(&mut builder, &program, Ptr::default()), builder.arena)
        };
        let (_, measured) = lay_out(Arena::default());
        let (map, _) = lay_out(measured.placed_at(0, 0));
        let pinned = Pinned::new(host_memory::map(measured.total(Place::Host)).unwrap().into(), 0);
        pinned.flag(map.mailbox.flag).store(FLAG_IDLE, Release);
        let (store, runner) = (Store::new(&map, program.clone()).unwrap(), ExpertRunner::new(Some(1), None).unwrap());
        CpuOffload::start(runner, map.into(), store.into(), pinned.into()).unwrap()
    }

    #[test]
    fn a_crashed_job_releases_the_device_and_fails_the_step() {
        let mut cpu_offload = cpu_offload();
        let Shared { map, pinned, .. } = &*cpu_offload.shared;
        // SAFETY: the flag says idle, so the mailbox is this thread's.
        unsafe { pinned.write(map.mailbox.job, &[7, 1, 0, 0]) };
        cpu_offload.shared.flag().store(FLAG_POSTED, Release);
        cpu_offload.set_active(true);
        while cpu_offload.shared.flag().load(Acquire) != FLAG_IDLE {
            thread::yield_now();
        }
        assert!(cpu_offload.check().is_err());
    }

    #[test]
    fn the_watchdog_releases_the_device_only_after_a_stall() {
        let mut cpu_offload = cpu_offload();
        cpu_offload.shared.stopping.store(true, Release);
        cpu_offload.set_active(true);
        cpu_offload.thread.take().unwrap().join().unwrap();
        cpu_offload.shared.flag().store(FLAG_POSTED, Release);
        cpu_offload.watch();
        assert!(cpu_offload.check().is_ok() && cpu_offload.shared.flag().load(Acquire) == FLAG_POSTED);
        cpu_offload.progressed_at -= STALL_TIMEOUT;
        cpu_offload.watch();
        assert!(cpu_offload.check().is_err() && cpu_offload.shared.flag().load(Acquire) == FLAG_IDLE);
    }
}
