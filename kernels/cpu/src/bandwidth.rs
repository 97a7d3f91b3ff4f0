//! How fast a pool's threads read memory.

use std::arch::x86_64::{_mm_clflush, _mm_mfence};
use std::time::Instant;

use crate::memory::{Grid, Zeroed, advise_for_weights};
use crate::pool::Pool;
use crate::simd::{CACHE_LINE, prefetch};

const PIECE_BYTES: usize = 256 << 10;
const PIECES_PER_THREAD: usize = 32;
const MAX_PIECES: usize = 1024;
/// A core reads several streams faster than one.
const STREAMS: usize = 4;
const PREFETCH_BYTES: usize = 1024;
const ROUNDS: usize = 4;

/// Bytes a second, in the best of a few rounds. The buffer would fit many caches, so each round first flushes it.
pub fn measure(threads: usize) -> Option<f64> {
    let mut pool = Pool::new(threads).ok()?;
    let pieces = (threads * PIECES_PER_THREAD).min(MAX_PIECES);
    let mut bytes = Zeroed::<u8>::new(pieces * PIECE_BYTES).ok()?;
    advise_for_weights(&mut bytes);
    pool.set_busy_wait(true);
    let grid = Grid::new(&mut bytes, PIECE_BYTES);
    // SAFETY: each piece belongs to one item.
    pool.run(pieces, |piece, _| unsafe { grid.row(piece) }.fill(1));
    let piece = |index: usize| &bytes[index * PIECE_BYTES..][..PIECE_BYTES];
    let round = |_| {
        pool.run(pieces, |index, _| flush(piece(index)));
        let start = Instant::now();
        pool.run(pieces, |index, _| read(piece(index)));
        start.elapsed()
    };
    Some(bytes.len() as f64 / (0..ROUNDS).map(round).min()?.as_secs_f64())
}

fn flush(bytes: &[u8]) {
    // SAFETY: SSE2 is part of x86-64, and the lines are mapped.
    unsafe {
        bytes.chunks(CACHE_LINE).for_each(|line| _mm_clflush(line.as_ptr()));
        _mm_mfence();
    }
}

fn read(bytes: &[u8]) {
    let lines: &[[u64; CACHE_LINE / 8]] = bytemuck::cast_slice(bytes);
    let (len, mut seen) = (lines.len() / STREAMS, 0);
    for index in 0..len {
        for stream in 0..STREAMS {
            let line = &lines[stream * len + index];
            prefetch(line.as_ptr().addr() + PREFETCH_BYTES);
            // Memory moves in whole lines.
            seen |= line[0];
        }
    }
    std::hint::black_box(seen);
}

#[cfg(test)]
mod tests {
    #[test]
    fn there_is_a_figure_for_any_sane_number_of_threads() {
        for threads in [1, 3] {
            assert!(super::measure(threads).is_some_and(|rate| rate.is_normal() && rate > 0.0));
        }
        assert_eq!(super::measure(0), None);
    }
}
