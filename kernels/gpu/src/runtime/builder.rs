//! Collects what a program needs (memory, weights to upload, kernels to compile) without touching the device.

use spillway_ir::{BackendConfig, Blob, Buf, Format, Matrix, Placement, Precision, Program, Vector};

use crate::compile::shared::{Ptr, Shared, to_bytes};
use crate::compile::source::Spec;
use crate::driver::Target;
use crate::runtime::arena::{Arena, Region, aligned};
use crate::runtime::queue::Kernel;

/// Bytes for an address.
pub enum Content {
    Blob(Blob),
    Floats(Vector),
}

impl Content {
    pub fn into_blob(self) -> Blob {
        match self {
            Self::Blob(blob) => blob,
            Self::Floats(values) => Blob::derived(values.len(), size_of::<f32>(), move |first, out| {
                out.copy_from_slice(bytemuck::cast_slice(&values[first..][..out.len() / size_of::<f32>()]));
                Ok(())
            }),
        }
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Blob(blob) => blob.len(),
            Self::Floats(values) => size_of_val(&**values),
        }
    }
}

/// A matrix where the device can read it.
#[derive(Debug, Clone, Copy)]
pub struct Placed {
    pub format: Format,
    pub rows: usize,
    pub cols: usize,
    pub data: Ptr<u8>,
    pub scales: Ptr<f32>,
    /// Added to its output.
    pub bias: Option<Ptr<f32>>,
}

pub struct Builder<'a> {
    pub target: &'a Target,
    pub config: &'a BackendConfig,
    pub arena: Arena,
    pub specs: Vec<Spec>,
    pub uploads: Vec<(Ptr<u8>, Content)>,
    /// What goes to pinned host memory instead.
    pub host_copies: Vec<(Ptr<u8>, Blob)>,
    pub buffers: Vec<Ptr<u8>>,
    pub token_slots: Ptr<u32>,
    /// Where in pinned memory each part of a step's image rows is expected.
    pub image_rows: Vec<(usize, Ptr<f32>)>,
    /// Each cache group's window and the bytes of its pages. The full-attention group comes first.
    pub cache_groups: Vec<(Option<usize>, usize)>,
    pub state_bytes: usize,
    /// Embeddings and output heads, which several ops may use.
    tables: Vec<(Matrix, Placed)>,
}

impl<'a> Builder<'a> {
    pub fn new(target: &'a Target, program: &Program, config: &'a BackendConfig, mut arena: Arena) -> Self {
        let buffers = program.buffers.iter().map(|buffer| {
            let bytes = if buffer.precision == Precision::F32 { 4 } else { 2 };
            arena.take(Region::Activations, config.fixed_tokens() * buffer.width * bytes)
        });
        Self {
            target,
            config,
            buffers: buffers.collect(),
            token_slots: arena.take(Region::Tables, config.sequences),
            arena,
            specs: vec![Spec::new("platform/table_copy.cu")],
            uploads: Vec::new(),
            image_rows: Vec::new(),
            host_copies: Vec::new(),
            cache_groups: [None].into_iter().chain(program.windows().into_iter().map(Some)).map(|it| (it, 0)).collect(),
            state_bytes: 0,
            tables: Vec::new(),
        }
    }

    pub fn kernel(&mut self, spec: Spec) -> Kernel {
        Kernel(self.specs.iter().position(|known| *known == spec).unwrap_or_else(|| {
            self.specs.push(spec);
            self.specs.len() - 1
        }))
    }

    pub fn buffer<T>(&self, buf: Buf) -> Ptr<T> {
        self.buffers[buf.0].cast()
    }

    pub fn scratch<T>(&mut self, count: usize) -> Ptr<T> {
        self.arena.take(Region::Scratch, count)
    }

    /// Scratch for `width` values of every row of a step.
    pub fn scratch_rows<T>(&mut self, width: usize) -> Ptr<T> {
        self.scratch(self.config.fixed_tokens() * width)
    }

    /// The index of the cache group with this window.
    pub fn cache_group(&self, window: Option<usize>) -> usize {
        self.cache_groups.partition_point(|&(other, _)| other < window)
    }

    /// An op's offset in every page of the cache group with this window.
    pub fn page_part(&mut self, window: Option<usize>, bytes: usize) -> u64 {
        let group = self.cache_group(window);
        let (_, page_bytes) = &mut self.cache_groups[group];
        std::mem::replace(page_bytes, *page_bytes + aligned(bytes)) as u64
    }

    /// An op's offset in every state slot.
    pub fn state_part(&mut self, bytes: usize) -> u64 {
        self.state_bytes += aligned(bytes);
        (self.state_bytes - aligned(bytes)) as u64
    }

    pub fn vector(&mut self, values: &Vector) -> Ptr<f32> {
        self.weights(vec![Content::Floats(values.clone())]).cast()
    }

    pub fn constants<T: Shared>(&mut self, values: &[T]) -> Ptr<T> {
        self.weights(vec![Content::Blob(to_bytes(values).into())]).cast()
    }

    /// Places weights one after another, with no gap.
    fn weights(&mut self, parts: Vec<Content>) -> Ptr<u8> {
        let start = self.arena.take(Region::Weights, parts.iter().map(Content::len).sum());
        let mut next = start;
        for part in parts {
            let bytes = part.len();
            self.uploads.push((next, part));
            next = next.at(bytes);
        }
        start
    }

    pub fn matrix(&mut self, matrix: &Matrix) -> Placed {
        self.stack(&[matrix], Region::HostWeights)
    }

    /// Places a matrix, unless an earlier call has. It goes to `host` if it is pinned.
    pub fn shared(&mut self, matrix: &Matrix, host: Region) -> Placed {
        let known = self.tables.iter().find(|(table, _)| table == matrix).map(|&(_, placed)| placed);
        known.unwrap_or_else(|| {
            let placed = self.stack(&[matrix], host);
            self.tables.push((matrix.clone(), placed));
            placed
        })
    }

    /// Places matrices whose outputs lie end to end, as few matrices as their formats and placements allow.
    pub fn matrices(&mut self, parts: &[&Matrix]) -> Vec<Placed> {
        // A part can follow another if it would start a new row of scale blocks.
        let whole_blocks =
            |m: &Matrix| m.format.scale_count(m.rows + 1, m.cols) > m.scales.len() || m.scales.is_empty();
        parts
            .chunk_by(|a, b| (a.format, a.placement) == (b.format, b.placement) && whole_blocks(a))
            .map(|run| self.stack(run, Region::HostWeights))
            .collect()
    }

    fn pinned(&mut self, parts: &[&Matrix], region: Region) -> Ptr<u8> {
        if let [only] = parts
            && let Some(&(_, address)) = self.arena.outside.iter().find(|(table, _)| *table == only.data)
        {
            return Ptr::new(address);
        }
        let start = self.arena.take(region, parts.iter().map(|part| part.data.len()).sum());
        let mut next = start;
        for part in parts {
            self.host_copies.push((next, part.data.clone()));
            next = next.at(part.data.len());
        }
        start
    }

    fn stack(&mut self, parts: &[&Matrix], host: Region) -> Placed {
        let data = match parts[0].placement {
            Some(Placement::Pinned) => self.pinned(parts, host),
            _ => self.weights(parts.iter().map(|part| Content::Blob(part.data.clone())).collect()),
        };
        Placed {
            format: parts[0].format,
            rows: parts.iter().map(|part| part.rows).sum(),
            cols: parts[0].cols,
            data,
            scales: self.weights(parts.iter().map(|part| Content::Floats(part.scales.clone())).collect()).cast(),
            bias: None,
        }
    }
}
