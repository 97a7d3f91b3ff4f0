//! Tiles of 32 rows and 256 columns, to and from rows of GGUF's Q4_1 and Q8_0 blocks.
//!
//! A tile has BF16 scales for each 32 columns of a row, and then its codes column by column. Two 4-bit codes of a byte
//! are neighbouring rows, where GGUF's are 16 columns apart.

use half::{bf16, f16};
use spillway_ir::Format;

pub const TILE_ROWS: usize = 32;
pub const TILE_COLS: usize = 256;
/// Columns that share a scale.
const GROUP: usize = 32;
const SCALES: usize = TILE_ROWS * TILE_COLS / GROUP;

/// How many rows of a column lie together. Nothing in a file records it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Order {
    /// Rows 0 to 15 of every column, and then the rest.
    #[default]
    P16 = 16,
    /// Whole columns.
    P32 = 32,
}

impl Order {
    pub const ALL: [Self; 2] = [Self::P16, Self::P32];

    pub fn name(self) -> &'static str {
        if self == Self::P16 { "p16" } else { "p32" }
    }

    /// The index of a code within its tile.
    fn code(self, row: usize, col: usize) -> usize {
        let run = self as usize;
        (row - row % run) * TILE_COLS + col * run + row % run
    }
}

impl std::str::FromStr for Order {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let named = |order: &Self| order.name().eq_ignore_ascii_case(text) || order.name()[1..] == *text;
        Self::ALL.into_iter().find(named).ok_or("it must be p16 or p32")
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tile {
    Q4_1,
    Q8_0,
    /// Its scales and offsets are bytes, which a factor for each row multiplies.
    Q4K,
}

impl Tile {
    pub fn of_size(bytes: usize) -> Option<Self> {
        [Self::Q4_1, Self::Q8_0, Self::Q4K].into_iter().find(|tile| tile.bytes() == bytes)
    }

    pub const fn bytes(self) -> usize {
        match self {
            Self::Q4_1 => 5120,
            Self::Q8_0 => 8704,
            Self::Q4K => 4736,
        }
    }

    /// What [`unpack`] makes of it. GGUF's Q4_K has only 6 bits for a scale.
    pub const fn format(self) -> Format {
        if matches!(self, Self::Q8_0) { Format::Q8_0 } else { Format::Q4_1 }
    }

    /// Where its codes start.
    const fn codes(self) -> usize {
        if matches!(self, Self::Q4_1) { 4 * SCALES } else { 2 * SCALES }
    }

    /// A group's scale and offset.
    fn factors(self, tile: &[u8], row: usize, group: usize) -> [f32; 2] {
        let number = |index: usize| bf16::from_le_bytes([tile[2 * index], tile[2 * index + 1]]).to_f32();
        let index = group * TILE_ROWS + row;
        match self {
            Self::Q4_1 => [number(index), number(SCALES + index)],
            Self::Q8_0 => [number(index), 0.0],
            Self::Q4K => [0, 1].map(|which| {
                number(self.bytes() / 2 - (2 - which) * TILE_ROWS + row) * f32::from(tile[which * SCALES + index])
            }),
        }
    }
}

/// Turns two rows' bytes for two columns into the columns' bytes for the rows, and back.
fn exchange(first: u8, second: u8) -> (u8, u8) {
    (first & 15 | second << 4, first >> 4 | second & 0xf0)
}

/// Makes a row of tiles from 32 rows of blocks that are whole tiles wide. Scales round to the nearest BF16.
///
/// `kind` is not [`Tile::Q4K`], and `blocks` and `tiles` have the same length.
pub fn pack(kind: Tile, order: Order, blocks: &[u8], tiles: &mut [u8]) {
    let (size, run, width) = (kind.format().block_bytes(), order as usize, blocks.len() / TILE_ROWS);
    for (across, tile) in tiles.chunks_exact_mut(kind.bytes()).enumerate() {
        let (scales, codes) = tile.split_at_mut(kind.codes());
        for (group, row) in groups() {
            let block = |row: usize| &blocks[row * width + (across * TILE_COLS / GROUP + group) * size..][..size];
            for (scales, bytes) in scales.as_chunks_mut().0.chunks_mut(SCALES).zip(block(row).as_chunks().0) {
                scales[group * TILE_ROWS + row] = bf16::from_f32(f16::from_le_bytes(*bytes).to_f32()).to_le_bytes();
            }
            let first = order.code(row, group * GROUP);
            if kind == Tile::Q8_0 {
                block(row)[2..].iter().enumerate().for_each(|(col, &code)| codes[first + col * run] = code);
            } else if row % 2 == 0 {
                for (col, (&even, &odd)) in block(row)[4..].iter().zip(&block(row + 1)[4..]).enumerate() {
                    let at = (first + col * run) / 2;
                    (codes[at], codes[at + 8 * run]) = exchange(even, odd);
                }
            }
        }
    }
}

/// Makes 32 rows of blocks from a row of tiles, leaving out the columns that `blocks` has no room for.
///
/// The error is a scale or an offset that is not finite as an f16.
pub fn unpack(kind: Tile, order: Order, tiles: &[u8], blocks: &mut [u8]) -> Result<(), f32> {
    let (size, run, width) = (kind.format().block_bytes(), order as usize, blocks.len() / TILE_ROWS);
    for (across, tile) in tiles.chunks_exact(kind.bytes()).enumerate() {
        let codes = &tile[kind.codes()..];
        // From Q4_0, a converter leaves signed codes and no offsets.
        let signed = kind == Tile::Q4_1 && tile[2 * SCALES..4 * SCALES].iter().all(|&byte| byte == 0);
        let flip = if signed { 0x88 } else { 0 };
        for (group, row) in groups() {
            let start = (across * TILE_COLS / GROUP + group) * size;
            if start >= width {
                break;
            }
            let (block, below) = blocks[row * width + start..].split_at_mut(size);
            let [scale, offset] = kind.factors(tile, row, group);
            let factors = [scale, if signed { -8.0 * scale } else { offset }];
            for (bytes, factor) in block.as_chunks_mut().0.iter_mut().zip(factors) {
                *bytes = Some(f16::from_f32(factor)).filter(|factor| factor.is_finite()).ok_or(factor)?.to_le_bytes();
            }
            let first = order.code(row, group * GROUP);
            if kind == Tile::Q8_0 {
                block[2..].iter_mut().enumerate().for_each(|(col, code)| *code = codes[first + col * run]);
            } else if row % 2 == 0 {
                for (col, (even, odd)) in block[4..].iter_mut().zip(&mut below[width - size + 4..]).enumerate() {
                    let at = (first + col * run) / 2;
                    (*even, *odd) = exchange(codes[at] ^ flip, codes[at + 8 * run] ^ flip);
                }
            }
        }
    }
    Ok(())
}

/// Each group of columns with each row, in the order of a tile's scales.
fn groups() -> impl Iterator<Item = (usize, usize)> {
    (0..SCALES).map(|index| (index / TILE_ROWS, index % TILE_ROWS))
}
