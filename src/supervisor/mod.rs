//! The process supervisor: restarts children that exit or freeze, with exponential backoff.
//!
//! The supervisor binds each child's socket and holds it for life. No other program can take the port between two runs
//! of a child, and callers wait in the socket's queue instead of being refused.

pub mod liveness;
pub mod loader;
pub mod local_cluster;
pub mod restart;
pub mod workers;

use std::{ffi::OsString, net::TcpListener, path::PathBuf, process::Stdio, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use spillway_telemetry::Role;
use tokio::{
    process::{Child, Command},
    sync::oneshot,
    task::JoinHandle,
    time::{Instant, sleep, timeout_at},
};

use crate::{
    args::{self, Environment},
    common::credentials,
    os,
};

const FIRST_DELAY: Duration = Duration::from_millis(100);
const MAX_DELAY: Duration = Duration::from_secs(10);
/// After a run this long, a death counts as the first again.
const STABLE: Duration = Duration::from_secs(30);
/// How long a child has to exit after it has drained.
const GRACE: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy)]
pub struct Timeouts {
    /// How long a child may take to drain after SIGTERM.
    pub drain: Duration,
    /// How long a child may give no sign of life before it is restarted. Zero is for ever.
    pub freeze: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            drain: spillway_gateway::Config::QUICK_DRAIN,
            freeze: Duration::from_secs(args::DEFAULT_FREEZE_TIMEOUT.into()),
        }
    }
}

pub struct Supervisor {
    program: PathBuf,
    /// The flags of `serve`. Children read theirs from the environment, which keeps the API key out of `ps`.
    environment: Environment,
    /// The children's cluster token.
    pub token: String,
    timeouts: Timeouts,
    /// Whether the children are kept from the terminal's Ctrl-C.
    pub own_process_group: bool,
    /// Variables that the children do not get.
    pub withheld: &'static [&'static str],
    pub on_death: Option<OnDeath>,
    /// A worker writes its cached prefixes as it stops.
    saves_prefixes: bool,
    children: Vec<Supervised>,
}

/// Is told the name of a child that is to be restarted, and how it ended.
pub type OnDeath = Arc<dyn Fn(&str, &str) + Send + Sync>;

struct Supervised {
    role: Role,
    name: String,
    /// Dropping this ends `task`, which then gives the child back.
    supervising: oneshot::Sender<()>,
    task: JoinHandle<Child>,
}

impl Supervisor {
    pub fn new(mut environment: Environment, timeouts: Timeouts) -> Result<Self> {
        let token = credentials::share_token(&mut environment)?;
        Ok(Self { token, ..Self::with_credentials(environment, timeouts)? })
    }

    /// For children that join a cluster, and so must have its credentials and no others.
    pub fn with_credentials(environment: Environment, timeouts: Timeouts) -> Result<Self> {
        let program = std::env::current_exe().context("cannot find this program's file")?;
        let saves_prefixes = environment.iter().any(|(name, _)| name == "SPILLWAY_PREFIX_CACHE_DIR");
        Ok(Self {
            program,
            environment,
            token: String::new(),
            timeouts,
            own_process_group: false,
            withheld: &[],
            on_death: None,
            saves_prefixes,
            children: Vec::new(),
        })
    }

    /// Starts a role. A flag with an empty value is a switch.
    ///
    /// The runtime must be the main thread's alone, as children die with the thread that spawns them.
    pub fn start(&mut self, name: &str, role: Role, flags: &[(&str, OsString)], listener: TcpListener) -> Result<()> {
        let mut command = Command::new(&self.program);
        command.args([role.name(), "--supervised"]).envs(self.environment.iter().cloned()).kill_on_drop(true);
        // One machine has one scheduler, and one metrics port, which `serve` gives to the gateway.
        for variable in ["SPILLWAY_LEASE", "SPILLWAY_METRICS_PORT"].iter().chain(self.withheld) {
            command.env_remove(variable);
        }
        for (flag, value) in flags {
            let equals = if value.is_empty() { "" } else { "=" };
            command.arg(OsString::from_iter([OsString::from(format!("--{flag}{equals}")), value.clone()]));
        }
        command.stdout(Stdio::piped());
        if self.own_process_group {
            os::leave_process_group(&mut command);
        }
        let mut command = os::Launcher::new(command, listener);
        let child = command.spawn().with_context(|| format!("cannot start the {}", role.name()))?;
        let (supervising, released) = oneshot::channel();
        let watch = Watch { name: name.into(), freeze: self.timeouts.freeze, on_death: self.on_death.clone() };
        let task = tokio::spawn(keep_running(watch, command, child, released));
        self.children.push(Supervised { role, name: name.into(), supervising, task });
        Ok(())
    }

