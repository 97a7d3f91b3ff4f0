//! A work-stealing thread pool for jobs that last microseconds.
//!
//! A job is a count of items. Each thread gets a run of them as its share, so that it streams through memory and
//! claims items on a cache line of its own. A thread that runs out takes items from the other shares, and the caller
//! waits for items, never for threads: one that is asleep or descheduled between items delays nothing.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, fence};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use spillway_ir::{Error, Result, ensure};

use crate::cores;
use crate::memory::Apart;
use crate::simd::{CACHE_LINE, prefetch};

const MAX_THREADS: usize = 1024;
/// How long a waiting thread spins before it starts to yield.
const SPIN: Duration = Duration::from_micros(30);
/// The same while the pool busy-waits, which covers the gap between two layers on a GPU.
const BUSY_WAIT_SPIN: Duration = Duration::from_micros(300);
/// How long a helper of a busy-waiting pool works before it offers its core to other threads. On a shared core it then
/// leaves between items, instead of being preempted within one, which would hold the job up for another's whole time
/// slice.
const TURN: Duration = Duration::from_millis(1);
/// How long a thread waits before it parks, unless the pool busy-waits or shares its cores.
const LINGER: Duration = Duration::from_millis(1);

/// The items that `thread` starts with.
pub fn share(items: usize, thread: usize, threads: usize) -> Range<usize> {
    (items * thread).div_ceil(threads)..(items * (thread + 1)).div_ceil(threads)
}

/// Unclaimed items: the next in the low half, and the end in the high half.
#[derive(Default)]
struct Share(AtomicU64);

impl Share {
    fn next(state: u64) -> Option<usize> {
        ((state as u32) < (state >> 32) as u32).then_some(state as u32 as usize)
    }

    fn has_items(&self) -> bool {
        Self::next(self.0.load(Relaxed)).is_some()
    }

    fn claim(&self) -> Option<usize> {
        // Looking first means that each thread overshoots the end at most once.
        self.has_items().then(|| Self::next(self.0.fetch_add(1, Acquire)))?
    }
}

struct Job<'a> {
    work: &'a (dyn Fn(usize, usize) + Sync),
    upcoming: &'a (dyn Fn(usize) -> Range<usize> + Sync),
}

#[derive(Default)]
struct Shared {
    shares: Box<[Apart<Share>]>,
    job: Apart<AtomicPtr<Job<'static>>>,
    /// Items not yet reported as done. The job lives until this is zero.
    pending: Apart<AtomicUsize>,
    sleepers: AtomicUsize,
    busy_wait: AtomicBool,
    shares_cores: AtomicBool,
    panicked: AtomicBool,
    closed: AtomicBool,
}

impl Shared {
    /// Does items until none is left or it has done `enough`, and returns the addresses that this thread should
    /// prefetch while it waits.
    fn help(&self, thread: usize, mut enough: impl FnMut() -> bool) -> Range<usize> {
        let (mut done, mut current) = (0, None);
        let (before, after) = self.shares.split_at(thread);
        for share in after.iter().chain(before) {
            while share.0.has_items()
                && !enough()
                && let Some(item) = share.0.claim()
            {
                // SAFETY: the claim follows the job's publication, and the job lives until the item is reported below.
                let job = *current.get_or_insert_with(|| unsafe { &*self.job.0.load(Relaxed) });
                self.guard(|| (job.work)(item, thread));
                done += 1;
            }
        }
        let Some(job) = current else { return 0..0 };
        let upcoming = self.guard(|| (job.upcoming)(thread));
        self.pending.0.fetch_sub(done, Release);
        upcoming
    }

