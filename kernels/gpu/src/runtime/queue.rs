//! A loaded program's CUDA streams: launches, graph capture and replay, and everything that it holds of the driver's.

use std::sync::Arc;
use std::time::{Duration, Instant};

use spillway_ir::{Error, Result};

use crate::compile::abi::CopyArgs;
use crate::compile::shared::{Ptr, Shared};
use crate::driver::{Driver, Event, Function, Graph, Launch, Resource, Stream};
use crate::runtime::profile::Profile;

/// A step that takes longer than this is taken to hang.
const TIMEOUT: Duration = Duration::from_secs(300);
/// How long a wait keeps its core before it starts to sleep between looks. Windows sleeps half a millisecond at least,
/// which a decode step would feel.
const POLL_TIME: Duration = if cfg!(windows) { URGENT_POLL_TIME } else { Duration::from_micros(500) };
/// The same where no step is queued behind this one, so that the time overslept would be lost in every step.
const URGENT_POLL_TIME: Duration = Duration::from_millis(10);

/// Copies move whole runs of this many bytes.
pub const COPY_UNIT: usize = 16;

/// An index into the program's kernels.
#[derive(Debug, Clone, Copy)]
pub struct Kernel(pub usize);

/// The kernel that every program has first.
pub const COPY: Kernel = Kernel(0);

#[derive(Debug, Clone, Copy)]
pub struct LaunchConfig {
    pub grid: [usize; 3],
    pub threads: usize,
    /// Dynamic shared memory.
    pub shared_bytes: usize,
}

impl LaunchConfig {
    pub fn new(grid: [usize; 3], threads: usize, shared_bytes: usize) -> Self {
        Self { grid, threads, shared_bytes }
    }
}

/// A CUDA graph, and its launches if they are being profiled.
pub struct CapturedGraph {
    graph: Graph,
    launches: Vec<String>,
}

/// Work that runs on a parallel branch of a CUDA graph.
#[derive(Clone, Copy)]
pub enum Branch {
    SharedExpert,
    PrefetchPlan,
    PrefetchCopy,
}

const BRANCHES: [Branch; 3] = [Branch::SharedExpert, Branch::PrefetchPlan, Branch::PrefetchCopy];

/// The stream that a branch is captured from.
#[derive(Clone, Copy)]
struct BranchStream {
    stream: Stream,
    forked: Event,
    ended: Event,
    is_forked: bool,
}

pub struct Queue {
    pub driver: Arc<dyn Driver>,
    pub stream: Stream,
    pub functions: Vec<Function>,
    /// Whether ops may overlap their kernels by PDL. Portable ones do not rely on it.
    pub overlap: bool,
    pub profile: Profile,
    /// It is a stage of a pipeline, which waits for the others between its steps.
    pub is_pipeline_stage: bool,
    /// The next step starts only once the host has seen this one end, as with drafts or a grammar.
    pub is_urgent: bool,
    after_kernel: bool,
    /// Made for the first graph. AMD's cards have none, since what a branch costs there has not been measured.
    branches: Vec<BranchStream>,
    is_capturing: bool,
    held: Vec<Resource>,
    args: Vec<u8>,
}

impl Queue {
    pub fn new(driver: Arc<dyn Driver>) -> Result<Self> {
        let stream = driver.stream()?;
        let held = vec![Resource::Stream(stream)];
        Ok(Self {
            driver,
            stream,
            functions: Vec::new(),
            overlap: false,
            profile: Profile::default(),
            is_pipeline_stage: false,
            is_urgent: false,
            after_kernel: false,
            branches: Vec::new(),
            is_capturing: false,
            held,
            args: Vec::new(),
        })
    }

    /// Keeps a resource as long as the queue.
    pub fn hold(&mut self, resource: Resource) {
        self.held.push(resource);
    }

    pub fn event(&mut self) -> Result<Event> {
        self.driver.event().inspect(|&event| self.hold(Resource::Event(event)))
    }

    pub fn side_stream(&mut self) -> Result<Stream> {
        self.driver.stream().inspect(|&stream| self.hold(Resource::Stream(stream)))
    }

    pub fn launch<A: Shared>(&mut self, kernel: Kernel, config: LaunchConfig, args: &A) -> Result<()> {
        let LaunchConfig { grid, threads, shared_bytes } = config;
        let launch = Launch {
            function: self.functions[kernel.0],
            grid: grid.map(|blocks| blocks as u32),
            threads: threads as u32,
            shared_bytes: shared_bytes as u32,
            overlap: self.overlap && self.after_kernel,
            ended: self.profile.note(kernel.0, grid[0]).0,
        };
        self.after_kernel = true;
        self.args.resize(size_of::<A>(), 0);
        args.put(&mut self.args);
        // SAFETY: each op passes its kernel's struct. Its addresses come from the arena, which was sized for the
        // checked program and config and outlives the queue, and its indices come from a checked batch.
        unsafe { self.driver.launch(self.stream, &launch, &self.args) }
    }

