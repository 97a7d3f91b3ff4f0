//! The tables of block formats, as kernel source.

use spillway_ir::Format;
use spillway_ir::codebooks::{IQ1, IQ1_SHIFT, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS, TQ3_LEVELS, TQ3_NEGATED};

/// What stands in for `#include CODEBOOK` in a format's file; nothing if the format has no such table.
pub fn source(format: Format) -> String {
    match format {
        Format::Iq3S => entries(IQ3_S.as_flattened()),
        Format::Iq3Xxs => entries(IQ3_XXS.as_flattened()),
        Format::Iq2S => entries(IQ2_S.as_flattened()),
        Format::Iq2Xs => entries(IQ2_XS.as_flattened()),
        Format::Iq2Xxs => entries(IQ2_XXS.as_flattened()),
        Format::Iq1M | Format::Iq1S => {
            format!("constexpr float SHIFT = {IQ1_SHIFT:?}f;\n{}", entries(IQ1.as_flattened()))
        }
        Format::Tq3_1S => {
            format!("constexpr u32 NEGATED = {TQ3_NEGATED}u;\n{}", table(TQ3_LEVELS.map(f32::to_bits).into_iter()))
        }
        _ => String::new(),
    }
}

/// Four values to a word, each plus 1 so that none is negative.
fn entries(values: &[i8]) -> String {
    table(values.as_chunks().0.iter().map(|four: &[i8; 4]| u32::from_le_bytes(four.map(|value| (value + 1) as u8))))
}

fn table(words: impl Iterator<Item = u32>) -> String {
    let words: Vec<_> = words.map(|word| format!("{word:#x}")).collect();
    format!("static __device__ const u32 CODEBOOK[] = {{{}}};\n", words.join(","))
}
