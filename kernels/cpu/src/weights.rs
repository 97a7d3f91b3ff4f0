//! A program's weights, read into huge pages, from which they stream about a quarter faster than from a mapped file.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Mutex;

use spillway_ir::{Blob, Error, Matrix, Mlp, Op, Place, Placement, Program, Progress, Result, Use, UseKind};

use crate::memory::{Grid, advise_for_weights};
use crate::pool::Pool;
use crate::simd::CACHE_LINE;

/// The most that one read takes.
const PIECE_BYTES: usize = 8 << 20;

/// Where each distinct matrix that is not mapped goes: the dense ones, then the routed experts.
#[derive(Default)]
pub struct WeightOffsets<'a> {
    places: HashMap<&'a Blob, Range<usize>>,
    matrices: Vec<(&'a Matrix, usize)>,
    len: usize,
    mapped: HashSet<&'a Blob>,
}

impl<'a> WeightOffsets<'a> {
    /// Places those not yet placed, and returns what they take in memory, with their scales, and on disk.
    fn add(&mut self, kind: UseKind, matrices: impl Iterator<Item = &'a Matrix>) -> [Use; 2] {
        let (start, mut scales, mut mapped) = (self.len, 0, 0);
        for matrix in matrices {
            if is_mapped(matrix) {
                if self.mapped.insert(&matrix.data) {
                    (scales, mapped) = (scales + size_of_val(&*matrix.scales), mapped + matrix.data.len());
                }
                continue;
            }
            if is_tiered(matrix) {
                scales += size_of_val(&*matrix.scales);
                continue;
            }
            if is_shared(matrix) {
                continue;
            }
            self.places.entry(&matrix.data).or_insert_with(|| {
                let offset = self.len;
                self.matrices.push((matrix, offset));
                self.len += matrix.data.len().next_multiple_of(CACHE_LINE);
                scales += size_of_val(&*matrix.scales);
                offset..offset + matrix.data.len()
            });
        }
        // Where all is mapped, scales count with the dense weights.
        let held = Use { kind: if self.len > start { kind } else { UseKind::Weights }, place: Place::Host, bytes: 0 };
        [
            Use { bytes: (self.len - start + scales) as u64, ..held },
            Use { kind, place: Place::Disk, bytes: mapped as u64 },
        ]
    }

    /// Also returns the weights' lines of a memory plan.
    pub fn new(program: &'a Program) -> (Self, Vec<Use>) {
        let mut placement = Self::default();
        let ngrams = program.ops.iter().filter(|op| matches!(op, Op::Ngram(_))).filter_map(Op::table);
        let mut lines = Vec::from(placement.add(UseKind::Weights, program.ops.iter().flat_map(Op::dense_matrices)));
        let tables = placement.add(UseKind::NgramTable, ngrams);
        let routed =
            placement.add(UseKind::Experts, program.moes().flat_map(|moe| &moe.experts).flat_map(Mlp::matrices));
        for line in tables.into_iter().chain(routed) {
            if line.kind == UseKind::Weights { lines[0].bytes += line.bytes } else { lines.push(line) }
        }
        (placement, lines)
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

/// The same program over a copy of the weights that are neither mapped nor shared. Files are read past their mapping, so
/// only the copy is resident.
pub fn load(program: &Program, pool: &mut Pool, progress: Progress<'_>) -> Result<Program> {
    let (placement, _) = WeightOffsets::new(program);
    let mut bytes = bytemuck::try_zeroed_vec::<u8>(placement.len + CACHE_LINE)
        .map_err(|()| Error::Failed(format!("cannot reserve {} bytes of host memory for weights", placement.len)))?;
    advise_for_weights(&mut bytes);
    let start = bytes.as_ptr().align_offset(CACHE_LINE);
    placement.read(&mut bytes[start..], pool, progress)?;

    let (bytes, mut loaded) = (Blob::from(bytes), program.clone());
    let matrices = loaded.ops.iter_mut().flat_map(Op::matrices_mut).flatten();
    for matrix in matrices.filter(|matrix| !is_mapped(matrix) && !is_tiered(matrix) && !is_shared(matrix)) {
        let place = &placement.places[&matrix.data];
        matrix.data = bytes.slice(start + place.start..start + place.end).expect("every place is within the copy");
    }
    Ok(loaded)
}

fn is_mapped(matrix: &Matrix) -> bool {
    matrix.placement == Some(Placement::Mapped)
}

fn is_tiered(matrix: &Matrix) -> bool {
    matrix.placement == Some(Placement::Tiered)
}

fn is_shared(matrix: &Matrix) -> bool {
    matrix.data.shared_whole().is_some()
}
