//! Keeps child processes running.
//!
//! The supervisor binds each child's socket and holds it for life. No other program can take the port between two runs
//! of a child, and callers wait in the socket's queue instead of being refused.

use std::{ffi::OsString, net::TcpListener, path::PathBuf, process::Stdio, time::Duration};

use anyhow::{Context, Result};
use tokio::{
    process::{Child, Command},
    sync::oneshot,
    task::JoinHandle,
    time::{Instant, sleep, timeout_at},
};

use super::pulse;
use crate::{cli::Environment, credentials, os};

const FIRST_DELAY: Duration = Duration::from_millis(100);
const LONGEST_DELAY: Duration = Duration::from_secs(10);
/// After a run this long, a death counts as the first again.
const STABLE: Duration = Duration::from_secs(30);
/// How long a child has to exit after it has drained.
const GRACE: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy)]
pub struct Patience {
    /// How long a child may take to drain after SIGTERM.
    pub drain: Duration,
    /// How long a child may give no sign of life before it is restarted. Zero is for ever.
    pub freeze: Duration,
}

impl Default for Patience {
    fn default() -> Self {
        Self { drain: spillway_gateway::Config::QUICK_DRAIN, freeze: Duration::from_secs(20) }
    }
}

pub struct Supervisor {
    program: PathBuf,
    /// The flags of `serve`. Children read theirs from the environment, which keeps the API key out of `ps`.
    environment: Environment,
    /// The children's cluster token.
    pub token: String,
    patience: Patience,
    /// Whether the children are kept from the terminal's Ctrl-C.
    pub sheltered: bool,
    children: Vec<Supervised>,
}

struct Supervised {
    role: &'static str,
    name: String,
    /// Dropping this ends `task`, which then gives the child back.
    keep: oneshot::Sender<()>,
    task: JoinHandle<Child>,
}

impl Supervisor {
    pub fn new(mut environment: Environment, patience: Patience) -> Result<Self> {
        let token = credentials::share_token(&mut environment)?;
        Ok(Self { token, ..Self::with_credentials(environment, patience)? })
    }

    /// For children that join a cluster, and so must have its credentials and no others.
    pub fn with_credentials(environment: Environment, patience: Patience) -> Result<Self> {
        let program = std::env::current_exe().context("cannot find this program's file")?;
        Ok(Self { program, environment, token: String::new(), patience, sheltered: false, children: Vec::new() })
    }

    /// Starts a role. The runtime must be the main thread's alone, as children die with the thread that spawns them.
    pub fn start(
        &mut self,
        name: &str,
        role: &'static str,
        flags: &[(&str, OsString)],
        listener: TcpListener,
    ) -> Result<()> {
        let mut command = Command::new(&self.program);
        command.args([role, "--supervised"]).envs(self.environment.iter().cloned()).kill_on_drop(true);
        // One machine has one scheduler, and one metrics port, which `launch` gives to the gateway.
        command.env_remove("SPILLWAY_LEASE").env_remove("SPILLWAY_METRICS_PORT");
        for (flag, value) in flags {
            command.arg(OsString::from_iter([OsString::from(format!("--{flag}=")), value.clone()]));
        }
        command.stdout(Stdio::piped());
        if self.sheltered {
            os::leave_process_group(&mut command);
        }
        let mut command = os::Launcher::new(command, listener);
        let child = command.spawn().with_context(|| format!("cannot start the {role}"))?;
        let (keep, kept) = oneshot::channel();
        let task = tokio::spawn(keep_running(name.into(), command, child, self.patience.freeze, kept));
        self.children.push(Supervised { role, name: name.into(), keep, task });
        Ok(())
    }

    /// Ends all restarts, and then stops the children one role after another.
    pub async fn stop(self, roles: &[&str]) {
        let (mut children, grace) = (Vec::new(), self.patience.drain + GRACE);
        for Supervised { role, name, keep, task } in self.children {
            drop(keep);
            children.extend(task.await.map(|child| (role, name, child)));
        }
        for wanted in roles {
            let mut stage: Vec<_> = children.iter_mut().filter(|(role, ..)| role == wanted).collect();
            stage.iter().for_each(|(.., child)| os::ask_to_stop(child));
            let deadline = Instant::now() + grace;
            for (_, name, child) in &mut stage {
                if timeout_at(deadline, child.wait()).await.is_err() {
                    tracing::warn!("{name} did not stop within {grace:?}, so it is killed");
                    let _ = child.kill().await;
                }
            }
        }
    }
}

async fn keep_running(
    name: String,
    mut command: os::Launcher,
    mut child: Child,
    freeze: Duration,
    kept: oneshot::Receiver<()>,
) -> Child {
    tokio::select! {
        biased;
        _ = kept => {}
        () = restart_forever(&name, &mut command, &mut child, freeze) => {}
    }
    child
}

async fn restart_forever(name: &str, command: &mut os::Launcher, child: &mut Child, freeze: Duration) {
    let mut delay = FIRST_DELAY;
    loop {
        let started = Instant::now();
        let finish = outlive(name, child, freeze).await;
        if started.elapsed() >= STABLE {
            delay = FIRST_DELAY;
        }
        // Ctrl-C reaches the children too. The first delay lets the supervisor hear it before it reports a death.
        sleep(FIRST_DELAY).await;
        tracing::warn!("{name} ended ({finish}); it restarts in {delay:?}");
        sleep(delay - FIRST_DELAY).await;
        delay = LONGEST_DELAY.min(delay * 2);
        match command.spawn() {
            Ok(next) => *child = next,
            Err(error) => tracing::error!("cannot restart {name}: {error}"),
        }
    }
}

/// Waits for a child to end, kills it if it freezes, and says how it ended.
async fn outlive(name: &str, child: &mut Child, freeze: Duration) -> String {
    let mut output = child.stdout.take();
    let status = tokio::select! {
        status = child.wait() => status,
        () = pulse::silence(output.as_mut(), freeze) => {
            tracing::warn!("{name} has been frozen for {freeze:?}, so it is killed");
            let _ = child.start_kill();
            child.wait().await
        }
    };
    status.map_or_else(|error| error.to_string(), |status| status.to_string())
}
