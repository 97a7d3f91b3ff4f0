//! Tells a file's order of codes from its data. The wrong one has every right shape, and weights that are noise.

use std::collections::HashMap;

use spillway_ir::Format;

use super::Tiled;
use super::tiles::{Order, TILE_COLS, TILE_ROWS, Tile, unpack};
use crate::safetensors::tensor::Tensor;
use crate::{Q4nxSchema, Result};

/// Tiles of each kind that are sampled.
const SAMPLES: usize = 32;
/// How much larger the share of full groups must be in one order. The difference is normally 0.25 or more.
const CLEAR: f32 = 0.05;
/// How far a whole matrix may be from its copy. One row of 4 bits may be further, but rounding never costs all of them so.
const WHOLE: f32 = 0.3;

/// `tensors` are by canonical name.
pub fn detect(schema: &Q4nxSchema, tensors: &HashMap<String, Tensor>) -> Result<Order> {
    let tiled = tensors.iter().filter_map(|(name, tensor)| Tiled::of(tensor).transpose().map(|tiled| (name, tiled)));
    let mut tiled: Vec<_> = tiled.collect();
    tiled.sort_unstable_by_key(|(name, _)| *name);
    let tiled = tiled.into_iter().map(|(name, tiled)| Ok((name, tiled?))).collect::<Result<Vec<_>>>()?;
    // Every copy is compared, since Spillway computes with the copies, and nothing else would read their tiles.
    let mut orders = Order::ALL.to_vec();
    for (name, tiled) in &tiled {
        if let Some(copy) = schema.copy_key(name).and_then(|key| tensors.get(&key)) {
            orders = orders_matching_copy(tiled, copy, &orders)?;
        }
    }
    if let [order] = orders[..] {
        return Ok(order);
    }
    if tiled.iter().any(|(_, tiled)| tiled.kind == Tile::Q4K) {
        return Ok(Order::P32);
    }
    let mut unclear = None;
    for kind in [Tile::Q8_0, Tile::Q4_1] {
        let of_kind: Vec<_> = tiled.iter().map(|(_, tiled)| tiled).filter(|tiled| tiled.kind == kind).collect();
        match full_groups(&of_kind)? {
            Some([p16, p32]) if p16 > p32 + CLEAR => return Ok(Order::P16),
            Some([p16, p32]) if p32 > p16 + CLEAR => return Ok(Order::P32),
            Some(_) => unclear = Some(of_kind[0].tensor),
            None => {}
        }
    }
    // Where all is zero, as in the outline of a hub model, either order will do.
    unclear.map_or(Ok(Order::default()), |tensor| {
        Err(tensor.refuse(
            "and the other tiles fit Q4NX's two element orders equally, and a wrong guess would answer nonsense; \
             convert the model again from its original",
        ))
    })
}

/// Those of the orders in which the tiles agree with their BF16 copy, in every row and as a whole. There must be one.
fn orders_matching_copy(tiled: &Tiled<'_>, copy: &Tensor, orders: &[Order]) -> Result<Vec<Order>> {
    let &[rows, cols @ (1..)] = &copy.shape[..] else { return Err(copy.refuse("must be a matrix")) };
    let (wanted, mut agreeing) = (copy.floats()?, Vec::new());
    let energy = |values: &[f32]| values.iter().map(|value| value * value).sum::<f32>();
    let limit = tiled.kind.format().rounding_limit() as f32;
    // A row that is next to nothing may round to nothing.
    let slack = 0.01 * energy(&wanted) / rows as f32;
    for &order in orders {
        let matrix = tiled.matrix(order, rows, cols)?;
        let bytes = matrix.data.fetch().map_err(|error| tiled.tensor.refuse(format_args!("is unreadable: {error}")))?;
        let (mut found, mut missed) = (vec![0.0; cols], 0.0);
        let rows_agree = wanted.chunks(cols).enumerate().all(|(row, wanted)| {
            matrix.view_of(&bytes).decode_row(row, &mut found);
            found.iter_mut().zip(wanted).for_each(|(found, wanted)| *found -= wanted);
            let miss = energy(&found);
            missed += miss;
            miss <= limit * limit * (energy(wanted) + slack)
        });
        agreeing.extend((rows_agree && missed <= WHOLE * WHOLE * energy(&wanted)).then_some(order));
    }
    if agreeing.is_empty() {
        let tried = if orders.len() > 1 { "both element orders" } else { "the other tiles' element order" };
        return Err(tiled.tensor.refuse(format_args!(
            "differs from its copy {} in {tried}, so the file is damaged or of an unknown generation",
            copy.name
        )));
    }
    Ok(agreeing)
}

/// For each order, the share of groups whose codes reach the ends of their range, as a quantizer leaves them.
/// `None` if every scale is zero.
fn full_groups(tensors: &[&Tiled<'_>]) -> Result<Option<[f32; 2]>> {
    let (mut full, mut all) = ([0.0; 2], 0.0);
    for sample in 0..if tensors.is_empty() { 0 } else { SAMPLES } {
        let Tiled { tensor, kind } = *tensors[sample * tensors.len() / SAMPLES];
        let (format, mut tile) = (kind.format(), vec![0; kind.bytes()]);
        let index = tensor.data.len() / tile.len() * sample / SAMPLES;
        let read = tensor.data.read_at(index * tile.len(), &mut tile);
        read.map_err(|error| tensor.refuse(format_args!("is unreadable: {error}")))?;
        let mut blocks = vec![0; TILE_ROWS * format.row_bytes(TILE_COLS)];
        for (order, full) in Order::ALL.into_iter().zip(&mut full) {
            unpack(kind, order, &tile, &mut blocks).map_err(|scale| tensor.refuse(super::unusable(scale)))?;
            for block in blocks.chunks(format.block_bytes()).filter(|block| block[..2] != [0, 0]) {
                let has = |wanted: u8| block[4..].iter().any(|byte| byte & 15 == wanted || byte >> 4 == wanted);
                let is_full = match format {
                    Format::Q8_0 => block[2..].iter().any(|&code| (code as i8).unsigned_abs() >= 127),
                    // Q4_0 reaches only its negative end.
                    _ => has(0) && (has(15) || is_symmetric(block)),
                };
                *full += f32::from(is_full);
                all += 0.5;
            }
        }
    }
    Ok((all > 0.0).then(|| full.map(|full| full / all)))
}

/// Whether a Q4_1 block stands for one of Q4_0.
fn is_symmetric(block: &[u8]) -> bool {
    let [scale, offset] = [0, 2].map(|at| half::f16::from_le_bytes([block[at], block[at + 1]]).to_f32());
    offset == -8.0 * scale
}
