//! AMX: 16 rows by up to 16 tokens, one block of columns at a time.
//!
//! While one block is decoded, the one before is multiplied and the one before that is scaled, so that the vector and
//! tile units never wait for each other. Tiles 0 and 1 take turns with the sums, 2 to 4 hold weights and 5 to 7 inputs.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::MaybeUninit;
use std::sync::LazyLock;

use spillway_ir::FP8_BLOCK;

use super::{LANES, TILE_ROWS, decode, scales};
use crate::matmul::{Matmul, address};
use crate::simd::{CACHE_LINE, prefetch};

const TOKENS: usize = 16;
/// The tiles of weights in a block.
const PARTS: usize = FP8_BLOCK / LANES;

type Block = [[__m512i; TILE_ROWS]; PARTS];

/// Whether the processor has AMX-BF16, and the system agrees to save this process's tiles.
pub fn permitted() -> bool {
    static PERMITTED: LazyLock<bool> = LazyLock::new(|| {
        const BF16_AND_TILES: u32 = 1 << 22 | 1 << 24;
        __cpuid_count(7, 0).edx & BF16_AND_TILES == BF16_AND_TILES && request_tile_state()
    });
    *PERMITTED
}

#[cfg(target_os = "linux")]
fn request_tile_state() -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: the request takes no pointers, and is refused if a signal stack is too small for tiles.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
}

#[cfg(not(target_os = "linux"))]
fn request_tile_state() -> bool {
    false
}

/// `0, step, 2 · step, …`
#[inline]
#[target_feature(enable = "avx512f")]
fn multiples(step: usize) -> __m512i {
    let lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    _mm512_mullo_epi32(lanes, _mm512_set1_epi32(step as i32))
}

/// Within each group of tokens, puts all tokens' values for a pair of columns side by side.
#[target_feature(enable = "avx512f,avx512bf16")]
pub fn pack(matmul: &Matmul<'_>, packed: &mut [__m512i]) {
    let (cols, vectors) = (matmul.matrix.cols, matmul.matrix.cols / LANES);
    for (first, packed) in matmul.tokens.clone().step_by(TOKENS).zip(packed.chunks_mut(TOKENS * vectors)) {
        let tokens = packed.len() / vectors;
        let places = multiples(tokens);
        for (chunk, tiles) in packed.chunks_exact_mut(2 * tokens).enumerate() {
            for token in 0..tokens {
                let values = &matmul.inputs.token(first + token, cols).as_chunks().0[chunk];
                for (tile, vector) in tiles.chunks_exact_mut(tokens).zip(decode::activations(values)) {
                    // SAFETY: a tile has 16 pairs for each token.
                    unsafe { _mm512_i32scatter_epi32::<4>(tile.as_mut_ptr().cast::<i32>().add(token), places, vector) };
                }
            }
        }
    }
}

/// # Safety
///
/// As for [`super::dots::multiply`], and tiles must be [`permitted`].
#[target_feature(enable = "avx512f,avx512bw,avx512vbmi")]
pub unsafe fn multiply(matmul: &Matmul<'_>, packed: &[__m512i]) {
    assert!(matmul.rows.len().is_multiple_of(TILE_ROWS));
    let vectors = matmul.matrix.cols / LANES;
    for (first, packed) in matmul.tokens.clone().step_by(TOKENS).zip(packed.chunks(TOKENS * vectors)) {
        // SAFETY: passed on to the caller.
        unsafe { pass(matmul, first, packed.len() / vectors, packed) };
    }
    // SAFETY: tiles are permitted. Unless they are released, every context switch saves them.
    unsafe { asm!("tilerelease", options(nostack, nomem, preserves_flags)) };
}

/// # Safety
///
/// Tiles must be permitted, and there must be 1 to 16 tokens.
unsafe fn configure(tokens: usize) {
    let mut config = [0u8; 64];
    config[0] = 1;
    for tile in 0..8 {
        config[16 + 2 * tile] = if (2..5).contains(&tile) { 64 } else { 4 * tokens as u8 };
        config[48 + tile] = TILE_ROWS as u8;
    }
    // SAFETY: the configuration is valid for the first palette.
    unsafe { asm!("ldtilecfg [{}]", in(reg) &config, options(nostack, readonly, preserves_flags)) };
}

