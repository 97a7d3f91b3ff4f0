//! Why a candidate was passed over.

use std::fmt;

use serde::{Deserialize, Serialize};
use spillway_ir::Error;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Rejection {
    pub name: String,
    pub reason: Reason,
    /// False if the hardware or the shape rules the candidate out, or if one before it works.
    pub degrades: bool,
}

/// Each holds its details, in words for the user.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reason {
    /// The hardware or the shape rules it out.
    Unsuited(String),
    Disabled,
    /// It did not load or launch.
    Failed(String),
    WrongNumbers(String),
    Slower(String),
    NoClearGain(String),
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unsuited(why) => write!(f, "unsuited: {why}"),
            Self::Disabled => write!(f, "disabled by --disable-kernels"),
            Self::Failed(why) => write!(f, "failed: {why}"),
            Self::WrongNumbers(why) => write!(f, "wrong numbers: {why}"),
            Self::Slower(times) => write!(f, "slower: {times}"),
            Self::NoClearGain(times) => write!(f, "no clear gain: {times}"),
        }
    }
}

impl From<Error> for Reason {
    fn from(error: Error) -> Self {
        Self::Failed(error.to_string())
    }
}
