//! The size that each family of models takes an image at, and the tokens that stand for it.

use fast_image_resize::FilterType;
use serde::{Deserialize, Serialize};

use crate::{Error, Pixels, Size};

/// What transformers calls an image processor. Workers tell gateways of it in the model's metadata.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Preprocessor {
    pub resizing: Resizing,
    /// Pixels on the side of a patch, and patches on the side of a token.
    pub patch: usize,
    pub merge: usize,
    /// Of each channel, on a scale to 1.
    pub mean: [f32; 3],
    pub deviation: [f32; 3],
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Resizing {
    /// To whole tokens, and into this range of areas.
    Qwen { min_pixels: usize, max_pixels: usize },
    /// Up or down, to as many tokens as there may be.
    Gemma { max_tokens: usize },
    /// To this longest side and then to whole square tiles, which one of the whole image follows. Without a longest
    /// side there is only that one.
    Idefics { longest: Option<usize>, tile: usize },
}

/// The tiles of an image. The tower takes each on its own, and each is a run of placeholder tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Layout {
    /// The tiles that the image is split into, before that of the whole image.
    pub split: Size,
    /// The tokens of a tile.
    pub grid: Size,
}

impl Layout {
    pub fn tiles(&self) -> usize {
        self.split.width * self.split.height + 1
    }

    pub fn tile_tokens(&self) -> usize {
        self.grid.width * self.grid.height
    }
}

impl Resizing {
    /// The token whose embedding the tower's rows replace. A chat template writes one for each image.
    pub const fn placeholder(self) -> &'static str {
        match self {
            Self::Qwen { .. } => "<|image_pad|>",
            Self::Gemma { .. } => "<|image|>",
            Self::Idefics { .. } => "<image>",
        }
    }

    /// All that a chat template writes for an image.
    pub fn markup(self) -> &'static str {
        match self {
            Self::Qwen { .. } => "<|vision_start|><|image_pad|><|vision_end|>",
            _ => self.placeholder(),
        }
    }

    /// What takes the place of the template's placeholder. It has one for each tile.
    pub fn expansion(self, Layout { split, .. }: Layout) -> String {
        const AROUND: &str = "<fake_token_around_image>";
        let placeholder = self.placeholder();
        match self {
            Self::Qwen { .. } => placeholder.into(),
            Self::Gemma { .. } => format!("<|image>{placeholder}<image|>"),
            Self::Idefics { .. } => {
                let tile = |row, column| format!("{AROUND}<row_{row}_col_{column}>{placeholder}");
                let row = |row| (1..=split.width).map(|column| tile(row, column)).collect::<String>() + "\n";
                let tiles: String = (1..=split.height).map(row).collect();
                let gap = if tiles.is_empty() { "" } else { "\n" };
                format!("{tiles}{gap}{AROUND}<global-img>{placeholder}{AROUND}")
            }
        }
    }
}

impl Preprocessor {
    /// Pixels on the side of a token.
    fn unit(&self) -> usize {
        self.patch * self.merge
    }

    /// The most tokens that a tile can have.
    pub fn max_tile_tokens(&self) -> usize {
        match self.resizing {
            Resizing::Qwen { max_pixels, .. } => (max_pixels / self.unit().pow(2)).max(1),
            Resizing::Gemma { max_tokens } => max_tokens,
            Resizing::Idefics { tile, .. } => (tile / self.unit()).pow(2),
        }
    }

    pub fn layout(&self, size: Size) -> Layout {
        let (unit, max, whole) = (self.unit() as f64, self.max_tile_tokens(), Size { width: 0, height: 0 });
        let (sides, area) = ([size.width, size.height].map(|side| side as f64), (size.width * size.height) as f64);
        let [width, height] = match self.resizing {
            Resizing::Qwen { min_pixels, max_pixels } => {
                let rounded = sides.map(|side| (side / unit).round_ties_even());
                match rounded[0] * rounded[1] * unit * unit {
                    pixels if pixels > max_pixels as f64 => {
                        sides.map(|side| (side / (area / max_pixels as f64).sqrt() / unit).floor())
                    }
                    pixels if pixels < min_pixels as f64 => {
                        sides.map(|side| (side * (min_pixels as f64 / area).sqrt() / unit).ceil())
                    }
                    _ => rounded,
                }
            }
            Resizing::Gemma { max_tokens } => {
                sides.map(|side| ((max_tokens as f64 * unit * unit / area).sqrt() * side / unit).floor())
            }
            Resizing::Idefics { longest, tile } => {
                let split = longest.map(|longest| whole_tiles(with_longest_side(size, longest), tile));
                let split = split.filter(|split| split.width * split.height > 1).unwrap_or(whole);
                return Layout { split, grid: Size { width: tile / self.unit(), height: tile / self.unit() } };
            }
        };
        // A sliver would have no row or no column, and too many of the other.
        let height = (height as usize).clamp(1, max);
        Layout { split: whole, grid: Size { width: (width as usize).clamp(1, max / height), height } }
    }

