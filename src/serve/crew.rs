//! The workers that one command starts: their places, and their shares of the machine.

use std::{ffi::OsString, net::TcpListener};

use anyhow::Result;
use spillway_kernels::device_query::{CoreShare, divide_cores};
use spillway_proto::{SecureChannel, WorkerStatus};
use spillway_worker::DeviceSpec;

use super::Supervisor;
use crate::{cli, model};

pub struct Hand {
    pub id: String,
    pub device: DeviceSpec,
    pub place: Option<cli::Place>,
    pub listener: TcpListener,
}

pub struct Crew<'a> {
    pub hands: Vec<Hand>,
    pub split: &'a cli::SplitFlags,
    pub engine: &'a cli::EngineFlags,
    /// Workers that another command started may have the same model on this machine.
    pub has_neighbours: bool,
}

impl Crew<'_> {
    /// Finds the model, and starts the workers. Returns the model's name.
    ///
    /// `channel` leads to the scheduler, if it is to hear how a download goes. Each worker also gets the flags in
    /// `more`.
    pub async fn start(
        self,
        model: &cli::ModelFlags,
        (scheduler, channel): (&str, Option<SecureChannel>),
        supervisor: &mut Supervisor,
        more: &[(&'static str, OsString)],
    ) -> Result<String> {
        let (workers, stages) = (self.hands.len(), self.split.stages());
        let waiting = self
            .hands
            .iter()
            .filter_map(|hand| Some((channel.clone()?, stand_in(&hand.id, hand.device, hand.place.as_ref(), stages))));
        let model = model::find(model, waiting.collect()).await?;
        let replicas = workers.div_ceil(stages);
        let sharing = if self.split.shares(replicas, self.has_neighbours) { "on" } else { "off" };
        let shares = divide_cores(replicas, stages.min(workers));
        for (Hand { id, device, place, listener }, share) in self.hands.into_iter().zip(shares) {
            let mut flags: Vec<(_, OsString)> = vec![
                ("worker-id", id.clone().into()),
                ("device", device.to_string().into()),
                ("scheduler", scheduler.into()),
                ("model", model.path.clone().into()),
                ("served-model-name", model.name.clone().into()),
                ("share-weights", sharing.into()),
            ];
            if let Some((group, index)) = place {
                flags.extend([("group", group.into()), ("pipeline-stage", (index + 1).to_string().into())]);
            }
            if workers > 1 {
                let threads = self.engine.moe_cpu_threads.filter(|&threads| threads > 0).map(usize::from);
                flags.extend(core_flags(share, device, threads, replicas));
            }
            supervisor.start(&id, "worker", &[&flags, more].concat(), listener)?;
        }
        Ok(model.name)
    }
}

/// What the scheduler hears of a worker until it runs.
pub fn stand_in(id: &str, device: DeviceSpec, place: Option<&cli::Place>, stages: usize) -> WorkerStatus {
    let stage = place.cloned().map(|(group, index)| spillway_proto::Stage {
        group,
        index: index as u32,
        count: stages as u32,
        ..Default::default()
    });
    WorkerStatus { id: id.into(), device: device.to_string(), stage, ..Default::default() }
}

/// Replicas that each took every core would fight over them. A worker that was given more `threads` than its share has
/// cores is left free, and one with a GPU also needs a core to drive it.
fn core_flags(
    share: CoreShare,
    device: DeviceSpec,
    threads: Option<usize>,
    replicas: usize,
) -> Vec<(&'static str, OsString)> {
    let mut flags = Vec::new();
    if !share.cpus.is_empty() && threads.is_none_or(|threads| threads <= share.cores) {
        flags.push(("cpus", share.cpus.iter().map(usize::to_string).collect::<Vec<_>>().join(",").into()));
    }
    if threads.is_none() && replicas > 1 {
        let threads = share.cores.saturating_sub(usize::from(device != DeviceSpec::Cpu)).max(1);
        flags.push(("moe-cpu-threads", threads.to_string().into()));
    }
    flags
}
