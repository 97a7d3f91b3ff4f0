//! Work shared among threads while loading.

use std::sync::Mutex;
use std::thread;

use spillway_ir::{Error, Result};

/// More readers than this gain nothing from a disk or from the page cache.
const MAX_THREADS: usize = 16;

/// Maps items on all cores, in no fixed order, and returns the results in the items' order. Stops at the first error.
pub fn map<T: Send, U: Send>(items: Vec<T>, work: impl Fn(T) -> Result<U> + Sync) -> Result<Vec<U>> {
    let threads = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS).min(items.len());
    let queue = Mutex::new(items.into_iter().enumerate());
    let next = || queue.lock().ok().and_then(|mut queue| queue.next());
    let drain = || {
        let done: Result<Vec<_>> = std::iter::from_fn(next).map(|(index, item)| Ok((index, work(item)?))).collect();
        done.inspect_err(|_| while next().is_some() {})
    };
    thread::scope(|scope| {
        // If a thread cannot be started, the others take its share.
        let helpers: Vec<_> =
            (1..threads).filter_map(|_| thread::Builder::new().spawn_scoped(scope, drain).ok()).collect();
        let mut results = vec![drain()];
        let crashed = || Err(Error::Failed("a loading thread crashed".into()));
        results.extend(helpers.into_iter().map(|helper| helper.join().unwrap_or_else(|_| crashed())));
        let mut done: Vec<_> = results.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten().collect();
        done.sort_unstable_by_key(|(index, _)| *index);
        Ok(done.into_iter().map(|(_, result)| result).collect())
    })
}
