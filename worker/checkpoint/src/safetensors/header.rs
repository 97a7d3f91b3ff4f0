//! One safetensors file.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use safetensors::tensor::TensorInfo;
use serde::de::{self, Deserialize, Deserializer, IgnoredAny, MapAccess, Visitor};
use spillway_ir::Blob;

use crate::safetensors::tensor::Tensor;
use crate::{Error, Result, files};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const LENGTH_BYTES: usize = 8;

/// Every tensor of the file, under its published name.
pub fn read(path: &Path) -> Result<Vec<Tensor>> {
    files::size(path)?;
    let file = Blob::open(path).map_err(|error| Error::new(path, error))?;
    let header = read_header(path, &file)?;
    let Entries(entries) = serde_json::from_slice(&header)
        .map_err(|error| Error::new(path, format!("malformed safetensors header: {error}")))?;
    let start = LENGTH_BYTES + header.len();
    let needed = entries.iter().map(|(_, info)| info.data_offsets.1.saturating_add(start)).max().unwrap_or(start);
    refuse_overlaps(path, &entries)?;
    let shared: Arc<Path> = path.into();
    let tensor = |(name, TensorInfo { dtype, shape, data_offsets: (from, to) })| {
        let bits = shape.iter().try_fold(dtype.bitsize(), |bits: usize, &size| bits.checked_mul(size));
        if bits.is_none() || bits.map(|bits| bits.div_ceil(8)) != to.checked_sub(from) {
            return Err(Error::new(path, format!("tensor {name} is {dtype} {shape:?}, unlike bytes {from} to {to}")));
        }
        let Some(data) = file.slice(from.saturating_add(start)..to.saturating_add(start)) else {
            return Err(truncated(path, &file, &format!("tensor {name} and the rest need"), needed));
        };
        Ok(Tensor { file: shared.clone(), name, dtype, shape, data, origin: None })
    };
    entries.into_iter().map(tensor).collect()
}

/// A damaged offset would otherwise pass, and give a tensor another's bytes.
fn refuse_overlaps(path: &Path, entries: &[(String, TensorInfo)]) -> Result<()> {
    let spans = entries.iter().map(|(name, info)| (info.data_offsets, name));
    let mut spans: Vec<_> = spans.filter(|((from, to), _)| from < to).collect();
    spans.sort_unstable();
    match spans.array_windows().find(|[((_, end), _), ((start, _), _)]| start < end) {
        Some([((from, to), name), ((start, _), next)]) => {
            let reason = format!("tensor {name}, in bytes {from} to {to}, overlaps {next}, which starts at {start}");
            Err(Error::new(path, reason))
        }
        None => Ok(()),
    }
}

fn read_header(path: &Path, file: &Blob) -> Result<Vec<u8>> {
    let read = |offset: usize, length: usize| {
        let mut bytes = vec![0; length];
        file.read_at(offset, &mut bytes).map(|()| bytes).map_err(|error| Error::new(path, error))
    };
    let start = read(0, file.len().min(64))?;
    files::refuse_lfs_pointer(path, &start)?;
    let Some(&length) = start.first_chunk() else {
        return Err(truncated(path, file, "the header's length needs", LENGTH_BYTES));
    };
    let length = u64::from_le_bytes(length);
    if length > MAX_HEADER_BYTES {
        let reason = format!("this is not a safetensors file: its header would take {length} bytes");
        return Err(Error::new(path, reason));
    }
    let end = LENGTH_BYTES + length as usize;
    if end > file.len() {
        return Err(truncated(path, file, "the header needs", end));
    }
    read(LENGTH_BYTES, length as usize)
}

fn truncated(path: &Path, file: &Blob, what: &str, needed: usize) -> Error {
    files::truncated(path, file.len() as u64, what, needed as u64)
}

/// A header's tensors. The library's own reader wants the whole file and does not say which tensor is at fault.
struct Entries(Vec<(String, TensorInfo)>);

impl<'de> Deserialize<'de> for Entries {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Entries {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> std::result::Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == "__metadata__" {
                map.next_value::<IgnoredAny>()?;
                continue;
            }
            let info = map.next_value().map_err(|error| de::Error::custom(format!("tensor {name}: {error}")))?;
            self.0.push((name, info));
        }
        Ok(self)
    }
}
