//! Keeps child processes running.
//!
//! The supervisor binds each child's socket and holds it for life. No other program can take the port between two runs
//! of a child, and callers wait in the socket's queue instead of being refused.

use std::{ffi::OsString, net::TcpListener, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use tokio::{
    process::{Child, Command},
    sync::oneshot,
    task::JoinHandle,
    time::{Instant, sleep, timeout_at},
};

use crate::{cli::Environment, credentials, os};

const FIRST_DELAY: Duration = Duration::from_millis(100);
const LONGEST_DELAY: Duration = Duration::from_secs(10);
/// After a run this long, a death counts as the first again.
const STABLE: Duration = Duration::from_secs(30);
/// How long a child has between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(4);

pub struct Supervisor {
    program: PathBuf,
    /// The flags of `serve`. Children read theirs from the environment, which keeps the API key out of `ps`.
    environment: Environment,
    /// The children's cluster token.
    pub token: String,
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
    pub fn new(mut environment: Environment) -> Result<Self> {
        let token = credentials::share_token(&mut environment)?;
        let program = std::env::current_exe().context("cannot find this program's file")?;
        Ok(Self { program, environment, token, children: Vec::new() })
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
        os::pass_listener(&mut command, listener);
        os::die_with_parent(&mut command);
        let child = command.spawn().with_context(|| format!("cannot start the {role}"))?;
        let (keep, kept) = oneshot::channel();
        let task = tokio::spawn(keep_running(name.into(), command, child, kept));
        self.children.push(Supervised { role, name: name.into(), keep, task });
        Ok(())
    }

    /// Ends all restarts, and then stops the children one role after another.
    pub async fn stop(self, roles: &[&str]) {
        let mut children = Vec::new();
        for Supervised { role, name, keep, task } in self.children {
            drop(keep);
            children.extend(task.await.map(|child| (role, name, child)));
        }
        for wanted in roles {
            let mut stage: Vec<_> = children.iter_mut().filter(|(role, ..)| role == wanted).collect();
            stage.iter().for_each(|(.., child)| os::ask_to_stop(child));
            let deadline = Instant::now() + GRACE;
            for (_, name, child) in &mut stage {
                if timeout_at(deadline, child.wait()).await.is_err() {
                    tracing::warn!("{name} did not stop within {GRACE:?}, so it is killed");
                    let _ = child.kill().await;
                }
            }
        }
    }
}

async fn keep_running(name: String, mut command: Command, mut child: Child, kept: oneshot::Receiver<()>) -> Child {
    tokio::select! {
        biased;
        _ = kept => {}
        () = restart_forever(&name, &mut command, &mut child) => {}
    }
    child
}

async fn restart_forever(name: &str, command: &mut Command, child: &mut Child) {
    let mut delay = FIRST_DELAY;
    loop {
        let started = Instant::now();
        let ending = child.wait().await.map_or_else(|error| error.to_string(), |status| status.to_string());
        if started.elapsed() >= STABLE {
            delay = FIRST_DELAY;
        }
        // Ctrl-C reaches the children too. The first delay lets the supervisor hear it before it reports a death.
        sleep(FIRST_DELAY).await;
        tracing::warn!("{name} ended ({ending}); it restarts in {delay:?}");
        sleep(delay - FIRST_DELAY).await;
        delay = LONGEST_DELAY.min(delay * 2);
        match command.spawn() {
            Ok(next) => *child = next,
            Err(error) => tracing::error!("cannot restart {name}: {error}"),
        }
    }
}
