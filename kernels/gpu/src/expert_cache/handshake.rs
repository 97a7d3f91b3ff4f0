//! Finds out whether a running kernel and the CPU see each other's writes to pinned memory.
//!
//! The CPU's share of the experts depends on it, and a driver that virtualizes the card's memory, as those of Windows
//! do, need not allow it. A layer would then wait for ever, whereas this kernel gives up.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread;

use spillway_ir::{Error, Result};

use super::map::Map;
use crate::compile::abi::{FLAG_IDLE, FLAG_POSTED};
use crate::driver::host_memory::Pinned;
use crate::runtime::queue::{LaunchConfig, Queue};

/// A busy machine may keep the thread that answers from its core for the whole of one.
const ATTEMPTS: usize = 5;

pub const WARNING: &str = "the GPU's driver does not let a running kernel and the CPU share flags, so every missed \
    expert is copied to the GPU and decoding is slower; update the driver, and on Windows turn hardware-accelerated \
    GPU scheduling on";

pub fn succeeds(queue: &mut Queue, map: &Map, pinned: &Pinned) -> Result<bool> {
    for _ in 0..ATTEMPTS {
        if attempt(queue, map, pinned)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Host and device take turns to write the job's four words, each one more than the last.
fn attempt(queue: &mut Queue, map: &Map, pinned: &Pinned) -> Result<bool> {
    let flag = pinned.flag(map.mailbox.flag);
    let words = [0, 1, 2, 3].map(|index| pinned.flag(map.mailbox.job.at(index)));
    words.iter().zip([1, 0, 0, 0]).for_each(|(word, value)| word.store(value, Relaxed));
    let over = AtomicBool::new(false);
    // It has a thread of its own because a driver may hold a launch back until it is asked about it.
    let answer = || {
        while !over.load(Relaxed) && flag.load(Acquire) != FLAG_POSTED {
            thread::yield_now();
        }
        words[2].store(words[1].load(Relaxed) + 1, Relaxed);
        flag.store(FLAG_IDLE, Release);
    };
    let ended = thread::scope(|scope| {
        let spawned = thread::Builder::new().spawn_scoped(scope, answer);
        spawned.map_err(|error| Error::Failed(format!("cannot start a thread: {error}")))?;
        queue.barrier();
        let launched = queue.launch(map.handshake, LaunchConfig::new([1, 1, 1], 32, 0), &map.mailbox);
        let ended = launched.and_then(|()| queue.driver.synchronize());
        over.store(true, Relaxed);
        ended
    });
    queue.barrier();
    ended.map(|()| words[3].load(Acquire) == 4)
}
