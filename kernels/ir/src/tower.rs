//! A vision tower (ViT encoder and projector), as a list of small programs over the usual ops.

use crate::{BackendConfig, Batch, Buf, ImageSpan, Op, PAGE_TOKENS, Program, Result, Sequence, Token, Vector, ensure};

/// Turns the patches of one tile into rows for a language model's [`ImageEmbed`](crate::ImageEmbed) ops.
///
/// Its passes run in order, and nothing but the hidden states outlasts one. So a GPU holds the weights of only two at a
/// time, and a CPU can serve other requests between them.
#[derive(Debug, Clone)]
pub struct Tower {
    pub passes: Vec<TowerPass>,
    /// Patches come in square blocks of this side, each of which makes one token.
    pub merge: usize,
    pub max_patches: usize,
    pub positions: PositionTable,
}

#[derive(Debug, Clone)]
pub struct TowerPass {
    pub kind: PassKind,
    pub program: Program,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PassKind {
    /// Takes the pixels of each patch in [`Tower::PORT`].
    Patches,
    Block,
    /// Has a row for each token, with the hidden states of its patches side by side. It leaves this part of the
    /// tower's result in [`Tower::PORT`].
    Projector(usize),
}

/// The learned position embedding, in rows as wide as the hidden states.
#[derive(Debug, Clone)]
pub enum PositionTable {
    /// A square of rows, which is stretched bilinearly over a tile with their corners aligned.
    Grid { side: usize, rows: Vector },
    /// One row for a patch's row, plus one for its column.
    Axes([Vector; 2]),
}

/// A tile on its way through a tower.
#[derive(Debug, Clone)]
pub struct Tile {
    /// Of its patches, from position 0.
    pub span: ImageSpan,
    pub pixels: Vec<f32>,
    /// At first, the position embedding.
    pub hidden: Vec<f32>,
    pub next_pass: usize,
    /// The tower's result, as far as it has come.
    pub parts: Vec<Vec<f32>>,
}

impl Tower {
    /// The first two buffers of a pass.
    pub const HIDDEN: Buf = Buf(0);
    pub const PORT: Buf = Buf(1);

    /// Of a patch's hidden states, and of its pixels.
    pub fn widths(&self) -> [usize; 2] {
        [Self::HIDDEN, Self::PORT].map(|buf| self.passes[0].program.buffers[buf.0].width)
    }

    /// How many [`ImageEmbed`](crate::ImageEmbed) ops it feeds.
    pub fn parts(&self) -> usize {
        self.passes.iter().filter(|pass| matches!(pass.kind, PassKind::Projector(_))).count()
    }

    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        self.passes.iter().flat_map(|pass| &pass.program.ops)
    }

    pub fn rows(&self, pass: &TowerPass, patches: usize) -> usize {
        if matches!(pass.kind, PassKind::Projector(_)) { patches / self.merge.pow(2) } else { patches }
    }

    /// What a pass is loaded with to take this many rows, beside a model with the config `of_model`.
    pub fn config(rows: usize, of_model: &BackendConfig) -> BackendConfig {
        BackendConfig {
            max_num_batched_tokens: rows,
            elastic_tokens: 0,
            sequences: 1,
            state_slots: 1,
            pages: rows.div_ceil(PAGE_TOKENS),
            elastic_pages: 0,
            // A tile is always alone in its steps.
            deterministic: false,
            ..*of_model
        }
    }

    /// The step in which a pass takes a tile.
    pub fn batch(&self, pass: &TowerPass, tile: &Tile) -> Batch {
        let rows = self.rows(pass, tile.span.len);
        let pages = (0..rows.div_ceil(PAGE_TOKENS) as u32).collect();
        let sequences = vec![Sequence { rows, pages, images: vec![tile.span], ..Sequence::default() }];
        Batch { tokens: vec![Token::Id(0); rows], sequences, ..Batch::default() }
    }

    /// Writes the position embedding of one of a tile's patches.
    pub fn embed_position(&self, span: &ImageSpan, index: usize, out: &mut [f32]) {
        let (place, width) = (span.place(index), out.len());
        let mut add = |weight: f32, rows: &[f32], row: usize| {
            out.iter_mut().zip(&rows[row * width..]).for_each(|(out, value)| *out += weight * value);
        };
        match &self.positions {
            PositionTable::Axes(tables) => tables.iter().zip(place).for_each(|(rows, row)| add(1.0, rows, row)),
            PositionTable::Grid { side, rows } => {
                let taps = |at: usize, count: usize| {
                    let exact = (at * (side - 1)) as f32 / (count - 1).max(1) as f32;
                    [(exact as usize, 1.0 - exact.fract()), ((exact as usize + 1).min(side - 1), exact.fract())]
                };
                for (y, of_row) in taps(place[0], span.len / span.columns) {
                    for (x, of_column) in taps(place[1], span.columns) {
                        add(of_row * of_column, rows, y * side + x);
                    }
                }
            }
        }
    }

    /// Back ends call this before loading, and their unsafe code relies on it.
    pub(crate) fn check(&self) -> Result<()> {
        use crate::Precision::{Bf16, F32};
        let starts =
            self.passes.first().is_some_and(|pass| pass.kind == PassKind::Patches && pass.program.buffers.len() > 1);
        ensure!(starts && self.merge > 0, "a tower must start with its patches");
        let [width, _] = self.widths();
        for (index, pass @ TowerPass { kind, program }) in self.passes.iter().enumerate() {
            program.check()?;
            let block = self.merge.pow(2);
            let hidden = crate::Buffer { width: width * block / self.rows(pass, block), precision: F32 };
            let port = program.buffers.get(Self::PORT.0).map(|buffer| buffer.precision);
            let has_port = match *kind {
                PassKind::Patches => index == 0 && port == Some(Bf16),
                PassKind::Block => true,
                PassKind::Projector(part) => part < self.parts() && port == Some(F32),
            };
            ensure!(has_port && program.buffers.first() == Some(&hidden), "pass {index} of the tower lacks its ports");
            let is_plain = |op: &Op| {
                let has_window = op.caches().iter().any(|cache| cache.window.is_some());
                let is_foreign = matches!(op, Op::Moe(_) | Op::Sample(_) | Op::ImageEmbed(_));
                !(has_window || is_foreign || op.is_recurrent() || op.needs_cpu() || op.table().is_some())
            };
            ensure!(program.ops.iter().all(is_plain), "pass {index} of the tower has an op of a language model");
        }
        Ok(())
    }

    /// Likewise before they run it.
    pub fn check_tile(&self, Tile { span, pixels, hidden, next_pass, parts }: &Tile) -> Result<()> {
        let is_grid = span.merge == self.merge
            && (1..=span.len).contains(&span.columns)
            && span.columns.is_multiple_of(self.merge)
            && span.len.is_multiple_of(span.columns * self.merge);
        ensure!(is_grid && span.start == 0 && span.len <= self.max_patches, "the tower cannot take {span:?}");
        let fits = self.widths().map(|width| width * span.len) == [hidden.len(), pixels.len()];
        ensure!(fits && *next_pass < self.passes.len() && parts.len() == self.parts(), "the tile is another tower's");
        Ok(())
    }
}
