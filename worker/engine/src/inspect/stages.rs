//! How a group on one host would split a model, and what each of its stages would plan.

use serde::Serialize;
use spillway_ir::{Device, Result};
use spillway_kernels::DeviceSpec;
use spillway_proto::{Offer, Portion};

use super::{Machine, Outlook};
use crate::stages::split;
use crate::startup::Shares;
use crate::{Config, Source, plan};

#[derive(Debug, Serialize)]
pub struct Stage {
    pub first_layer: u32,
    pub end_layer: u32,
    pub plan: Outlook,
}

/// `places` has each stage's device, unless its machine imagines one. Imagined cards are all apart.
pub fn stages(
    mut source: Source,
    config: &Config,
    places: &[(DeviceSpec, Machine)],
    layer_split: &[usize],
) -> Result<Vec<Stage>> {
    split::check(source.model.layers(), places.len(), layer_split)?;
    let (mut devices, mut offers) = (Vec::new(), Vec::new());
    for (index, &(spec, machine)) in places.iter().enumerate() {
        let (device, host) = (machine.device(spec, config)?.0, machine.host());
        let info = device.info();
        let memory = plan::budget(&config.memory, info.memory, host.free).unwrap_or(0);
        let name = if matches!(machine.vram, Some(1..)) { index.to_string() } else { info.id };
        offers.push(Offer { device: name, memory, ..Default::default() });
        devices.push((device, host));
    }
    let portions = split::portions(&split::sizes(&source)?, &offers, layer_split);
    // The last goes first, while the source still knows whether its draft head is optional.
    let plan = |((device, host), portion): ((Box<dyn Device>, _), Portion)| {
        source.keep(portion.first_layer as usize..portion.end_layer as usize, config)?;
        let shares = Shares { device: portion.device_share, host: portion.host_share };
        let (flags, host) = shares.of(&*device, config.memory, host);
        let plan = Outlook::new(&*device, host, source.plan(&*device, &flags, host));
        Ok(Stage { first_layer: portion.first_layer, end_layer: portion.end_layer, plan })
    };
    let mut stages = devices.into_iter().zip(portions).rev().map(plan).collect::<Result<Vec<_>>>()?;
    stages.reverse();
    Ok(stages)
}
