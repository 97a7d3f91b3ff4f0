//! Kernels compiled ahead of time to PTX, which the driver turns into machine code without NVRTC.
//!
//! A bundle is a header, an entry for each kernel, and blocks of LZMA2. A kernel is found by the digest of its source,
//! so one whose source has changed is missing, never wrong.

use std::collections::BTreeSet;
use std::io::{Read, Write};

use bytemuck::{Pod, Zeroable};
use lzma_rust2::{Lzma2Options, Lzma2Reader, Lzma2Writer};
use spillway_ir::{Error, Result};

use super::nvrtc::PRIMITIVES;
use crate::compile::source;
use crate::driver::cuda::version_text;
use crate::runtime::parallel;

const EMBEDDED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/kernels.bundle"));
/// `build.rs` knows all but its last byte, the layout's version.
const MAGIC: [u8; 8] = *b"SPWYPTX1";
/// Neighbouring kernels are much alike and are compressed together, up to about this many bytes.
const BLOCK: usize = 4 << 20;

/// In place of a generation: code for the oldest one that serves all, as it is never launched early.
pub const EVERY_GENERATION: u32 = 0;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    sources: u64,
    /// That of the compiler, as the driver counts: 12010 for 12.1.
    cuda: u32,
    entries: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    source: u64,
    generation: u32,
    /// Where its block starts among the blocks, and where it lies in that block's text.
    block: u32,
    start: u32,
    len: u32,
}

/// A kernel on its way into a bundle.
pub struct Compiled {
    pub generation: u32,
    pub source: String,
    pub ptx: Vec<u8>,
}

#[derive(Clone, Copy)]
pub struct Bundle<'a> {
    header: Header,
    entries: &'a [u8],
    blocks: &'a [u8],
}

fn key(source: &str) -> u64 {
    source::digest([PRIMITIVES, source])
}

fn sources() -> u64 {
    key(&source::version().to_string())
}

impl<'a> Bundle<'a> {
    /// The one in this binary, if it has one.
    pub fn embedded() -> Result<Option<Bundle<'static>>> {
        (!EMBEDDED.is_empty()).then(|| Bundle::read(EMBEDDED)).transpose()
    }

    pub fn read(bytes: &'a [u8]) -> Result<Self> {
        let parts = || {
            let (header, rest) = bytes.split_at_checked(size_of::<Header>())?;
            let header: Header = bytemuck::pod_read_unaligned(header);
            let (entries, blocks) = rest.split_at_checked(header.entries as usize * size_of::<Entry>())?;
            (header.magic == MAGIC).then_some(Self { header, entries, blocks })
        };
        parts().ok_or_else(damaged)
    }

    /// Packs what NVRTC of this CUDA version made.
    pub fn write(cuda: i32, kernels: &[Compiled]) -> Result<Vec<u8>> {
        let mut texts: Vec<Vec<u8>> = Vec::new();
        let mut entries = Vec::new();
        for Compiled { generation, source, ptx } in kernels {
            if texts.last().is_none_or(|text| text.len() + ptx.len() > BLOCK) {
                texts.push(Vec::new());
            }
            let block = texts.len() - 1;
            let (start, len) = (texts[block].len() as u32, ptx.len() as u32);
            entries.push(Entry { source: key(source), generation: *generation, block: block as u32, start, len });
            texts[block].extend(ptx);
        }
        let blocks = parallel::map(texts, |text| {
            compress(&text).map_err(|error| Error::Failed(format!("cannot compress the kernels: {error}")))
        })?;
        for entry in &mut entries {
            entry.block = blocks[..entry.block as usize].iter().map(|block| block.len() as u32).sum();
        }
        let header = Header { magic: MAGIC, sources: sources(), cuda: cuda as u32, entries: entries.len() as u32 };
        Ok([bytemuck::bytes_of(&header), bytemuck::cast_slice(&entries), &blocks.concat()].concat())
    }

    /// The oldest CUDA whose driver takes this code.
    pub fn cuda(&self) -> i32 {
        self.header.cuda as i32
    }

    pub fn generations(&self) -> BTreeSet<u32> {
        self.entries().map(|entry| entry.generation).filter(|&generation| generation != EVERY_GENERATION).collect()
    }

    /// Its size, what it is for, and whether it is stale.
    pub fn describe(&self) -> String {
        let generations = Vec::from_iter(self.generations().iter().map(|number| format!("compute_{number}")));
        let (count, cuda) = (self.header.entries, version_text(self.cuda()));
        let stale = if self.header.sources == sources() { "" } else { ", made from another version's sources" };
        format!("{count} for {} and drivers from CUDA {cuda} on{stale}", generations.join(", "))
    }

    /// The PTX of a kernel's source, if it is here.
    pub fn find(&self, generation: u32, source: &str) -> Result<Option<Vec<u8>>> {
        let key = key(source);
        let wanted = |entry: &Entry| entry.source == key && [generation, EVERY_GENERATION].contains(&entry.generation);
        let Some(Entry { block, start, len, .. }) = self.entries().find(wanted) else { return Ok(None) };
        let (block, end) = (self.blocks.get(block as usize..).ok_or_else(damaged)?, start as usize + len as usize);
        let mut text = Vec::new();
        let read = Lzma2Reader::new(block, BLOCK as u32, None).take(end as u64).read_to_end(&mut text);
        if read.ok() != Some(end) {
            return Err(damaged());
        }
        Ok(Some(text.split_off(start as usize)))
    }

    fn entries(&self) -> impl Iterator<Item = Entry> {
        self.entries.chunks_exact(size_of::<Entry>()).map(bytemuck::pod_read_unaligned)
    }
}

