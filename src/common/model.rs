//! From the model's flags to its files and a worker's configuration.

use anyhow::{Result, anyhow};
use spillway_hub::Model;
use spillway_proto::Task;
use spillway_worker::{Config, DeviceSpec, MemoryConfig, ModelSource, PrefixCacheDir};

use super::download_status::{self, WaitingWorker};
use crate::{args, os};

/// Downloads the model if need be. While workers are `waiting`, a failure that may pass becomes their status.
pub async fn find(flags: &args::ModelFlags, waiting: Vec<WaitingWorker>) -> Result<Model> {
    let reporter = (!waiting.is_empty()).then(|| download_status::report_for(waiting));
    let model = spillway_hub::find(flags.model.as_ref(), check, reporter).await?;
    Ok(Model { name: flags.served_model_name.clone().unwrap_or(model.name), ..model })
}

/// Says why a model cannot be served, before its weights are downloaded.
pub fn check(Model { path, name }: Model) -> Result<()> {
    if spillway_encoder::task_of(&path) != Task::Generate {
        return spillway_encoder::Settings::read(&path).map(drop);
    }
    read(&Config { model: path, served_model_name: name, ..Config::default() }).map(drop)
}

/// Checks a model as a worker and a gateway would. Also returns why it cannot chat, if it cannot.
pub fn read(config: &Config) -> Result<(ModelSource, Option<String>)> {
    let (source, metadata) = ModelSource::read(config)?;
    let no_chat =
        spillway_gateway::check_metadata(metadata).map_err(|why| anyhow!("{}: {why}", config.model.display()))?;
    Ok((source, no_chat))
}

/// Windows' display driver model pins about half of the RAM at most, for all programs. Elsewhere all is pinned that the
/// driver will take.
pub fn default_pin_limit() -> Option<u64> {
    os::has_wddm().then(|| spillway_worker::HostMemory::read().total)?.map(|total| total / 5 * 2)
}

/// With no scheduler, id or watchdog.
pub fn worker_config(model: Model, device: DeviceSpec, engine: args::EngineFlags) -> Config {
    let widen = |count: Option<u32>| count.map(|count| count as usize);
    Config {
        model: model.path,
        served_model_name: model.name,
        device,
        fp8_kv_cache: engine.has_fp8_kv_cache(),
        disable_kernels: engine.disable_kernels,
        overrides: engine.override_tensor.into_iter().collect(),
        speculation: engine.speculation.into(),
        mmproj: engine.mmproj,
        text_only: engine.text_model_only,
        memory: MemoryConfig {
            deterministic: engine.deterministic,
            vram_limit: engine.vram_limit,
            ram_limit: engine.ram_limit,
            memory_ratio: engine.memory_ratio,
            num_tokens: widen(engine.num_tokens),
            max_model_len: widen(engine.max_model_len.or(engine.max_seq_len_override)),
            max_model_len_is_ceiling: engine.max_model_len.is_none(),
            no_prefix_cache: engine.no_prefix_cache,
            prefix_cache_ram: engine.prefix_cache_ram,
            writes_prefixes: engine.prefix_cache_dir.is_some(),
            max_running_requests: widen(engine.max_running_requests),
            max_prefill_length: widen(engine.max_prefill_length),
            moe_strategy: engine.moe_strategy.0,
            moe_cache_size: widen(engine.moe_cache_size),
            moe_cache_mem: engine.moe_cache_mem,
            moe_cache_rate: engine.moe_cache_rate,
            pin_limit: engine.pin_limit.or_else(default_pin_limit),
            moe_cpu_threads: engine.moe_cpu_threads.filter(|&threads| threads > 0).map(usize::from),
        },
        prefix_cache_dir: engine.prefix_cache_dir.map(|path| PrefixCacheDir { path, limit: engine.prefix_cache_disk }),
        ..Default::default()
    }
}
