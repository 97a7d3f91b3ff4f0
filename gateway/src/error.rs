//! Every way in which a request can fail.

use axum::http::StatusCode;
use spillway_proto::{Finish, FinishReason};

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

#[derive(Debug, Clone, thiserror::Error)]
pub enum ApiError {
    #[error("{0}")]
    BadRequest(String),
    #[error("`{param}` {problem}")]
    BadParameter { param: String, problem: String },
    #[error("`{0}` is not supported; leave it out")]
    Unsupported(String),
    #[error("{0}")]
    ContextLengthExceeded(String),
    #[error(
        "the maximum context length is {context} tokens, reply included, but the prompt has {}{tokens} tokens; shorten it",
        if *estimated { "about " } else { "" }
    )]
    PromptTooLong { tokens: usize, estimated: bool, context: u32 },
    #[error("this server needs its API key, sent as `Authorization: Bearer KEY` or `x-api-key: KEY`")]
    Unauthorized,
    #[error("this server does not go by the name `{0}`; start it with --allow-host to add a name")]
    ForeignHost(String),
    #[error("pages from `{0}` may not use this server; start it with --allow-origin to let them")]
    ForeignOrigin(String),
    #[error("the request body did not arrive within {seconds} seconds")]
    UploadTooSlow { seconds: u64 },
    #[error("there is no such route; /openapi.json lists them")]
    UnknownRoute,
    #[error("this route does not take that method")]
    WrongMethod,
    #[error("there is no such model; this server has `{served}`")]
    UnknownModel { served: String },
    #[error(
        "there is no such model yet, but a worker is still loading and may bring it; so far this server has `{served}`"
    )]
    UnknownModelYet { served: String },
    #[error("the request body is larger than {limit} bytes")]
    BodyTooLarge { limit: usize },
    #[error("the request's images are larger than {limit} bytes together")]
    ImagesTooLarge { limit: usize },
    #[error("the queue is full; try again shortly")]
    QueueFull,
    #[error(
        "the queue has no room for `n` = {0} choices, which take a place each; lower `n`, or try again if the server is \
         busy, or start it with a higher --max-queued-requests"
    )]
    NoRoomForChoices(usize),
    #[error("{reason}{}{remedy}", if remedy.is_empty() { "" } else { "; remedy: " })]
    Unavailable { reason: String, remedy: String },
    #[error("{0}")]
    Internal(String),
}

impl ApiError {
    pub fn parameter(param: impl Into<String>, problem: impl Into<String>) -> Self {
        Self::BadParameter { param: param.into(), problem: problem.into() }
    }

    pub fn unavailable(reason: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::Unavailable { reason: reason.into(), remedy: remedy.into() }
    }

    /// The status, and the code by which programs tell errors apart.
    pub fn kind(&self) -> (StatusCode, &'static str) {
        match self {
            Self::BadRequest(_) => (StatusCode::BAD_REQUEST, "invalid_request"),
            Self::BadParameter { .. } => (StatusCode::BAD_REQUEST, "invalid_value"),
            Self::Unsupported(_) => (StatusCode::BAD_REQUEST, "unsupported_parameter"),
            Self::ContextLengthExceeded(_) | Self::PromptTooLong { .. } => {
                (StatusCode::BAD_REQUEST, "context_length_exceeded")
            }
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, "invalid_api_key"),
            Self::ForeignHost(_) => (StatusCode::FORBIDDEN, "host_not_allowed"),
            Self::ForeignOrigin(_) => (StatusCode::FORBIDDEN, "origin_not_allowed"),
            Self::UploadTooSlow { .. } => (StatusCode::REQUEST_TIMEOUT, "upload_too_slow"),
            Self::UnknownRoute => (StatusCode::NOT_FOUND, "unknown_route"),
            Self::UnknownModel { .. } => (StatusCode::NOT_FOUND, "model_not_found"),
            Self::WrongMethod => (StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed"),
            Self::BodyTooLarge { .. } | Self::ImagesTooLarge { .. } => {
                (StatusCode::PAYLOAD_TOO_LARGE, "body_too_large")
            }
            Self::QueueFull | Self::NoRoomForChoices(_) => (StatusCode::TOO_MANY_REQUESTS, "queue_full"),
            Self::Internal(_) => (StatusCode::INTERNAL_SERVER_ERROR, "internal_error"),
            Self::Unavailable { .. } | Self::UnknownModelYet { .. } => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
        }
    }

    /// Whether the prompt does not fit the context.
    pub fn is_overflow(&self) -> bool {
        matches!(self, Self::ContextLengthExceeded(_) | Self::PromptTooLong { .. })
    }

    pub fn param(&self) -> Option<&str> {
        match self {
            Self::BadParameter { param, .. } | Self::Unsupported(param) => Some(param),
            Self::UnknownModel { .. } => Some("model"),
            Self::NoRoomForChoices(_) => Some("n"),
            _ => None,
        }
    }
}

/// For finish reasons other than a stop or the length limit.
impl From<Finish> for ApiError {
    fn from(finish: Finish) -> Self {
        match finish.reason() {
            FinishReason::Invalid => Self::BadRequest(finish.message),
            FinishReason::TooLong => Self::ContextLengthExceeded(finish.message),
            FinishReason::QueueFull => Self::QueueFull,
            FinishReason::Unavailable => Self::unavailable(finish.message, finish.remedy),
            _ => Self::Internal(format!("generation failed: {}", finish.message)),
        }
    }
}