    /// Holds a panic back until no thread uses the job any more.
    fn guard<T: Default>(&self, work: impl FnOnce() -> T) -> T {
        catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| {
            self.panicked.store(true, Relaxed);
            T::default()
        })
    }

    /// Prefetches, spins and then yields until `ready`. Returns false once it is time to park.
    fn wait(&self, upcoming: Range<usize>, ready: impl Fn() -> bool) -> bool {
        for address in upcoming.step_by(CACHE_LINE) {
            if ready() {
                return true;
            }
            prefetch(address);
        }
        let mut start = None;
        loop {
            for _ in 0..64 {
                if ready() {
                    return true;
                }
                std::hint::spin_loop();
            }
            let (waited, busy_wait) = (start.get_or_insert_with(Instant::now).elapsed(), self.busy_wait.load(Relaxed));
            if !busy_wait && waited > if self.shares_cores.load(Relaxed) { SPIN } else { LINGER } {
                return false;
            }
            if waited > if busy_wait { BUSY_WAIT_SPIN } else { SPIN } {
                thread::yield_now();
            }
        }
    }

    fn serve(&self, thread: usize) {
        let ready = || self.shares[thread].0.has_items() || self.closed.load(Relaxed);
        let mut yielded = Instant::now();
        while !self.closed.load(Relaxed) {
            let mut due = false;
            let upcoming = self.help(thread, || {
                due |= self.busy_wait.load(Relaxed) && yielded.elapsed() > TURN;
                due
            });
            if due {
                thread::yield_now();
                yielded = Instant::now();
            } else if !self.wait(upcoming, ready) {
                self.sleepers.fetch_add(1, Relaxed);
                // Pairs with the fence in `wake`: either this thread sees the news, or it is seen as a sleeper.
                fence(SeqCst);
                if !ready() && !self.busy_wait.load(Relaxed) {
                    thread::park();
                }
                self.sleepers.fetch_sub(1, Relaxed);
            }
        }
    }
}

pub struct Pool {
    shared: Arc<Shared>,
    helpers: Vec<JoinHandle<()>>,
}

impl Pool {
    pub fn check_threads(threads: usize) -> Result<()> {
        ensure!((1..=MAX_THREADS).contains(&threads), "the CPU takes 1 to {MAX_THREADS} threads, not {threads}");
        Ok(())
    }

