//! What can go wrong on a device.

/// A failure, worded for the person who runs the server.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// The device, its driver or a library is missing, or cannot do the job.
    #[error("{reason}; {remedy}")]
    Unavailable { reason: String, remedy: String },
    /// The system refused to pin the memory for matrices whose placement is [`Pinned`](crate::Placement::Pinned).
    /// Nothing ran.
    #[error("{0}")]
    Unpinnable(String),
    /// The program, config or batch contradicts itself. Nothing ran.
    #[error("{0}")]
    Invalid(String),
    /// A call to the device or the operating system failed. The back end may no longer be usable.
    #[error("{0}")]
    Failed(String),
}

impl Error {
    pub fn unavailable(reason: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::Unavailable { reason: reason.into(), remedy: remedy.into() }
    }
}

pub type Result<T> = std::result::Result<T, Error>;

/// Returns [`Error::Invalid`] with the formatted message unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::Invalid(format!($($message)+)));
        }
    };
}
