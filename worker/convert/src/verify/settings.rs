//! The numbers that a model takes from its configuration, as its ops end up with them.

use spillway_ir::{Program, Setting};

/// Files hold these as f32 or as decimals, and rotary frequencies are worked out in more than one way.
const TOLERANCE: f64 = 1e-4;

/// The first setting by which two programs would compute differently.
pub fn first_difference(source: &Program, output: &Program) -> Option<String> {
    let kinds = |program: &Program| Vec::from_iter(program.ops.iter().map(|op| op.name()));
    if kinds(source) != kinds(output) {
        return Some("its layers are not those of the source".into());
    }
    let pairs = source.ops.iter().zip(&output.ops).flat_map(|(a, b)| a.settings().into_iter().zip(b.settings()));
    pairs.into_iter().find_map(|(Setting { name, values: wanted }, Setting { values: found, .. })| {
        if wanted.len() != found.len() {
            return Some(format!("it has {} values for {name}, and the source {}", found.len(), wanted.len()));
        }
        let close = |a: f64, b: f64| a == b || (a - b).abs() <= TOLERANCE * a.abs().min(b.abs());
        let (wanted, found) = wanted.into_iter().zip(found).find(|&(wanted, found)| !close(wanted, found))?;
        Some(format!("it has {} for {name}, and the source {}", found as f32, wanted as f32))
    })
}
