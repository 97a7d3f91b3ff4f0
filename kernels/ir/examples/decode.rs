//! Decodes blocks, so that other decoders can be compared with ours.
//!
//! `decode FORMAT` turns one row on standard input into little-endian f32s. Alone, it lists the formats.

use std::error::Error;
use std::io::{Read, Write, stdin, stdout};

use spillway_ir::{Format, Matrix};

fn main() -> Result<(), Box<dyn Error>> {
    let Some(name) = std::env::args().nth(1) else {
        for format in Format::ALL {
            println!("{} {} {}", format.name(), format.block_cols(), format.block_bytes());
        }
        return Ok(());
    };
    let format = *Format::ALL.iter().find(|format| format.name() == name).ok_or("no format has that name")?;
    let mut bytes = Vec::new();
    stdin().read_to_end(&mut bytes)?;
    let cols = bytes.len() / format.block_bytes() * format.block_cols();
    let matrix = Matrix::new(format, 1, cols, bytes.into(), vec![1.0; format.scale_count(1, cols)].into())?;
    let mut values = vec![0.0; cols];
    matrix.view().decode_row(0, &mut values);
    Ok(stdout().write_all(&values.into_iter().flat_map(f32::to_le_bytes).collect::<Vec<_>>())?)
}