    /// `threads` counts the caller, which is thread 0.
    pub fn new(threads: usize) -> Result<Self> {
        Self::check_threads(threads)?;
        let shared = Shared { shares: (0..threads).map(|_| Apart::default()).collect(), ..Shared::default() };
        let mut pool = Self { shared: Arc::new(shared), helpers: Vec::new() };
        // The caller has other work too, so it stays free, and leaves the first affinity unused.
        for (index, affinity) in cores::affinities(threads).into_iter().enumerate().skip(1) {
            let shared = pool.shared.clone();
            let helper = thread::Builder::new().name(format!("cpu-{index}")).spawn(move || {
                cores::pin(&affinity);
                shared.serve(index);
            });
            pool.helpers.push(helper.map_err(|error| Error::Failed(format!("cannot start a CPU thread: {error}")))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.shared.shares.len()
    }

    /// While set, threads do not park between jobs.
    pub fn set_busy_wait(&self, busy_wait: bool) {
        self.shared.busy_wait.store(busy_wait, Relaxed);
        if busy_wait {
            self.wake();
        }
    }

    /// Says that another pool takes these cores whenever this one does not busy-wait. Threads then park at once: while
    /// they linger, no core looks idle to the system, and it may schedule the other pool's caller beside one of its
    /// helpers.
    pub fn share_cores(&self) {
        self.shared.shares_cores.store(true, Relaxed);
    }

    /// Calls `work(item, thread)` once for each item. No two calls run at once with the same `thread`.
    pub fn run(&mut self, items: usize, work: impl Fn(usize, usize) + Sync) {
        self.run_before(items, work, |_| 0..0);
    }

    /// As [`Self::run`], and a thread that has finished prefetches the addresses `upcoming(thread)` while it waits.
    pub fn run_before(
        &mut self,
        items: usize,
        work: impl Fn(usize, usize) + Sync,
        upcoming: impl Fn(usize) -> Range<usize> + Sync,
    ) {
        if items <= 1 || self.helpers.is_empty() {
            return (0..items).for_each(|item| work(item, 0));
        }
        assert!(items < 1 << 31, "too many items for one job");
        let (shared, job) = (&*self.shared, Job { work: &work, upcoming: &upcoming });
        shared.job.0.store(std::ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        shared.pending.0.store(items, Relaxed);
        for (thread, slot) in shared.shares.iter().enumerate() {
            let Range { start, end } = share(items, thread, self.threads());
            slot.0.0.store((end as u64) << 32 | start as u64, Release);
        }
        self.wake();
        let mut upcoming = shared.help(0, || false);
        while !shared.wait(std::mem::take(&mut upcoming), || shared.pending.0.load(Acquire) == 0) {}
        if shared.panicked.load(Relaxed) {
            shared.panicked.store(false, Relaxed);
            panic!("a CPU kernel panicked");
        }
    }

    fn wake(&self) {
        fence(SeqCst);
        if self.shared.sleepers.load(Relaxed) > 0 {
            self.helpers.iter().for_each(|helper| helper.thread().unpark());
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closed.store(true, Relaxed);
        self.wake();
        for helper in self.helpers.drain(..) {
            // Jobs' panics are caught and reported by `run`, so there is nothing to learn here.
            let _ = helper.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, Mutex};

    use super::*;

    fn wait_until(condition: impl Fn() -> bool) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while !condition() {
            assert!(Instant::now() < deadline, "the pool never got there");
            thread::sleep(Duration::from_millis(1));
        }
    }

    #[test]
    fn every_item_runs_once_and_no_thread_index_is_shared() {
        for (threads, shares_cores) in [(1, false), (2, false), (7, false), (3, true)] {
            let mut pool = Pool::new(threads).unwrap();
            if shares_cores {
                pool.share_cores();
            }
            let busy: Vec<Mutex<()>> = (0..threads).map(|_| Mutex::new(())).collect();
            for round in 0..3000 {
                let counts: Vec<AtomicUsize> = (0..round % 41).map(|_| AtomicUsize::new(0)).collect();
                pool.set_busy_wait(round >= 1500);
                pool.run(counts.len(), |item, thread| {
                    let _held = busy[thread].try_lock().unwrap();
                    if (round + item) % 997 == 0 {
                        thread::yield_now();
                    }
                    counts[item].fetch_add(1, Relaxed);
                });
                assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
            }
        }
    }

    #[test]
    fn idle_threads_park_and_wake_for_work_or_to_busy_wait() {
        let mut pool = Pool::new(4).unwrap();
        let shared = pool.shared.clone();
        wait_until(|| shared.sleepers.load(Relaxed) == 3);
        let everyone = Barrier::new(4);
        pool.run(4, |_, _| _ = everyone.wait());
        wait_until(|| shared.sleepers.load(Relaxed) == 3);
        pool.set_busy_wait(true);
        wait_until(|| shared.sleepers.load(Relaxed) == 0);
        pool.set_busy_wait(false);
        wait_until(|| shared.sleepers.load(Relaxed) == 3);
    }

    #[test]
    fn a_stalled_thread_loses_its_share() {
        let done = AtomicUsize::new(0);
        Pool::new(2).unwrap().run(100, |item, _| match item {
            0 => wait_until(|| done.load(Relaxed) == 99),
            _ => _ = done.fetch_add(1, Relaxed),
        });
        assert_eq!(done.into_inner(), 99);
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_survives() {
        let mut pool = Pool::new(3).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(9, |item, _| assert_ne!(item, 7)))).is_err());
        let done = AtomicUsize::new(0);
        pool.run(9, |_, _| _ = done.fetch_add(1, Relaxed));
        assert_eq!(done.into_inner(), 9);
    }

    #[test]
    fn a_pool_needs_a_sane_number_of_threads() {
        assert!(Pool::new(0).is_err() && Pool::new(usize::MAX).is_err());
    }
}
