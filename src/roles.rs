//! Runs one role in this process.

use std::{net::TcpListener, time::Duration};

use anyhow::{Context, Result};
use spillway_telemetry::{Monitor, Readiness, Role, metric};
use spillway_worker::{DeviceSpec, MemoryConfig};

use crate::{cli, credentials, model, monitoring, os, restart, serve, stage};

/// The default of a lone worker's `--drain-timeout`.
pub const WORKER_DRAIN: Duration = Duration::from_secs(20);

pub fn bind(host: &str, port: u16) -> Result<TcpListener> {
    bind_for("--port", host, port)
}

pub fn bind_for(port_flag: &str, host: &str, port: u16) -> Result<TcpListener> {
    TcpListener::bind((host, port)).map_err(|error| {
        let flag = match error.kind() {
            std::io::ErrorKind::AddrInUse | std::io::ErrorKind::PermissionDenied => port_flag,
            _ => "--host",
        };
        anyhow::anyhow!("cannot listen on {host}:{port}: {error}; choose another {flag}")
    })
}

fn listen(host: &str, port: u16, child: &cli::ChildFlags) -> Result<TcpListener> {
    if child.supervised {
        tokio::spawn(serve::pulse::beat());
        return os::inherited_listener().context("--supervised is for the processes that `spillway serve` starts");
    }
    bind(host, port)
}

fn announce(role: &str, listener: &TcpListener, child: &cli::ChildFlags) -> Result<()> {
    if !child.supervised {
        tracing::info!("the {role} listens on {}", listener.local_addr()?);
    }
    Ok(())
}

/// Under `serve` the default is short, as someone may be waiting at a terminal.
fn drain_timeout(flags: &cli::DrainFlags, child: &cli::ChildFlags, alone: Duration) -> Duration {
    flags.timeout_or(if child.supervised { serve::Patience::default().drain } else { alone })
}

pub async fn gateway(args: cli::Gateway) -> Result<()> {
    let (stop, interrupt) = (os::stop_signal()?, os::interrupt_signal()?);
    os::allow_many_files();
    let security = credentials::to_dial(&args.security, &args.scheduler)?;
    let listener = listen(&args.api.host, args.api.port, &args.child)?;
    let monitor =
        monitoring::start(Role::Gateway, &args.api.host, &args.monitor, monitoring::siblings(&args, &security)?)?;
    announce("gateway", &listener, &args.child)?;
    let (usual, access) = (spillway_gateway::Config::default(), args.api.access);
    let config = spillway_gateway::Config {
        scheduler: args.scheduler,
        security,
        monitor,
        api_keys: access.api_key,
        allow_origins: access.allow_origin,
        allow_hosts: access.allow_host,
        client_timeout: Duration::from_secs(access.client_timeout),
        drain_delay: Duration::from_secs(access.drain_delay),
        drain_timeout: drain_timeout(&args.drain, &args.child, usual.drain_timeout),
        served_model_name: args.served_model_name,
        default_model: args.default_model,
        share_prefix_cache: access.share_prefix_cache,
        max_output_tokens: args.api.max_output_tokens,
        greedy_by_default: args.api.sampling_defaults == cli::DefaultsSource::None,
        parsers: spillway_gateway::Parsers {
            reasoning: args.api.reasoning_parser,
            tool_calls: args.api.tool_call_parser,
        },
        stream_keep_alive: Duration::from_secs(args.api.stream_keep_alive),
        ..usual
    };
    Ok(spillway_gateway::run_interruptibly(config, listener, stop, interrupt).await?)
}

pub async fn scheduler(args: cli::Scheduler) -> Result<()> {
    let stop = os::stop_signal()?;
    let listener = listen(&args.host, args.port, &args.child)?;
    let security = credentials::to_listen(&args.security, listener.local_addr()?)?;
    let monitor = monitoring::start(Role::Scheduler, &args.host, &args.monitor, Vec::new())?;
    announce("scheduler", &listener, &args.child)?;
    let usual = spillway_scheduler::Config::default();
    let drain = drain_timeout(&args.drain, &args.child, usual.drain_timeout);
    let config = spillway_scheduler::Config {
        security,
        max_queued_requests: args.queue.max_queued_requests as usize,
        max_prefill_tokens: args.max_prefill_length,
        expected_workers: args.expected_workers,
        worker_wait: Duration::from_secs(args.queue.worker_wait.into()),
        // A standby is ready to take the requests, and cannot begin until this scheduler has ended.
        drain_timeout: if args.election.lease.is_some() { Duration::ZERO } else { drain },
        ..usual
    };
    match &args.election.lease {
        None => lead(config, listener, &monitor, stop).await,
        #[cfg(feature = "kubernetes")]
        Some(name) => crate::lease::run(name, &args.election, config, listener, monitor, stop).await,
        #[cfg(not(feature = "kubernetes"))]
        Some(_) => anyhow::bail!("this build cannot hold a --lease; build it with `--features kubernetes`"),
    }
}

