//! A request's images: where their tiles lie in the prompt, and the tower's rows for those that are about to run.

use std::ops::Range;
use std::sync::Arc;

use spillway_image::Size;
use spillway_ir::{Batch, ImageSpan, PAGE_TOKENS, Sequence};
use spillway_proto::{Image, Request};

use crate::engine::Limits;

/// A tower's result for one tile: each part's rows.
pub type TileRows = Arc<[Vec<f32>]>;

pub struct PromptTile {
    span: ImageSpan,
    /// RoPE's offset for the text after it.
    offset_after: i32,
    /// The request's cache scope and the file's digest.
    pub key: Arc<[u8]>,
    /// Its image's place among the request's, and its own among that one's tiles.
    pub image: usize,
    pub index: usize,
    pub rows: Option<TileRows>,
}

#[derive(Default)]
pub struct RequestImages {
    pub files: Vec<Image>,
    tiles: Vec<PromptTile>,
    /// No chunk may end within a tile, whose tokens see each other both ways.
    bidirectional: bool,
    /// How many tokens ahead tiles must have their rows before a step: as many as it may take.
    lookahead: usize,
}

impl RequestImages {
    pub fn new(request: &Request, limits: &Limits) -> Result<Self, String> {
        if request.images.is_empty() {
            return Ok(Self::default());
        }
        let vision = limits.vision.as_ref().ok_or("the model is served without a vision tower")?;
        let (mut tiles, mut end, mut offset_after) = (Vec::new(), 0, 0);
        for (image, Image { digest, width, height, tile_starts, .. }) in request.images.iter().enumerate() {
            let layout = vision.preprocessor.layout(Size { width: *width as usize, height: *height as usize });
            let (len, columns) = (layout.tile_tokens(), if vision.mrope { layout.grid.width } else { 0 });
            if vision.bidirectional && len > limits.prefill_tokens {
                let step = limits.prefill_tokens;
                return Err(format!("an image's {len} tokens must fit one step of {step}; raise --max-prefill-length"));
            }
            let key = Arc::<[u8]>::from([&request.cache_scope[..], digest].concat());
            for (index, &start) in tile_starts.iter().enumerate() {
                let span = ImageSpan { start: start as usize, len, columns, merge: 1 };
                if span.start < end || span.end() > request.prompt.len() || tile_starts.len() != layout.tiles() {
                    return Err(format!("image {} does not fit its place in the prompt", image + 1));
                }
                (end, offset_after) = (span.end(), offset_after - span.rope_lag() as i32);
                tiles.push(PromptTile { span, offset_after, key: key.clone(), image, index, rows: None });
            }
        }
        let (files, bidirectional) = (request.images.clone(), vision.bidirectional);
        Ok(Self { files, tiles, bidirectional, lookahead: limits.prefill_tokens })
    }

    /// The indices of the tiles that have any of these positions.
    fn among(&self, positions: Range<usize>) -> Range<usize> {
        let first = self.tiles.partition_point(|tile| tile.span.end() <= positions.start);
        first..first + self.tiles[first..].partition_point(|tile| tile.span.start < positions.end)
    }

    /// Whether a step may start at this position.
    pub fn are_ready(&self, position: usize) -> bool {
        self.tiles[self.among(position..position + self.lookahead)].iter().all(|tile| tile.rows.is_some())
    }

    /// The tiles from this position on that have no rows yet: all, or only those that the next step is waiting for.
    pub fn lacking(&mut self, position: usize, all: bool) -> impl Iterator<Item = &mut PromptTile> {
        let tiles = self.among(position..if all { usize::MAX } else { position + self.lookahead });
        self.tiles[tiles].iter_mut().filter(|tile| tile.rows.is_none())
    }

    /// The tile that a chunk must not end within, if one that ends here would.
    pub fn split_by(&self, end: usize) -> Option<ImageSpan> {
        self.tiles[self.among(end..end)].first().map(|tile| tile.span).filter(|_| self.bidirectional)
    }

    /// Tells a step's sequence of the images that its positions depend on.
    pub fn describe(&self, sequence: Sequence) -> Sequence {
        let tiles = self.among(sequence.position / PAGE_TOKENS * PAGE_TOKENS..sequence.position + sequence.rows);
        let rope_offset = self.tiles[..tiles.start].last().map_or(0, |tile| tile.offset_after);
        Sequence { rope_offset, images: self.tiles[tiles].iter().map(|tile| tile.span).collect(), ..sequence }
    }

    /// Gives a batch the rows at these positions, and lets go of the tiles that end among them.
    pub fn add_rows(&mut self, batch: &mut Batch, positions: Range<usize>) {
        let tiles = self.among(positions.clone());
        for PromptTile { span, rows, .. } in &mut self.tiles[tiles] {
            let (own, parts) = (span.overlap(positions.clone()), rows.as_deref().unwrap_or_default());
            batch.image_rows.resize(parts.len().max(batch.image_rows.len()), Vec::new());
            for (all, part) in batch.image_rows.iter_mut().zip(parts) {
                let width = part.len() / span.len;
                all.extend_from_slice(&part[(own.start - span.start) * width..][..own.len() * width]);
            }
            rows.take_if(|_| own.end == span.end());
        }
    }
}
