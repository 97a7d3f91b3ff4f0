//! Why a conversion did not happen.

use std::io;
use std::path::Path;

/// A refusal or a failure, worded for the person who runs the command.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn new(reason: impl ToString) -> Self {
        Self(reason.to_string())
    }

    /// For `map_err`: says what could not be done to which path.
    pub fn io(verb: &str, path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| Self(format!("cannot {verb} {}: {error}", path.display()))
    }
}

impl From<spillway_checkpoint::Error> for Error {
    fn from(error: spillway_checkpoint::Error) -> Self {
        Self::new(error)
    }
}

impl From<spillway_ir::Error> for Error {
    fn from(error: spillway_ir::Error) -> Self {
        Self::new(error)
    }
}