/// Runs the scheduler that serves, be it the only one or the Lease's holder.
pub async fn lead(
    config: spillway_scheduler::Config,
    listener: TcpListener,
    monitor: &Monitor,
    stop: impl Future<Output = ()> + Send,
) -> Result<()> {
    metrics::gauge!(metric::LEADER).set(1);
    monitor.report(Readiness::new(true, "ok"));
    let stop = async {
        stop.await;
        monitor.report(Readiness::new(false, "draining"));
    };
    Ok(spillway_scheduler::run(config, listener, stop).await?)
}

pub fn default_id(listener: &TcpListener) -> Result<String> {
    Ok(format!("{}:{}", gethostname::gethostname().to_string_lossy(), listener.local_addr()?.port()))
}

/// Runs a worker on the first `--device`.
pub async fn worker(args: cli::Worker) -> Result<()> {
    if !args.cpus.is_empty() {
        os::confine(&args.cpus);
    }
    let signal = os::stop_signal()?;
    let mut stop = Box::pin(async {
        signal.await;
        restart::forbid();
    });
    let security = credentials::to_dial(&args.security, &args.scheduler)?;
    // The port is part of the default id, and a worker that starts over must come back as the same one.
    let listener = listen(&args.host, if args.port == 0 { restart::kept_port() } else { args.port }, &args.child)?;
    restart::keep_port(listener.local_addr()?.port());
    let monitor = monitoring::start(Role::Worker, &args.host, &args.monitor, Vec::new())?;
    metrics::gauge!(metric::WORKER_HEALTH, "health" => "loading").set(1);
    let (id, device) = (args.worker_id.clone().map_or_else(|| default_id(&listener), Ok)?, args.device[0]);
    let stage = stage::config(&args, &security, listener.local_addr()?).await?;
    let place = stage.as_ref().map(|stage| (stage.group.clone(), stage.index));
    let status = serve::crew::stand_in(&id, device, place.as_ref(), args.split.stages());
    let waiting = vec![(security.channel(&args.scheduler)?, status)];
    let model = match args.model.served_model_name.clone().filter(|_| args.child.supervised) {
        // The supervisor has found the model. Should its files have gone since, the worker stays up and says so.
        Some(name) => model::Model { path: args.model.model.clone().into(), name },
        None => tokio::select! {
            model = model::find(&args.model, waiting) => model?,
            () = &mut stop => return Ok(()),
        },
    };
    announce("worker", &listener, &args.child)?;
    let config = spillway_worker::Config {
        scheduler: args.scheduler,
        security,
        monitor,
        drain_timeout: drain_timeout(&args.drain, &args.child, WORKER_DRAIN),
        id,
        stage,
        shares_weights: args.split.shares(1, true),
        watch: restart::watch(&args.engine, restart::WORKER_TIMEOUT)?,
        ..worker_config(model, device, args.engine)
    };
    Ok(spillway_worker::run(config, listener, stop).await?)
}

/// With no scheduler, id or watchdog.
pub fn worker_config(model: model::Model, device: DeviceSpec, engine: cli::EngineFlags) -> spillway_worker::Config {
    let widen = |count: Option<u32>| count.map(|count| count as usize);
    spillway_worker::Config {
        model: model.path,
        served_model_name: model.name,
        device,
        disable_kernels: engine.disable_kernels,
        overrides: engine.override_tensor.into_iter().collect(),
        speculation: engine.speculation.into(),
        memory: MemoryConfig {
            deterministic: engine.deterministic,
            vram_limit: engine.vram_limit,
            memory_ratio: engine.memory_ratio,
            num_tokens: widen(engine.num_tokens),
            max_model_len: widen(engine.max_model_len),
            no_prefix_cache: engine.no_prefix_cache,
            max_running_requests: widen(engine.max_running_requests),
            max_prefill_length: widen(engine.max_prefill_length),
            moe_strategy: engine.moe_strategy.0,
            moe_cache_size: widen(engine.moe_cache_size),
            moe_cache_mem: engine.moe_cache_mem,
            moe_cache_rate: engine.moe_cache_rate,
            pin_limit: engine.pin_limit.or_else(os::default_pin_limit),
            moe_cpu_threads: engine.moe_cpu_threads.filter(|&threads| threads > 0).map(usize::from),
        },
        ..Default::default()
    }
}
