//! The numbers, strings and metadata values of a header, read within limits.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use serde_json::Value;

use crate::{Error, Result, files};

/// Published headers stay under 20 MB and 1.5 million values, nearly all of them the tokenizer's.
const MAX_HEADER_BYTES: u64 = 128 << 20;
const MAX_VALUES: u64 = 4 << 20;
const MAX_ARRAY_DEPTH: usize = 4;

pub struct Reader<'a> {
    path: &'a Path,
    input: BufReader<File>,
    size: u64,
    pub position: u64,
    values_left: u64,
    /// What is being read, for messages.
    pub subject: String,
}

impl<'a> Reader<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        let size = files::size(path)?;
        let input = BufReader::with_capacity(1 << 16, File::open(path).map_err(|error| Error::new(path, error))?);
        Ok(Self { path, input, size, position: 0, values_left: MAX_VALUES, subject: "the header".into() })
    }

    pub fn refuse(&self, why: impl std::fmt::Display) -> Error {
        Error::new(self.path, format!("{} {why}", self.subject))
    }

    /// Claims the next bytes.
    fn advance(&mut self, length: u64) -> Result<()> {
        let (start, end) = (self.position, self.position.saturating_add(length));
        if end > MAX_HEADER_BYTES {
            let why = format!("claims {length} bytes at byte {start}, but a header may take only {MAX_HEADER_BYTES}");
            return Err(self.refuse(why));
        }
        if end > self.size {
            return Err(files::truncated(self.path, self.size, &format!("{} needs", self.subject), end));
        }
        self.position = end;
        Ok(())
    }

    pub fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.advance(N as u64)?;
        let mut bytes = [0; N];
        self.input.read_exact(&mut bytes).map_err(|error| Error::new(self.path, error))?;
        Ok(bytes)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    /// A number of things, refused if it is above `most`.
    pub fn count(&mut self, things: &str, most: u64) -> Result<usize> {
        match self.u64()? {
            count if count > most => {
                Err(self.refuse(format_args!("claims {count} {things}, over the limit of {most}")))
            }
            count => Ok(count as usize),
        }
    }

    pub fn string(&mut self) -> Result<String> {
        let length = self.u64()?;
        self.advance(length)?;
        let mut bytes = vec![0; length as usize];
        self.input.read_exact(&mut bytes).map_err(|error| Error::new(self.path, error))?;
        Ok(String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()))
    }

    /// A type and a value of that type.
    pub fn value(&mut self) -> Result<Value> {
        let kind = self.u32()?;
        self.value_of(kind, 0)
    }

    fn value_of(&mut self, kind: u32, depth: usize) -> Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => float(f32::from_le_bytes(self.bytes()?).into()),
            7 => (self.bytes()? != [0]).into(),
            8 => self.string()?.into(),
            9 if depth == MAX_ARRAY_DEPTH => return Err(self.refuse(format_args!("nests over {depth} arrays"))),
            9 => {
                let (kind, count) = (self.u32()?, self.count("values", self.values_left)?);
                self.values_left -= count as u64;
                (0..count).map(|_| self.value_of(kind, depth + 1)).collect::<Result<_>>()?
            }
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => float(f64::from_le_bytes(self.bytes()?)),
            _ => return Err(self.refuse(format_args!("has a value of the unknown type {kind}"))),
        })
    }
}

/// JSON would turn NaN and the infinities into null, which reads as a setting that is absent.
fn float(number: f64) -> Value {
    if number.is_finite() { number.into() } else { number.to_string().into() }
}
