//! One GGUF file: its metadata, and where its tensors lie.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use serde_json::Map;
use spillway_ir::{Blob, Format};

use super::reader::Reader;
use super::types;
use crate::{Error, Result, Settings, files};

pub const MAGIC: [u8; 4] = *b"GGUF";
const MAX_ENTRIES: u64 = 1 << 16;
const MAX_DIMENSIONS: u32 = 4;
const MAX_DIMENSION: u64 = (1 << 31) - 1;

pub struct GgufTensor {
    pub file: Arc<Path>,
    pub name: String,
    pub format: Format,
    /// Outermost first, which is the reverse of the file's order.
    pub shape: Vec<usize>,
    /// Where the data starts in the file.
    pub start: u64,
    /// Exactly the bytes that the format and the shape call for.
    pub data: Blob,
}

impl GgufTensor {
    pub fn refuse(&self, why: impl Display) -> Error {
        Error::new(&self.file, format!("tensor {} {why}", self.name))
    }
}

pub struct Header {
    pub metadata: Settings,
    pub tensors: Vec<GgufTensor>,
}

/// A tensor as the header describes it.
struct Entry {
    name: String,
    type_id: u32,
    format: Format,
    shape: Vec<usize>,
    /// From the start of the data.
    offset: u64,
    bytes: u64,
}

pub fn read(path: &Path) -> Result<Header> {
    let mut reader = Reader::open(path)?;
    let file = Blob::open(path).map_err(|error| Error::new(path, error))?;
    check_signature(path, &file, &mut reader)?;
    let (tensors, keys) = (reader.count("tensors", MAX_ENTRIES)?, reader.count("metadata keys", MAX_ENTRIES)?);

    let mut values = Map::new();
    for index in 0..keys {
        reader.subject = format!("metadata key {} of {keys}", index + 1);
        let key = reader.string()?;
        reader.subject = key.clone();
        if values.insert(key, reader.value()?).is_some() {
            return Err(reader.refuse("occurs twice"));
        }
    }
    let metadata = Settings::new(path, values);
    let alignment = metadata.size("general.alignment", Some(32))? as u64;
    if !alignment.is_power_of_two() {
        return Err(metadata.refuse("general.alignment", "it must be a power of two"));
    }

    let entries = (0..tensors).map(|index| {
        reader.subject = format!("tensor {} of {tensors}", index + 1);
        read_entry(&mut reader, alignment)
    });
    let mut entries = entries.collect::<Result<Vec<_>>>()?;
    entries.sort_by_key(|entry| entry.offset);
    let start = reader.position.next_multiple_of(alignment);
    check_extents(path, &entries, (file.len() as u64).saturating_sub(start), alignment)?;

    let needed = entries.last().map_or(0, |last| start + last.offset + last.bytes);
    let shared: Arc<Path> = path.into();
    let tensor = |Entry { name, format, shape, offset, bytes, .. }| {
        let Some(data) = file.slice((start + offset) as usize..(start + offset + bytes) as usize) else {
            return Err(files::truncated(path, file.len() as u64, &format!("tensor {name} and the rest need"), needed));
        };
        Ok(GgufTensor { file: shared.clone(), name, format, shape, start: start + offset, data })
    };
    Ok(Header { metadata, tensors: entries.into_iter().map(tensor).collect::<Result<_>>()? })
}

fn check_signature(path: &Path, file: &Blob, reader: &mut Reader<'_>) -> Result<()> {
    let mut start = vec![0; file.len().min(64)];
    file.read_at(0, &mut start).map_err(|error| Error::new(path, error))?;
    files::refuse_lfs_pointer(path, &start)?;
    let magic = reader.bytes()?;
    if magic != MAGIC {
        return Err(Error::new(path, format!("this is not a GGUF file: it starts with \"{}\"", magic.escape_ascii())));
    }
    match reader.u32()? {
        2 | 3 => Ok(()),
        version if (1..=3).contains(&version.swap_bytes()) => {
            Err(Error::new(path, "this GGUF file is big-endian; only little-endian ones are supported"))
        }
        version => Err(Error::new(path, format!("this is GGUF version {version}; only 2 and 3 are supported"))),
    }
}

fn read_entry(reader: &mut Reader<'_>, alignment: u64) -> Result<Entry> {
    /// Far beyond any disk, and small enough that sums of offsets and sizes cannot overflow.
    const MAX_EXTENT: u64 = 1 << 50;
    let name = reader.string()?;
    reader.subject = format!("tensor {name}");
    let dimensions = reader.u32()?;
    if dimensions > MAX_DIMENSIONS {
        return Err(reader.refuse(format_args!("claims {dimensions} dimensions, over the limit of {MAX_DIMENSIONS}")));
    }
    let mut shape = (0..dimensions).map(|_| reader.u64()).collect::<Result<Vec<_>>>()?;
    shape.reverse();
    let (type_id, offset) = (reader.u32()?, reader.u64()?);

    let format = types::format(type_id).map_err(|why| reader.refuse(why))?;
    let count = shape.iter().fold(1, |count: u64, &size| count.saturating_mul(size));
    if count > MAX_EXTENT || !shape.iter().all(|size| (1..=MAX_DIMENSION).contains(size)) {
        return Err(reader.refuse(format_args!("has the impossible shape {shape:?}")));
    }
    let (cols, block) = (shape.last().map_or(1, |&cols| cols), format.block_cols() as u64);
    if !cols.is_multiple_of(block) {
        return Err(reader.refuse(format_args!("has rows of {cols} values, but {} packs {block}", format.name())));
    }
    if offset > MAX_EXTENT {
        return Err(reader.refuse(format_args!("has the impossible offset {offset}")));
    }
    if !offset.is_multiple_of(alignment) {
        return Err(reader.refuse(format_args!("has offset {offset}, which is not aligned to {alignment} bytes")));
    }
    let (shape, bytes) =
        (shape.iter().map(|&size| size as usize).collect(), count / block * format.block_bytes() as u64);
    Ok(Entry { name, type_id, format, shape, offset, bytes })
}

/// Tensors lie end to end, as llama.cpp requires too. A gap gives away a fork's type that shares its id with ours.
fn check_extents(path: &Path, sorted: &[Entry], data_bytes: u64, alignment: u64) -> Result<()> {
    for (index, Entry { name, type_id, format, shape, offset, bytes }) in sorted.iter().enumerate() {
        let next = sorted.get(index + 1);
        let room = next.map_or(data_bytes, |next| next.offset).saturating_sub(*offset);
        let fault = match next {
            Some(next) if room < *bytes => format!("overlaps tensor {}, which starts after {room}", next.name),
            _ if room > bytes.next_multiple_of(alignment) && (next.is_some() || *format == Format::Tq3_1S) => {
                format!("has {room} in the file, so type {type_id} may be a fork's own, such as TQ4_1S")
            }
            _ => continue,
        };
        let format = format.name();
        return Err(Error::new(path, format!("tensor {name} takes {bytes} bytes as {format} {shape:?}, but {fault}")));
    }
    Ok(())
}
