//! A decoded image: resizing it, and cutting it into patches.

use fast_image_resize::images::{Image, ImageRef};
use fast_image_resize::{FilterType, PixelType, ResizeAlg, ResizeOptions, Resizer};

use crate::file::{Error, Size, decode};

/// Rows of RGBA pixels, whose alpha is not used.
#[derive(Clone)]
pub struct Pixels {
    pub(crate) size: Size,
    bytes: Vec<u8>,
}

impl Pixels {
    pub(crate) fn decode(file: &[u8]) -> Result<Self, Error> {
        let image = decode(file)?;
        let size = Size { width: image.width() as usize, height: image.height() as usize };
        Ok(Self { size, bytes: image.into_raw() })
    }

    /// Antialiased, first across and then down. Pillow rounds and clips between the two, so their order shows.
    pub(crate) fn resized(self, size: Size, filter: FilterType) -> Self {
        let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter)).use_alpha(false);
        let resize = |from: Self, size: Size| {
            if from.size == size {
                return from;
            }
            let source = ImageRef::new(from.size.width as u32, from.size.height as u32, &from.bytes, PixelType::U8x4);
            let mut resized = Image::new(size.width as u32, size.height as u32, PixelType::U8x4);
            let outcome = Resizer::new().resize(&source.expect("the bytes fit the size"), &mut resized, &options);
            outcome.expect("both have one type of pixel");
            Self { size, bytes: resized.into_vec() }
        };
        [Size { height: self.size.height, ..size }, size].into_iter().fold(self, resize)
    }

    fn run(&self, x: usize, y: usize, width: usize) -> &[[u8; 4]] {
        &self.bytes.as_chunks().0[y * self.size.width + x..][..width]
    }

    pub(crate) fn square(&self, x: usize, y: usize, side: usize) -> Self {
        let rows = Vec::from_iter((y..y + side).map(|y| self.run(x, y, side).as_flattened()));
        Self { size: Size { width: side, height: side }, bytes: rows.concat() }
    }

    /// Writes the patch in this row and column of patches, channel last. `levels` has each channel's 256 values.
    pub fn patch(&self, [row, column]: [usize; 2], side: usize, levels: &[[f32; 256]; 3], out: &mut [f32]) {
        for (y, out) in (row * side..).zip(out.chunks_mut(3 * side)) {
            for (pixel, out) in self.run(column * side, y, side).iter().zip(out.as_chunks_mut::<3>().0) {
                *out = std::array::from_fn(|channel| levels[channel][usize::from(pixel[channel])]);
            }
        }
    }
}
