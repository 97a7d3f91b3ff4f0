//! Parallel loading, on a rayon pool that ends with the work. No thread of it is left to compete with those that answer
//! the GPU, and its blocking reads hold up nothing on the global pool.

use rayon::ThreadPoolBuilder;
use rayon::prelude::*;
use spillway_ir::Result;

/// More readers than this gain nothing from a disk or from the page cache.
const MAX_THREADS: usize = 16;

/// Maps items on all cores, and returns the results in the items' order. Stops at the first error.
pub fn map<T: Send, U: Send>(items: Vec<T>, work: impl Fn(T) -> Result<U> + Sync) -> Result<Vec<U>> {
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS).min(items.len());
    let Some(Ok(pool)) = (threads > 1).then(|| ThreadPoolBuilder::new().num_threads(threads).build()) else {
        return items.into_iter().map(work).collect();
    };
    // A bridge starts items in order, so files are read front to back and the first experts are pinned first.
    let done = items.into_iter().enumerate().par_bridge().map(|(index, item)| Ok((index, work(item)?)));
    let mut done = pool.install(|| done.collect::<Result<Vec<_>>>())?;
    done.sort_unstable_by_key(|(index, _)| *index);
    Ok(done.into_iter().map(|(_, result)| result).collect())
}
