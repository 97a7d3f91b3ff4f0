//! Reading PNG, JPEG, WebP and GIF files as a viewer shows them.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageReader, RgbaImage};

/// 8,192 × 8,192, which holds a 50-megapixel photo.
pub const MAX_PIXELS: usize = 1 << 26;

/// Each completes a sentence about the image.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("is not a PNG, JPEG, WebP or GIF file")]
    UnknownFormat,
    #[error("has {0} × {1} pixels, but an image may have 1 to {MAX_PIXELS}")]
    Pixels(u32, u32),
    #[error("is damaged: {0}")]
    Damaged(String),
}

impl From<ImageError> for Error {
    fn from(error: ImageError) -> Self {
        Self::Damaged(error.to_string().trim_end().into())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Size {
    pub width: usize,
    pub height: usize,
}

/// By the file's first bytes, since its name and its declared type are often wrong.
pub fn media_type(file: &[u8]) -> Result<&'static str, Error> {
    format(file).map(|format| format.to_mime_type())
}

fn format(file: &[u8]) -> Result<image::ImageFormat, Error> {
    image::guess_format(file).ok().filter(|format| format.reading_enabled()).ok_or(Error::UnknownFormat)
}

fn open(file: &[u8]) -> Result<(impl ImageDecoder, Orientation), Error> {
    let mut decoder = ImageReader::with_format(Cursor::new(file), format(file)?).into_decoder()?;
    let (width, height) = decoder.dimensions();
    if !(1..=MAX_PIXELS as u64).contains(&(u64::from(width) * u64::from(height))) {
        return Err(Error::Pixels(width, height));
    }
    let orientation = decoder.orientation()?;
    Ok((decoder, orientation))
}

/// The size of the upright image. It decodes no pixel.
pub fn measure(file: &[u8]) -> Result<Size, Error> {
    use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
    let (decoder, orientation) = open(file)?;
    let (width, height) = decoder.dimensions();
    let is_sideways = matches!(orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
    let (width, height) = if is_sideways { (height, width) } else { (width, height) };
    Ok(Size { width: width as usize, height: height as usize })
}

/// The first frame, upright, in 8 bits and on white. Its alpha no longer means anything.
pub fn decode(file: &[u8]) -> Result<RgbaImage, Error> {
    let (decoder, orientation) = open(file)?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    let mut image = image.into_rgba8();
    for [colours @ .., alpha] in image.as_chunks_mut::<4>().0.iter_mut().filter(|pixel| pixel[3] < u8::MAX) {
        let alpha = u32::from(*alpha);
        *colours = colours.map(|colour| ((u32::from(colour) * alpha + 255 * (255 - alpha) + 127) / 255) as u8);
    }
    Ok(image)
}

#[cfg(test)]
mod tests {
    use image::{ImageFormat, RgbImage};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn saved(format: ImageFormat) -> Vec<u8> {
        let mut file = Cursor::new(Vec::new());
        RgbImage::from_fn(9, 5, |x, y| [(x * 28) as u8, (y * 50) as u8, 7].into()).write_to(&mut file, format).unwrap();
        file.into_inner()
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn a_damaged_file_is_refused_or_has_the_size_that_its_header_gave(
            format in prop::sample::select(&[ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP, ImageFormat::Gif]),
            (at, byte, cut) in any::<(prop::sample::Index, u8, bool)>(),
        ) {
            let mut file = saved(format);
            prop_assert_eq!(measure(&file).unwrap(), Size { width: 9, height: 5 });
            let at = at.index(file.len());
            if cut { file.truncate(at) } else { file[at] = byte }
            if let Ok(image) = decode(&file) {
                let size = Size { width: image.width() as usize, height: image.height() as usize };
                prop_assert_eq!(measure(&file).unwrap(), size);
            }
        }
    }
}
