//! Why a checkpoint cannot be served.

use std::path::{Path, PathBuf};

/// A refusal, worded for the person who runs the server.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{}: {reason}", path.to_string_lossy().replace(char::is_control, " "))]
pub struct Error {
    path: PathBuf,
    reason: String,
    pub kind: ErrorKind,
}

/// What is at fault, which decides the remedy.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    /// The files are missing, damaged, or of a model that is not supported.
    Checkpoint,
    /// A default for sampling is refused. The model itself may be sound.
    GenerationSetting,
}

impl Error {
    pub(crate) fn new(path: &Path, reason: impl ToString) -> Self {
        /// Reasons quote what the file holds, which may be megabytes long and have line breaks.
        const MAX_CHARS: usize = 500;
        let reason = reason.to_string();
        let mut line: String = reason.chars().take(MAX_CHARS).map(|c| if c.is_control() { ' ' } else { c }).collect();
        if reason.chars().nth(MAX_CHARS).is_some() {
            line.push('…');
        }
        Self { path: path.to_owned(), reason: line, kind: ErrorKind::Checkpoint }
    }

    pub(crate) fn of_generation_setting(self) -> Self {
        Self { kind: ErrorKind::GenerationSetting, ..self }
    }
}

pub type Result<T> = std::result::Result<T, Error>;
