//! How long a role goes on when it is told to stop.

use std::time::Duration;

use clap::Args;

#[derive(Args)]
pub struct DrainFlags {
    /// How long running requests get to finish after SIGTERM, before they move or end
    #[arg(long, value_name = "SECONDS")]
    pub drain_timeout: Option<u32>,
}

impl DrainFlags {
    pub fn timeout_or(&self, default: Duration) -> Duration {
        self.drain_timeout.map_or(default, |seconds| Duration::from_secs(seconds.into()))
    }
}
