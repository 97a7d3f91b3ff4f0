//! Tells a child that is frozen from one that is only busy.
//!
//! A child writes a zero byte to its standard output at a steady rate, from the thread that does its networking.

use std::{future::pending, time::Duration};

use spillway_telemetry::output::Stream;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::ChildStdout,
    time::{sleep, timeout},
};

const BEAT: Duration = Duration::from_millis(250);

/// For a child to run. It ends when nobody listens.
pub async fn beat() {
    let mut output = tokio::io::stdout();
    while output.write_all(&[0]).await.is_ok() && output.flush().await.is_ok() {
        sleep(BEAT).await;
    }
}

/// Returns when the child has been silent for `patience`, or never if that is zero. Passes on what else it prints.
///
/// Silence is counted in beats and not read off the clock, so that a pause of the whole machine counts as one.
pub async fn silence(output: Option<&mut ChildStdout>, patience: Duration) {
    let Some(output) = output else { return pending().await };
    let (mut silent, mut bytes) = (Duration::ZERO, [0; 1024]);
    while patience.is_zero() || silent < patience {
        match timeout(BEAT, output.read(&mut bytes)).await {
            Err(_) => silent += BEAT,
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
