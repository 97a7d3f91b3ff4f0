//! Keeps child processes running.
//!
//! The supervisor binds each child's socket and holds it for life. No other program can take the port between two runs
//! of a child, and callers wait in the socket's queue instead of being refused.

use std::{
    ffi::OsString,
    net::TcpListener,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use tokio::{
    process::{Child, Command},
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{cli::Environment, os};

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
    stopping: watch::Sender<()>,
    children: JoinSet<()>,
}

impl Supervisor {
    pub fn new(environment: Environment) -> Result<Self> {
        let program = std::env::current_exe().context("cannot find this program's file")?;
        Ok(Self { program, environment, stopping: watch::Sender::new(()), children: JoinSet::new() })
    }

    /// Starts a role. The runtime must be the main thread's alone, as children die with the thread that spawns them.
    pub fn start(&mut self, name: &str, role: &str, flags: &[(&str, OsString)], listener: TcpListener) -> Result<()> {
        let mut command = Command::new(&self.program);
        command.args([role, "--supervised"]).envs(self.environment.iter().cloned()).kill_on_drop(true);
        for (flag, value) in flags {
            command.arg(OsString::from_iter([OsString::from(format!("--{flag}=")), value.clone()]));
        }
        os::pass_listener(&mut command, listener);
        os::die_with_parent(&mut command);
        let child = command.spawn().with_context(|| format!("cannot start the {role}"))?;
        self.children.spawn(keep_running(name.to_owned(), command, child, self.stopping.subscribe()));
        Ok(())
    }

    /// Returns when every child has ended.
    pub async fn stop(self) {
        self.stopping.send_replace(());
        self.children.join_all().await;
    }
}

async fn keep_running(name: String, mut command: Command, mut child: Child, mut stopping: watch::Receiver<()>) {
    tokio::select! {
        biased;
        _ = stopping.changed() => {}
        () = restart_forever(&name, &mut command, &mut child) => {}
    }
    os::ask_to_stop(&child);
    if timeout(GRACE, child.wait()).await.is_err() {
        tracing::warn!("{name} did not stop within {GRACE:?}, so it is killed");
        let _ = child.kill().await;
    }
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
