//! FTW's shards of aligned tensors, and the matrices in them.

use half::bf16;
use serde_json::{Value, json};
use spillway_ir::{FP8_BLOCK, Format, Matrix};

use crate::part::{File, Part, band, band_height, encoded_split};
use crate::safetensors::GlobalScale;

const ALIGN: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Weight,
    /// One layer's routed experts.
    Bank(usize),
}

struct Entry {
    name: String,
    /// PyTorch's name, and the size of a value.
    dtype: (&'static str, usize),
    shape: Vec<usize>,
}

impl Entry {
    fn size(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.1
    }

    fn room(&self) -> usize {
        self.size().next_multiple_of(ALIGN)
    }
}

const BF16: (&str, usize) = ("bfloat16", 2);
const F32: (&str, usize) = ("float32", 4);
const E4M3: (&str, usize) = ("float8_e4m3fn", 1);

pub struct ShardWriter {
    /// The most bytes in a shard. A larger module gets one of its own.
    limit: usize,
    /// Where each starts.
    shards: Vec<(usize, File)>,
    tensors: Vec<Value>,
    end: usize,
}

impl ShardWriter {
    pub fn new(limit: usize) -> Self {
        Self { limit, shards: Vec::new(), tensors: Vec::new(), end: 0 }
    }

    pub fn integers(&mut self, name: String, numbers: &[u64]) {
        let part = Part::bytes(numbers.iter().flat_map(|number| number.to_le_bytes()).collect());
        self.push(Kind::Weight, vec![Entry { name, dtype: ("int64", 8), shape: vec![numbers.len()] }], vec![part]);
    }

    /// The rows of matrices of one width, as a tensor of the given shape with any scales beside it. A bank is named
    /// `gate_up` or `down`.
    pub fn matrices(&mut self, kind: Kind, name: &str, shape: &[usize], members: Vec<Matrix>, format: Format) {
        let entry = |[of_weight, of_bank]: [&str; 2], dtype, shape: Vec<usize>| {
            let name = match kind {
                Kind::Weight => format!("{name}{of_weight}"),
                Kind::Bank(layer) => format!("{name}{of_bank}#L{layer:05}"),
            };
            Entry { name, dtype, shape }
        };
        let (leading, &[rows, cols]) =
            shape.split_last_chunk().filter(|_| !format.is_float()).unwrap_or((&[], &[0; 2]));
        let with = |last: &[usize]| [leading, last].concat();
        let entries = match format {
            Format::Fp8Block => {
                // An expert's scales take a multiple of 16 bytes.
                let (down, across) = (rows / FP8_BLOCK, cols / FP8_BLOCK);
                let spare = (0..8).find(|spare| kind == Kind::Weight || down * (across + spare) % 8 == 0);
                let grid = with(&[down, across + spare.unwrap_or_default()]);
                vec![entry(["", ""], E4M3, shape.into()), entry(["_scale_inv", "_scale"], BF16, grid)]
            }
            Format::Nvfp4 => vec![
                entry(["", "_packed"], ("uint8", 1), with(&[rows, cols / 2])),
                entry(["_scale"; 2], E4M3, with(&[rows, cols / 16])),
                entry(["_global"; 2], F32, with(&[rows])),
            ],
            _ => vec![entry(["", ""], if format == Format::F32 { F32 } else { BF16 }, shape.into())],
        };
        let parts = match format.is_float() {
            true => members.iter().map(|member| Part::encoded(member, format)).collect(),
            false => vec![quantized(&entries, members, format)],
        };
        self.push(kind, entries, parts);
    }

    /// The parts fill the entries and the padding between them.
    fn push(&mut self, kind: Kind, entries: Vec<Entry>, mut parts: Vec<Part>) {
        let room = entries.iter().map(Entry::room).sum::<usize>();
        parts.push(Part::bytes(vec![0; room - parts.iter().map(|part| part.size).sum::<usize>()]));
        match self.shards.last_mut().filter(|(start, _)| self.end + room - start <= self.limit) {
            Some((_, shard)) => shard.parts.extend(parts),
            None => {
                self.shards.push((self.end, File { name: format!("freetoken-{:05}.ftw", self.shards.len()), parts }))
            }
        }
        for entry in entries {
            let kind = if kind == Kind::Weight { "weight" } else { "experts_bank" };
            self.tensors.push(json!({
                "name": entry.name, "kind": kind, "dtype": entry.dtype.0, "shape": entry.shape,
                "global_off": self.end, "nbytes": entry.size(),
            }));
            self.end += entry.room();
        }
    }

