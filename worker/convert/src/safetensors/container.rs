//! Safetensors files: their headers, and how tensors are spread over shards.

use safetensors::Dtype;
use serde_json::{Map, Value, json};
use spillway_ir::Format;

use crate::folder::json_file;
use crate::part::{File, Part};

/// The size that the hub recommends. A larger tensor gets a shard of its own.
const SHARD_BYTES: usize = 5_000_000_000;

pub struct Entry {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl Entry {
    pub fn new(name: String, dtype: Dtype, shape: Vec<usize>) -> Self {
        Self { name, dtype, shape }
    }

    pub fn size(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8
    }
}

/// The type of a format's values, or of the bytes that hold its codes.
pub fn dtype(format: Format) -> Dtype {
    match format {
        Format::F32 => Dtype::F32,
        Format::F16 => Dtype::F16,
        Format::Bf16 => Dtype::BF16,
        Format::Fp8Block | Format::Fp8Row => Dtype::F8_E4M3,
        _ => Dtype::U8,
    }
}

/// The start of a file whose tensors follow in this order, padded to a multiple of 8 bytes.
pub fn header<'a>(entries: impl IntoIterator<Item = &'a Entry>, metadata: Option<Value>) -> Vec<u8> {
    let (mut object, mut offset) = (Map::from_iter(metadata.map(|metadata| ("__metadata__".into(), metadata))), 0);
    for entry @ Entry { name, dtype, shape } in entries {
        let span = [offset, offset + entry.size()];
        object.insert(name.clone(), json!({"dtype": dtype, "shape": shape, "data_offsets": span}));
        offset = span[1];
    }
    let mut text = Value::Object(object).to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    [&(text.len() as u64).to_le_bytes(), &text[..]].concat()
}

/// Tensors that lie end to end, and the parts that fill them.
pub(super) struct Stored {
    pub entries: Vec<Entry>,
    pub parts: Vec<Part>,
}

impl Stored {
    fn size(&self) -> usize {
        self.entries.iter().map(Entry::size).sum()
    }
}

/// One file, or several and their index.
pub(super) fn shards(stored: Vec<Stored>) -> Vec<File> {
    split_into_shards(stored, SHARD_BYTES)
}

fn split_into_shards(stored: Vec<Stored>, limit: usize) -> Vec<File> {
    let (mut shards, mut room, mut total) = (Vec::<Vec<Stored>>::new(), 0, 0);
    for item in stored {
        let size = item.size();
        match shards.last_mut().filter(|_| size <= room) {
            Some(shard) => shard.push(item),
            None => {
                shards.push(vec![item]);
                room = limit;
            }
        }
        (room, total) = (room.saturating_sub(size), total + size);
    }
    let (count, mut weight_map) = (shards.len(), Map::new());
    let mut files = Vec::from_iter(shards.into_iter().zip(1..).map(|(mut shard, number)| {
        let name = if count == 1 {
            "model.safetensors".into()
        } else {
            format!("model-{number:05}-of-{count:05}.safetensors")
        };
        // The format allows no padding, so the odd sizes go last, where they misalign the least.
        shard.sort_by_key(|item| 3 - item.size().trailing_zeros().min(3));
        let entries = || shard.iter().flat_map(|item| &item.entries);
        weight_map.extend(entries().map(|entry| (entry.name.clone(), name.as_str().into())));
        let header = Part::bytes(header(entries(), Some(json!({"format": "pt"}))));
        File { name, parts: [header].into_iter().chain(shard.into_iter().flat_map(|item| item.parts)).collect() }
    }));
    let index = json!({"metadata": {"total_size": total}, "weight_map": weight_map});
    files.extend((count > 1).then(|| json_file("model.safetensors.index.json", &index)));
    files
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use safetensors::SafeTensors;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 24, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_library_finds_each_tensor_where_the_index_says(sizes in prop::collection::vec(1..90_usize, 1..12)) {
            let stored = sizes.iter().zip(0..).map(|(&size, byte)| Stored {
                entries: vec![Entry::new(format!("t{byte}"), Dtype::U8, vec![size])],
                parts: vec![Part::bytes(vec![byte; size])],
            });
            let (files, folder) = (split_into_shards(stored.collect(), 80), tempfile::tempdir()?);
            crate::output::write(&files, folder.path(), &())?;
            let index = std::fs::read(folder.path().join("model.safetensors.index.json"));
            let index: Value = index.map_or(Value::Null, |text| serde_json::from_slice(&text).unwrap());
            for (&size, byte) in sizes.iter().zip(0..) {
                let name = format!("t{byte}");
                let bytes = std::fs::read(folder.path().join(index["weight_map"][&name].as_str().unwrap_or("model.safetensors")))?;
                let shard = SafeTensors::deserialize(&bytes)?;
                prop_assert_eq!(shard.tensor(&name)?.data(), &vec![byte; size][..]);
                prop_assert!(shard.len() == 1 || shard.iter().map(|(_, it)| it.data().len()).sum::<usize>() <= 80);
            }
        }
    }
}
