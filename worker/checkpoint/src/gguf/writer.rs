//! Writes the bytes of a GGUF file's header, in version 3.

use spillway_ir::Format;

use super::types::gguf_type_id;

/// Of the first tensor, and of each after it.
pub const ALIGNMENT: usize = 32;

/// What a key can hold.
pub trait Value {
    const TYPE: u32;
    fn put(&self, out: &mut Vec<u8>);
}

macro_rules! numbers {
    ($($number:ty = $id:literal),*) => {$(
        impl Value for $number {
            const TYPE: u32 = $id;
            fn put(&self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
        }
    )*};
}

numbers!(u32 = 4, i32 = 5, f32 = 6, u64 = 10);

/// Sizes are 32 bits wide. The settings that they come from are far smaller.
impl Value for usize {
    const TYPE: u32 = u32::TYPE;
    fn put(&self, out: &mut Vec<u8>) {
        u32::try_from(*self).unwrap_or(u32::MAX).put(out);
    }
}

impl Value for bool {
    const TYPE: u32 = 7;
    fn put(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }
}

impl Value for &str {
    const TYPE: u32 = 8;
    fn put(&self, out: &mut Vec<u8>) {
        (self.len() as u64).put(out);
        out.extend(self.as_bytes());
    }
}

impl Value for String {
    const TYPE: u32 = <&str>::TYPE;
    fn put(&self, out: &mut Vec<u8>) {
        self.as_str().put(out);
    }
}

impl<T: Value> Value for Vec<T> {
    const TYPE: u32 = 9;
    fn put(&self, out: &mut Vec<u8>) {
        T::TYPE.put(out);
        (self.len() as u64).put(out);
        self.iter().for_each(|item| item.put(out));
    }
}

#[derive(Default)]
pub struct Metadata {
    /// Goes before each key that is set.
    pub prefix: String,
    keys: Vec<String>,
    bytes: Vec<u8>,
}

impl Metadata {
    /// No key may be set twice.
    pub fn set<T: Value>(&mut self, key: &str, value: T) {
        let key = [&self.prefix, key].concat();
        key.put(&mut self.bytes);
        T::TYPE.put(&mut self.bytes);
        value.put(&mut self.bytes);
        self.keys.push(key);
    }

    pub fn contains(&self, key: &str) -> bool {
        self.keys.contains(&[&self.prefix, key].concat())
    }

    pub fn set_any(&mut self, key: &str, value: Option<impl Value>) {
        if let Some(value) = value {
            self.set(key, value);
        }
    }
}

pub struct Entry {
    pub name: String,
    /// The outermost size first.
    pub shape: Vec<usize>,
    pub format: Format,
}

impl Entry {
    pub fn size(&self) -> usize {
        self.format.row_bytes(self.shape.iter().product())
    }
}

/// With the padding before the first tensor.
pub fn encode(metadata: &Metadata, entries: &[Entry]) -> Result<Vec<u8>, String> {
    let (mut out, mut offset) = (b"GGUF".to_vec(), 0);
    3_u32.put(&mut out);
    [entries.len() as u64, metadata.keys.len() as u64].iter().for_each(|count| count.put(&mut out));
    out.extend(&metadata.bytes);
    for entry @ Entry { name, shape, format } in entries {
        name.put(&mut out);
        shape.len().put(&mut out);
        shape.iter().rev().for_each(|&size| (size as u64).put(&mut out));
        let id = gguf_type_id(*format).ok_or_else(|| format!("GGUF has no {}", format.name()))?;
        id.put(&mut out);
        (offset as u64).put(&mut out);
        offset += entry.size().next_multiple_of(ALIGNMENT);
    }
    out.resize(out.len().next_multiple_of(ALIGNMENT), 0);
    Ok(out)
}