    /// The shards, and what the index says of them and of the tensors.
    pub fn finish(self) -> (Vec<File>, Value) {
        let shards = self
            .shards
            .iter()
            .map(|(start, file)| json!({"file": file.name, "global_off": start, "nbytes": file.size()}));
        let limit = self.shards.iter().map(|(_, file)| file.size()).fold(self.limit as u64, u64::max);
        let count = |kind: &str| self.tensors.iter().filter(|tensor| tensor["kind"] == kind).count();
        let index = json!({
            "format": "freetoken_weight", "version": 1, "align": ALIGN, "shard_limit": limit, "total_bytes": self.end,
            "tensors": self.tensors, "shards": Value::from_iter(shards),
            "counts": {"weight": count("weight"), "experts_bank": count("experts_bank")},
        });
        (self.shards.into_iter().map(|(_, file)| file).collect(), index)
    }
}

/// Codes, block scales and NVFP4's global scales, each of which holds the members' rows in turn.
fn quantized(entries: &[Entry], members: Vec<Matrix>, format: Format) -> Part {
    let (height, across) = (band_height(&members[0]), entries[1].shape.last().copied().unwrap_or_default());
    let (mut regions, mut start) = (Vec::new(), 0);
    for entry in entries {
        regions.push(start..start + entry.size());
        start += entry.room();
    }
    // For each job, its member, its band, and the rows of earlier members.
    let (mut jobs, mut all) = (Vec::new(), 0);
    for (index, member) in members.iter().enumerate() {
        jobs.extend((0..member.rows.div_ceil(height)).map(|band| (index, band, all)));
        all += member.rows;
    }
    let globals = Vec::from_iter(members.iter().map(|member| GlobalScale::of(member.clone())));
    Part::new(regions[regions.len() - 1].end, jobs.len(), move |job, out| {
        let (index, number, before) = jobs[job];
        let (member, rows) = (&members[index], band(&members[index], height, number));
        let global = match format {
            Format::Nvfp4 if member.format == format => member.scales[0],
            Format::Nvfp4 => globals[index].get()?,
            _ => 1.0,
        };
        let (codes, scales) = encoded_split(member, rows.clone(), format, global)?;
        let pieces = if format == Format::Nvfp4 {
            vec![codes, scales, global.to_le_bytes().repeat(rows.len())]
        } else {
            let grid = scales.as_chunks().0.chunks(member.cols / FP8_BLOCK);
            let padded = grid.flat_map(|row| (0..across).map(|col| row.get(col).copied().unwrap_or_default()));
            vec![codes, padded.flat_map(|scale| bf16::from_f32(f32::from_le_bytes(scale)).to_le_bytes()).collect()]
        };
        for (region, piece) in regions.iter().zip(pieces) {
            let (first, step) = (before + rows.start, if format == Format::Nvfp4 { 1 } else { FP8_BLOCK });
            out.write(region.start + first / step * (region.len() / (all / step)), &piece)?;
        }
        let mut gaps = regions.array_windows().filter(|_| job == 0);
        gaps.try_for_each(|[one, next]| out.write(one.end, &vec![0; next.start - one.end]))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_tensor_lies_aligned_in_one_shard_where_the_index_says() {
        let (counts, mut out_shards) = ([3, 512, 513, 2000, 1, 700], ShardWriter::new(2 * ALIGN));
        counts.iter().for_each(|&count| out_shards.integers(count.to_string(), &vec![count as u64; count]));
        let (files, index) = out_shards.finish();
        let starts = [(0, 0), (0, 1), (1, 0), (2, 0), (3, 0), (4, 0)];
        for ((count, (shard, block)), tensor) in counts.into_iter().zip(starts).zip(0..) {
            let (entry, listed) = (&index["tensors"][tensor], &index["shards"][shard]);
            assert_eq!(entry["global_off"], listed["global_off"].as_u64().unwrap() + (block * ALIGN) as u64);
            assert_eq!((&listed["file"], &listed["nbytes"]), (&json!(files[shard].name), &json!(files[shard].size())));
            let bytes = files[shard].to_bytes().unwrap();
            assert!(bytes[block * ALIGN..].starts_with(&(count as u64).to_le_bytes().repeat(count)));
        }
        assert_eq!(index["total_bytes"], files.iter().map(File::size).sum::<u64>());
        assert_eq!(index["shard_limit"], 4 * ALIGN);
    }
}
