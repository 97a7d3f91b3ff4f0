//! How far a download is: a bar on a terminal, a line for each tenth in a log, and each hundredth in `/health`.

use std::io::IsTerminal;

use anyhow::Result;
use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressStyle};

use crate::{Step, api::Hub};

pub struct Progress<'a> {
    hub: &'a Hub<'a>,
    bar: ProgressBar,
}

impl<'a> Progress<'a> {
    /// `done` bytes of `total` are here already.
    pub fn start(hub: &'a Hub, done: u64, total: u64) -> Result<Self> {
        let style = ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left")?;
        Ok(Self { hub, bar: ProgressBar::new(total).with_style(style).with_position(done) })
    }

    /// A file of which there were `from` bytes has `to`.
    pub fn advance(&self, from: u64, to: u64) {
        let (before, total) = (self.bar.position(), self.bar.length().unwrap_or(0).max(1));
        let done = before.saturating_sub(from).saturating_add(to).min(total);
        self.bar.set_position(done);
        let passes = |parts: u64| {
            done / total.div_ceil(parts) > before / total.div_ceil(parts) || before < done && done == total
        };
        if passes(100) || to > from && self.hub.reporter.is_stalled() {
            self.hub.reporter.progress(Step { name: format!("downloading {}", self.hub.id), done, total });
        }
        if passes(10) && !std::io::stderr().is_terminal() {
            tracing::info!("downloaded {} of {}", ByteSize(done), ByteSize(total));
        }
    }
}
