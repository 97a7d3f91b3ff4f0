//! The liveness check, which tells a child that is frozen from one that is only busy.
//!
//! The heartbeat is a zero byte on the child's standard output, written by the thread that does its networking.

use std::{future::pending, time::Duration};

use spillway_telemetry::output::Stream;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::ChildStdout,
    time::{sleep, timeout},
};

const HEARTBEAT_PERIOD: Duration = Duration::from_millis(250);

/// For a child to run. It ends when nobody listens.
pub async fn send_heartbeats() {
    let mut output = tokio::io::stdout();
    while output.write_all(&[0]).await.is_ok() && output.flush().await.is_ok() {
        sleep(HEARTBEAT_PERIOD).await;
    }
}

/// Returns when the child has been silent for `freeze_timeout`, or never if that is zero. Passes on what else it
/// prints.
///
/// Silence is counted in heartbeats and not read off the clock, so that a pause of the whole machine counts as one.
pub async fn wait_for_freeze(output: Option<&mut ChildStdout>, freeze_timeout: Duration) {
    let Some(output) = output else { return pending().await };
    let (mut silent, mut bytes) = (Duration::ZERO, [0; 1024]);
    while freeze_timeout.is_zero() || silent < freeze_timeout {
        match timeout(HEARTBEAT_PERIOD, output.read(&mut bytes)).await {
            Err(_) => silent += HEARTBEAT_PERIOD,
            Ok(Ok(count @ 1..)) => {
                silent = Duration::ZERO;
                let printed = bytes[..count].split(|&byte| byte == 0);
                printed.for_each(|text| Stream::Stdout.print(text));
            }
            // It is ending.
            Ok(_) => pending().await,
        }
    }
}
