//! A program's weights, read into huge pages, from which they stream about a quarter faster than from a mapped file.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Mutex;

use spillway_backend::{Blob, Error, Matrix, Mlp, Op, Program, Progress, Result};

use crate::memory::{Grid, advise_for_weights};
use crate::pool::Pool;
use crate::simd::CACHE_LINE;

/// The most that one read takes.
const PIECE_BYTES: usize = 8 << 20;

/// Where each distinct matrix goes: the dense ones, then the routed experts.
#[derive(Default)]
pub struct Placement<'a> {
    places: HashMap<&'a Blob, Range<usize>>,
    matrices: Vec<(&'a Matrix, usize)>,
    len: usize,
}

impl<'a> Placement<'a> {
    /// Places those not yet placed, and returns the bytes that they take with their scales.
    fn add(&mut self, matrices: impl Iterator<Item = &'a Matrix>) -> usize {
        let (start, mut scales) = (self.len, 0);
        for matrix in matrices {
            self.places.entry(&matrix.data).or_insert_with(|| {
                let offset = self.len;
                self.matrices.push((matrix, offset));
                self.len += matrix.data.len().next_multiple_of(CACHE_LINE);
                scales += size_of_val(&*matrix.scales);
                offset..offset + matrix.data.len()
            });
        }
        self.len - start + scales
    }

    /// Also returns the bytes of the dense weights and of the routed experts.
    pub fn new(program: &'a Program) -> (Self, [usize; 2]) {
        let mut placement = Self::default();
        let dense = placement.add(program.ops.iter().flat_map(Op::dense_matrices));
        let routed = placement.add(program.moes().flat_map(|moe| &moe.experts).flat_map(Mlp::matrices));
        (placement, [dense, routed])
    }

    fn read(&self, out: &mut [u8], pool: &mut Pool, progress: Progress<'_>) -> Result<()> {
        let mut pieces = Vec::new();
        for &(Matrix { data, .. }, offset) in &self.matrices {
            let starts = (0..data.len()).step_by(PIECE_BYTES);
            pieces.extend(starts.map(|from| (data, from, offset + from..offset + data.len().min(from + PIECE_BYTES))));
        }
        let total = pieces.iter().map(|(_, _, place)| place.len() as u64).sum();
        // The bytes read so far, or the first error.
        let state = Mutex::new(Ok(0));
        let lock = || state.lock().expect("reporting progress does not panic");
        let out = Grid::new(out, usize::MAX);
        pool.run(pieces.len(), |item, _| {
            let (data, from, place) = &pieces[item];
            if lock().is_ok() {
                // SAFETY: pieces do not overlap.
                let read = data.read_at(*from, unsafe { out.part(0, place.clone()) });
                let mut state = lock();
                *state = state.clone().and_then(|done| read.map(|()| done + place.len() as u64));
                state.iter().for_each(|&done| progress(done, total));
            }
        });
        lock().clone().map(|_| ())
    }
}

/// The same program over a copy of its weights. Files are read past their mapping, so only the copy is resident.
pub fn load(program: &Program, pool: &mut Pool, progress: Progress<'_>) -> Result<Program> {
    let (placement, _) = Placement::new(program);
    let mut bytes = bytemuck::try_zeroed_vec::<u8>(placement.len + CACHE_LINE)
        .map_err(|()| Error::Failed(format!("cannot reserve {} bytes of host memory for weights", placement.len)))?;
    advise_for_weights(&mut bytes);
    let start = bytes.as_ptr().align_offset(CACHE_LINE);
    placement.read(&mut bytes[start..], pool, progress)?;

    let (bytes, mut loaded) = (Blob::from(bytes), program.clone());
    for matrix in loaded.ops.iter_mut().flat_map(matrices_mut) {
        let place = &placement.places[&matrix.data];
        let data = bytes.slice(start + place.start..start + place.end).expect("every place is within the copy");
        *matrix = Matrix::new(matrix.format, matrix.rows, matrix.cols, data, matrix.scales.clone())?;
    }
    Ok(loaded)
}

fn matrices_mut(op: &mut Op) -> Vec<&mut Matrix> {
    fn of(Mlp { gate, up, down, .. }: &mut Mlp) -> [&mut Matrix; 3] {
        [gate, up, down]
    }
    match op {
        Op::Embed(op) => vec![&mut op.table],
        Op::Linear(op) => op.weights.iter_mut().collect(),
        Op::Feed(op) => of(&mut op.mlp).into(),
        Op::Moe(op) => {
            let shared =
                op.shared.iter_mut().flat_map(|shared| of(&mut shared.mlp).into_iter().chain([&mut shared.gate]));
            op.experts.iter_mut().flat_map(of).chain(shared).chain([&mut op.router]).collect()
        }
        Op::Sample(op) => vec![&mut op.head],
        Op::Norm(_) | Op::Attention(_) | Op::GatedDelta(_) | Op::Carry(_) => vec![],
        Op::Mix(op) => vec![&mut op.down, &mut op.up],
        Op::StreamLinear(op) => vec![&mut op.weights],
        // A token reads a few rows of an n-gram table, so that stays in its file.
        Op::Join(_) | Op::Ngram(_) | Op::NgramGate(_) => vec![],
    }
}