    /// Decodes a file into the tiles of a layout.
    pub fn tiles(&self, file: &[u8], Layout { split, grid }: Layout) -> Result<Vec<Pixels>, Error> {
        let mut image = Pixels::decode(file)?;
        let size = Size { width: grid.width * self.unit(), height: grid.height * self.unit() };
        let Resizing::Idefics { longest, tile } = self.resizing else {
            return Ok(vec![image.resized(size, FilterType::CatmullRom)]);
        };
        if let Some(longest) = longest {
            let scaled = with_longest_side(image.size, longest);
            image = image.resized(scaled, FilterType::Lanczos3);
        }
        if split.width > 0 {
            image =
                image.resized(Size { width: split.width * tile, height: split.height * tile }, FilterType::Lanczos3);
        }
        let corners = (0..split.height).flat_map(|row| (0..split.width).map(move |column| (column * tile, row * tile)));
        let mut tiles = Vec::from_iter(corners.map(|(x, y)| image.square(x, y, tile)));
        tiles.push(image.resized(size, FilterType::Lanczos3));
        Ok(tiles)
    }

    /// What the tower gets for each value of each channel.
    pub fn levels(&self) -> [[f32; 256]; 3] {
        let level =
            |channel: usize, value: usize| (value as f32 / 255.0 - self.mean[channel]) / self.deviation[channel];
        std::array::from_fn(|channel| std::array::from_fn(|value| level(channel, value)))
    }
}

/// The other side keeps the aspect ratio, is rounded down, and then passes `finish`.
fn scaled(Size { width, height }: Size, longest: usize, finish: impl Fn(usize) -> usize) -> Size {
    let ratio = width as f64 / height as f64;
    match width >= height {
        true => Size { width: longest, height: finish((longest as f64 / ratio) as usize).max(1) },
        false => Size { width: finish((longest as f64 * ratio) as usize).max(1), height: longest },
    }
}

fn with_longest_side(size: Size, longest: usize) -> Size {
    scaled(size, longest, |side| side.next_multiple_of(2))
}

/// How many tiles cover an image that is stretched to fill them.
fn whole_tiles(size: Size, tile: usize) -> Size {
    let Size { width, height } = scaled(size, size.width.max(size.height).next_multiple_of(tile), |side| side);
    Size { width: width.div_ceil(tile), height: height.div_ceil(tile) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const QWEN: Resizing = Resizing::Qwen { min_pixels: 1 << 16, max_pixels: 1 << 22 };
    const GEMMA: Resizing = Resizing::Gemma { max_tokens: 280 };
    const SMOLVLM: Resizing = Resizing::Idefics { longest: Some(2048), tile: 512 };

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn any_size_has_tokens_that_the_tower_has_room_for(
            (resizing, merge) in prop::sample::select(&[(QWEN, 2), (GEMMA, 3), (SMOLVLM, 4)]),
            exponents in [0.0..18.0, 0.0..18.0],
        ) {
            let [width, height] = exponents.map(|exponent: f64| exponent.exp2() as usize);
            let preprocessor = Preprocessor { resizing, patch: 16, merge, mean: [0.5; 3], deviation: [0.5; 3] };
            let layout = preprocessor.layout(Size { width, height });
            prop_assert!((1..=preprocessor.max_tile_tokens()).contains(&layout.tile_tokens()) && layout.tiles() <= 17);
            prop_assert_eq!(resizing.expansion(layout).matches(resizing.placeholder()).count(), layout.tiles());
        }
    }
}