/// # Safety
///
/// As for [`multiply`], and `packed` must hold this many tokens, 1 to 16.
#[target_feature(enable = "avx512f,avx512bw,avx512vbmi")]
unsafe fn pass(matmul: &Matmul<'_>, first: usize, tokens: usize, packed: &[__m512i]) {
    let Matmul { matrix, rows, out, next, .. } = matmul;
    let (cols, scales, start, bytes) =
        (matrix.cols, scales(matmul), address(matrix, rows.start), rows.len() * matrix.cols);
    let steps = rows.len() / TILE_ROWS * scales.len();
    let mut decoded = MaybeUninit::<[Block; 2]>::uninit();
    let decoded = decoded.as_mut_ptr().cast::<Block>();
    let (mut sums, mut totals) = ([_mm512_setzero_ps(); TOKENS], [_mm512_setzero_ps(); TOKENS]);
    // The first row and the block of this step and of the two before.
    let mut places = [(0, 0); 3];
    // SAFETY: passed on to the caller.
    unsafe { configure(tokens) };
    for step in 0..steps + 2 {
        let [(row, block), (_, multiplied), (scaled_row, scaled)] = places;
        let weights = matrix.data.as_ptr().wrapping_add((rows.start + row) * cols + block * FP8_BLOCK);
        // The next 16 rows are fetched meanwhile, as four streams.
        let ahead = (row + TILE_ROWS) * cols + block * PARTS * FP8_BLOCK;
        let ahead = if ahead < bytes { start + ahead } else { next + (ahead - bytes) };
        for part in 0..PARTS {
            if step < steps {
                for index in 0..TILE_ROWS / PARTS {
                    let row = part * (TILE_ROWS / PARTS) + index;
                    for line in 0..2 {
                        prefetch(ahead + index * PARTS * cols + part * FP8_BLOCK + line * CACHE_LINE);
                        // SAFETY: the block lies within the rows, and the buffer is this function's own.
                        unsafe {
                            let [low, high] = decode::weights(weights.add(row * cols + line * CACHE_LINE));
                            (&raw mut (*decoded.add(step % 2))[2 * line][row]).write(low);
                            (&raw mut (*decoded.add(step % 2))[2 * line + 1][row]).write(high);
                        }
                    }
                }
            }
            // SAFETY: the step before decoded these weights, and the inputs and sums have 16 rows for the tokens.
            unsafe {
                if (1..=steps).contains(&step) {
                    let weights = decoded.add(1 - step % 2).cast::<__m512i>().add(part * TILE_ROWS);
                    let inputs = packed.as_ptr().add((multiplied * PARTS + part) * tokens);
                    match step % 2 {
                        0 => add_part::<0>(part, weights, inputs, 4 * tokens),
                        _ => add_part::<1>(part, weights, inputs, 4 * tokens),
                    }
                }
                if part == 1 && step >= 2 {
                    if step % 2 == 0 { take::<1>(&mut sums, 4 * tokens) } else { take::<0>(&mut sums, 4 * tokens) }
                }
            }
        }
        if step >= 2 {
            for (total, &sum) in totals.iter_mut().zip(&sums).take(tokens) {
                let before = if scaled == 0 { _mm512_setzero_ps() } else { *total };
                *total = _mm512_fmadd_ps(sum, _mm512_set1_ps(scales[scaled]), before);
            }
            if scaled + 1 == scales.len() {
                let row = rows.start + scaled_row;
                for token in 0..tokens {
                    // SAFETY: the totals have 16 rows for the tokens, and the caller has this part of the output.
                    unsafe {
                        let results =
                            _mm512_i32gather_ps::<4>(multiples(tokens), totals.as_ptr().cast::<f32>().add(token));
                        _mm512_storeu_ps(out.part(first + token, row..row + TILE_ROWS).as_mut_ptr(), results);
                    }
                }
            }
        }
        let following = if block + 1 < scales.len() { (row, block + 1) } else { (row + TILE_ROWS, 0) };
        places = [following, places[0], places[1]];
    }
}

/// Adds a matmul to tile `SUMS`. Parts use different tiles, since a load waits for the last use of its tile.
///
/// # Safety
///
/// The tiles must be configured, and the pointers must each have a tile's rows.
#[inline(always)]
unsafe fn add_part<const SUMS: u8>(part: usize, weights: *const __m512i, inputs: *const __m512i, stride: usize) {
    macro_rules! add {
        ($a:literal, $b:literal) => {
            // SAFETY: passed on to the caller.
            unsafe {
                asm!(
                    "tileloadd tmm{a}, [{weights} + {line}]",
                    "tileloadd tmm{b}, [{inputs} + {stride}]",
                    "tdpbf16ps tmm{sums}, tmm{a}, tmm{b}",
                    a = const $a, b = const $b, sums = const SUMS,
                    weights = in(reg) weights, line = in(reg) CACHE_LINE,
                    inputs = in(reg) inputs, stride = in(reg) stride,
                    options(nostack, readonly, preserves_flags),
                )
            }
        };
    }
    match part {
        0 => add!(2, 5),
        2 => add!(4, 7),
        _ => add!(3, 6),
    }
}

/// Stores tile `SUMS` and zeroes it.
///
/// # Safety
///
/// The tiles must be configured with sums of `stride` bytes a row.
#[inline(always)]
unsafe fn take<const SUMS: u8>(out: &mut [__m512; TOKENS], stride: usize) {
    // SAFETY: 16 rows of at most 64 bytes fit.
    unsafe {
        asm!(
            "tilestored [{out} + {stride}], tmm{sums}",
            "tilezero tmm{sums}",
            sums = const SUMS, out = in(reg) out, stride = in(reg) stride,
            options(nostack, preserves_flags),
        );
    }
}