fn compress(text: &[u8]) -> std::io::Result<Vec<u8>> {
    let mut options = Lzma2Options::with_preset(6);
    options.lzma_options.dict_size = BLOCK as u32;
    let mut writer = Lzma2Writer::new(Vec::new(), options);
    writer.write_all(text)?;
    writer.finish()
}

fn damaged() -> Error {
    Error::Failed("the kernels embedded in this build are damaged".into())
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// `first` for two generations, `second` for one, and `mixed` for all.
    pub fn sample() -> Vec<u8> {
        let kernels =
            [(80, "first"), (90, "first"), (90, "second"), (EVERY_GENERATION, "mixed")].map(|(generation, name)| {
                Compiled { generation, source: name.into(), ptx: format!("{name} for {generation}\0").into() }
            });
        Bundle::write(12_010, &kernels).unwrap()
    }

    #[test]
    fn a_kernel_is_found_for_its_own_generation_only() {
        let bytes = sample();
        let bundle = Bundle::read(&bytes).unwrap();
        let find =
            |generation, source| bundle.find(generation, source).unwrap().map(|ptx| String::from_utf8(ptx).unwrap());
        assert_eq!(find(80, "first").unwrap(), "first for 80\0");
        assert_eq!(find(90, "first").unwrap(), "first for 90\0");
        assert_eq!(find(90, "mixed").unwrap(), "mixed for 0\0");
        assert_eq!([find(80, "second"), find(60, "first"), find(90, "third")], [None, None, None]);
        assert_eq!(bundle.describe(), "4 for compute_80, compute_90 and drivers from CUDA 12.1 on");
    }

    #[test]
    fn kernels_of_later_blocks_are_found() {
        let ptx = |byte| vec![byte; BLOCK / 2 + 1];
        let kernels = [1, 2].map(|byte| Compiled { generation: 60, source: byte.to_string(), ptx: ptx(byte) });
        let bytes = Bundle::write(12_010, &kernels).unwrap();
        assert!(Bundle::read(&bytes).unwrap().find(60, "2").unwrap() == Some(ptx(2)));
    }

    #[test]
    fn a_truncated_bundle_is_an_error() {
        let bytes = sample();
        // The last byte only marks a block's end.
        for length in 0..bytes.len() - 1 {
            let found = Bundle::read(&bytes[..length]).and_then(|bundle| bundle.find(90, "mixed"));
            assert!(found.is_err(), "{length}");
        }
    }
}
