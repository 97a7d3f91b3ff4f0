//! Whether a model has room beside those that are loaded.
//!
//! A worker fills its GPU with cache, so models share one only within their `--vram-limit`s. The supervisor never opens
//! a GPU itself, as that would hold VRAM.

use std::{path::Path, process::Stdio, time::Duration};

use serde_json::Value;
use spillway_proto::{Task, WatchClusterRequest, scheduler_client::SchedulerClient};
use spillway_worker::{DeviceSpec, HostMemory};
use tokio::{process::Command, time::timeout};

use super::{Loaded, Loader};
use crate::args::ModelSettings;

/// What a worker is taken to need in host memory beside its weights: a share of them, and this much.
const HOST_SHARE: u64 = 8;
const HOST_OVERHEAD: u64 = 512 << 20;
const QUERY_TIMEOUT: Duration = Duration::from_secs(20);

/// What a model's workers will take.
pub struct Footprint {
    /// `auto` stands until a worker has said what it chose.
    devices: Vec<DeviceSpec>,
    vram_limit: Option<u64>,
    host_bytes: u64,
    /// It runs on the CPU, and does not count towards `--max-loaded-models`.
    pub is_encoder: bool,
}

impl Footprint {
    pub fn of(settings: &ModelSettings, path: &Path) -> Self {
        let (args, weights) = (&settings.args, spillway_hub::library::weights_bytes(path));
        let host_bytes = weights + weights / HOST_SHARE + HOST_OVERHEAD * args.device.len() as u64;
        let is_encoder = spillway_encoder::task_of(path) != Task::Generate;
        let devices = if is_encoder { vec![DeviceSpec::Cpu] } else { args.device.clone() };
        Self { devices, vram_limit: args.engine.vram_limit, host_bytes, is_encoder }
    }

    /// The GPUs that it wants and `other` has.
    fn shared_gpus<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = DeviceSpec> + Clone + 'a {
        let is_first = |spec| matches!(spec, DeviceSpec::Auto | DeviceSpec::Cuda(0) | DeviceSpec::Hip(0));
        let is_same = move |own, theirs| own == theirs || is_first(own) && is_first(theirs);
        let gpus = self.devices.iter().copied().filter(|&spec| spec != DeviceSpec::Cpu);
        gpus.filter(move |&own| other.devices.iter().any(|&theirs| is_same(own, theirs)))
    }
}

/// The loaded models of which one must go, as far as that can be told without asking a GPU.
fn crowding(
    loaded: &[(&String, &Footprint)],
    new: &Footprint,
    max_loaded: usize,
    host_room: Option<u64>,
) -> Vec<String> {
    let fills_gpu = |other: &Footprint| {
        new.shared_gpus(other).next().is_some() && (new.vram_limit.is_none() || other.vram_limit.is_none())
    };
    let those = |is_it: &dyn Fn(&Footprint) -> bool| {
        Vec::from_iter(loaded.iter().filter(|(_, other)| is_it(other)).map(|&(name, _)| name.clone()))
    };
    match (those(&fills_gpu), those(&|other| !other.is_encoder && !new.is_encoder)) {
        (rivals, _) if !rivals.is_empty() => rivals,
        (_, counted) if counted.len() >= max_loaded => counted,
        _ => those(&|_| host_room.is_some_and(|room| room < new.host_bytes)),
    }
}

impl Loader {
    /// The loaded models of which one must go before this one has room.
    pub(super) async fn in_the_way(&self, loaded: &mut Loaded, new: &Footprint, path: &Path) -> Vec<String> {
        if loaded.models.is_empty() {
            return Vec::new();
        }
        let _ = timeout(QUERY_TIMEOUT, self.learn_plans(loaded)).await;
        let others = Vec::from_iter(loaded.models.iter().map(|(name, (_, footprint))| (name, footprint)));
        // Mapped weights count as free memory, so what was promised counts too.
        let promised: u64 = others.iter().map(|(_, other)| other.host_bytes).sum();
        let unpromised = loaded.host_budget.map(|budget| budget.saturating_sub(promised));
        let host_room = unpromised.into_iter().chain(HostMemory::read().free).min();
        let crowding = crowding(&others, new, self.max_loaded, host_room);
        let (true, Some(limit)) = (crowding.is_empty(), new.vram_limit) else { return crowding };
        for &gpu in &new.devices {
            let is_there = |other: &Footprint| new.shared_gpus(other).any(|shared| shared == gpu);
            let sharers = Vec::from_iter(others.iter().filter(|(_, it)| is_there(it)).map(|&(name, _)| name.clone()));
            let wanted = limit * new.devices.iter().filter(|&&spec| spec == gpu).count() as u64;
            if !sharers.is_empty() && free_vram(gpu, path).await.is_none_or(|free| free < wanted) {
                return sharers;
            }
        }
        Vec::new()
    }

