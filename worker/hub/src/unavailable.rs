//! A failure to get a model that is no mistake in the command, so that a worker stays up and tries again.

use std::{fmt, io, time::Duration};

use anyhow::Error;

#[derive(Debug, Clone)]
pub struct Unavailable {
    pub reason: String,
    pub remedy: String,
    /// How long the hub asked to be left alone.
    pub retry_after: Option<Duration>,
    /// The same request cannot succeed, so the next try starts over from the list of files.
    #[cfg_attr(not(feature = "download"), expect(dead_code))]
    pub(crate) starts_over: bool,
}

impl Unavailable {
    pub(crate) fn new(reason: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { reason: reason.into(), remedy: remedy.into(), retry_after: None, starts_over: false }
    }

    /// What an error amounts to, with all its context. `None` for a mistake in the command.
    pub(crate) fn of(error: &Error) -> Option<Self> {
        // Names from the hub must not steer the terminal.
        let reason = format!("{error:#}").replace(char::is_control, " ");
        if let Some(cause) = error.downcast_ref::<Self>() {
            return Some(Self { reason, ..cause.clone() });
        }
        let remedy = match error.downcast_ref::<io::Error>()?.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                "free some space, or move the cache with HF_HOME"
            }
            _ => "make the hub cache readable and writable, or move it with HF_HOME",
        };
        Some(Self::new(reason, remedy))
    }

    /// For a command that ends with the error, and so has one line for the reason and the remedy.
    pub(crate) fn with_remedy(error: Error) -> Error {
        Self::of(&error).map_or(error, |it| anyhow::anyhow!("{}; {}", it.reason, it.remedy))
    }
}

impl fmt::Display for Unavailable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.reason)
    }
}

impl std::error::Error for Unavailable {}