    /// Takes over another's children.
    pub fn adopt(&mut self, other: Self) {
        self.saves_prefixes |= other.saves_prefixes;
        self.children.extend(other.children);
    }

    /// Ends all restarts, and then stops the children one role after another.
    pub async fn stop(self) {
        let saving = if self.saves_prefixes { spillway_worker::SAVE_TIMEOUT } else { Duration::ZERO };
        let (mut children, grace) = (Vec::new(), self.timeouts.drain + GRACE + saving);
        for Supervised { role, name, supervising, task } in self.children {
            drop(supervising);
            children.extend(task.await.map(|child| (role, name, child)));
        }
        // The gateway goes first, so that the requests which it lets finish still have a worker.
        for wanted in [Role::Gateway, Role::Worker, Role::Scheduler] {
            let mut stopping: Vec<_> = children.iter_mut().filter(|(role, ..)| *role == wanted).collect();
            stopping.iter().for_each(|(.., child)| os::ask_to_stop(child));
            let deadline = Instant::now() + grace;
            for (_, name, child) in &mut stopping {
                if timeout_at(deadline, child.wait()).await.is_err() {
                    tracing::warn!("{name} did not stop within {grace:?}, so it is killed");
                    let _ = child.kill().await;
                }
            }
        }
    }
}

/// How one child is watched.
struct Watch {
    name: String,
    freeze: Duration,
    on_death: Option<OnDeath>,
}

async fn keep_running(
    watch: Watch,
    mut command: os::Launcher,
    mut child: Child,
    released: oneshot::Receiver<()>,
) -> Child {
    tokio::select! {
        biased;
        _ = released => {}
        () = restart_forever(&watch, &mut command, &mut child) => {}
    }
    child
}

async fn restart_forever(Watch { name, freeze, on_death }: &Watch, command: &mut os::Launcher, child: &mut Child) {
    let mut delay = FIRST_DELAY;
    loop {
        let started = Instant::now();
        let status = wait_for_exit(name, child, *freeze).await;
        if started.elapsed() >= STABLE {
            delay = FIRST_DELAY;
        }
        // Ctrl-C reaches the children too. The first delay lets the supervisor hear it before it reports a death.
        sleep(FIRST_DELAY).await;
        tracing::warn!("{name} ended ({status}); it restarts in {delay:?}");
        if let Some(on_death) = on_death {
            on_death(name, &status);
        }
        sleep(delay - FIRST_DELAY).await;
        delay = MAX_DELAY.min(delay * 2);
        match command.spawn() {
            Ok(next) => *child = next,
            Err(error) => tracing::error!("cannot restart {name}: {error}"),
        }
    }
}

/// Waits for a child to end, kills it if it freezes, and says how it ended.
async fn wait_for_exit(name: &str, child: &mut Child, freeze: Duration) -> String {
    let mut output = child.stdout.take();
    let status = tokio::select! {
        status = child.wait() => status,
        () = liveness::wait_for_freeze(output.as_mut(), freeze) => {
            tracing::warn!("{name} has been frozen for {freeze:?}, so it is killed");
            let _ = child.kill().await;
            return format!("frozen for {freeze:?}");
        }
    };
    status.map_or_else(|error| error.to_string(), |status| status.to_string())
}