    /// Replaces each `auto` with the device that the worker took, which may be the CPU, and counts the caches that the
    /// workers have planned but not yet filled.
    async fn learn_plans(&self, loaded: &mut Loaded) -> Option<()> {
        let mut client = SchedulerClient::new(self.cluster.channel.clone());
        let state = client.watch_cluster(WatchClusterRequest {}).await.ok()?.into_inner().message().await.ok()??;
        for (name, (_, footprint)) in &mut loaded.models {
            let workers = self.offer.borrow().find(Some(name))?.workers.clone();
            let mut planned = 0;
            for (worker, device) in workers.iter().zip(&mut footprint.devices) {
                let status = state.workers.iter().filter_map(|it| it.status.as_ref()).find(|it| it.id == worker.id);
                *device = status.and_then(|status| status.device.parse().ok()).unwrap_or(*device);
                let lines = status.iter().flat_map(|status| &status.memory_plan).filter(|line| line.place == "host");
                planned += lines.map(|line| line.bytes).sum::<u64>();
            }
            footprint.host_bytes = footprint.host_bytes.max(planned);
        }
        Some(())
    }
}

/// Asks a short-lived process.
async fn free_vram(gpu: DeviceSpec, model: &Path) -> Option<u64> {
    let mut inspect = Command::new(std::env::current_exe().ok()?);
    inspect.args(["inspect", "--json", "--pipeline-parallel-size=1", &format!("--device={gpu}")]).arg(model);
    inspect.env_remove("SPILLWAY_LAYER_SPLIT").stdin(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true);
    let output = timeout(QUERY_TIMEOUT, inspect.output()).await.ok()?.ok()?;
    serde_json::from_slice::<Value>(&output.stdout).ok()?["plan"]["free_device_memory"].as_u64()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Such as `cuda:0,cuda:1` or, with a `--vram-limit`, `auto limited`. Each takes 10 bytes of host memory.
    fn footprint(text: &str) -> Footprint {
        let devices = text.trim_end_matches(" limited").split(',').map(|spec| spec.parse().unwrap()).collect();
        Footprint { devices, vram_limit: text.ends_with("limited").then_some(1), host_bytes: 10, is_encoder: false }
    }

    #[test]
    fn only_models_that_take_what_is_needed_are_in_the_way() {
        let cases = [
            ("cpu", "cpu", "auto", 3, 10, ""),
            ("cpu", "cpu", "cpu", 3, 9, "a b"),
            ("cpu", "cpu", "cpu", 2, 10, "a b"),
            ("cpu", "cuda:0", "auto", 2, 10, "b"),
            ("cuda:1", "cuda:0", "cpu", 3, 10, ""),
            ("cuda:1", "cuda:0", "cuda:1", 3, 10, "a"),
            ("cuda:1", "cuda:0", "cuda:0,cuda:1", 3, 10, "a b"),
            ("cuda:0 limited", "cuda:0 limited", "auto limited", 3, 10, ""),
            ("cuda:0 limited", "cpu", "auto", 3, 10, "a"),
            ("hip:0", "cpu", "auto limited", 3, 10, "a"),
        ];
        for (a, b, new, max_loaded, host_room, wanted) in cases {
            let (names, loaded) = (["a", "b"].map(String::from), [a, b].map(footprint));
            let loaded = Vec::from_iter(names.iter().zip(&loaded));
            assert_eq!(
                crowding(&loaded, &footprint(new), max_loaded, Some(host_room)).join(" "),
                wanted,
                "{a}, {b}: {new}"
            );
        }
    }
}