    /// Makes the next kernel start only when all before it have ended.
    pub fn barrier(&mut self) {
        self.after_kernel = false;
    }

    /// Whether forked work would run in parallel.
    pub fn can_fork(&self) -> bool {
        self.is_capturing && !self.branches.is_empty()
    }

    /// In a graph, runs `work` beside the kernels that follow, until [`Self::join`]. Elsewhere it runs before them.
    pub fn fork(&mut self, branch: Branch, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        if !self.can_fork() {
            return work(self);
        }
        self.branches[branch as usize].is_forked = true;
        let BranchStream { stream, forked, ended, .. } = self.branches[branch as usize];
        self.driver.record(self.stream, forked)?;
        self.driver.await_event(stream, forked)?;
        let main = (std::mem::replace(&mut self.stream, stream), self.after_kernel);
        self.barrier();
        let queued = work(self);
        (self.stream, self.after_kernel) = main;
        queued.and_then(|()| self.driver.record(stream, ended))
    }

    /// Makes the next kernel follow the branch's work too.
    pub fn join(&mut self, branch: Branch) -> Result<()> {
        let Some(branch) = self.branches.get_mut(branch as usize).filter(|it| it.is_forked) else { return Ok(()) };
        branch.is_forked = false;
        self.driver.await_event(self.stream, branch.ended)
    }

    /// Copies between device and pinned memory, in order with the kernels.
    pub fn copy<T>(&mut self, to: Ptr<T>, from: Ptr<T>, count: usize) -> Result<()> {
        let bytes = (count * size_of::<T>()).next_multiple_of(COPY_UNIT) as u64;
        self.copy_with(CopyArgs { to: to.cast(), from: from.cast(), bytes, ..CopyArgs::default() })?;
        self.barrier();
        Ok(())
    }

    pub fn copy_with(&mut self, args: CopyArgs) -> Result<()> {
        self.launch(
            COPY,
            LaunchConfig::new([(args.bytes as usize).div_ceil(16 << 10).clamp(1, 64), 1, 1], 256, 0),
            &args,
        )
    }

    pub fn record(&mut self, event: Event) -> Result<()> {
        self.barrier();
        self.driver.record(self.stream, event)
    }

    pub fn await_event(&mut self, event: Event) -> Result<()> {
        self.barrier();
        self.driver.await_event(self.stream, event)
    }

    pub fn await_word(&mut self, word: Ptr<u32>, value: u32) -> Result<()> {
        self.barrier();
        // SAFETY: the word is in the pinned arena, which outlives the queue.
        unsafe { self.driver.await_word(self.stream, word.0, value) }
    }

    /// Records the work that follows a step's first launch.
    pub fn capture(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<CapturedGraph> {
        self.profile.note(COPY.0, 0);
        while self.branches.len() < BRANCHES.len() && self.driver.target().amd.is_none() {
            let (stream, forked, ended) = (self.side_stream()?, self.event()?, self.event()?);
            self.branches.push(BranchStream { stream, forked, ended, is_forked: false });
        }
        self.driver.begin_capture(self.stream)?;
        self.barrier();
        self.is_capturing = true;
        let recorded = work(self).and(BRANCHES.into_iter().try_for_each(|branch| self.join(branch)));
        self.is_capturing = false;
        let graph = self.driver.end_capture(self.stream).inspect(|&graph| self.hold(Resource::Graph(graph)));
        let launches = self.profile.launches.drain(..).skip(1).collect();
        Ok(CapturedGraph { graph: recorded.and(graph)?, launches })
    }

    pub fn replay(&mut self, captured: &CapturedGraph) -> Result<()> {
        self.barrier();
        self.profile.launches.extend_from_slice(&captured.launches);
        self.driver.replay(self.stream, captured.graph)
    }

    /// Blocks until an event is reached, calling `watch` meanwhile.
    pub fn wait(&self, event: Event, mut watch: impl FnMut()) -> Result<()> {
        let (began, poll_time) =
            (Instant::now(), if self.is_pipeline_stage || self.is_urgent { URGENT_POLL_TIME } else { POLL_TIME });
        while !self.driver.is_done(event)? {
            watch();
            match began.elapsed() {
                waited if waited < poll_time => std::thread::yield_now(),
                waited if waited < TIMEOUT => std::thread::sleep(Duration::from_micros(20)),
                _ => return Err(Error::Failed(format!("the GPU did not finish a step in {} s", TIMEOUT.as_secs()))),
            }
        }
        Ok(())
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // If this fails the context is lost, and nothing runs any more.
        let _ = self.driver.synchronize();
        for resource in self.held.drain(..).rev() {
            // SAFETY: all work has ended, and the only stream that could start more goes too.
            unsafe { self.driver.release(resource) };
        }
    }
}
