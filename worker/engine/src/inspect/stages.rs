//! How a group on one host would split a model, and what each of its stages would plan.

use serde::Serialize;
use spillway_ir::{Device, Result};
use spillway_kernels::DeviceSpec;
use spillway_proto::{LayerRange, StageInfo};

use super::{Machine, Outlook};
use crate::pipeline::split;
use crate::startup::MemoryShares;
use crate::{Config, ModelSource, memory};

#[derive(Debug, Serialize)]
pub struct Stage {
    pub first_layer: u32,
    pub end_layer: u32,
    pub plan: Outlook,
}

/// `places` has each stage's device, unless its machine imagines one. Imagined GPUs are all apart.
pub fn stages(
    mut source: ModelSource,
    config: &Config,
    places: &[(DeviceSpec, Machine)],
    layer_split: &[usize],
) -> Result<Vec<Stage>> {
    split::check(source.model.layers(), places.len(), layer_split)?;
    let (mut devices, mut stages) = (Vec::new(), Vec::new());
    for (index, &(spec, machine)) in places.iter().enumerate() {
        let (device, host) = (machine.device(spec, config)?.0, machine.host());
        let info = device.info();
        let memory = memory::budget(&config.memory, info.memory, host.free).unwrap_or(0);
        let name = if matches!(machine.vram, Some(1..)) { index.to_string() } else { info.id };
        stages.push(StageInfo { device: name, memory, ..Default::default() });
        devices.push((device, host));
    }
    let sizes = split::sizes(&source)?;
    split::check_starts(&sizes, places.len(), layer_split)?;
    let layer_ranges = split::layer_ranges(&sizes, &stages, layer_split);
    // The last goes first, while the source still knows whether its draft head is optional.
    let plan = |((device, host), layer_range): ((Box<dyn Device>, _), LayerRange)| {
        source.keep(layer_range.first_layer as usize..layer_range.end_layer as usize, config)?;
        let shares = MemoryShares { device: layer_range.device_share, host: layer_range.host_share };
        let (flags, host) = shares.of(&*device, config.memory, host);
        let plan = Outlook::new(&*device, host, source.plan(&*device, &flags, host));
        Ok(Stage { first_layer: layer_range.first_layer, end_layer: layer_range.end_layer, plan })
    };
    let mut planned = devices.into_iter().zip(layer_ranges).rev().map(plan).collect::<Result<Vec<_>>>()?;
    planned.reverse();
    Ok(planned)
}
