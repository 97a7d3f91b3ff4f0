//! The worker launcher: one child process for each device, with its pipeline stage and its CPU affinity.

use std::{ffi::OsString, net::TcpListener};

use anyhow::Result;
use spillway_hub::Model;
use spillway_kernels::device_query::{CoreShare, divide_cores};
use spillway_proto::SecureChannel;
use spillway_telemetry::Role;
use spillway_worker::DeviceSpec;

use super::Supervisor;
use crate::{
    args,
    common::{download_status::placeholder, model},
};

pub struct WorkerSpec {
    pub id: String,
    pub device: DeviceSpec,
    pub place: Option<args::StagePosition>,
    pub listener: TcpListener,
}

pub struct WorkerLauncher<'a> {
    pub specs: Vec<WorkerSpec>,
    pub split: &'a args::SplitFlags,
    pub engine: &'a args::EngineFlags,
    /// Workers that another command started may have the same model on this machine.
    pub has_neighbours: bool,
}

impl WorkerLauncher<'_> {
    /// Finds the model, and starts the workers.
    ///
    /// `channel` leads to the scheduler, if it is to hear how a download goes. Each worker also gets the flags in
    /// `more`.
    pub async fn start(
        self,
        model: &args::ModelFlags,
        (scheduler, channel): (&str, Option<SecureChannel>),
        supervisor: &mut Supervisor,
        more: &[(&'static str, OsString)],
    ) -> Result<()> {
        let stages = self.split.stages();
        let waiting = self.specs.iter().filter_map(|spec| {
            Some((channel.clone()?, placeholder(&spec.id, spec.device, spec.place.as_ref(), stages)))
        });
        let model = model::find(model, waiting.collect()).await?;
        self.spawn(&model, scheduler, supervisor, more)
    }

    /// The same for a model that has been found.
    pub fn spawn(
        self,
        model: &Model,
        scheduler: &str,
        supervisor: &mut Supervisor,
        more: &[(&'static str, OsString)],
    ) -> Result<()> {
        let (workers, stages) = (self.specs.len(), self.split.stages());
        let replicas = workers.div_ceil(stages);
        let sharing = if self.split.shares(replicas, self.has_neighbours) { "on" } else { "off" };
        let shares = divide_cores(replicas, stages.min(workers));
        let on_gpus = self.specs.iter().filter(|spec| spec.device != DeviceSpec::Cpu).count().max(1) as u64;
        let pin_limit = model::default_pin_limit().filter(|_| self.engine.pin_limit.is_none()).map(|all| all / on_gpus);
        for (WorkerSpec { id, device, place, listener }, share) in self.specs.into_iter().zip(shares) {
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
            flags.extend(pin_limit.map(|bytes| ("pin-limit", format!("{}MiB", bytes >> 20).into())));
            supervisor.start(&id, Role::Worker, &[&flags, more].concat(), listener)?;
        }
        Ok(())
    }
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
